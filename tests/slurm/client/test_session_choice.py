"""Which runs go to a session, and what stopping it does to them."""

import sys
import time
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.work import count_until_told, started
from tests.training import said

PRESS_RESUME = """
import sys, time
from notebook_slurm.ui.server.sidebar import Sidebar

sidebar = Sidebar()
sidebar.control(sys.argv[1], "resume", "USR1")
while sidebar.detail(sys.argv[1], "", "")["controls"]["resume"]["busy"]:
    time.sleep(0.05)
"""


def test_mail_gets_a_run_a_job_of_its_own_also_when_it_is_resumed(cluster, capsys):
    with ns.session() as session:
        run = ns.submit(count_until_told(), mail_type="END", mail_user="me")
        until(lambda: run.step)
        run.pause()
        run.resume()
        assert capsys.readouterr().out.count("Slurm sends mail only about a job") == 2
        assert run.job_id != session.job_id
        assert "MailType=END" in sh("scontrol", "show", "job", run.job_id)


def test_stopping_a_session_does_not_start_work_again_that_cannot_save(backend):
    def work():
        with Path("side-effects").open("a") as file:
            file.write("x")
        print("begun")
        time.sleep(600)

    with ns.session():
        run = started(ns.submit(work))
    with pytest.raises(ns.RunFailed, match="its session ended, with no way to save"):
        run.result(timeout=60)
    assert (Path("side-effects").read_text(), len(run.tracker.history.submissions)) == ("x", 1)


def test_the_sidebar_resumes_a_run_in_the_session_of_its_notebook(cluster, monkeypatch, tmp_path):
    monkeypatch.setenv("JPY_SESSION_NAME", "/notebooks/train.ipynb")
    with ns.session() as session:
        run = ns.submit(count_until_told())
        until(lambda: run.step)
        run.pause()
        Path("go").touch()
        as_server = ["env", "--unset=JPY_SESSION_NAME", f"--chdir={tmp_path}"]
        sh(*as_server, sys.executable, "-c", PRESS_RESUME, run.id)
        assert run.result(timeout=60) == list(range(100))
        assert len(said(run, f"in {session.id}")) == 2
