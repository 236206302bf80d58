"""Interrupts runs at random moments, for mixed causes, beside Lightning's own auto-requeue.

    python -m benchmarks.chaos [--runs 20] [--each 5] [--seed 0]

Both sides get the same plan, at the same time on a cluster each, and
Slurm's two-minute hold is lifted for both. Every second run is two-node DDP.
"""

import argparse
import multiprocessing
import os
import random
import subprocess
import time
from collections import Counter
from pathlib import Path

import lightning as L
import torch

import notebook_slurm as ns
from benchmarks.common import by_hand, on_cluster
from tests.support.cluster import sh, until
from tests.training import QUIET, Net, loaders, plain_ddp_fit, seeded, submit_fit

CAUSES = ("requeue", "pause", "time limit", "preemption", "scontrol requeue", "crash")
WEIGHTS = (3, 3, 3, 3, 3, 1)
HUNG_SECONDS = 60


class Witness(L.Callback):
    """Writes down each step that is made, and slows the run until its interruptions are over."""

    def __init__(self, folder):
        self.folder = folder

    def _dawdle(self):
        time.sleep(0.06 * (self.folder / "slow").exists())

    def on_train_batch_end(self, trainer, *_):
        if trainer.is_global_zero:
            with (self.folder / "steps").open("a") as file:
                file.write(f"{trainer.global_step}\n")
        self._dawdle()

    def on_validation_batch_end(self, *_):
        self._dawdle()


def build():
    return Net(), loaders(num_workers=1), {"max_epochs": 30}


class Ours:
    name = "ours"

    def __init__(self, folder, nodes):
        self.run = submit_fit(build, Witness(folder), nodes=nodes, partition="scavenger", checkpoint_every="1s")

    @property
    def job_id(self):
        return self.run.job_id

    def ask(self, cause):
        if cause == "time limit":
            sh("scancel", "--signal=USR2", self.job_id)
        elif cause == "requeue":
            self.run.requeue()
        else:
            self.run.pause()
            self.run.resume()

    def has_started(self):
        return self.run.state == "running" and not self.run.summary().reason

    def weights(self):
        try:
            return self.run.result(timeout=30).state_dict()
        except ns.RunFailed:
            return None


class AutoRequeue:
    name = "Lightning's auto-requeue"

    def __init__(self, folder, nodes):
        def fit():
            model, data, arguments = seeded(build)
            where = {"default_root_dir": folder, "num_nodes": nodes, "devices": 1}
            L.Trainer(**QUIET | arguments | where, callbacks=Witness(folder)).fit(model, *data)
            torch.save(model.state_dict(), folder / f"weights-{os.environ['SLURM_PROCID']}.pt")

        self.job_id, self.file = by_hand(fit, nodes, slurm_partition="scavenger").job_id, folder / "weights-0.pt"

    def ask(self, cause):
        sh("scancel", "--signal=USR1", self.job_id)

    def has_started(self):
        return len(sh("squeue", "-h", "--steps", "-j", self.job_id).splitlines()) > 1

    def weights(self):
        return torch.load(self.file) if self.file.exists() else None


class Gone(Exception):
    pass


