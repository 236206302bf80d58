"""The shell code that runs `setup` lines, tried in bash."""

import subprocess

import pytest

from notebook_slurm.backends import setup_lines


def run_in_bash(*lines):
    code = "\n".join([*setup_lines.shell_code(list(lines), None, None), "echo reached the work"])
    return subprocess.run(["bash", "-c", code], capture_output=True, text=True).stdout.splitlines()


@pytest.mark.parametrize(
    "lines",
    [
        ["false"],
        ["false && true"],
        ["true && false && true  # a comment"],
        ["false && \\", "true"],
        ["false &&", "true"],
        ["if true; then", "false && true", "fi"],
        ["if [ -n yes ]; then", "cd nowhere && true", "true", "fi"],
        ["cd nowhere && python prepare.py --split test --count 3"],
        ["[ -f nothing ] && true", "source nothing && true"],
    ],
)
def test_a_failure_ends_the_job(lines):
    assert run_in_bash(*lines)[-1].startswith(setup_lines.FAILED)


@pytest.mark.parametrize(
    "lines",
    [
        ["true && true"],
        ["[ -f nothing ] && source nothing"],
        ["[ -d nothing ] && true", "# then: configure && make"],
        ["set +e", "false && true"],
        ["is_ready() {", "false && true", "}", "if is_ready; then exit; fi"],
        ["text='", "a && b", "'", "[[ $text != *nbslurm* ]]"],
        ["command -v nothing && nothing"],
        ["false && true || true"],
        ["for file in nothing; do", "test -f $file && source $file", "done"],
        ["cat > /dev/null <<END", "a && b", "END"],
    ],
)
def test_a_question_with_the_answer_no_does_not(lines):
    assert run_in_bash(*lines) == ["reached the work"]
