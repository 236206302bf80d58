"""A function trial's Ray actor. It runs none of the user's code, so it can serve one trial after another."""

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
from notebook_slurm.frameworks.ray.messages import (
    CountFrom,
    Done,
    DriverAddress,
    Failed,
    FromTrial,
    NeedsRay,
    Report,
    Start,
)
from notebook_slurm.frameworks.ray.private import Actor
from notebook_slurm.runtime import gpus

_seen_to_use_ray = False  # once one trial has called Ray, this actor's later trials start in a Ray worker


class TrialFailed(Exception):
    """Tells Tune that a trial has failed. Its arguments are the cause in one line, and the traceback."""

    def __str__(self) -> str:
        return str(self.args[-1] or self.args[0])


@dataclass(frozen=True)
class Sweep:
    """What every actor needs to know about the sweep."""

    run_path: str
    driver: DriverAddress
    cell_names: frozenset[str]  # of the classes and functions that the notebook defines
    uses_ray: bool


def _pack_config(config: dict[str, Any], cell_names: frozenset[str]) -> bytes:
    """Pickle a config with the notebook's classes by name, so that the trial gets its own and not Ray's copies."""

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
    """Yield a connection to a fresh Ray worker, which pays for its imports but can call Ray."""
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


class _Conversation:
    """Passes a trial's reports on to Tune, each only once, even if the trial has to start a second time."""

    def __init__(self, actor: Actor, start: Start) -> None:
        self._actor, self._start = actor, start
        self._reports_passed_on = 0

    def run(self, connection: Connection) -> Done | NeedsRay:
        """Start the trial at the other end of the connection, and return how it ended."""
        connection.send(self._start)
        reports_received = 0
        while True:
            match message := self._receive(connection):
                case Report():
                    reports_received += 1
                    if reports_received > self._reports_passed_on:
                        tune.report(message.metrics, checkpoint=message.checkpoint)
                        self._reports_passed_on += 1
                    connection.send(None)  # the trial may go on
                case CountFrom():
                    if self._reports_passed_on == 0:
                        self._actor.set_iteration(message.iteration)
                case Failed():
                    raise TrialFailed(message.cause, message.traceback)
                case Done() | NeedsRay():
                    return message

    @staticmethod
    def _receive(connection: Connection) -> FromTrial:
        try:
            message: FromTrial = cloudpickle.loads(connection.recv_bytes())
        except (EOFError, ConnectionError):
            raise TrialFailed("the trial's process died: a crash, or out of memory", "") from None
        return message


def relay(sweep: Sweep, actor: Actor) -> None:
    """Run one trial in a fork or, if it calls Ray, in a Ray worker."""
    global _seen_to_use_ray
    start = Start(
        config=_pack_config(actor.config, sweep.cell_names),
        context=actor.context,
        iteration=actor.iteration,
        checkpoint=getattr(tune.get_checkpoint(), "path", None),
        environment={name: os.environ[name] for name in gpus.VISIBLE_DEVICES if name in os.environ},
        driver=sweep.driver,
    )
    conversation = _Conversation(actor, start)
    if not (sweep.uses_ray or _seen_to_use_ray):
        with Client(os.environ[FORK_SERVER]) as connection:
            if isinstance(conversation.run(connection), Done):
                return
    _seen_to_use_ray = True
    with _in_ray_task(sweep) as connection:
        conversation.run(connection)
