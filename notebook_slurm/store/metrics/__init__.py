"""A run's metrics and its progress: one writer in the job, and any number of readers.

Rank 0 appends all that is logged to `metrics.jsonl` (`writer`, `journal`). That file is the truth. As it grows, the
leader keeps two more files that make it quick to read (`indexing`): `metrics.columns` has the same values in long
columns (`columns`), and `outlines.jsonl` has each curve thinned for drawing (`outlines`).

A reader takes what those two files hold and reads the rest from the journal (`reader`). It is therefore only slower,
never wrong, when they are missing, behind or damaged, and they need not be announced to it. Readers write nothing.

Only `frame` imports NumPy, so that the job's processes stay small and quick to start.
"""

from notebook_slurm.store.metrics.journal import ProgressReport
from notebook_slurm.store.metrics.progress import Progress
from notebook_slurm.store.metrics.reader import Metrics
from notebook_slurm.store.metrics.series import Series
from notebook_slurm.store.metrics.tensors import frozen_number
from notebook_slurm.store.metrics.writer import MetricsWriter

__all__ = ["Metrics", "MetricsWriter", "Progress", "ProgressReport", "Series", "frozen_number"]
