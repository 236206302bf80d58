"""What `%%slurm` sends to the job and brings back."""

from pathlib import Path

import notebook_slurm as ns
from notebook_slurm.store.displays import Displays

CELL = """%%slurm --out total,Made made
import matplotlib.pyplot as plt
lock = None
class Made:
    def size(self): return len(values)
total, made = sum(values) * scale(), Made()
!echo from the shell $name
%time total += 1
plt.plot(values)
Config(total)
"""
MISTAKES = {
    "%%slurm --out totl\ntotal = 1": "Did you mean total?",
    "%%slurm --out\nx = 1": "--out needs",
    "%%slurm model\nx = 1": "leave out model",
    "%%slurm --run 3x\nx = 1": "names of variables",
    "%%slurm\nx = 1\ny = (": "Line 3 of the cell",
    "%%slurm\nprint(lock)": "lock cannot be sent",
    "%%slurm --max-epochs 1\nx = 1": "of a Lightning fit only",
    "%%slurm --check --mem 2 GB --session false\nif values: total = 1\ntotl": "name 'totl' is not defined",
    "%slurm_session start --preload numpy,helper": "helper is your own code",
    "%slurm_session strat": "Did you mean start?",
}


def test_a_cell_reads_the_notebook_and_brings_back_what_is_asked(kernel):
    kernel.run("%load_ext notebook_slurm")
    kernel.run(
        "import dataclasses, threading\nlock, values, name, total = threading.Lock(), [1, 2, 3], 'here', None\n"
        "@dataclasses.dataclass\nclass Config: total: int\ndef scale(): return len(name)"
    )
    Path("helper.py").touch()
    for cell, expected in MISTAKES.items():
        assert expected in kernel.attempt(cell).error, cell
    assert not Path("slurm_runs").exists()
    assert kernel.run(CELL).text.endswith("Config(total=25)")
    assert kernel.value("(total, made.size(), type(made) is Made, lock is not None, 'plt' in dir())") == (
        25,
        3,
        True,
        True,
        False,
    )
    run = ns.attach("cell")
    assert "from the shell here" in run.logs()
    assert len(Displays(run.tracker.folder).names()) == 1

    kernel.run("%%slurm --out kept,lost --run handle\nkept, lost = total, threading.Lock()\nkept")
    assert kernel.value("(handle.wait().state, 'kept' in dir())") == ("completed", False)
    assert "lost did not come back: it cannot be pickled" in kernel.attempt("handle.result()").error
    assert kernel.value("kept") == 25
    count = kernel.value("len(In)")
    error = kernel.attempt("%%slurm --wait\nx = 1\n\nx / 0").error
    assert f'File "Cell In[{count}]", line 4, in <module>\n    x / 0' in error
