"""`%%slurm` runs a cell in a job."""

from typing import Any

from IPython.core.interactiveshell import InteractiveShell

from notebook_slurm.client.run import Run
from notebook_slurm.client.submit import common
from notebook_slurm.client.submit.cell import submit_cell
from notebook_slurm.errors import UsageError
from notebook_slurm.ui import widgets
from notebook_slurm.ui.magics.parse_line import Line


def _split_off_out(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the other words, and the names after `--out`.

    The flag may be repeated, and its names may be separated by commas or spaces.
    """
    others, names, is_listing = [], [], False
    for word in words:
        flag, _, value = word.partition("=")
        if word.startswith("-"):
            is_listing = flag == "--out"
            if is_listing:
                word = value
        if is_listing:
            names += word.strip("'\"[]()").replace(",", " ").split()
        else:
            others.append(word)
    if not names and any(word.partition("=")[0] == "--out" for word in words):
        raise UsageError("--out needs the names of variables: --out model,score")
    return others, list(dict.fromkeys(names))


def run(line: Line, cell: str, shell: InteractiveShell) -> Any:
    if line.answered_help():
        return None
    words, out = _split_off_out(line.words)
    stray, options, wait = line.parse(words, own=("run",))
    run_variable = options.pop("run", None)
    if stray:
        raise UsageError(f"%%slurm takes only options, and finds the cell's variables itself; leave out {stray[0]}.")
    for name in filter(None, [*out, run_variable]):
        if not str(name).isidentifier():
            raise UsageError(f"--out and --run take names of variables, not {name!r}.")
    # Without --run, waiting is the only way for the variables to be there when the next cell runs.
    wait = wait or bool(out and not run_variable)
    # The first line stands for the magic's own, so that tracebacks count lines as the editor does.
    source = "\n" * (1 + len(cell) - len(cell.lstrip("\n"))) + shell.transform_cell(cell)
    file_name = shell.compile.cache(source, len(shell.user_ns["_ih"]) - 1, raw_code=source)
    tracker = submit_cell(source, file_name, shell.user_ns, out, not wait, common.parse_call(options))
    if tracker is None:
        return None
    submitted = Run.of(tracker)
    if run_variable:
        shell.user_ns[run_variable] = submitted
    widgets.show(submitted)
    submitted.outputs.were_assigned = wait  # or about to be, so the panel need not offer it
    return submitted.result() if wait else None
