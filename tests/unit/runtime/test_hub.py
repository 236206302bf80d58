"""What the job's port takes from a connection, before the token and after it."""

import errno
import socket
import threading
from contextlib import ExitStack

import pytest

from notebook_slurm.errors import UsageError
from notebook_slurm.lifecycle.messages import Hello, Left, Role, Share, ToLeader
from notebook_slurm.runtime import hub as hubs
from notebook_slurm.runtime import wire as wires
from tests.support.system import until

TOKEN = "0123456789abcdef" * 2
HELLO = Hello(Role.WORKER, 0, "here")


class Port:
    """A hub on this machine's loopback address, and the connections that a test makes to it."""

    def __init__(self, stack):
        self._stack = stack
        listener = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        self.address = listener.getsockname()
        self.hub = hubs.Hub(listener, TOKEN, ToLeader | Hello)
        self.heard = []

    def connect(self):
        return self._stack.enter_context(socket.create_connection(self.address))

    def join(self):
        wire = wires.connect(self.address, TOKEN, HELLO, ToLeader)
        self._stack.enter_context(wire.socket)
        self.listen_until(lambda: HELLO in self.heard)
        return wire

    def listen_until(self, condition):
        def has_come_true():
            self.heard += [message for _, message in self.hub.listen(0.01)]
            return condition()

        until(has_come_true, timeout=30, every=0)


@pytest.fixture
def port():
    with ExitStack() as stack:
        yield Port(stack)


def is_closed(connection):
    try:
        return connection.recv(1, socket.MSG_DONTWAIT) == b""
    except BlockingIOError:
        return False
    except ConnectionResetError:
        return True


@pytest.mark.parametrize(
    "greeting", [b"[" * 20_000 + b"\n", b"\xff" * 64, TOKEN[:-1].encode() + b"x\n", b"hi\n"], ids=len
)
def test_a_connection_without_the_token_is_closed_unheard(port, greeting):
    (stranger := port.connect()).sendall(greeting)
    port.listen_until(lambda: is_closed(stranger))
    port.join()
    assert port.heard == [HELLO]


def test_no_more_is_read_than_the_token_is_long(port):
    """A connection that is closed with bytes unread leaves an error on the other side, and otherwise none."""
    (stranger := port.connect()).sendall(b"x" * (len(TOKEN) + 1))
    port.listen_until(lambda: stranger.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) == errno.EPIPE)


def test_a_token_may_arrive_in_pieces(port):
    member = wires.Wire(port.connect(), ToLeader)
    for letter in TOKEN:
        member.socket.sendall(letter.encode())
        assert list(port.hub.listen(0.01)) == []
    member.send(HELLO)
    port.listen_until(lambda: port.heard == [HELLO])


def test_the_oldest_silent_connection_makes_room_for_a_member(port, monkeypatch):
    monkeypatch.setattr(hubs, "_MOST_STRANGERS", 3)
    silent = [port.connect() for _ in range(3)]
    port.join()
    assert list(map(is_closed, silent)) == [True, False, False]


def test_a_message_over_the_limit_is_refused_and_the_connection_stays(port):
    member = port.join()
    with pytest.raises(UsageError, match=r"Share message of 8,388,\d+ bytes cannot be sent.*limit is 8,388,608"):
        member.send(Share("key", "x" * wires.LARGEST_MESSAGE))
    member.send(Share("key", "small"))
    port.listen_until(lambda: Share("key", "small") in port.heard)


@pytest.mark.parametrize(
    ("written", "complaint"),
    [(b"[" * 20_000 + b"\n", "cannot be read"), (b"x" * (wires.LARGEST_MESSAGE + 1), "limit of 8,388,608 bytes")],
    ids=["nested", "long"],
)
def test_a_member_that_cannot_be_read_is_dropped_with_the_reason(port, capsys, written, complaint):
    writing = threading.Thread(target=port.join().socket.sendall, args=[written])
    writing.start()
    port.listen_until(lambda: Left() in port.heard)
    writing.join()
    assert complaint in capsys.readouterr().err.lower()
