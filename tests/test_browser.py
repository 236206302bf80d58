"""The panel, in JupyterLab and Chromium. Screenshots go to test-output/."""

from pathlib import Path

import pytest
from playwright.sync_api import expect

import notebook_slurm as ns
from tests.cluster import until
from tests.kernel import MODEL_CELL
from tests.lab import Lab, chromium, new_page, press, server


@pytest.fixture
def lab(cluster, tmp_path):
    with server(tmp_path) as (url, _), chromium() as browser:
        yield Lab(new_page(browser), url)


def test_train_control_and_reattach(lab):
    Path("brake").touch()
    lab.open(
        "%load_ext notebook_slurm",
        MODEL_CELL + "signal.signal(signal.SIGUSR1, lambda *_: print('my handler ran'));",
        "run = %slurm_fit model --max-epochs 100 --time 4h",
        "%load_ext notebook_slurm\nagain = %slurm_attach net",
        "print('weights:', float(again.result().layers[0].weight.detach().abs().sum()) > 0)",
        "run.resume()",
    )
    lab.run(0)
    lab.run(1)
    panel = lab.run(2).locator(".nbslurm")
    state, log = panel.locator(".nbslurm-state"), panel.locator(".nbslurm-log")
    expect(state).to_have_text("running")
    expect(log).to_contain_text("epoch 1, step 20: val_loss")
    expect(panel.locator("svg")).to_be_visible()
    run = ns.attach("net")
    expect(panel).to_contain_text(f"job {run.job_id}")

    press(panel, "Checkpoint")
    expect(panel).to_contain_text("Saved step-")
    saved_at = run.step
    until(lambda: run.step > saved_at + 2)
    press(panel, "Signal")
    expect(log).to_contain_text("my handler ran")
    press(panel, "Requeue")
    expect(log).to_contain_text("resumed exactly at step")
    expect(panel).to_contain_text("attempt 2")
    resumed_at = run.step
    until(lambda: run.step > resumed_at + 40)
    lab.photograph(panel, "panel")
    press(panel, "Pause")
    expect(state).to_have_text("paused")
    expect(panel.get_by_role("button", name="Checkpoint")).to_be_disabled()
    press(panel, "Load weights")
    expect(panel).to_contain_text("Loaded step-")
    press(panel, "Resume")
    expect(state).to_have_text("running")
    press(panel, "Pause")
    expect(panel).to_contain_text("Pause done")
    lab.run(5)  # the panel follows what cells do, too
    expect(state).to_have_text("running")

    lab.restart_kernel()
    panel = lab.run(3).locator(".nbslurm")
    expect(panel.locator("svg")).to_be_visible()
    expect(panel.locator(".nbslurm-log")).to_contain_text("my handler ran")
    Path("brake").unlink()
    expect(panel.locator(".nbslurm-state")).to_have_text("completed")
    expect(lab.run(4)).to_contain_text("weights: True")
    lab.set_theme("Dark")
    lab.photograph(panel, "panel-dark")


FLOOD = r"""
%load_ext notebook_slurm
import os, time, notebook_slurm as ns
from notebook_slurm import job

def flood():
    job.log(**{"<img src=x onerror=window.hacked=1> $^$": 1.0})
    for line in range(30_000):
        os.write(1, b"10%%\r99%%\rline %d \x1b[31mred\x1b[0m \xff <script>window.hacked=1</script>\n" % line)
        if line % 100 == 0:
            time.sleep(0.01)
    time.sleep(600)

ns.submit(flood, local=True, name="<b>bold</b>")
"""


def test_a_flood_of_odd_text_stays_calm_and_stays_text(lab):
    lab.open(FLOOD)
    updates = []
    lab.page.on("websocket", lambda socket: socket.on("framereceived", lambda frame: updates.append(len(frame))))
    lab.page.reload()
    lab.await_kernel()
    panel = lab.run(0).locator(".nbslurm")
    log = panel.locator(".nbslurm-log")
    expect(log).to_contain_text("line 29999 red \ufffd <script>window.hacked=1</script>")
    expect(panel.locator("svg")).to_be_visible()
    expect(panel).to_contain_text("local: on this machine, without Slurm")
    assert "10%" not in log.inner_text()
    assert len(log.inner_text().splitlines()) <= 200
    assert log.locator("span[style*=color]").count() > 0
    assert lab.page.evaluate("window.hacked") is None
    assert 0 < max(updates) < 100_000
    assert len(updates) < 1000
    [run] = ns.runs()
    assert run.logs().count("<script>") == 30_000

    expect(panel.get_by_role("button", name="Requeue")).to_be_disabled()
    expect(panel).to_contain_text("no way to save")
    press(panel, "Cancel")
    expect(panel.get_by_role("button", name="Really cancel?")).to_be_visible()
    assert run.state == "running"
    press(panel, "Really cancel?")
    expect(panel.locator(".nbslurm-state")).to_have_text("cancelled")
    lab.photograph(panel, "panel-flood")


SWEEP = """
from ray import tune

def objective(config):
    for epoch in range(1, 9):
        tune.report({"val_loss": config["width"] / 100 + config["lr"] / epoch})
    while config["width"] == 32:
        time.sleep(1)

space = {"lr": tune.uniform(0.1, 1), "width": tune.grid_search([8, 16, 32, 64]), "kind": Kind}
sweep = %slurm_tune objective space --metric val_loss --mode min -c 2
"""
ATTACH = """
%load_ext notebook_slurm
import ray
sweep = %slurm_attach objective
best = sweep.result().get_best_result().config["lr"] == sweep.best_config["lr"]
print("found", len(sweep.trials), best, sweep.best_config["kind"].RELU.name, ray.is_initialized())
"""


def test_a_sweeps_panel_lists_its_trials_and_stops_one(lab):
    lab.open("%load_ext notebook_slurm\nimport enum, time\nKind = enum.Enum('Kind', 'RELU')", SWEEP, ATTACH)
    lab.run(0)
    output = lab.run(1)
    expect(output).to_contain_text("2 CPUs, trials of 1 CPU: 2 at a time")
    panel = output.locator(".nbslurm")
    expect(panel).to_contain_text("3 of 4 trials ended")
    expect(panel).to_contain_text("best so far")
    expect(panel.locator("svg")).to_be_visible()
    hung = panel.locator("tr", has_text="running").locator("td").first.inner_text().split()[0]
    panel.locator("select").last.select_option(label=hung)
    lab.photograph(panel, "sweep")
    press(panel, "Stop trial")
    expect(panel.locator(".nbslurm-state")).to_have_text("completed")
    expect(panel.locator("tr", has_text=hung)).to_contain_text("stopped")
    lab.restart_kernel()
    expect(lab.run(2)).to_contain_text("found 4 True RELU False")
