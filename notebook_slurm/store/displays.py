"""What the work has shown with `display()` or `plt.show()`: a file for each, announced in a journal."""

import json
import os
from typing import Any

from notebook_slurm.store.files import lines
from notebook_slurm.store.folder import RunFolder

Bundle = dict[str, Any]  # "data" and "metadata", as in a notebook's display_data


def add(folder: RunFolder, bundle: Bundle, display_id: str | None = None) -> None:
    """Store a display. One with the id of an earlier one takes its place."""
    name = os.urandom(8).hex()
    folder.displayed.mkdir(exist_ok=True)
    file = folder.displayed / f"{name}.json"
    try:
        file.write_text(json.dumps(bundle, default=repr))
    except OSError:
        file.unlink(missing_ok=True)  # or each try on a full disk would leave one behind
        raise
    lines.append(folder.displays, {"id": display_id or name, "name": name}, lock=True)


class Displays:
    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._file = lines.Follower(folder.displays)
        self._names: dict[str, str] = {}

    def names(self) -> list[str]:
        """Return the names of the displays, oldest first."""
        self._names.update((record["id"], record["name"]) for record in self._file.each_record())
        return list(self._names.values())

    def read(self, name: str) -> Bundle:
        bundle: Bundle = json.loads((self._folder.displayed / f"{os.path.basename(name)}.json").read_bytes())
        if not self._folder.is_own:  # HTML could run scripts in this user's page
            bundle["data"] = {
                kind: data for kind, data in bundle["data"].items() if kind in ("image/png", "text/plain")
            }
        return bundle
