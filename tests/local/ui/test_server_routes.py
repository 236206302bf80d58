"""The routes of the server behind the sidebar."""

import os
import pickle
import urllib.parse
from pathlib import Path

from tests.support.folders import released_copy
from tests.support.lab import TOKEN, ask, server

AUTHORIZER = """
import os
from jupyter_server.auth import Authorizer

class ByFile(Authorizer):
    def is_authorized(self, handler, user, action, resource):
        return not os.path.exists(f"deny {action} {resource}")

c.ServerApp.authorizer_class = ByFile
"""


class Trap:
    def __reduce__(self):
        return os.mkdir, (os.path.abspath("unpickled"),)


def test_every_route_is_guarded_and_reaches_only_the_users_runs(tmp_path):
    folder = released_copy()
    for path in (folder / "payload.pkl", *folder.glob("checkpoints/*")):
        path.write_bytes(pickle.dumps(Trap()))
    outside = released_copy("../outside/secret-0002").resolve()
    (config := tmp_path / "config.py").write_text(AUTHORIZER)
    reads, control = ["nbslurm/look", "nbslurm/runs", "nbslurm/runs/net-0001"], "nbslurm/runs/net-0001/resume"
    with server(tmp_path, f"--config={config}") as (url, _):

        def statuses(token=TOKEN):
            return [ask(url, path, token=token)[0] for path in reads] + [ask(url, control, "POST", token)[0]]

        idle_since = ask(url, "api/status")[1]["last_activity"]
        assert "<svg" in [ask(url, path) for path in reads][-1][1]["chart"]["html"]
        assert ask(url, "api/status")[1]["last_activity"] == idle_since
        assert statuses() == [200, 200, 200, 400]
        assert "the run is completed" in ask(url, control, "POST")[1]
        assert ask(url, control)[0] == 405
        assert ask(url, "nbslurm/runs/net-0001/load", "POST")[0] == 400
        assert statuses(token="wrong") == [403] * 4
        Path("deny execute nbslurm").touch()
        assert statuses() == [200, 200, 200, 403]
        for key in (str(outside), str(outside).replace("/", ":"), "../outside/secret-0002", "secret-0002", "net"):
            assert ask(url, f"nbslurm/runs/{urllib.parse.quote(key, safe='')}")[0] == 404
        Path("deny read nbslurm").touch()
        assert statuses() == [403] * 4
    assert not Path("unpickled").exists()
