"""The magics, in a real kernel, with local runs."""

from pathlib import Path

import notebook_slurm as ns
from tests.support.cluster import until
from tests.support.kernel import LOAD, MODEL_CELL


def test_loading_imports_nothing_heavy(kernel):
    kernel.run(LOAD)
    kernel.run("import sys")
    assert kernel.value("sys.modules.keys() & {'torch', 'ray', 'lightning', 'numpy', 'pandas', 'submitit'}") == set()


def test_result_trains_the_notebooks_model_and_leaves_the_rest_alone(kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run("import copy, notebook_slurm as ns; twin = copy.deepcopy(model); step = Net.training_step")
    kernel.run("torch.manual_seed(7)\nrun = %slurm_fit model, dm {'max_epochs': 9} --max-epochs 2")
    kernel.run("torch.manual_seed(7); L.Trainer(max_epochs=2).fit(twin, dm)")
    kernel.run("SCALE = 5\ndef configs(): return [Config(3), Kind.RELU, SCALE]\nother = ns.submit(configs)\nSCALE = 6")
    assert kernel.value("run.result() is model")
    assert kernel.value("all(map(torch.equal, model.parameters(), twin.parameters()))")
    assert kernel.value("other.result() == [Config(3), Kind.RELU, 5]")
    assert kernel.value("(Net.training_step is step, Twice()(1), SCALE)") == (True, 6, 6)

    kernel.run("with torch.no_grad(): model.layers[0].bias.zero_()")
    assert "run.load()" in kernel.run("copied = run.result()").text
    assert kernel.value("(bool(model.layers[0].bias.any()), bool(copied.layers[0].bias.any()))") == (False, True)
    assert kernel.value("bool(run.load().layers[0].bias.any()) and run.result() is model")


def test_a_failure_shows_the_cells_line(kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL + "\nos.environ['HF_TOKEN'] = 'typed-in-a-cell'")
    Path("break").touch()
    error = kernel.attempt("%slurm_fit model --max-epochs 1 --wait").error
    assert error.splitlines()[0].endswith("failed: ValueError: a bad batch")
    assert 'File "Cell In[2]"' in error
    assert 'raise ValueError("a bad batch")' in error
    assert not [path for path in Path("slurm_runs").rglob("*") if path.is_file() and b"typed-in" in path.read_bytes()]


def test_a_local_run_outlives_an_interrupt_and_a_restart(kernel):
    kernel.run(LOAD)
    kernel.run("import os, time, notebook_slurm as ns")
    kernel.run("def wait():\n    print('begun')\n    while not os.path.exists('go'): time.sleep(0.05)\n    return 42")
    kernel.run("run = ns.submit(wait)")
    run = ns.attach("wait")
    until(lambda: "begun" in run.logs())
    kernel.client.execute("open('waiting', 'w').close(); run.wait()", stop_on_error=False)
    until(Path("waiting").exists)
    kernel.manager.interrupt_kernel()
    assert kernel.value("run.state") == "running"
    kernel.manager.restart_kernel()
    Path("go").touch()
    assert run.result() == 42
