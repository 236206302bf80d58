"""A run's metrics as a DataFrame."""

from collections.abc import Mapping
from itertools import groupby

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from notebook_slurm.store.metrics.series import Series


def to_frame(metrics: Mapping[str, Series]) -> pd.DataFrame:
    """Return a new DataFrame with a row per step. It has `step` and a column per metric, with NaN for no value."""
    steps = _all_steps(metrics)
    values = np.empty((len(metrics), len(steps)))
    for column, series in zip(values, metrics.values(), strict=True):
        if len(series.steps) == len(steps):
            column[:] = series.values
        else:
            column[:] = np.nan
            column[np.searchsorted(steps, series.steps)] = series.values
    names = ["step (logged)" if name == "step" else name for name in metrics]
    frame = pd.DataFrame(values.T, columns=names, copy=False)
    frame.insert(0, "step", pd.Series(steps, copy=False))
    return frame


def _all_steps(metrics: Mapping[str, Series]) -> NDArray[np.int64]:
    """Return, in order, the steps at which any metric has a value."""
    # Most metrics are logged together with their neighbours, and comparing steps is much quicker than sorting them.
    different = [steps for steps, _ in groupby(series.steps for series in metrics.values())]
    if len(different) <= 1:
        return np.array(different[0] if different else [], dtype=np.int64)
    steps = np.sort(np.concatenate(different), kind="stable")  # this kind merges parts that are in order already
    is_first = np.ones(len(steps), dtype=bool)
    is_first[1:] = steps[1:] != steps[:-1]
    return steps[is_first]
