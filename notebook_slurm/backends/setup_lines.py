"""Writes the part of a job script that runs the user's `setup` lines and passes their effects on to the tasks."""

import re
import shlex
import subprocess
from collections.abc import Iterator

FAILED = "notebook-slurm: a setup line failed:"
# The job script sets these two for the tasks.
WORKING_FOLDER = "NBSLURM_WORKING_FOLDER"
UNUSED_PYTHON = "NBSLURM_UNUSED_PYTHON"
CHOSEN_PYTHON = '"$nbslurm_python"'
# This shell function returns the status of the command before it. Its argument is the line to name if that failed.
_SAME_STATUS = "nbslurm_same_status"
_REPORT_FAILED_LINE = (
    "[[ $BASH_COMMAND == 'return $status' ]] || nbslurm_line=$BASH_COMMAND;"
    f' [[ $- != *e* ]] || echo "{FAILED} ${{nbslurm_line-}}"'
)
# In `[ -f env.sh ] && source env.sh` the left side tests a condition, and a false one is not a failure.
_TESTS_A_CONDITION = re.compile(
    r"(?:^|[\n;({&|]|\b(?:then|do|else))\s*(?:\(\(|(?:\[\[?|test|command -v|type|which|grep|!)\s)"
)
_ACTIVATES = re.compile(r"^[^#]*(?:conda|mamba|source|\.)\s+\S*\bactivate\b")


def _syntax_errors(lines: list[str]) -> str:
    """Return what bash says of the lines when it reads them without running them."""
    code = "\n".join(lines)
    return subprocess.run(["env", "LC_ALL=C", "bash", "-n"], input=code, capture_output=True, text=True).stderr


def _with_checks(lines: list[str]) -> Iterator[str]:
    """Yield the lines, and after each statement with `&&` a command that repeats its exit status.

    `set -e` alone overlooks a failure to the left of `&&`.
    """
    statement: list[str] = []
    for count, line in enumerate(lines, 1):
        yield line
        if not line.lstrip().startswith("#"):
            statement.append(line)
        if line.rstrip().endswith(("\\", "&&", "|")):
            continue
        code = "\n".join(statement)
        if "&&" in code and not _TESTS_A_CONDITION.search(code) and not _syntax_errors(statement):
            is_inside_quoted_text = re.search("here-document|looking for matching", _syntax_errors(lines[:count]))
            if not is_inside_quoted_text:
                yield f"{_SAME_STATUS} {shlex.quote(' '.join(code.split()))}"
        statement = []


def find_failure(job_log: str) -> tuple[str, str] | None:
    """Return the setup line that ended the job, and what was printed before that was said."""
    found = re.search(rf"^{FAILED} (.*)", job_log, re.MULTILINE)
    return (found[1], job_log[: found.start()]) if found else None


def _choosing_python(lines: list[str], kernels_python: str) -> tuple[list[str], list[str]]:
    """Return the shell code for before and after the lines, which finds a Python that they activate."""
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
    """Return shell code that runs the lines and stops at a failure. Given `kernels_python`, it sets CHOSEN_PYTHON."""
    if not lines:
        return []
    before, after = _choosing_python(lines, kernels_python) if kernels_python else ([], [])
    return [
        *([f"cd -- {shlex.quote(chdir)}"] if chdir else []),
        "nbslurm_folder=$PWD",
        *before,
        "set -e",
        f"{_SAME_STATUS}() {{ local status=$?; nbslurm_line=$1; return $status; }}",
        f"trap {shlex.quote(_REPORT_FAILED_LINE)} ERR",
        *_with_checks(lines),
        "trap - ERR",
        f'[[ $PWD == "$nbslurm_folder" ]] || export {WORKING_FOLDER}=$PWD',
        *after,
    ]
