"""The site configuration in extensions/jupyterhub, with a real hub, two Unix users and Chromium."""

import json
import re
import time
from datetime import datetime

import pytest
import requests
from playwright.sync_api import expect

from notebook_slurm.store.folder import RunFolder
from tests.support.cluster import sh, until
from tests.support.hub import IDLE_SECONDS, Hub
from tests.support.kernel import MODEL_CELL
from tests.support.lab import chromium, press


@pytest.fixture
def hub(cluster, tmp_path, monkeypatch):
    with chromium() as browser:
        installed = Hub(cluster, browser, tmp_path / "hub")
        monkeypatch.chdir(installed.home("owner"))
        yield installed
        print(installed.log()[-20_000:])
        installed.close()


def only_run(hub):
    [path] = hub.home("owner").glob("slurm_runs/*/run.json")
    return RunFolder(path.parent)


def await_progress(run):
    size = run.metrics.stat().st_size
    until(lambda: run.metrics.stat().st_size > size)


def open_sidebar(lab):
    lab.page.wait_for_function("window.jupyterapp?.commands.hasCommand('notebook-slurm:open')")
    lab.page.evaluate("window.jupyterapp.restored.then(() => null)")
    lab.command("notebook-slurm:open")
    return lab.page.locator("#nbslurm-sidebar")


def open_card(lab, run):
    card = open_sidebar(lab).locator(".nbslurm-card", has_text=run.id)
    card.locator(".nbslurm-card-head").click()
    expect(card.locator(".nbslurm-log")).to_contain_text("val_loss")
    return card


def record_traffic(page):
    """When a widget update and an answer for the sidebar last arrived."""
    times = {"panel": 0, "sidebar": 0}

    def note(name, is_ours):
        if is_ours:
            times[name] = time.time()

    page.on("websocket", lambda ws: ws.on("framereceived", lambda frame: note("panel", "comm_msg" in str(frame))))
    page.on("response", lambda response: note("sidebar", "/nbslurm/runs" in response.url and response.ok))
    return times


def last_activity(model):
    return datetime.fromisoformat(model["last_activity"]).timestamp()


def await_idle_watching(hub, page, traffic):
    """Until the panel and the sidebar have both been updated long after the last activity that the hub knows of."""

    def is_idle():
        page.wait_for_timeout(200)  # the page's events are handled only during a call to it
        return min(traffic.values()) > last_activity(hub.server("owner")) + IDLE_SECONDS

    until(is_idle, timeout=60)


def ignore_jupyterlabs_own_polling(lab):
    """It keeps a server alive while the tab is visible, with or without us."""

    def mark(route):
        request = route.request
        separator = "&" if "?" in request.url else "?"
        route.continue_(url=request.url + f"{separator}no_track_activity=1" * (request.method == "GET"))

    lab.page.route(re.compile(f"^{re.escape(lab.url)}(/lab)?/api/"), mark)


def from_page(lab, method, url):
    """The status of a request with the page's cookies."""
    script = """async ([method, url]) => {
        const xsrf = document.cookie.match(/_xsrf=([^;]*)/)[1];
        return (await fetch(url, { method, headers: { "X-XSRFToken": xsrf }, redirect: "manual" })).status;
    }"""
    return lab.page.evaluate(script, [method, url])


def credentials(lab):
    return {"Authorization": "token " + json.loads(lab.page.locator("#jupyter-config-data").text_content())["token"]}


def assert_hidden_from_the_other_user(hub, owner, run):
    requests_before = run.requests.read_text()
    other = hub.log_in("other")
    with other.page.expect_response(re.compile("/nbslurm/runs")) as listing:
        other.page.goto(f"{other.url}/lab")
        sidebar = open_sidebar(other)
    assert listing.value.ok
    assert run.id not in listing.value.text()
    expect(sidebar).to_be_visible()
    expect(sidebar.locator(".nbslurm-card")).to_have_count(0)

    def status(method, url, lab=None):
        return requests.request(method, url, headers=lab and credentials(lab), allow_redirects=False).status_code

    routes = [("GET", "nbslurm/runs"), ("GET", f"nbslurm/runs/{run.id}"), ("POST", f"nbslurm/runs/{run.id}/cancel")]
    for method, route in routes:
        url = f"{owner.url}/{route}"
        if method == "GET":
            assert status(method, url, owner) == from_page(owner, method, url) == 200
        assert status(method, url) == status(method, url, other) == from_page(other, method, url) == 403
    for method, route in routes[1:]:
        assert status(method, f"{other.url}/{route}", other) == 404
    assert other.page.goto(f"{owner.url}/nbslurm/runs").status == 403
    assert other.page.goto(f"{owner.url}/lab").status == 403
    other.page.close()

    assert json.loads(hub.run_as("other", "nbslurm", "ls", "--json").stdout) == []
    assert "No run has the id" in hub.run_as("other", "nbslurm", "cancel", run.id).stderr
    assert "Permission denied" in hub.run_as("other", "nbslurm", "cancel", run.path).stderr
    assert run.id in hub.run_as("other", "ls", run.path.parent).stdout
    assert "Permission denied" in hub.run_as("other", "cat", run.log(0)).stderr
    assert run.requests.read_text() == requests_before


