"""The leader's end of the wires."""

import hmac
import selectors
import socket
from collections.abc import Iterator
from typing import Any

from notebook_slurm.runtime.wire import Message, Wire


class Hub:
    def __init__(self, listener: socket.socket, token: str) -> None:
        self._listener = listener
        self._token = token.encode()
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        self._names: dict[Wire, tuple[str, int]] = {}
        self.members: dict[str, dict[int, Wire]] = {"supervisor": {}, "worker": {}}

    def tell(self, role: str, type: str, ranks: list[int] | None = None, **fields: Any) -> None:
        for rank, wire in self.members[role].items():
            if ranks is None or rank in ranks:
                wire.send(type, **fields)

    def own_address_for(self, role: str, rank: int) -> str:
        """Return the address at which this member reached the hub."""
        return str(self.members[role][rank].socket.getsockname()[0])

    def listen(self, timeout: float) -> Iterator[tuple[str, int, Message]]:
        """Who said what, ending with "left" for a member whose connection closed."""
        for key, _ in self._selector.select(timeout):
            if key.data is None:
                connection, _ = self._listener.accept()
                self._selector.register(connection, selectors.EVENT_READ, Wire(connection))
            else:
                yield from self._read(key.data)

    def _read(self, wire: Wire) -> Iterator[tuple[str, int, Message]]:
        try:
            messages = wire.receive()
        except ValueError:
            messages, wire.open = [], False
        if wire not in self._names and not self._admit(wire, messages):
            messages, wire.open = [], False
        for message in messages:
            yield *self._names[wire], message
        if not wire.open:
            self._selector.unregister(wire.socket)
            wire.socket.close()
            if name := self._names.pop(wire, None):
                del self.members[name[0]][name[1]]
                yield *name, {"type": "left"}

    def _admit(self, wire: Wire, messages: list[Message]) -> bool:
        """Other users share the cluster's network; only who can read the run's folder has the token."""
        hello = messages[0] if messages and isinstance(messages[0], dict) else {}
        if not hmac.compare_digest(str(hello.get("token")).encode(errors="replace"), self._token):
            return False
        self._names[wire] = (hello["role"], hello["rank"])
        self.members[hello["role"]][hello["rank"]] = wire
        return True
