"""Locks that need no flock."""

import os
import subprocess
import sys
import threading
import time
from pathlib import Path

from notebook_slurm.store.files import locks

HOLD = """
import sys, time, pathlib
from notebook_slurm.store.files import locks
with locks.held(pathlib.Path(sys.argv[1])):
    print("held", flush=True)
    time.sleep(600)
"""


def test_a_killed_holder_is_replaced_at_once_and_by_one_waiter_at_a_time():
    path, inside, most = Path("lock").absolute(), [], []
    with subprocess.Popen([sys.executable, "-c", HOLD, path], stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert locks.is_held(path)

        def enter():
            with locks.held(path):
                inside.append(1), time.sleep(0.01), most.append(len(inside)), inside.pop()

        waiters = [threading.Thread(target=enter) for _ in range(8)]
        for waiter in waiters:
            waiter.start()
        holder.kill()
        for waiter in waiters:
            waiter.join(locks.ABANDONED_SECONDS / 2)
    assert most == [1] * 8
    assert os.listdir() == []


def test_another_hosts_lock_is_taken_over_only_once_its_heartbeat_stops(monkeypatch):
    monkeypatch.setattr(locks, "ABANDONED_SECONDS", 1)
    monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(locks, "_has_died", lambda content: False)
    path, taken, may_release = Path("lock").absolute(), threading.Event(), threading.Event()

    def take():
        with locks.held(path):
            taken.set(), may_release.wait(10)

    with locks.held(path):
        threading.Thread(target=take).start()
        assert not taken.wait(2)
        monkeypatch.setattr(locks, "HEARTBEAT_SECONDS", 600)
        assert taken.wait(10)
    assert locks.is_held(path)  # by the one that took it over
    may_release.set()
