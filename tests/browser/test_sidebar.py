"""The sidebar, in JupyterLab and Chromium."""

import re
import time
from pathlib import Path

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
