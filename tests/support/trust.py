"""Another user, and objects to put in a file that is not trusted."""

from dataclasses import dataclass

STRANGER = 12345


@dataclass
class Shape:
    width: int


class RunsCode:
    def __init__(self, call, *arguments):
        self.reduction = call, arguments

    def __reduce__(self):
        return self.reduction
