"""What the options put in a job script, and what they must not put there."""

import re
import shlex
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from notebook_slurm import UsageError
from notebook_slurm.backends import job_script
from notebook_slurm.config import flags, options, values
from notebook_slurm.store.folder import RunFolder, Spec
from tests.support.options import TRICKY, from_magic, seeded


def script(**given):
    resolved = options.combine(options.DEFAULTS, options.parse(given))
    return job_script.text(RunFolder(Path("/runs/x")), Spec("x", "fit", "/", "python"), resolved, 1)


@seeded
@given(st.text(min_size=1))
def test_a_value_stays_on_its_own_line_of_the_script(typed):
    try:
        lines = script(comment=typed).splitlines()
    except UsageError:
        return
    assert [line for line in lines if not line.startswith("#SBATCH --comment=")] == script().splitlines()


@settings(seeded, max_examples=500)
@given(st.sampled_from(sorted(options.SBATCH)), TRICKY)
def test_no_value_of_any_option_adds_a_line_or_a_word_to_the_script(name, typed):
    try:
        lines = script(**{name: typed}).splitlines()
    except UsageError:
        return
    for line in set(lines) - set(script().splitlines()):
        if line.startswith("#SBATCH "):
            assert len(shlex.split(line[8:])) == 1
        else:
            assert options.PARSERS[name] in (values.count, values.gpus) or name == "gres"
            assert re.sub(r"\d+", "1", line) in script(cpus_per_task=1).splitlines() + script().splitlines()


@seeded
@given(st.sampled_from(["python", "wrapper"]), TRICKY)
def test_the_interpreter_and_the_wrapper_reach_the_shell_as_plain_words(name, typed):
    try:
        line = next(line for line in script(**{name: typed}).splitlines() if line.startswith("srun"))
    except UsageError:
        return
    # srun starts the task, and the task prints what it would have become.
    stand_ins = """srun() { while [[ $1 == -* ]]; do shift; done; "$@"; }; exec() { shift; printf '%s\\0' "$@"; }"""
    printed = subprocess.check_output(["bash", "-c", f"{stand_ins}; export -f exec; {line} false"], text=True)
    after_task = printed.partition("\0-P\0")[0].split("\0")
    assert after_task == ([typed] if name == "python" else [*shlex.split(typed), "python"])


def test_the_script_sets_nothing_that_was_not_asked_for():
    told = {line.split()[1].partition("=")[0] for line in script().splitlines() if line.startswith("#SBATCH")}
    ours = "--export --job-name --nodes --ntasks-per-node --open-mode --output --requeue --signal"
    assert told == set(ours.split())


def test_the_number_of_nodes_follows_from_the_tasks_as_in_sbatch():
    assert {"#SBATCH --nodes=2", "#SBATCH --gpus-per-node=2"} <= set(
        script(ntasks=4, ntasks_per_node=2, gpus_per_task=1).splitlines()
    )


def test_a_fit_sees_all_of_its_nodes_gpus():
    assert "gpu-bind" not in script(gpus=2, gpu_bind="closest")


@pytest.mark.parametrize(
    "line", ["--sbatch-args --image=a:1 --sbatch-args '--volume /x:/y'", '--sbatch-args="--image=a:1 --volume /x:/y"']
)
def test_words_for_a_sites_plugin_are_passed_on(line):
    assert from_magic(line)[1] == flags.parse(shlex.split(line))[1]
    assert "#SBATCH --image=a:1 --volume /x:/y" in script(**from_magic(line)[1]).splitlines()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"image": "a:1"}, "goes in sbatch_args or srun_args: sbatch_args='--image=VALUE'"),
        ({"container_image": "a:1"}, "goes in sbatch_args or srun_args"),
        ({"sbatch_args": "--image=a -o log"}, "-o cannot go in sbatch_args: logs go to"),
        ({"srun_args": ["--ntasks=4"]}, "give it as the option ntasks"),
        ({"srun_args": "--mpi=none; rm x"}, None),
        ({"srun_args": "python"}, "takes options for Slurm"),
        ({"clusters": "a,b"}, "takes one name"),
    ],
)
def test_words_for_slurm_cannot_change_the_job_behind_our_back(given, cause):
    if cause is None:
        assert " '--mpi=none;' rm x bash " in script(**given)
    else:
        with pytest.raises(UsageError, match=cause):
            options.parse(given)
