"""Answers a request for the ranks' stacks once every rank has sent its own, or says which has not."""

from notebook_slurm.lifecycle.events import Answer
from notebook_slurm.lifecycle.leader.interface import Context
from notebook_slurm.lifecycle.messages import Stacks, TakeStacks

_PATIENCE_SECONDS = 15


def _describe(texts: dict[int, str], tasks: int) -> str:
    ranks_by_text: dict[str, list[str]] = {}
    for rank in range(tasks):
        ranks_by_text.setdefault(texts.get(rank, "  Its node does not answer.\n"), []).append(str(rank))
    return "\n".join(
        f"Rank {', '.join(ranks)} (most recent call last):\n{text or '  It has ended.'}"
        for text, ranks in ranks_by_text.items()
    )


class StackRequests:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._open: dict[str, tuple[float, dict[int, str]]] = {}

    def begin(self, request: str) -> None:
        self._open[request] = self._context.now, {}
        self._context.tell_supervisors(TakeStacks(request))

    def hear(self, rank: int, message: Stacks) -> None:
        if message.request in self._open:
            self._open[message.request][1][rank] = message.text

    def report(self) -> None:
        tasks = self._context.setup.tasks
        for request, (began, texts) in list(self._open.items()):
            if len(texts) == tasks or self._context.now - began > _PATIENCE_SECONDS:
                del self._open[request]
                self._context.record(Answer(request, value=_describe(texts, tasks)))
