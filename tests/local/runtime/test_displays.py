"""What a job displays comes back to the notebook."""

import base64

import notebook_slurm as ns
from notebook_slurm.store.displays import Displays


def test_displays_and_figures_come_back():
    import pandas as pd
    from IPython.display import Markdown, display

    def work():
        import matplotlib.pyplot as plt

        display(pd.DataFrame({"a": [1]}), "only text")
        display(Markdown("before"), display_id=True).update(Markdown("after"))
        plt.plot([1, 2])
        plt.show()
        plt.plot([2, 1])

    run = ns.submit(work).wait()
    displays = Displays(run.tracker.folder)
    table, updated, shown, left_open = (displays.read(name)["data"] for name in displays.names())
    assert ("<table" in table["text/html"], updated["text/markdown"]) == (True, "after")
    assert base64.b64decode(shown["image/png"]).startswith(b"\x89PNG")
    assert left_open["image/png"] != shown["image/png"]
    assert "'only text'" in run.logs()
