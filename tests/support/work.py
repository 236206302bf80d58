"""Small functions to submit. Each is made by a call, so that it is pickled by value as a notebook's would be."""

import multiprocessing
import os
import signal
import subprocess
import time

import torch
from torch.utils.data import DataLoader

from notebook_slurm import job
from tests.support.cluster import until
from tests.training import Noisy


def waiter():
    def wait():
        print("begun")
        while not os.path.exists("go"):
            time.sleep(0.05)
        return 42

    return wait


def started(run):
    until(lambda: "begun" in run.logs())
    return run


def stubborn_work():
    def ignore_term(*_):
        signal.signal(signal.SIGTERM, signal.SIG_IGN)

    def work(then_wait):
        work.pool = multiprocessing.Pool(2, ignore_term)
        work.batches = iter(DataLoader(Noisy(), num_workers=1, persistent_workers=True, worker_init_fn=ignore_term))
        work.pool.apply_async(time.sleep, [600])
        daemon = subprocess.check_output("setsid sh -c 'trap \"\" TERM; exec sleep 600' >&- & echo $!", shell=True)
        print("begun", int(daemon))
        time.sleep(600 * then_wait)
        return 42

    return work


def counter():
    def count():
        total = torch.zeros(())
        for _ in job.steps(40, total=total):
            total += torch.rand(())
            time.sleep(0.2 * os.path.exists("brake"))
        return float(total)

    return count


def count_until_told():
    def count():
        seen = []
        for step in job.steps(100, seen=seen):
            seen.append(step)
            time.sleep(0 if os.path.exists("go") else 0.3)
        return seen

    return count


def environment():
    return lambda: dict(os.environ)
