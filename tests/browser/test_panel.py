"""The panel, in JupyterLab and Chromium. Screenshots go to test-output/."""

import re
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import expect

import notebook_slurm as ns
from tests.support.cluster import sh, until
from tests.support.kernel import MODEL_CELL
from tests.support.lab import Lab, chromium, new_page, press, python_without_the_package, server


@pytest.fixture
def lab(cluster, tmp_path):
    """The package is in the kernel's environment alone."""
    python = python_without_the_package(tmp_path / "server")
    assert b"No module named" in subprocess.run([python, "-Ic", "import notebook_slurm"], capture_output=True).stderr
    with server(tmp_path, python=python) as (url, _), chromium() as browser:
        yield Lab(new_page(browser), url)


def test_train_control_and_reattach(lab):
    Path("brake").touch()
    lab.open(
        "%load_ext notebook_slurm",
        MODEL_CELL + "signal.signal(signal.SIGUSR1, lambda *_: print('my handler ran'));",
        "run = %slurm_fit model --max-epochs 100 --time 4h",
        "%load_ext notebook_slurm\nagain = %slurm_attach net",
        "print('weights:', float(again.result().layers[0].weight.detach().abs().sum()) > 0)",
    )
    expect(lab.page.locator("#nbslurm-sidebar")).to_have_count(0)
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
    expect(panel).to_contain_text(
        re.compile(r"3h 5\dm left of 4h.*it/s · done in.*CPU .* of 1.*Memory .* of 1.46 GB", re.S)
    )
    expect(panel.locator(".nbslurm-legend")).to_contain_text(re.compile("train_loss.*val_loss.*checkpoint.*requeue"))
    lab.photograph(panel, "panel")
    press(panel, "Pause")
    expect(state).to_have_text("paused")
    expect(panel.get_by_role("button", name="Checkpoint").first).to_be_disabled()
    press(panel, "Load weights")
    expect(panel).to_contain_text(f"Loaded {run.checkpoints[-1].name}")
    press(panel, "Checkpoints")
    press(panel.locator(".nbslurm-checkpoint", has_text="checkpoint asked"), "Load weights")
    expect(panel).to_contain_text(f"Loaded {run.checkpoints[0].name}")
    lab.photograph(panel, "panel-checkpoints")
    press(panel, "History")
    expect(panel.locator("tr", has_text="requeued: requeue asked")).to_contain_text(run.job_id)
    lab.photograph(panel, "panel-history")
    press(panel, "Resume")
    expect(state).to_have_text("running")
    press(panel, "Pause")
    expect(panel).to_contain_text("Pause done")
    run.resume()  # the panel follows what other processes do, too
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

    expect(lab.page.get_by_text(re.compile(f"{run.id} on .*: completed"))).to_be_visible()
    lab.command("docmanager:save")
    until(lambda: ": completed" in Path("work.ipynb").read_text())
    assert Path("work.ipynb").stat().st_size < 10_000
    exported = sh("jupyter", "nbconvert", "--to=markdown", "--stdout", "--log-level=ERROR", "work.ipynb")
    assert re.search(rf": completed .* step 2,000/2,000 .*val_loss.*\n.*%slurm_attach {run.id}", exported)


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
    expect(panel.locator("figcaption")).to_have_text("<img src=x onerror=window.hacked=1> $^$")
    [run] = ns.runs()
    assert run.logs().count("<script>") == 30_000

    expect(panel.get_by_role("button", name="Requeue")).to_be_disabled()
    expect(panel).to_contain_text("no way to save")
    panel.get_by_role("button", name="Cancel").dblclick()
    expect(panel.get_by_role("button", name="Really cancel?")).to_be_enabled()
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
    panel.locator(".nbslurm-trial select").select_option(label=hung)
    lab.photograph(panel, "sweep")
    press(panel, "Stop trial")
    expect(panel.locator(".nbslurm-state")).to_have_text("completed")
    expect(panel.locator("tr", has_text=hung)).to_contain_text("stopped")
    lab.restart_kernel()
    expect(lab.run(2)).to_contain_text("found 4 True RELU False")


CHATTY = """
%load_ext notebook_slurm
import math, os, random, time, notebook_slurm as ns
from notebook_slurm import job
from IPython.display import HTML

def chatty(rate):
    rank = os.environ["RANK"]
    print("the very first line of rank", rank, "\\n" + "filler\\n" * 300)
    for step in range(1, 3001):
        loss = math.nan if 2000 < step < 2030 else 2 * math.exp(-step / rate) + random.expovariate(20)
        job.log(step=step, train_loss=4 if step == 1200 else loss, lr=1e-3 * (1 - step / 4000), norm=random.random())
        if step % 300 == 0:
            job.log(step=step, val_loss=2 * math.exp(-step / rate) + 0.12, accuracy=1 - math.exp(-step / rate))
    if rank == "0" and rate == 500:
        import matplotlib.pyplot as plt
        plt.figure(figsize=(3, 1.5)), plt.bar("abc", [1, 3, 2]), plt.show()
        display(HTML("<em>from the job</em>"))
    for count in range(6000):
        print("tick", count, "of rank", rank)
        time.sleep(0.1)
"""
HOG = """
def hog():
    return len(b"x" * 400_000_000)
ns.submit(hog, mem="300M")
"""


