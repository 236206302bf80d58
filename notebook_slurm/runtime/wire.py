"""A connection that carries typed messages as lines of JSON. The side that connects first sends the attempt's token."""

import json
import socket
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import msgspec

from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.events import Attempt
from notebook_slurm.lifecycle.messages import Hello, Message, Role

LARGEST_MESSAGE = 8 << 20  # in bytes
Incoming = TypeVar("Incoming")


class Wire(Generic[Incoming]):
    def __init__(self, connection: socket.socket, incoming: Any) -> None:
        """`incoming` is the union of the messages that the other side may send."""
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.socket = connection
        self.is_open = True
        self._incoming = incoming
        self._unread = b""
        # It is reentrant because a signal handler may send while the code that it interrupted does.
        self._sending = threading.RLock()

    def send(self, message: Message) -> None:
        line = json.dumps(msgspec.to_builtins(message)).encode() + b"\n"
        if len(line) > LARGEST_MESSAGE:
            raise UsageError(
                f"A {type(message).__name__} message of {len(line):,} bytes cannot be sent within the job."
                f" The limit is {LARGEST_MESSAGE:,}."
            )
        with self._sending, suppress(OSError):  # a peer that has gone shows up on the reading side
            self.socket.sendall(line)

    def receive(self) -> list[Incoming]:
        """Wait until something arrives or the peer goes, which clears `is_open`."""
        try:
            data = self.socket.recv(1 << 16)
        except OSError:
            data = b""
        *lines, self._unread = (self._unread + data).split(b"\n")
        self.is_open = bool(data)
        if len(self._unread) > LARGEST_MESSAGE:
            raise ValueError(f"a message is longer than the limit of {LARGEST_MESSAGE:,} bytes")
        return [msgspec.convert(json.loads(line), self._incoming) for line in lines]

    def __iter__(self) -> Iterator[Incoming]:
        while self.is_open:
            yield from self.receive()


def connect(address: tuple[str, int], token: str, hello: Message, incoming: Any) -> Wire[Any]:
    connection = socket.create_connection(address, timeout=60)
    connection.settimeout(None)
    wire: Wire[Any] = Wire(connection, incoming)
    connection.sendall(token.encode())
    wire.send(hello)
    return wire


def connect_to_leader(attempt: Attempt, role: Role, rank: int, incoming: Any) -> Wire[Any]:
    hello = Hello(role, rank, socket.gethostname())
    return connect((attempt.address, attempt.leader_port), attempt.token, hello, incoming)
