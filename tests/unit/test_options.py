"""Options, settings and layouts, with no job started."""

import re
import shlex
import subprocess
from datetime import datetime, timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import notebook_slurm as ns
from notebook_slurm import UsageError
from notebook_slurm.backends import choosing, job_script
from notebook_slurm.backends.slurm import commands
from notebook_slurm.client.submit.checks.trainer_devices import reconcile
from notebook_slurm.config import flags, options, values
from notebook_slurm.config import settings as files
from notebook_slurm.config.layout import plan
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.ui.cli import main
from notebook_slurm.ui.magics import parse_line as words

seeded = settings(derandomize=True, database=None, deadline=None)


@pytest.mark.parametrize(
    ("name", "typed", "meant"),
    [
        *[("time", each, "01:30:00") for each in (90, "90", "90:00", "1:30:00", "1h30m", "1.5h", "90 min", "0-1:30")],
        *[("time", each, "2-00:00:00") for each in ("2-00:00:00", "2-0", "2d", "48h", timedelta(days=2))],
        *[("mem", each, "32G") for each in ("32G", "32GB", "32gb", "32 GiB", 32768)],
        ("mem", "1.5T", "1536G"),
        ("gpus", "a100:2", "a100:2"),
        ("begin", datetime(2030, 1, 2, 3, 4), "2030-01-02T03:04:00"),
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
    return job_script.text(RunFolder(Path("/runs/x")), Spec("x", "fit", "/", "python"), resolved, 1)


@seeded
@given(st.text(min_size=1))
def test_a_value_stays_on_its_own_line_of_the_script(typed):
    try:
        lines = script(comment=typed).splitlines()
    except UsageError:
        return
    assert [line for line in lines if not line.startswith("#SBATCH --comment=")] == script().splitlines()


TRICKY = st.lists(st.sampled_from([*" \t\n\r'\"\\$`;&|#%(){}*~-=,:a1²", "$(x)", "\n#SBATCH -H", "gpu:"])).map("".join)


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


@seeded
@given(st.integers(0, 99), st.integers(0, 23), st.integers(0, 59), st.integers(0, 59))
def test_sbatchs_times_and_friendly_ones_agree(days, hours, minutes, seconds):
    spellings = (
        f"{days}-{hours}:{minutes}:{seconds}",
        f"{days * 24 + hours}:{minutes:02}:{seconds:02}",
        f"{(days * 24 + hours) * 60 + minutes}:{seconds}",
        f"{days}d{hours}h{minutes}m{seconds}s",
        f"{days} Days {hours} hours {minutes}min {seconds} sec",
    )
    assert set(map(values.seconds, spellings)) == {timedelta(days, seconds, 0, 0, minutes, hours).total_seconds()}


@seeded
@given(st.integers(1, 10**5), st.sampled_from("MGT"), st.sampled_from(["", "B", "iB"]), st.booleans())
def test_sizes_keep_their_amount(amount, unit, suffix, is_lower):
    sent = values.memory(f"{amount}{unit}{suffix}".lower() if is_lower else f"{amount} {unit}{suffix}")
    assert int(sent[:-1]) * 1024 ** "MG".index(sent[-1]) == amount * 1024 ** "MGT".index(unit)


def from_magic(text, **names):
    return words.Line(SimpleNamespace(user_ns=names), text, None, "").parse()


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
    user.write_text('qos = "user"\naccount = "user"\n--mem = "1G"\n[profiles.big]\nmem-per-cpu = "9G"\nqos = "big"')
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
        ('partiton = "x"', r"Unknown option partiton in .*/notebook_slurm.toml. Did you mean partition\?"),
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


@pytest.mark.parametrize(("variable", "cluster"), [("far", "far"), ("all", None), ("near,far", None)])
def test_slurms_own_variable_names_the_cluster(variable, cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", variable)
    assert files.resolve({}).get("clusters") == cluster


def test_in_setup_a_variable_of_the_shell_wins_over_the_notebooks():
    line = '--setup "export PATH=/x:$PATH; for i in 1; do echo $i $lr {PATH}; done"'
    parsed = from_magic(line, PATH="data", i=7, lr=0.1)[1]
    assert parsed["setup"] == ["export PATH=/x:$PATH; for i in 1; do echo $i 0.1 data; done"]


@pytest.mark.parametrize(
    ("given", "sign"),
    [({"partition": "gpu"}, "--partition is set"), ({"gpus": 4}, "this machine has none"), ({}, "belongs to a Slurm")],
)
def test_work_for_a_cluster_does_not_run_here_because_sbatch_is_missing(given, sign, monkeypatch, capsys):
    monkeypatch.delenv("NOTEBOOK_SLURM_LOCAL")
    monkeypatch.setenv("PATH", "/nowhere")
    monkeypatch.setenv("SLURM_CONF", "/nowhere/slurm.conf")
    monkeypatch.setattr(choosing, "_GPU_DEVICE_FILES", ["/nowhere/gpu*"])
    with pytest.raises(UsageError, match=f"no working sbatch on PATH, but .*{sign}.*--local"):
        ns.submit(print, **given)
    ns.submit(print, **given, local=True, dry_run=True)
    assert "#SBATCH" not in capsys.readouterr().out
