"""A function trial's Ray actor. It runs none of the user's code, so it can be used again without leaks."""

import io
import os
import types
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from multiprocessing.connection import Client, Connection, Listener
from typing import Any

import cloudpickle
import ray
from ray import tune

from notebook_slurm.frameworks.ray.environment import FORK_SERVER
from notebook_slurm.frameworks.ray.private import Actor
from notebook_slurm.runtime import gpus

_seen_to_use_ray = False


class TrialFailed(Exception):
    """Its arguments are the cause in one line, and the traceback."""

    def __str__(self) -> str:
        return str(self.args[-1] or self.args[0])


@dataclass(frozen=True)
class Sweep:
    run_path: str
    driver: tuple[str, int, str]  # address, port and token
    cell_names: frozenset[str]
    uses_ray: bool


def _pack_config(config: dict[str, Any], cell_names: frozenset[str]) -> bytes:
    """Classes from cells go by name, so that the trial gets its own and not Ray's copies."""

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def persistent_id(self, value: Any) -> str | None:
            is_ours = isinstance(value, type | types.FunctionType) and value.__module__ == "__main__"
            return value.__qualname__ if is_ours and value.__qualname__ in cell_names else None

    Pickler(buffer := io.BytesIO()).dump(config)
    return buffer.getvalue()


def _run_in_task(run_path: str, address: str) -> None:
    from notebook_slurm.frameworks.ray import trial

    trial.run_connected_to_ray(run_path, Client(address))


@contextmanager
def _in_ray_task(sweep: Sweep) -> Iterator[Connection]:
    """A fresh Ray worker, which pays for its imports but can call Ray."""
    from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

    address = f"{os.environ[FORK_SERVER]}-{os.urandom(4).hex()}"
    beside_us = PlacementGroupSchedulingStrategy(ray.util.get_current_placement_group(), 0, True)
    with Listener(address) as listener:
        function = ray.remote(num_cpus=0, max_calls=1, max_retries=0, scheduling_strategy=beside_us)(_run_in_task)
        task = function.remote(sweep.run_path, address)
        try:
            with listener.accept() as connection:
                yield connection
        finally:
            ray.cancel(task, force=True)


def _converse(connection: Connection, order: dict[str, Any], actor: Actor, reported: list[int]) -> bool:
    """Returns False if the trial turned out to need Ray."""
    connection.send(order)
    to_drop = reported[0]  # when it is run again, what it has reported already
    while True:
        try:
            kind, *details = cloudpickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise TrialFailed("the trial's process died: a crash, or out of memory", "") from None
        if kind == "report":
            if (to_drop := to_drop - 1) < 0:
                tune.report(details[0], checkpoint=details[1])
                reported[0] += 1
            connection.send(None)
        elif kind == "iteration" and not reported[0]:
            actor.set_iteration(details[0])
        elif kind == "failed":
            raise TrialFailed(*details)
        elif kind in ("done", "needs ray"):
            return bool(kind == "done")


def relay(sweep: Sweep, actor: Actor) -> None:
    global _seen_to_use_ray
    order = {
        "config": _pack_config(actor.config, sweep.cell_names),
        "context": actor.context,
        "iteration": actor.iteration,
        "checkpoint": getattr(tune.get_checkpoint(), "path", None),
        "environment": {name: os.environ[name] for name in gpus.VISIBLE_DEVICES if name in os.environ},
        "driver": sweep.driver,
    }
    reported = [0]
    if not (sweep.uses_ray or _seen_to_use_ray):
        with Client(os.environ[FORK_SERVER]) as connection:
            if _converse(connection, order, actor, reported):
                return
    _seen_to_use_ray = True
    with _in_ray_task(sweep) as connection:
        _converse(connection, order, actor, reported)
