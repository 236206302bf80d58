"""Options, settings and layouts, with no job started."""

import os
from datetime import timedelta
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from notebook_slurm import UsageError
from notebook_slurm.client.devices import reconcile
from notebook_slurm.cluster import environment, flags, jobs, options, values
from notebook_slurm.cluster import settings as files
from notebook_slurm.cluster.layout import plan
from notebook_slurm.store.folder import RunFolder, Spec

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("time", each, "01:30:00") for each in (90, "90", "90:00", "1:30:00", "1h30m", "1.5h", "90 min", "0-1:30")],
        *[("time", each, "2-00:00:00") for each in ("2-00:00:00", "2-0", "2d", "48h", timedelta(days=2))],
        *[("mem", each, "32G") for each in ("32G", "32GB", "32gb", "32 GiB", 32768)],
        ("mem", "1.5T", "1536G"),
        ("gpus", "a100:2", "a100:2"),
        *[("save_signal", each, "USR1") for each in ("usr1", "SIGUSR1", 10, "10")],
    ],
)
def test_values_mean_what_people_mean(name, typed, meant):
    assert options.parse({name: typed}) == {name: meant}


@pytest.mark.parametrize(
    ("name", "typed"),
    [("time", "-5"), ("time", "1h30"), ("mem", "lots"), ("nodes", 0), ("nodes", "1-2"), ("gpus", 1.5), ("qos", "a\nb")],
)
def test_a_bad_value_is_named(name, typed):
    with pytest.raises(UsageError, match=f"^{name} takes "):
        options.parse({name: typed})


@seeded
@given(st.integers(0, 10**7))
def test_times_round_trip(seconds):
    assert values.seconds(values.duration(f"{seconds}s")) == seconds


@seeded
@given(st.sampled_from(sorted(options.PARSERS)), st.text() | st.integers() | st.floats() | st.booleans())
def test_any_value_is_refused_or_parses_again_to_itself(name, typed):
    try:
        parsed = options.parse({name: typed})
    except UsageError:
        return
    assert options.parse(parsed) == parsed


def script(**given):
    resolved = options.combine(options.DEFAULTS, options.parse(given))
    return jobs.script(RunFolder(Path("/runs/x")), Spec("x", "fit", "/", "python"), resolved, 1)


@seeded
@given(st.text(min_size=1))
def test_a_value_stays_on_its_own_line_of_the_script(typed):
    try:
        lines = script(comment=typed).splitlines()
    except UsageError:
        return
    assert [line for line in lines if not line.startswith("#SBATCH --comment=")] == script().splitlines()


def test_the_script_sets_nothing_that_was_not_asked_for():
    told = {line.split()[1].partition("=")[0] for line in script().splitlines() if line.startswith("#SBATCH")}
    ours = "--export --job-name --nodes --ntasks-per-node --open-mode --output --requeue --signal"
    assert told == set(ours.split())


def test_flags_are_spelt_as_sbatch_spells_them():
    words = "model -N2 -c 4 --mem=1G --ntasks_per_node 3 --exclusive data --nice=5 --max-steps -1 --wait"
    assert flags.parse(words.split(), switches=["wait"]) == (
        ["model", "data"],
        {"nodes": 2, "cpus_per_task": 4, "mem": "1G", "ntasks_per_node": 3, "exclusive": True}
        | {"nice": "5", "max_steps": -1},
        {"wait"},
    )


