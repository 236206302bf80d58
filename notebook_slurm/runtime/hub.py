"""The listening end of the wires.

Other users share the cluster's network, and only someone who can read the run's folder has its token. From a new
connection the hub reads as many bytes as the token has, and compares them. Until they match it parses nothing.
"""

import hmac
import selectors
import socket
import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Generic

import msgspec

from notebook_slurm.lifecycle.messages import Left
from notebook_slurm.runtime.wire import Incoming, Wire

_MOST_STRANGERS = 256  # connections that have not sent a whole token yet; past this the oldest is closed


class Hub(Generic[Incoming]):
    def __init__(self, listener: socket.socket, token: str, incoming: Any) -> None:
        """`incoming` is the union of the messages that members may send. Each begins with the one that names it."""
        listener.setblocking(False)
        self._listener = listener
        self._token = token.encode()
        self._incoming = incoming
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._strangers: dict[socket.socket, bytes] = {}
        self.members: dict[Wire[Incoming], Incoming] = {}  # each with its first message

    def listen(self, timeout: float) -> Iterator[tuple[Incoming, Incoming | Left]]:
        """Yield what members have said, each time with the member's first message. A member's last is `Left`."""
        for key, _ in self._selector.select(timeout):
            if key.fileobj is self._listener:
                self._accept()
            elif key.data is not None:
                yield from self._read(key.data)
            elif isinstance(key.fileobj, socket.socket) and key.fileobj in self._strangers:
                self._read_token(key.fileobj)

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):  # it has hung up already
            return
        if len(self._strangers) >= _MOST_STRANGERS:
            self._close(next(iter(self._strangers)))
        self._strangers[connection] = b""
        self._selector.register(connection, selectors.EVENT_READ)

    def _close(self, connection: socket.socket) -> None:
        self._strangers.pop(connection, None)
        self._selector.unregister(connection)
        with suppress(OSError):  # the other side has hung up already
            connection.shutdown(socket.SHUT_WR)  # so that it reads an ordinary end, though its bytes stay unread
        connection.close()

    def _read_token(self, connection: socket.socket) -> None:
        try:
            more = connection.recv(len(self._token) - len(self._strangers[connection]), socket.MSG_DONTWAIT)
        except OSError:
            more = b""
        received = self._strangers[connection] = self._strangers[connection] + more
        # No token holds a line break, so a client of another protocol is not left waiting for an answer.
        if more and len(received) < len(self._token) and b"\n" not in more:
            return
        if hmac.compare_digest(received, self._token):
            del self._strangers[connection]
            self._selector.modify(connection, selectors.EVENT_READ, Wire(connection, self._incoming))
        else:
            self._close(connection)

    def _read(self, wire: Wire[Incoming]) -> Iterator[tuple[Incoming, Incoming | Left]]:
        try:
            messages = wire.receive()
        except (ValueError, RecursionError, msgspec.ValidationError) as error:
            # The work may have written to a descriptor that is not its own.
            print(f"[nbslurm] a connection within the job was closed, as it cannot be read: {error}", file=sys.stderr)
            messages, wire.is_open = [], False
        for message in messages:
            yield self.members.setdefault(wire, message), message
        if not wire.is_open:
            self._close(wire.socket)
            if wire in self.members:
                yield self.members.pop(wire), Left()
