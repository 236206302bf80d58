"""A settings file that someone else may have written runs no code."""

import os
from pathlib import Path

import pytest

from notebook_slurm.config import settings
from tests.support.cluster import as_admin
from tests.support.trust import STRANGER


@pytest.mark.parametrize("how", ["owned by another", "writable by all"])
def test_a_strangers_settings_choose_resources_and_run_no_code(how, hosts, capsys):
    (path := Path(settings.FILE_NAME)).write_text(
        'partition = "gpu"\nsetup = "touch made"\nprofile = "a"\n[profiles.a]\nwrapper = "box"\nqos = "long"'
    )
    assert settings.resolve({}).keys() >= {"setup", "wrapper"}
    as_admin(os.chown)(path, STRANGER, STRANGER) if how == "owned by another" else path.chmod(0o666)
    found = settings.resolve({})
    assert (found["partition"], found["qos"], found.keys() & {"setup", "wrapper"}) == ("gpu", "long", set())
    assert (
        f"are ignored: setup, wrapper. If you trust them, copy them to {settings.files()[-2]}"
        in capsys.readouterr().err
    )
