"""JupyterHub on a Slurm login node: users log in with their Unix accounts, and their servers run on this host."""

import os
import sys
from pathlib import Path

c = get_config()  # noqa: F821

c.JupyterHub.bind_url = "https://:443"
c.JupyterHub.ssl_cert = "/etc/jupyterhub/tls.crt"
c.JupyterHub.ssl_key = "/etc/jupyterhub/tls.key"

c.JupyterHub.authenticator_class = "pam"
c.PAMAuthenticator.allowed_groups = {"jupyterhub"}
# Otherwise whoever has logged in once stays allowed after leaving the group.
c.Authenticator.allow_existing_users = False

# Servers and their kernels come from the hub's own environment, and find Slurm's commands where the hub does.
c.Spawner.environment = {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
c.Spawner.env_keep = ["LANG", "LC_ALL", "SLURM_CONF"]
# Unencrypted, what a kernel prints can be read by every user of its host.
c.Spawner.args = ["--MappingKernelManager.transport_encryption=auto"]

c.JupyterHub.services = [
    {"name": "idle-culler", "command": [sys.executable, "-m", "jupyterhub_idle_culler", "--timeout=3600"]}
]
c.JupyterHub.load_roles = [
    {
        "name": "idle-culler",
        "services": ["idle-culler"],
        "scopes": ["list:users", "read:users:activity", "read:servers", "delete:servers"],
    }
]
# The proxy takes any traffic for activity, a panel's updates too. Go by what the servers report instead.
c.JupyterHub.last_activity_interval = 0
