"""The sidebar's HTTP routes. Each is authenticated, and authorised as the resource `nbslurm`."""

import asyncio
import functools
import json
from collections.abc import Callable
from typing import TYPE_CHECKING

from jupyter_server.auth.decorator import authorized
from jupyter_server.base.handlers import APIHandler
from jupyter_server.utils import url_path_join
from tornado import web

from notebook_slurm.errors import NotebookSlurmError

if TYPE_CHECKING:
    from notebook_slurm.ui.server.sidebar import Sidebar


@functools.cache
def _sidebar() -> "Sidebar":
    """Imported on the first request, so that a server whose user never opens it pays nothing."""
    from notebook_slurm.ui.server.sidebar import Sidebar

    return Sidebar()


class _Route(APIHandler):
    auth_resource = "nbslurm"

    def update_api_activity(self) -> None:
        """Count only a press of a button as activity, so that a server that only watches is culled."""
        if self.request.method == "POST":
            super().update_api_activity()

    async def answer(self, work: Callable[["Sidebar"], object]) -> None:
        """Reply with the work's result. It runs on a thread, so that a slow disk or Slurm holds up no kernel."""
        try:
            body = await asyncio.to_thread(lambda: work(_sidebar()))
        except (NotebookSlurmError, LookupError) as error:
            self.set_status(404 if isinstance(error, LookupError) else 400)
            body = {"message": str(error.args[0])}
        self.set_header("Cache-Control", "no-store")
        await self.finish(json.dumps(body))


class Appearance(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        await self.answer(lambda sidebar: sidebar.appearance())


class Runs(_Route):
    @web.authenticated
    @authorized
    async def get(self) -> None:
        words, kind = self.get_argument("filter", ""), self.get_argument("kind", "all")
        await self.answer(lambda sidebar: sidebar.runs(words, kind))


class OneRun(_Route):
    @web.authenticated
    @authorized
    async def get(self, key: str) -> None:
        title, drawn = self.get_argument("chart", "", strip=False), self.get_argument("drawn", "")
        await self.answer(lambda sidebar: sidebar.detail(key, title, drawn))


class Control(_Route):
    @web.authenticated
    @authorized(action="execute")  # type: ignore[untyped-decorator]
    async def post(self, key: str, action: str) -> None:
        signal = self.get_query_argument("signal", "USR1")
        await self.answer(lambda sidebar: sidebar.control(key, action, signal))


def under(base_url: str) -> list[tuple[str, type[APIHandler]]]:
    """Return each route's URL pattern below the server's base URL, with its handler."""
    paths = {"look": Appearance, "runs": Runs, "runs/([^/]+)": OneRun, "runs/([^/]+)/([^/]+)": Control}
    return [(url_path_join(base_url, "nbslurm", path), route) for path, route in paths.items()]
