"""A real ipykernel, driven as a notebook drives it."""

import json
import queue
import re
import shutil
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from jupyter_client import AsyncKernelClient
from jupyter_client.kernelspec import KernelSpecManager
from jupyter_client.manager import KernelManager, start_new_kernel

from tests.support.system import sh

LOAD = "%load_ext notebook_slurm"
MODEL_CELL = """
import os, signal, time
from dataclasses import dataclass
from enum import Enum
import lightning as L, torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

class Kind(Enum):
    RELU = 1

@dataclass
class Config:
    width: int = 8
    kind: Kind = Kind.RELU

class Twice(nn.Module):
    def forward(self, x):
        return x * SCALE

SCALE = 2

class Net(L.LightningModule):
    def __init__(self, config, head):
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(nn.Linear(4, config.width), nn.Tanh(), nn.Linear(config.width, 1), head)

    def training_step(self, batch):
        loss = (self.layers(batch[0]) - batch[1]).pow(2).mean()
        self.log("train_loss", loss)
        if os.path.exists("brake"):
            time.sleep(0.1)
        if os.path.exists("break"):
            raise ValueError("a bad batch")
        return loss

    def validation_step(self, batch):
        self.log("val_loss", (self.layers(batch[0]) - batch[1]).pow(2).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.002)

class Data(L.LightningDataModule):
    def train_dataloader(self):
        return DataLoader(TensorDataset(x, y), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(TensorDataset(x, y), batch_size=80)

torch.manual_seed(0)
x = torch.randn(160, 4)
y = x.sum(dim=1, keepdim=True)
model, dm = Net(Config(), Twice()), Data()
"""


@dataclass
class Output:
    text: str = ""
    printed: str = ""
    error: str = ""
    widgets: list = field(default_factory=list)


class Kernel:
    def __init__(self):
        self.manager, self.client = start_new_kernel()

    def attempt(self, cell):
        output = Output()

        def collect(message):
            content = message["content"]
            if message["msg_type"] == "stream":
                output.text += content["text"]
                output.printed += content["text"] * (content["name"] == "stdout")
            elif message["msg_type"] == "error":
                output.error = re.sub(r"\x1b\[[\d;]*m", "", "\n".join(content["traceback"]))
            elif message["msg_type"] in ("display_data", "execute_result"):
                if widget := content["data"].get("application/vnd.jupyter.widget-view+json"):
                    output.widgets.append(widget["model_id"])
                else:
                    output.text += content["data"]["text/plain"]

        self.client.execute_interactive(cell, output_hook=collect, timeout=200, stop_on_error=False)
        return output

    def run(self, cell):
        output = self.attempt(cell)
        assert not output.error, output.error
        return output

    def value(self, expression):
        return eval(self.run(f"print(repr(({expression})))").printed.splitlines()[-1])

    def kill_and_restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(timeout=60)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)


class KernelInJob(Kernel):
    """Its process is the one task of a Slurm job, whose id is `job_id`. A restart takes a new job."""

    def __init__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="kernel-"))
        job = ["srun", "--partition=main", "--job-name=kernel", "--ntasks=1", "--cpus-per-task=1", "--mem=2G"]
        # ipykernel would watch for its parent by an id that means nothing on the node.
        kernel = ["env", "-u", "JPY_PARENT_PID", sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
        spec = {"argv": job + kernel, "display_name": "In a job", "language": "python", "interrupt_mode": "message"}
        (self.folder / "in-job").mkdir()
        (self.folder / "in-job/kernel.json").write_text(json.dumps(spec))
        # All hosts reach a socket in a folder, so nobody needs to know beforehand which node the job gets.
        self.manager = KernelManager(
            kernel_name="in-job",
            kernel_spec_manager=KernelSpecManager(kernel_dirs=[str(self.folder)]),
            connection_file=str(self.folder / "connection.json"),
            transport="ipc",
            ip=str(self.folder / "socket"),
        )
        self.manager.start_kernel()
        self.client = self.manager.client()
        self.client.start_channels()
        self.client.wait_for_ready(timeout=120)
        self._note_job()

    def _note_job(self):
        self.job_id = self.value("__import__('os').environ['SLURM_JOB_ID']")

    def execute_notebook(self, path, **options):
        """Run a notebook file's cells here, and return it with its outputs. The options are NotebookClient's."""
        import nbclient
        import nbformat

        runner = nbclient.NotebookClient(nbformat.read(path, as_version=4), km=self.manager, **options)
        runner.kc = AsyncKernelClient(connection_file=self.manager.connection_file)
        runner.kc.load_connection_file()

        async def connect_and_execute():
            runner.kc.start_channels()
            try:
                await runner.kc.wait_for_ready(timeout=60)
                return await runner.async_execute()
            finally:
                runner.kc.stop_channels()

        try:
            return nbclient.util.run_sync(connect_and_execute)()
        finally:
            # Our own client has heard it all too, and would miss what comes next if its queue stayed full.
            with suppress(queue.Empty):
                while True:
                    self.client.get_iopub_msg(timeout=0.1)

    def _end_job(self):
        """Killing srun alone would leave the job running."""
        sh("scancel", "--quiet", "--signal=KILL", self.job_id)

    def kill_and_restart(self):
        self._end_job()
        self.manager.provisioner.process.wait()
        super().kill_and_restart()
        self._note_job()

    def close(self):
        self._end_job()
        super().close()
        shutil.rmtree(self.folder)
