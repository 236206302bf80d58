"""The panels, built from core ipywidgets.

Once a panel is shown, only the watcher's thread changes it. A click only sets a flag and wakes that thread.
"""

from notebook_slurm.ui.widgets.showing import present, show, show_all

__all__ = ["present", "show", "show_all"]
