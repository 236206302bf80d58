"""Options that come from settings files and from environment variables."""

from pathlib import Path

import pytest

from notebook_slurm import UsageError
from notebook_slurm.config import options
from notebook_slurm.config import settings as files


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


@pytest.mark.parametrize(("variable", "cluster"), [("far", "far"), ("all", None), ("near,far", None)])
def test_slurms_own_variable_names_the_cluster(variable, cluster, monkeypatch):
    monkeypatch.setenv("SLURM_CLUSTERS", variable)
    assert files.resolve({}).get("clusters") == cluster
