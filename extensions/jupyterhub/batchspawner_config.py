"""The hub of jupyterhub_config.py, with each user's server in a small Slurm job of its own."""

import socket
from typing import Any

from batchspawner.api import BatchSpawnerAPIHandler
from jupyterhub.apihandlers import default_handlers

c = get_config()  # noqa: F821
load_subconfig("jupyterhub_config.py")  # noqa: F821

c.JupyterHub.spawner_class = "batchspawner.SlurmSpawner"
# The nodes must reach the hub's API.
c.JupyterHub.hub_ip = socket.gethostname()
# The hub is root, so it needs no rule for sudo, which would also reset PATH.
c.SlurmSpawner.exec_prefix = "runuser --preserve-environment --user {username} --"

# Enough for editing and watching. Each run is a job of its own, with its own size and time limit.
c.SlurmSpawner.req_nprocs = "1"
c.SlurmSpawner.req_memory = "4G"
c.SlurmSpawner.req_runtime = "12:00:00"


class PortHandler(BatchSpawnerAPIHandler):
    """batchspawner lets a server set any attribute of its spawner, even the commands that the hub runs as root."""

    def get_json_body(self) -> dict[str, Any]:
        return {"port": int(super().get_json_body()["port"])}


default_handlers.insert(0, ("/api/batchspawner", PortHandler))
