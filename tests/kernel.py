"""A real ipykernel, driven as a notebook drives it."""

import re
from dataclasses import dataclass, field

from jupyter_client.manager import start_new_kernel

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
        return eval(self.run(f"print(repr({expression}))").printed.splitlines()[-1])

    def kill_and_restart(self):
        self.manager.restart_kernel(now=True)
        self.client.wait_for_ready(timeout=60)

    def close(self):
        self.client.stop_channels()
        self.manager.shutdown_kernel(now=True)
