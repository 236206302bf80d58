"""The Jupyter server extension behind the sidebar. It needs no kernel, imports no torch and unpickles nothing."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jupyter_server.serverapp import ServerApp


def _jupyter_server_extension_points() -> list[dict[str, str]]:
    return [{"module": __name__}]


def _load_jupyter_server_extension(server: "ServerApp") -> None:
    from notebook_slurm.ui.server import activity, routes

    activity.ignore_panels(server)
    server.web_app.add_handlers(".*$", routes.under(server.web_app.settings["base_url"]))  # type: ignore[no-untyped-call]
