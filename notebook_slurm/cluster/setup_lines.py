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
# In `[ -f env.sh ] && source env.sh` the left side asks a question, and "no" is not a failure.
_ASKS_A_QUESTION = re.compile(r"(?:^|[\s;({])(?:\[\[?|test|command -v|type|which|hash|grep|\(\(.*|!)\s")


def _is_complete(code: str) -> bool:
    """Ask bash, without running anything, whether the code ends outside all quotes, blocks and here-documents."""
    return (
        not code.endswith("\\") and not subprocess.run(["bash", "-n"], input=code.encode(), capture_output=True).stderr
    )


def _with_checks(lines: list[str]) -> Iterator[str]:
    """`set -e` overlooks a failure left of `&&`, so each such statement is followed by a look at its status."""
    statement: list[str] = []
    for line in lines:
        yield line
        statement.append(line)
        if _is_complete(code := "\n".join(statement)):
            statement = []
            if "&&" in code and not _ASKS_A_QUESTION.search(code):
                yield f"[[ $? == 0 ]] || {{ echo {shlex.quote(f'{FAILED} ' + ' '.join(code.split()))}; exit 1; }}"


def _choosing_python(lines: list[str], kernels_python: str) -> tuple[list[str], list[str]]:
    """Return the code for before and after the lines that makes the tasks use an environment which they activate."""
    # The environment may have been active already, in the shell that started Jupyter but not in the kernel.
    activates = any(re.search(r"\bactivate\b", line.partition("#")[0]) for line in lines)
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
        f"""trap 'echo "{FAILED} $BASH_COMMAND"' ERR""",
        *(_with_checks(lines) if any("&&" in line for line in lines) else lines),
        "trap - ERR",
        f'[[ $PWD == "$nbslurm_folder" ]] || export {WORKING_FOLDER}=$PWD',
        *after,
    ]
