"""The part of a job script that runs the user's `setup` lines, and passes on what they did to the tasks."""

import re
import shlex
import subprocess
from collections.abc import Iterator

FAILED = "notebook-slurm: a setup line failed:"
# The job script sets these two for the tasks.
WORKING_FOLDER = "NBSLURM_WORKING_FOLDER"
UNUSED_PYTHON = "NBSLURM_UNUSED_PYTHON"
CHOSEN_PYTHON = '"$nbslurm_python"'
# It fails again with the status of the command before it. Its argument is for the message.
_SAME_STATUS = "nbslurm_same_status"
_NAME_THE_LINE = (
    "[[ $BASH_COMMAND == 'return $status' ]] || nbslurm_line=$BASH_COMMAND;"
    f' [[ $- != *e* ]] || echo "{FAILED} ${{nbslurm_line-}}"'
)
# In `[ -f env.sh ] && source env.sh` the left side asks a question, and "no" is not a failure.
_ASKS_A_QUESTION = re.compile(
    r"(?:^|[\n;({&|]|\b(?:then|do|else))\s*(?:\(\(|(?:\[\[?|test|command -v|type|which|grep|!)\s)"
)
_ACTIVATES = re.compile(r"^[^#]*(?:conda|mamba|source|\.)\s+\S*\bactivate\b")


def _complaint_of_bash(lines: list[str]) -> str:
    """Have bash read the lines without running them."""
    code = "\n".join(lines)
    return subprocess.run(["env", "LC_ALL=C", "bash", "-n"], input=code, capture_output=True, text=True).stderr


def _with_checks(lines: list[str]) -> Iterator[str]:
    """`set -e` overlooks a failure left of `&&`, so each such statement is followed by one that repeats its status."""
    statement: list[str] = []
    for count, line in enumerate(lines, 1):
        yield line
        statement += [] if line.lstrip().startswith("#") else [line]
        if line.rstrip().endswith(("\\", "&&", "|")):
            continue
        code = "\n".join(statement)
        if "&&" in code and not _ASKS_A_QUESTION.search(code) and not _complaint_of_bash(statement):
            is_within_text = re.search("here-document|looking for matching", _complaint_of_bash(lines[:count]))
            if not is_within_text:
                yield f"{_SAME_STATUS} {shlex.quote(' '.join(code.split()))}"
        statement = []


def find_failure(job_log: str) -> tuple[str, str] | None:
    """Return the setup line that ended the job, and what was printed before that was said."""
    found = re.search(rf"^{FAILED} (.*)", job_log, re.MULTILINE)
    return (found[1], job_log[: found.start()]) if found else None


def _choosing_python(lines: list[str], kernels_python: str) -> tuple[list[str], list[str]]:
    """Return the code for before and after the lines that makes the tasks use an environment which they activate."""
    # The environment may have been active already, in the shell that started Jupyter but not in the kernel.
    activates = any(map(_ACTIVATES.search, lines))
    before = [
        f"nbslurm_python={shlex.quote(kernels_python)}",
        "nbslurm_before=" if activates else "nbslurm_before=$(type -P python || true)",
    ]
    after = [
        "nbslurm_after=$(type -P python || true)",
        'if [[ $nbslurm_after && $nbslurm_after != "$nbslurm_before" ]]; then',
        '    if "$nbslurm_after" -P -c "import notebook_slurm" 2>/dev/null',
        "    then nbslurm_python=$nbslurm_after",
        f"    else export {UNUSED_PYTHON}=$nbslurm_after",
        "    fi",
        "fi",
    ]
    return before, after


def shell_code(lines: list[str], chdir: str | None, kernels_python: str | None) -> list[str]:
    """Return the lines, with what belongs around them. With `kernels_python`, they set CHOSEN_PYTHON."""
    if not lines:
        return []
    before, after = _choosing_python(lines, kernels_python) if kernels_python else ([], [])
    return [
        *([f"cd -- {shlex.quote(chdir)}"] if chdir else []),
        "nbslurm_folder=$PWD",
        *before,
        "set -e",
        f"{_SAME_STATUS}() {{ local status=$?; nbslurm_line=$1; return $status; }}",
        f"trap {shlex.quote(_NAME_THE_LINE)} ERR",
        *_with_checks(lines),
        "trap - ERR",
        f'[[ $PWD == "$nbslurm_folder" ]] || export {WORKING_FOLDER}=$PWD',
        *after,
    ]
