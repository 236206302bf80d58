"""Secrets reach the job and are written to no file."""

import os
from pathlib import Path

import notebook_slurm as ns


def files_with(word, *folders):
    files = (path for folder in folders for path in Path(folder).rglob("*") if path.is_file())
    return [path for path in files if word.encode() in path.read_bytes()]


def test_tokens(backend, monkeypatch, tmp_path):
    hub, mine = os.urandom(16).hex(), os.urandom(4).hex()
    for name in ("JUPYTERHUB_API_TOKEN", "JPY_API_TOKEN", "JUPYTER_TOKEN", "COPIED"):
        monkeypatch.setenv(name, hub)
    monkeypatch.setenv("HF_TOKEN", mine)
    monkeypatch.setenv("DATABASE_URL", f"postgres://me:{mine}@db/x")

    def look():
        values = "".join(os.environ.values())
        return "JUPYTERHUB_API_TOKEN" in os.environ, "COPIED" in os.environ, os.environ["HF_TOKEN"][::-1], len(values)

    run = ns.submit(look)
    assert run.result()[:3] == (False, False, mine[::-1])
    places = (tmp_path, ".", os.environ["XDG_STATE_HOME"])
    assert files_with(hub, *places) == files_with(mine, *places) == []
    assert run.path.stat().st_mode & 0o777 == 0o700


def test_a_secret_in_the_wrapper_reaches_the_job_and_no_file(backend, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", secret := f"it's {os.urandom(8).hex()} $(touch made)")

    def fail_once():
        print(os.environ["PASSED_ON"][::-1])
        raise ValueError

    run = ns.submit(fail_once, wrapper="env PASSED_ON=<${WANDB_API_KEY}>").wait()
    run.resume()
    assert run.wait().logs().count(f"<{secret}>"[::-1]) == 2
    assert files_with(secret[5:21], ".") == []
    assert not Path("made").exists()
