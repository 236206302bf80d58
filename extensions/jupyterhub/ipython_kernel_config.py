"""Gives the magics, with no `%load_ext`, to every kernel whose environment has notebook-slurm."""

from importlib.util import find_spec

c = get_config()  # noqa: F821

if find_spec("notebook_slurm"):
    c.InteractiveShellApp.extensions.append("notebook_slurm")
