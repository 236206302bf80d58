"""Keeps a panel's updates from counting as activity, so that a server that only watches runs is culled.

jupyter_server takes every widget message from a kernel for activity. `untracked_message_types` cannot change that:
it came in 2.15, and a message still counts if its parent does, which for a panel is the cell that showed it.
"""

import json
from collections.abc import Callable
from typing import Any

_Receiver = Callable[[list[bytes]], None]
# The last is for the line beside a panel, which changes with the state of its run.
_UPDATES = {"comm_open", "comm_msg", "comm_close", "update_display_data"}


def _is_unprompted_update(kernel: Any, frames: list[bytes]) -> bool:
    """Return whether a message only updates a widget of an idle kernel.

    A click or a cell makes the kernel busy, and so still counts as activity.
    """
    if kernel.execution_state == "busy":
        return False
    _, (_signature, header, *_) = kernel.session.feed_identities(frames)
    return json.loads(header)["msg_type"] in _UPDATES


class _FilteredStream:
    """Filters the stream on which the server listens for activity. Browsers have streams of their own."""

    def __init__(self, kernel: Any, stream: Any) -> None:
        self._kernel, self._stream = kernel, stream

    def on_recv(self, record_activity: _Receiver) -> None:
        def receive(frames: list[bytes]) -> None:
            if not _is_unprompted_update(self._kernel, frames):
                record_activity(frames)

        self._stream.on_recv(receive)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def ignore_panels(serverapp: Any) -> None:
    """Stop counting panels' updates as activity, in the kernels that start from now on."""
    kernels = serverapp.kernel_manager
    if not (start_watching := getattr(kernels, "start_watching_activity", None)):
        return

    def start_watching_filtered(kernel_id: str) -> None:
        kernel = kernels.get_kernel(kernel_id)
        connect = kernel.connect_iopub
        kernel.connect_iopub = lambda *args, **kwargs: _FilteredStream(kernel, connect(*args, **kwargs))
        try:
            start_watching(kernel_id)
        finally:
            kernel.connect_iopub = connect

    kernels.start_watching_activity = start_watching_filtered
