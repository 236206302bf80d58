"""Writing small programs for a test, and running `nbslurm doctor`."""

from pathlib import Path

from notebook_slurm.ui.cli import main


def program(name, text):
    (path := Path(name).absolute()).write_text(f"#!/bin/bash\n{text}\n")
    path.chmod(0o755)
    return path


def examine(capsys, *words):
    status = main.main(["doctor", *map(str, words)])
    lines = capsys.readouterr().out.splitlines()
    return status, {line[6:20].strip(): f"{line[:5].strip()}: {line[21:]}" for line in reversed(lines)}, lines
