"""The wheel, installed away from the checkout, on a PATH with no Node."""

import os
import sys

from playwright.sync_api import expect

from tests.support.cluster import sh
from tests.support.lab import TOKEN, chromium, new_page, python_without_the_package, server
from tests.support.system import CHECKOUT


def test_the_wheel_runs_work_and_brings_the_sidebar(tmp_path, monkeypatch):
    python = python_without_the_package(tmp_path / "environment")
    (programs := tmp_path / "bin").mkdir()
    (programs / "bash").symlink_to("/bin/bash")
    with chromium() as browser, monkeypatch.context() as patch:
        patch.setenv("PATH", str(programs))
        patch.delenv("PYTHONPATH", raising=False)
        sh(sys.executable, "-m", "pip", "-q", "wheel", "--no-deps", "--no-build-isolation", "--no-index", CHECKOUT)
        [wheel] = os.listdir()
        sh(python, "-m", "pip", "-q", "install", "--no-deps", "--no-index", "--ignore-installed", wheel)
        work = "import notebook_slurm as ns; print(ns.submit(lambda: ns.__file__, name='installed').result())"
        assert sh(python, "-c", work).startswith(str(tmp_path))
        with server(tmp_path, python=python) as (url, _):
            page = new_page(browser)
            page.goto(f"{url}/lab?token={TOKEN}")
            page.get_by_title("Slurm runs", exact=True).click()
            expect(page.locator("#nbslurm-sidebar .nbslurm-state")).to_have_text("completed")