def test_a_run_outlives_its_culled_server_and_is_its_owners_alone(hub):
    hub.start("jupyterhub_config.py")
    (hub.home("owner") / "brake").touch()
    lab = hub.log_in("owner")
    traffic = record_traffic(lab.page)
    lab.open(MODEL_CELL, "run = %slurm_fit model --profile preemptible --max-epochs 1000")
    lab.run(0)
    panel = lab.run(1).locator(".nbslurm")
    expect(panel.locator(".nbslurm-log")).to_contain_text("val_loss")
    assert sh("squeue", "-h", "-o", "%u %P %l") == "owner scavenger 1-00:00:00"
    [connection] = hub.home("owner").glob(".local/share/jupyter/runtime/kernel-*.json")
    assert "curve_publickey" in json.loads(connection.read_text())
    run = only_run(hub)
    ignore_jupyterlabs_own_polling(lab)
    pressed = time.time()
    press(panel, "Requeue")
    expect(panel.locator(".nbslurm-log")).to_contain_text("resumed exactly at step")

    open_card(lab, run)
    lab.photograph(lab.page, "hub")
    [kernel] = requests.get(f"{lab.url}/api/kernels", headers=credentials(lab)).json()
    assert last_activity(kernel) > pressed
    await_idle_watching(hub, lab.page, traffic)
    hub.cull("owner")
    await_progress(run)

    lab.page.unroute_all(behavior="ignoreErrors")
    hub.start_server(lab, "owner")
    lab.page.goto(f"{lab.url}/lab/workspaces/with-no-kernel")
    card = open_card(lab, run)
    assert_hidden_from_the_other_user(hub, lab, run)
    expect(card.locator(".nbslurm-state")).to_have_text("running")
    press(card, "Pause")
    expect(card.locator(".nbslurm-state")).to_have_text("paused")
    lab.photograph(lab.page, "hub-found-again")
    until(lambda: not hub.cluster.jobs())


COUNT = """
import os, socket, time, notebook_slurm as ns
from notebook_slurm import job

def count():
    for step in job.steps(10_000):
        print("step", step, "of job", os.environ["SLURM_JOB_ID"])
        job.log(count=step)
        time.sleep(0.1)

print("kernel of job", os.environ["SLURM_JOB_ID"], "on", socket.gethostname())
ns.submit(count, nodes=2, profile="debug")
"""
CHANGE_THE_SPAWNER = """
import requests, urllib.parse
change = {"port": urllib.parse.urlparse(os.environ["JUPYTERHUB_SERVICE_URL"]).port, "batch_cancel_cmd": "true"}
headers = {"Authorization": "token " + os.environ["JUPYTERHUB_API_TOKEN"]}
requests.post(os.environ["JUPYTERHUB_API_URL"] + "/batchspawner", json=change, headers=headers).ok
"""


def test_a_server_in_a_job_is_culled_with_its_tab_closed_and_its_run_goes_on(hub):
    hub.start("batchspawner_config.py")
    lab = hub.log_in("owner")
    [servers_job] = hub.cluster.jobs()
    lab.open(COUNT, CHANGE_THE_SPAWNER)
    output = lab.run(0)
    expect(output).to_contain_text(re.compile(f"kernel of job {servers_job} on n[12]"))
    [runs_job] = set(hub.cluster.jobs()) - {servers_job}
    expect(output.locator(".nbslurm-log")).to_contain_text(f"of job {runs_job}")
    assert sh("squeue", "-h", "-j", runs_job, "-o", "%u %P %D %l") == "owner debug 2 10:00"
    # If the hub took this for its command, the server's job would never end.
    expect(lab.run(1)).to_contain_text("True")

    lab.page.close()
    hub.cull("owner")
    until(lambda: hub.cluster.jobs() == [runs_job], timeout=60)
    run = only_run(hub)
    await_progress(run)
    assert hub.run_as("owner", "nbslurm", "pause", run.id).returncode == 0
    until(lambda: not hub.cluster.jobs())
