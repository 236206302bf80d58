"""The magics, in a real kernel, with runs on Slurm."""

import os
from pathlib import Path

import pytest

import notebook_slurm as ns
from tests.support.cluster import until
from tests.support.kernel import LOAD, MODEL_CELL
from tests.training import resumes


def test_cell_defined_hyperparameters_survive_a_requeue_and_a_new_kernel(cluster, kernel):
    kernel.run(LOAD)
    kernel.run(MODEL_CELL)
    kernel.run("trainer = L.Trainer(max_epochs=30)")
    Path("brake").touch()
    output = kernel.run("%slurm_fit model --name first --time 1h  # a comment")
    assert "dm = Data() and trainer = Trainer(max_epochs=30)" in output.text
    assert len(output.widgets) == 1
    run = ns.attach("first")
    assert f"%slurm_attach {run.id}" in output.text
    until(lambda: run.step > 2)
    run.requeue()
    kernel.kill_and_restart()
    Path("brake").unlink()

    kernel.run(LOAD)
    kernel.run("Net = 'mine'; SCALE = 100")
    assert len(kernel.run(f"run = %slurm_attach {run.job_id}").widgets) == 1
    kernel.run("trained = run.result(); import torch")
    assert kernel.value("(Net, SCALE, 'Config' in globals())") == ("mine", 100, False)
    assert kernel.value("(trained.hparams.config.kind.name, trained.hparams.head(1))") == ("RELU", 2)
    assert kernel.value("float(trained.layers(torch.ones(1, 4) / 2))") == pytest.approx(2, abs=0.5)
    assert kernel.value("(run.attempt, len(run.metrics), len(run.plot().axes))") == (2, 600, 1)
    assert resumes(run)[0].startswith("resumed exactly")

    kernel.run(MODEL_CELL)
    kernel.run("again = Net.load_from_checkpoint(run.checkpoints[0], weights_only=False)")
    assert kernel.value("again.hparams.config == Config() and type(again.hparams.head) is Twice")


MISTAKES = {
    "%slurm_fit": "Name the model",
    "%slurm_fit modle": "modle is not defined. Did you mean model?",
    "%slurm_fit Net": "Net is a class",
    "%slurm_fit x": "must be a LightningModule, not Tensor",
    "%slurm_fit model x": "x is of type Tensor",
    "%slurm_fit model TensorDataset(x, y)": "wrap it in a loader",
    "%slurm_fit model dm dict(max_epoch=3)": "Did you mean max_epochs?",
    "%slurm_fit model dm early": "dict(max_epochs=10)",
    "%slurm_fit model dm": "several Trainers: early, late",
    "%slurm_fit model dm late --partiton main": "Did you mean --partition?",
    "%slurm_fit model dm late --part main": "Unknown option --part",
    "%slurm_fit model dm late gpus=2": "--gpus 2",
    "%slurm_fit model dm late --time soon": "--time takes a time such as",
    "%slurm_fit model dm late --time": "--time needs a value",
    "%slurm_fit model dm late --time $hours": "hours is not defined",
    "%slurm_fit model dm late --output x": "--output cannot be set",
    "%slurm_fit model dm late --name 'open": "not closed",
    "%slurm_fit model dm late -p nope": "invalid partition specified: nope",
    "%slurm_fit model dm late --mem 1T": "Partitions: main (2 nodes of 4 CPUs, 8000 MB, gpu:2",
    "%slurm_fit model dm late --gpus 3 --nodes 2": "does not divide",
    "%slurm_fit model dm dict(num_nodes=2) --nodes 1": "num_nodes=2, but the options ask for --nodes 1",
    "%slurm_fit model dm late --ckpt-path gone.ckpt": "no such file",
    "%slurm_fit model dm late --profile big": "Unknown profile big",
    "%slurm_attach nothing": "No run has the id, name or job id nothing",
    "%slurm_config acount=lab": "Did you mean --account?",
}


def test_mistakes_get_one_line_and_leave_nothing(cluster, kernel):
    kernel.run(MODEL_CELL + "\nearly = L.Trainer(); model.big = torch.zeros(500_000)")
    kernel.run(LOAD)
    kernel.run("late = L.Trainer(max_epochs=1); state = torch.get_rng_state()")
    for line, expected in MISTAKES.items():
        output = kernel.attempt(line)
        assert expected in output.error, line
        assert "\n" not in output.error + output.text, line
    assert os.listdir() == []
    assert cluster.jobs() == []
    assert kernel.value("torch.equal(state, torch.get_rng_state())")

    assert "--max-epochs" in kernel.run("%slurm_fit --help").text
    kernel.run("%slurm_config partition=debug time=5min\nn = 2")
    assert "partition = debug" in kernel.run("%slurm_config").text
    script = kernel.run("%slurm_fit model dm late --dry-run -N $n --gpus={n * 2} --comment 'a $b' --mem=2gb").text
    for option in ("partition=debug", "time=00:05:00", "nodes=2", "gpus-per-node=2", "comment='a $b'", "mem=2G"):
        assert f"#SBATCH --{option}\n" in script
    kernel.run("%slurm_config partition=")
    assert "1,000 epochs" in (script := kernel.run("%slurm_fit model dm {} --dry-run").text)
    assert "partition" not in script
    assert os.listdir() == []