@pytest.mark.parametrize(
    ("trainer", "call", "nodes_tasks_gpus"),
    [
        ({}, {}, (1, 1, 0)),
        ({}, {"gpus": 4, "nodes": 2}, (2, 2, 2)),
        ({}, {"gres": "gpu:a100:2"}, (1, 2, 2)),
        ({}, {"ntasks": 4, "nodes": 2}, (2, 2, 0)),
        ({"devices": 2, "num_nodes": 2}, {}, (2, 2, 0)),
        ({"devices": [0, 1], "accelerator": "gpu"}, {"nodes": 2}, (2, 2, 2)),
        ({"accelerator": "gpu"}, {}, (1, 1, 1)),
        ({"devices": 2, "num_nodes": 2}, {"gpus": 4}, (2, 2, 2)),
        ({"devices": "auto"}, {"gpus_per_task": 1, "ntasks_per_node": 2}, (1, 2, 2)),
    ],
)
def test_the_trainer_and_the_options_fill_each_other_in(trainer, call, nodes_tasks_gpus):
    layout = plan(reconcile(trainer, options.parse(call | {"local": False})), "fit")
    assert (layout.nodes, layout.tasks_per_node, layout.gpus_per_node) == nodes_tasks_gpus


@pytest.mark.parametrize(
    ("trainer", "call"),
    [
        ({"devices": 1}, {"gpus": 4}),
        ({"devices": 1}, {"ntasks_per_node": 4}),
        ({"num_nodes": 2}, {"nodes": 1}),
        ({"accelerator": "cpu"}, {"gpus": 1}),
    ],
)
def test_a_conflict_with_the_trainer_is_refused(trainer, call):
    with pytest.raises(UsageError, match="The Trainer has"):
        reconcile(trainer, options.parse(call))


def test_the_trainer_wins_over_defaults():
    Path(files.FILE_NAME).write_text('gpus = "a100:4"')
    assert plan(reconcile({"devices": 2}, {}), "fit").gpus == 2
    assert plan(reconcile({"accelerator": "cpu"}, {}), "fit").gpus == 0


def test_later_settings_win(monkeypatch):
    (user := files.files()[-2]).parent.mkdir()
    user.write_text('qos = "user"\naccount = "user"\nmem = "1G"\n[profiles.big]\nmem-per-cpu = "9G"\nqos = "big"')
    Path(files.FILE_NAME).write_text('\ufeffaccount = "project"\r\npartition = "project"\r\ncomment = "project"')
    monkeypatch.setenv("NOTEBOOK_SLURM_PARTITION", "variable")
    files.kernel_defaults.update(comment="kernel", time="00:01:00")

    def resolved(**call):
        found = files.resolve(options.parse(call))
        return [found.get(name) for name in ("qos", "account", "partition", "comment", "time", "mem", "mem_per_cpu")]

    assert resolved(time=None) == ["user", "project", "variable", "kernel", None, "1G", None]
    assert resolved(profile="big", qos="call") == ["call", "project", "variable", "kernel", "00:01:00", None, "9G"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('partiton = "x"', r"Unknown option partiton in .*/work/notebook_slurm.toml. Did you mean partition\?"),
        ("[profiles.a]\ngpu = 1", r"gpu in \[profiles.a\] of .*notebook_slurm.toml. Did you mean gpus"),
        ("time = 8h", "notebook_slurm.toml is not valid TOML.*line 1"),
        ('qos = "a"\ntime =\xa05', r"line 2.*'time =\\xa05'"),
        ("[defaults]\ntime = 5", r"Unknown table \[defaults\]"),
    ],
)
def test_a_mistake_in_a_file_is_named_with_the_file(text, message):
    Path(files.FILE_NAME).write_text(text)
    with pytest.raises(UsageError, match=message):
        files.resolve({})


def test_root_expands_variables(monkeypatch):
    monkeypatch.setenv("SCRATCH", "/scratch/me")
    assert files.root({"root": "$SCRATCH/runs"}) == Path("/scratch/me/runs")
    with pytest.raises(UsageError, match="not set"):
        files.root({"root": "$NO_SUCH_PLACE/runs"})


def test_only_what_cannot_be_secret_is_recorded():
    plain = {"PATH": "/opt/spack/gcc-12-abcdefgh1234567890abcdefgh/bin", "TOKENIZERS_PARALLELISM": "no", "DATA": "a/b"}
    secret = {"HF_TOKEN": "x", "WANDB_API_KEY": "x", "URL": "https://me:pw@host", "ODD": os.urandom(20).hex()}
    assert environment.recordable(plain | secret) == (plain, sorted(secret))