class Trial:
    def __init__(self, cluster, side, nodes):
        self.cluster, self.folder = cluster, Path(f"trial-{os.urandom(4).hex()}").absolute()
        self.folder.mkdir()
        (self.folder / "steps").touch()
        (self.folder / "slow").touch()
        self.side = side(self.folder, nodes)
        self.causes = []  # each with the number of steps made when its successor started

    def steps(self):
        return list(map(int, (self.folder / "steps").read_text().split()))

    def job(self):
        listed = subprocess.run(
            ["squeue", "-h", "-j", self.side.job_id, "-O", "State,Reason,RestartCnt,NodeList"], capture_output=True
        )
        return listed.stdout.decode().split()

    def await_(self, condition):
        """Raises TimeoutError if it makes no step for a minute, and Gone if it has left the queue."""

        def check():
            job_id, job = self.side.job_id, self.job()
            if not job and job_id == self.side.job_id:
                raise Gone
            if job[:2] == ["PENDING", "BeginTime"]:
                time.sleep(1)  # Slurm fails a job that restarts within the second in which it was requeued
                subprocess.run(["scontrol", "update", f"JobId={job_id}", "StartTime=now"], capture_output=True)
            return job and condition(job)

        while True:
            made = len(self.steps())
            try:
                return until(check, HUNG_SECONDS, every=0.2)
            except TimeoutError:
                if len(self.steps()) == made:
                    raise

    def interrupt(self, cause, in_start_up, delay):
        made = len(self.steps())
        self.await_(lambda job: job[0] == "RUNNING" and self.side.has_started())
        if not in_start_up:
            self.await_(lambda _: len(self.steps()) > made)
        time.sleep(delay)
        job_id, (_, _, restarts, nodes) = self.side.job_id, self.await_(lambda job: job[0] == "RUNNING" and job)
        if cause == "preemption":
            self.cluster.preempt()
        elif cause == "scontrol requeue":
            sh("scontrol", "requeue", job_id)
        elif cause == "crash":
            node = nodes if "[" not in nodes else f"n{1 + int(delay * 1000) % 2}"
            self.cluster.crash(node)
            self.cluster.boot(node)
        else:
            self.side.ask(cause)
        self.causes.append([cause, None])
        self.await_(lambda job: (self.side.job_id, job[2]) != (job_id, restarts) and job[0] != "COMPLETING")
        self.causes[-1][1] = len(self.steps())

    def play(self, plan, expected):
        try:
            for interruption in plan:
                self.interrupt(*interruption)
            (self.folder / "slow").unlink()
            self.await_(lambda _: False)
        except Gone:
            if (weights := self.side.weights()) is None:
                return "failed"
            return "identical" if all(torch.equal(weights[name], expected[name]) for name in expected) else "different"
        except TimeoutError:
            return "hung"
        finally:
            self.cluster.clear()

    def losses(self):
        """Steps that were made again, by the cause that lost them."""
        steps, lost = self.steps(), Counter()
        for index in range(1, len(steps)):
            if again := steps[index - 1] + 1 - steps[index]:
                cause = next((cause for cause, made in self.causes if made is None or made >= index), "nothing")
                lost["steps lost in crashes" if cause == "crash" else "steps lost otherwise"] += again
        return lost


def plans(runs, each, seed):
    chance = random.Random(seed)
    return [
        [(chance.choices(CAUSES, WEIGHTS)[0], chance.random() < 0.1, chance.uniform(0, 2)) for _ in range(each)]
        for _ in range(runs)
    ]


def drill(cluster, side, planned):
    expected, tally = {}, Counter()
    for index, plan in enumerate(planned):
        nodes = 2 - index % 2
        if nodes not in expected:
            expected[nodes] = plain_ddp_fit(build, nodes=nodes).result()
        trial = Trial(cluster, side, nodes)
        outcome = trial.play(plan, expected[nodes])
        tally += Counter({outcome: 1, "interruptions": len(trial.causes)}) + trial.losses()
        print(f"  {side.name}, {nodes} nodes: {outcome}", dict(trial.losses()), [each for each, _ in trial.causes])
        if side is Ours and (outcome != "identical" or trial.losses()["steps lost otherwise"]):
            print(*trial.side.run.history, sep="\n")
    return tally


def drill_on_own_cluster(side, planned):
    with on_cluster() as cluster:
        print(f"{side.name}:", dict(drill(cluster, side, planned)), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in (("--runs", 20), ("--each", 5), ("--seed", 0)):
        parser.add_argument(name, type=int, default=default)
    planned = plans(**vars(parser.parse_args()))
    processes = [
        multiprocessing.Process(target=drill_on_own_cluster, args=(side, planned)) for side in (Ours, AutoRequeue)
    ]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
