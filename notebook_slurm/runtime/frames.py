"""Tells this package's frames from the user's, so that a traceback can leave ours out."""

import os
import traceback

from notebook_slurm import installation


def is_ours(frame: traceback.FrameSummary) -> bool:
    folders = filter(None, (installation.FOLDER, installation.copy_parent))
    return frame.filename.startswith((*(folder + os.sep for folder in folders), "<frozen runpy>"))


def without_ours(frames: list[traceback.FrameSummary]) -> list[traceback.FrameSummary]:
    return [frame for frame in frames if not is_ours(frame)] or frames
