"""How often the leader requeues a run, and whom it listens to."""

import json
import socket

from tests.support.fits import simple, training
from tests.training import Brake, submit_fit


def test_the_leader_ignores_whoever_lacks_the_token():
    brake = Brake()
    run = training(submit_fit(simple, brake))
    attempt = run.tracker.history.attempts[-1]
    hello = {"type": "hello", "token": "wrong", "role": "supervisor", "rank": 0, "host": "x"}
    for greeting in (
        b"GET / HTTP/1.0\n",
        b"[]\n",
        json.dumps(hello).encode() + b'\n{"type":"signalled","name":"TERM"}\n',
    ):
        with socket.create_connection((attempt.address, attempt.leader_port)) as stranger:
            stranger.sendall(greeting)
            assert stranger.recv(1) == b""
    brake.release()
    assert (run.wait().state, run.attempt) == ("completed", 1)
