"""The panels, in core ipywidgets. Once one is shown, only the watcher's thread changes it: clicks set flags."""

from notebook_slurm.ui.widgets.showing import present, show, show_all

__all__ = ["present", "show", "show_all"]
