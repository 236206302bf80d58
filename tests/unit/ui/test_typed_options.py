"""Options as they are typed after a magic or on the command line."""

import re
import shlex
from pathlib import Path

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import notebook_slurm as ns
from notebook_slurm import UsageError
from notebook_slurm.backends.slurm_tools import commands
from notebook_slurm.config import flags, options
from notebook_slurm.ui.cli import main
from tests.support.options import TRICKY, from_magic, seeded


@settings(seeded, max_examples=300)
@given(st.lists(TRICKY | st.sampled_from(["--comment", "--time", "-p", "-N2", "--local", "--", "--setup"])))
def test_any_line_is_understood_or_gets_one_line(pieces):
    try:
        _, parsed, _ = from_magic(" ".join(pieces).replace("\n", " ").replace("\r", " "), a="x\ny")
    except UsageError as error:
        assert "\n" not in str(error)
    else:
        assert options.parse(parsed) == parsed


@seeded
@given(TRICKY)
def test_a_variables_value_is_one_value_and_is_not_expanded_again(typed):
    assume(typed.strip() and typed.isprintable())
    for spelling in ("$v", "${v}", "{v}", '"$v"', '"{v}"'):
        assert from_magic(f"--comment {spelling} model", v=typed) == (["model"], {"comment": typed}, False)


SPELLINGS = [
    ("--time 90 --mem 32G --gpus 2", "time=01:30:00 mem=32G gpus-per-node=2"),
    ("-t 1:30:00 --mem=32GB -G a100:2", "time=01:30:00 mem=32G gpus-per-node=a100:2"),
    ("--time=2-00:00:00 --mem 32gb --gres=gpu:2", "time=2-00:00:00 mem=32G gres=gpu:2 ntasks-per-node=2"),
    ("-t1h30m --mem_per_cpu 1.5T --cpus_per_task=4", "time=01:30:00 mem-per-cpu=1536G cpus-per-task=4"),
    ("--time '45min' -p \"a,b\" --job-name=x", "time=00:45:00 partition=a,b job-name=x"),
]


@pytest.mark.parametrize(("line", "meant"), SPELLINGS)
def test_a_spelling_means_the_same_in_the_magic_the_call_and_the_command(line, meant, monkeypatch, capsys):
    monkeypatch.setattr(commands, "is_present", lambda: True)
    monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
    Path("train.py").touch()
    pairs = re.findall(r"(?:--([\w-]+)|-(\w))[ =]?['\"]?([^\s'\"]+)", line)
    keywords = {options.SHORT.get(short, long).replace("-", "_"): value for long, short, value in pairs}
    for submit in (
        lambda: ns.script("train.py", dry_run=True, **from_magic(f"model, dm {line}  # don't -p x")[1]),
        lambda: ns.script("train.py", dry_run=True, **keywords),
        lambda: main.main(["run", *shlex.split(line), "--dry_run", "train.py"]),
    ):
        submit()
        assert {f"#SBATCH --{each}" for each in meant.split()} <= set(capsys.readouterr().out.splitlines())


def test_a_magic_fills_in_names_and_takes_commas():
    line = "--gpus ${n}, --name run-{cfg['lr']}-$n, -c {n * 2} --comment '$n' --wrapper \"box $HOME/$n\" -p a,b"
    assert from_magic(line, n=2, cfg={"lr": 0.1})[1] == (
        {"gpus": "2", "name": "run-0.1-2", "cpus_per_task": 4, "comment": "$n"}
        | {"wrapper": "box '$HOME/2'", "partition": "a,b"}
    )


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("\N{EM DASH}gpus 2", "type two hyphens: --gpus"),
        ("-gpus 2", "needs two hyphens"),
        ("--wait=false", "--wait takes no value"),
        ("--mem " + "9" * 400, "--mem is too large"),
        ("--save-signal term", "other than TERM"),
        ("--wrapper 'module load x && box'", "shell code goes in setup"),
        ("--python envs/none/bin/python", "none/bin/python, which is not a program"),
    ],
)
def test_the_command_names_a_mistake_in_one_line(line, cause, capsys):
    Path("train.py").touch()
    assert main.main(["run", *shlex.split(line), "train.py"]) == 1
    (said,) = capsys.readouterr().err.splitlines()
    assert cause in said


def test_flags_are_spelt_as_sbatch_spells_them():
    words = "model -N2 -c 4 --mem=1G --ntasks_per_node 3 --exclusive data --nice=5 --max-steps -1 --wait"
    assert flags.parse(words.split(), switches=["wait"]) == (
        ["model", "data"],
        {"nodes": 2, "cpus_per_task": 4, "mem": "1G", "ntasks_per_node": 3, "exclusive": True}
        | {"nice": "5", "max_steps": -1},
        {"wait"},
    )


def test_in_setup_a_variable_of_the_shell_wins_over_the_notebooks():
    line = '--setup "export PATH=/x:$PATH; for i in 1; do echo $i $lr {PATH}; done"'
    parsed = from_magic(line, PATH="data", i=7, lr=0.1)[1]
    assert parsed["setup"] == ["export PATH=/x:$PATH; for i in 1; do echo $i 0.1 data; done"]
