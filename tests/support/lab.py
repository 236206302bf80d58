"""JupyterLab in Chromium, driven as a user drives it. Screenshots go to test-output/."""

import json
import os
import re
import shutil
import socket
import subprocess
import sys
import sysconfig
import urllib.error
import urllib.request
import venv
from contextlib import contextmanager
from pathlib import Path

import nbformat
from playwright.sync_api import expect, sync_playwright

from tests.conftest import require
from tests.support.cluster import until

SCREENSHOTS = Path(__file__).parents[2] / "test-output"
TOKEN = "a-token-for-this-test"
QUIET_BROWSER = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
expect.set_options(timeout=90_000)


class Lab:
    def __init__(self, page, url):
        self.page, self.url = page, url

    def open(self, *cells):
        notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in cells])
        notebook.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
        nbformat.write(notebook, "work.ipynb")
        self.page.goto(f"{self.url}/lab/tree/work.ipynb?token={TOKEN}")
        self.await_kernel()

    def await_kernel(self):
        self.page.wait_for_function(
            "window.jupyterapp?.shell.currentWidget?.sessionContext?.kernelDisplayStatus === 'idle'"
        )

    def command(self, name, **arguments):
        self.page.evaluate("([name, args]) => { window.jupyterapp.commands.execute(name, args) }", [name, arguments])

    def run(self, index):
        self.page.evaluate("index => { window.jupyterapp.shell.currentWidget.content.activeCellIndex = index }", index)
        self.command("notebook:run-cell")
        cell = self.page.locator(".jp-Notebook .jp-CodeCell").nth(index)
        expect(cell.locator(".jp-InputPrompt")).to_have_text(re.compile(r"\[\d+\]"))
        return cell.locator(".jp-OutputArea")

    def restart_kernel(self):
        self.page.evaluate("window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
        self.await_kernel()

    def set_theme(self, name):
        self.command("apputils:change-theme", theme=f"JupyterLab {name}")
        expect(self.page.locator("body")).to_have_attribute("data-jp-theme-name", f"JupyterLab {name}")
        expect(self.page.locator("#jupyterlab-splash")).to_have_count(0)

    def photograph(self, element, name):
        SCREENSHOTS.mkdir(exist_ok=True)
        element.screenshot(path=SCREENSHOTS / f"{name}.png")


def press(within, label):
    within.get_by_role("button", name=label).first.click()


@contextmanager
def chromium():
    require(not shutil.which("chromium") and "the browser tests need chromium on PATH")
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET_BROWSER)
        yield browser
        browser.close()


def new_page(browser):
    page = browser.new_page(viewport={"width": 1400, "height": 2200})
    page.set_default_timeout(90_000)
    return page


def write_settings(folder):
    for plugin, values in {
        "apputils-extension/notification": {"fetchNews": "false", "checkForUpdates": False},
        "notebook-extension/tracker": {"windowingMode": "none"},
    }.items():
        (path := folder / "@jupyterlab" / f"{plugin}.jupyterlab-settings").parent.mkdir(parents=True)
        path.write_text(json.dumps(values))


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def server(scratch, *arguments, python=sys.executable):
    """Yields its address and its process."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    write_settings(scratch / "lab")
    command = [
        python,
        "-m",
        "jupyterlab",
        "--no-browser",
        "--allow-root",
        f"--port={port}",
        "--ip=127.0.0.1",
        *arguments,
    ]
    command += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
    folders = {"JUPYTERLAB_SETTINGS_DIR": "lab", "JUPYTERLAB_WORKSPACES_DIR": "spaces", "JUPYTER_RUNTIME_DIR": "run"}
    environment = os.environ | {name: str(scratch / folder) for name, folder in folders.items()}
    with (scratch / "server.log").open("w") as log:
        process = subprocess.Popen(command, env=environment | {"JUPYTER_TOKEN": TOKEN}, stderr=log)
    try:
        until(lambda: is_listening(port))
        yield f"http://127.0.0.1:{port}", process
    finally:
        process.terminate()
        process.wait()


def ask(url, path, method="GET", token=TOKEN):
    request = urllib.request.Request(f"{url}/{path}", headers={"Authorization": f"token {token}"}, method=method)
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
            return response.status, json.load(response)
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def python_without_the_package(prefix):
    """An environment with JupyterLab and ipywidgets' own front end, whose kernel is this environment's."""
    venv.create(prefix, symlinks=True)
    # The .pth files of a folder that is itself named in one are not read, which hides the editable install.
    next(prefix.glob("lib/*/site-packages")).joinpath("libraries.pth").write_text(sysconfig.get_path("purelib"))
    for shared in ("lab", "labextensions/@jupyter-widgets"):
        (link := prefix / "share/jupyter" / shared).parent.mkdir(parents=True, exist_ok=True)
        link.symlink_to(Path(sys.prefix, "share/jupyter", shared))
    (kernel := prefix / "share/jupyter/kernels/python3").mkdir(parents=True)
    start = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    (kernel / "kernel.json").write_text(json.dumps({"argv": start, "display_name": "Python 3", "language": "python"}))
    return str(prefix / "bin/python")
