"""JSON lines between the leader and each task's supervisor and worker."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from notebook_slurm.store.history import Attempt

Message = dict[str, Any]


class Wire:
    def __init__(self, connection: socket.socket) -> None:
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.open = True
        self._unread = b""
        # Reentrant, because a signal handler may send while the code that it interrupted does.
        self._sending = threading.RLock()

    @classmethod
    def join(cls, attempt: Attempt, role: str, rank: int) -> "Wire":
        wire = cls(socket.create_connection((attempt.address, attempt.leader_port), timeout=60))
        wire.socket.settimeout(None)
        wire.send("hello", token=attempt.token, role=role, rank=rank, host=socket.gethostname())
        return wire

    def send(self, type: str, **fields: Any) -> None:
        """A peer that has gone shows up on the reading side, so errors are dropped here."""
        with self._sending, suppress(OSError):
            self.socket.sendall(json.dumps({"type": type, **fields}).encode() + b"\n")

    def receive(self) -> list[Message]:
        """Blocks until something arrives or the peer goes, which clears `open`."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        self.open = bool(data)
        *lines, self._unread = (self._unread + data).split(b"\n")
        return [json.loads(line) for line in lines]

    def __iter__(self) -> Iterator[Message]:
        while self.open:
            yield from self.receive()
