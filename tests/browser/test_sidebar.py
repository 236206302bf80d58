"""The sidebar and the server behind it."""

import os
import pickle
import re
import time
import urllib.parse
from pathlib import Path

import pytest
from playwright.sync_api import expect

import notebook_slurm as ns
from notebook_slurm import job
from tests.support.cluster import until
from tests.support.folders import released_copy
from tests.support.lab import TOKEN, Lab, ask, chromium, new_page, press, server

ODD = "<img src=x onerror=window.hacked=1>"


def counter():
    def count():
        for step in job.steps(100_000):
            job.log(loss=1 / (step + 5), **{ODD: step})
            print("counted", step, ODD)
            time.sleep(0.05)

    return count


def test_the_sidebar_works_with_no_kernel_and_beside_a_busy_one(cluster, tmp_path):
    run = ns.submit(counter(), name="resnet", time="4h")
    waiting = ns.submit(print, name="big", begin="now+1hour")
    released_copy(f"{ODD}-0001")
    with server(tmp_path) as (url, process), chromium() as browser:
        lab = Lab(new_page(browser), url)
        lab.page.set_viewport_size({"width": 1200, "height": 900})
        lab.page.goto(f"{url}/lab?token={TOKEN}")
        lab.page.locator(".jp-LauncherCard", has_text="Slurm runs").click()
        sidebar = lab.page.locator("#nbslurm-sidebar")
        expect(sidebar.locator(".nbslurm-name")).to_have_text([waiting.id, run.id, f"{ODD}-0001"])
        expect(sidebar).to_contain_text(re.compile(r"held until its start time; Slurm expects it to start in 5\dm"))
        card = sidebar.locator(".nbslurm-card", has_text=run.id)
        card.locator(".nbslurm-card-head").click()
        expect(card.locator(".nbslurm-log")).to_contain_text(ODD)
        expect(card.locator("svg")).to_be_visible()
        press(card, "Checkpoint")
        expect(card).to_contain_text("Saved step-")
        press(card, "Attach")
        expect(card).to_contain_text("Open a notebook first")
        assert ask(url, "api/kernels") == (200, [])

        lab.open("import time; time.sleep(600)")
        lab.command("notebook:run-cell")
        until(lambda: ask(url, "api/kernels")[1][0]["execution_state"] == "busy")
        lab.command("notebook-slurm:open")
        card.locator(".nbslurm-card-head").click()
        press(card, "Requeue")
        expect(card).to_contain_text("attempt 2")
        expect(card.locator(".nbslurm-log")).to_contain_text("resumed exactly")
        press(card, "Attach")
        expect(lab.page.locator(".jp-CodeCell").nth(1)).to_contain_text(f"notebook_slurmrun = %slurm_attach {run.id}")
        expect(card).to_contain_text("requeue")
        lab.photograph(lab.page, "sidebar")
        card.get_by_title("Metric to draw").select_option(ODD)
        expect(card.locator("figcaption")).to_have_text(ODD)
        press(card, "Pause")
        expect(card.locator(".nbslurm-state")).to_have_text("paused")
        expect(card.get_by_role("button", name="Checkpoint")).to_be_disabled()
        lab.set_theme("Dark")
        lab.photograph(lab.page, "sidebar-dark")
        press(card, "Resume")
        expect(card.locator(".nbslurm-state")).to_have_text("running")
        card.get_by_role("button", name="Cancel").dblclick()
        assert run.state == "running"
        press(card, "Really cancel?")
        expect(card.locator(".nbslurm-state")).to_have_text("cancelled")
        sidebar.get_by_placeholder("Filter").fill("big")
        expect(sidebar.locator(".nbslurm-name")).to_have_text([waiting.id])
        assert lab.page.evaluate("window.hacked") is None
        assert "torch" not in Path(f"/proc/{process.pid}/maps").read_text()


AUTHORIZER = """
import os
from jupyter_server.auth import Authorizer

class ByFile(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return not os.path.exists(f"deny {action} {resource}")

c.ServerApp.authorizer_class = ByFile
"""


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)


@pytest.mark.slow
def test_every_route_is_guarded_and_reaches_only_the_users_runs(tmp_path):
    folder = released_copy()
    for path in (folder / "payload.pkl", *folder.glob("checkpoints/*")):
        path.write_bytes(pickle.dumps(Trap()))
    outside = released_copy("../outside/secret-0002").resolve()
    (config := tmp_path / "config.py").write_text(AUTHORIZER)
    reads, control = ["nbslurm/look", "nbslurm/runs", "nbslurm/runs/net-0001"], "nbslurm/runs/net-0001/resume"
    with server(tmp_path, f"--config={config}") as (url, _):

        def statuses(token=TOKEN):
            return [ask(url, path, token=token)[0] for path in reads] + [ask(url, control, "POST", token)[0]]

        idle_since = ask(url, "api/status")[1]["last_activity"]
        assert "<svg" in [ask(url, path) for path in reads][-1][1]["chart"]["html"]
        assert ask(url, "api/status")[1]["last_activity"] == idle_since
        assert statuses() == [200, 200, 200, 400]
        assert "the run is completed" in ask(url, control, "POST")[1]
        assert ask(url, control)[0] == 405
        assert ask(url, "nbslurm/runs/net-0001/load", "POST")[0] == 400
        assert statuses(token="wrong") == [403] * 4
        Path("deny execute nbslurm").touch()
        assert statuses() == [200, 200, 200, 403]
        for key in (str(outside), str(outside).replace("/", ":"), "../outside/secret-0002", "secret-0002", "net"):
            assert ask(url, f"nbslurm/runs/{urllib.parse.quote(key, safe='')}")[0] == 404
        Path("deny read nbslurm").touch()
        assert statuses() == [403] * 4
    assert not Path("unpickled").exists()