def test_the_panels_tools_and_the_list_of_runs(lab):
    lab.open(CHATTY, "ns.submit(chatty, 500, nodes=2, mem='500M')", HOG, "%slurm_panel")
    lab.run(0)
    panel = lab.run(1).locator(".nbslurm")
    log, titles = panel.locator(".nbslurm-log"), panel.locator("figcaption")
    expect(panel.locator("img")).to_have_js_property("complete", True)
    expect(panel.locator("em")).to_have_text("from the job")
    expect(panel.locator(".nbslurm-legend").first).to_contain_text("NaN")
    expect(titles).to_have_text(["loss", "lr", "norm"])
    press(panel, "norm")
    press(panel, "accuracy")
    expect(titles).to_have_text(["loss", "lr", "accuracy"])
    lab.photograph(panel, "panel-tools")
    chart = panel.locator("svg").first
    for change in (lambda: press(panel, "log scale"), lambda: panel.locator(".noUi-base").click()):
        shape = re.findall(r' d="([^"]*)"', chart.inner_html())
        change()
        until(lambda shape=shape: re.findall(r' d="([^"]*)"', chart.inner_html()) != shape)

    expect(log).to_contain_text("[rank 1] tick")
    panel.locator("select", has_text="all ranks").select_option(label="rank 1")
    expect(log).not_to_contain_text("of rank 0")
    first = ns.attach("chatty")
    press(panel, "follow")
    printed = first.logs(1).count("tick")
    until(lambda: first.logs(1).count("tick") > printed + 30)
    assert f"tick {printed + 20} " not in log.inner_text()
    press(panel, "follow")
    expect(log).to_contain_text(f"tick {printed + 20} ")
    panel.get_by_placeholder("Search the whole log").fill("VERY first")
    lab.page.keyboard.press("Enter")
    expect(log).to_have_text(re.compile(r"1: the very first line of rank 1 ?1 match"))

    press(panel, "Stacks")
    press(panel, "Show stacks")
    expect(panel).to_contain_text(re.compile(r"Rank 0, 1.*in chatty\s+time.sleep\(0.1\)", re.S))
    lab.page.set_viewport_size({"width": 760, "height": 2200})
    lab.photograph(panel, "panel-narrow")
    assert panel.evaluate("node => node.scrollWidth <= node.clientWidth")
    lab.page.set_viewport_size({"width": 1400, "height": 2200})

    lab.restart_kernel()
    lab.run(0)
    lab.page.evaluate("""
        const cell = window.jupyterapp.shell.currentWidget.model.sharedModel.cells[1];
        cell.setSource(cell.getSource().replace("500,", "900,"));
    """)
    panel = lab.run(1).locator(".nbslurm")
    expect(panel).to_contain_text(f"This cell already has a live run: {first.id} (running)")
    lab.photograph(panel, "panel-twin")
    press(panel, "Cancel the older run")
    expect(panel).to_contain_text(f"Cancelled {first.id}")
    second = ns.attach("chatty")
    assert (first.state, second.tracker.is_live) == ("cancelled", True)

    panel = lab.run(2).locator(".nbslurm")
    expect(panel).to_contain_text("out of memory")
    expect(panel).not_to_contain_text("already has a live run")
    lab.photograph(panel, "panel-failed")
    press(panel, "Resume with more memory")
    expect(panel).to_contain_text("Resumed with --mem 600M")
    assert ns.attach("hog").result() == 400_000_000

    everything = lab.run(3).locator(".nbslurm")
    expect(everything.locator(".nbslurm-state")).to_have_text(["running", "completed", "cancelled"])
    everything.get_by_placeholder("Filter by").fill("CHAT")
    expect(everything.locator(".nbslurm-name")).to_have_text([second.id, first.id])
    press(everything, "Choose all")
    expect(everything.locator(".nbslurm-legend").first).to_contain_text(re.compile(f"{second.id}.*{first.id}"))
    lab.photograph(everything, "runs")
    press(everything, "Cancel")
    press(everything, "Really cancel?")
    expect(everything.locator(".nbslurm-state")).to_have_text(["cancelled", "cancelled"])
    expect(everything).to_contain_text(f"{second.id}: Cancel done")
