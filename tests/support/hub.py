"""A real JupyterHub on the test cluster's login host, installed from extensions/jupyterhub as its page says."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import psutil
import requests

from tests.conftest import require
from tests.support.cluster import CHECKOUT, USERS, sh, until
from tests.support.lab import Lab, new_page, write_settings

SHIPPED = CHECKOUT / "extensions/jupyterhub"
# The cluster has a network of its own, so its ports are free.
URL = "http://127.0.0.1:8000"
IDLE_SECONDS = 5
OVERRIDES = """
import json, os, pathlib

load_subconfig(os.environ["SHIPPED_CONFIG"])
c.JupyterHub.bind_url = os.environ["HUB_URL"]
c.JupyterHub.ssl_cert = c.JupyterHub.ssl_key = ""
c.PAMAuthenticator.allowed_groups = {"owner", "other"}
c.Spawner.args += ["--LabApp.expose_app_in_browser=True", "--LabApp.extension_manager=readonly"]
c.Spawner.http_timeout = 90

# Whatever reports activity every five minutes does so every second.
c.Spawner.environment["JUPYTERHUB_ACTIVITY_INTERVAL"] = "1"
c.JupyterHub.last_activity_interval = min(c.JupyterHub.get("last_activity_interval", 300), 1)

# The test starts the culler itself, when the user has stopped working.
[culler] = c.JupyterHub.services
pathlib.Path("culler.json").write_text(json.dumps(culler.pop("command")))
culler["api_token"] = os.environ["CULLER_TOKEN"]
"""


class Hub:
    def __init__(self, cluster, browser, folder):
        require(cluster.public_python.obstacle())
        require(not shutil.which("configurable-http-proxy") and "the hub needs configurable-http-proxy on PATH")
        self.cluster, self.browser, self.folder = cluster, browser, folder
        self.prefix = cluster.path / "jupyterhub"
        self.password, self.culler_token = secrets.token_hex(), secrets.token_hex()
        self.process = None
        self._install()

    def _install(self):
        self.cluster.public_python.make_environment(self.prefix)
        (self.prefix / "etc/ipython").mkdir()
        shutil.copy(SHIPPED / "notebook_slurm.toml", self.prefix / "etc")
        shutil.copy(SHIPPED / "ipython_kernel_config.py", self.prefix / "etc/ipython")
        shutil.copytree(SHIPPED, self.folder)
        (self.folder / "overrides.py").write_text(OVERRIDES)
        self.cluster.set_password(self.password)
        self.cluster.make_homes()
        for user in USERS:
            write_settings(self.home(user) / ".jupyter/lab/user-settings")
            (self.home(user) / "work.ipynb").touch()
            sh("chown", "-R", f"{user}:", self.home(user))

    def start(self, config):
        environment = {
            "PATH": "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin",
            "LANG": "C.UTF-8",
            "SLURM_CONF": os.environ["SLURM_CONF"],
            "NODE_PATH": "/usr/share/nodejs",  # a Node that is not Debian's does not look there for the proxy's parts
            "SHIPPED_CONFIG": config,
            "HUB_URL": URL,
            "CULLER_TOKEN": self.culler_token,
        }
        environment["PATH"] += f":{Path(shutil.which('configurable-http-proxy')).parent}"
        command = [self.prefix / "bin/jupyterhub", "--config=overrides.py"]
        with (self.folder / "hub.log").open("w") as log:
            self.process = subprocess.Popen(command, cwd=self.folder, env=environment, stdout=log, stderr=log)
        until(lambda: "JupyterHub is now running" in self.log() or self.process.poll() is not None)
        assert self.process.poll() is None

    def log(self):
        logs = [*self.folder.glob("*.log"), *self.cluster.homes.glob("*/*.log")]
        lines = (line for path in logs for line in path.read_text().splitlines())
        return "\n".join(line for line in lines if not re.search(r" 200 (GET|POST) /hub/api/users", line))

    def home(self, user):
        return self.cluster.homes / user

    def log_in(self, user):
        """In a browser of the user's own. Returns once their server has answered."""
        page = new_page(self.browser)
        page.goto(f"{URL}/hub/login?next={quote(self._spawning(user))}")
        page.get_by_label("Username").fill(user)
        page.get_by_label("Password").fill(self.password)
        page.get_by_role("button", name="Sign in").click()
        lab = Lab(page, f"{URL}/user/{user}")
        page.wait_for_url(f"{lab.url}/api*")
        return lab

    def start_server(self, lab, user):
        lab.page.goto(URL + self._spawning(user))
        lab.page.wait_for_url(f"{lab.url}/api*")

    def _spawning(self, user):
        """Starts a server and leads to a small page of it, since JupyterLab is slow to load."""
        return f"/hub/spawn/{user}?next=/user/{user}/api"

    def server(self, user):
        """What the hub knows of the user's server, or None if they have none."""
        reply = requests.get(f"{URL}/hub/api/users/{user}", headers={"Authorization": f"token {self.culler_token}"})
        reply.raise_for_status()
        return reply.json()["servers"].get("")

    def cull(self, user):
        """Runs the shipped culler, with the shipped role and less patience, until it has stopped the user's server."""
        shipped = json.loads((self.folder / "culler.json").read_text())
        command = [word for word in shipped if not word.startswith("--timeout=")]
        command += [f"--timeout={IDLE_SECONDS}", "--cull-every=1", f"--url={URL}/hub/api"]
        with (self.folder / "culler.log").open("w") as log:
            culler = subprocess.Popen(command, env={"JUPYTERHUB_API_TOKEN": self.culler_token}, stderr=log)
        try:
            until(lambda: not self.server(user), timeout=60, every=0.2)
            assert f"Culling server {user}" in self.log()
        finally:
            culler.kill()
            culler.wait()

    def run_as(self, user, *command):
        """As in the user's terminal."""
        words = [*self.cluster.as_user(user), f"PATH={self.prefix}/bin:/usr/bin", *map(str, command)]
        return subprocess.run(words, capture_output=True, text=True)

    def close(self):
        if self.process and self.process.poll() is None:
            family = [hub := psutil.Process(self.process.pid), *hub.children(recursive=True)]
            for process in family:
                with suppress(psutil.NoSuchProcess):
                    process.kill()
            self.process.wait()
        self.cluster.clear()
        self.cluster.set_password(None)
        shutil.rmtree(self.prefix)
