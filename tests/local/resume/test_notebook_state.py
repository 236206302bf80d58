"""The state that a notebook's code keeps is saved and restored."""

import notebook_slurm as ns
from tests.support.system import CHECKOUT
from tests.training import resumes

HABITS = """
import copy, types
import lightning as L, notebook_slurm as ns, torch
from torch.utils.data import DataLoader, TensorDataset, WeightedRandomSampler
from tests.training import Interrupt

seen = []

class Average(L.Callback):
    def on_fit_start(self, trainer, model):
        self.average = copy.deepcopy(model.head)
    def on_train_batch_end(self, trainer, model, *_):
        for ours, theirs in zip(self.average.parameters(), model.head.parameters()):
            ours.data.lerp_(theirs.data, 0.1)
    def on_train_end(self, trainer, model):
        model.head.load_state_dict(self.average.state_dict())

class Habits(L.LightningModule):
    def __init__(self, rate=1.0):
        super().__init__()
        self.save_hyperparameters()
        self.head, self.count, self.outputs = torch.nn.Linear(4, 1), 0, []
        self.config, self.mean, self.hidden = types.SimpleNamespace(heat=1.0), torch.zeros(()), []
        self.sampler = WeightedRandomSampler(torch.ones(40), 40)
    def train_dataloader(self):
        return DataLoader(TensorDataset(torch.randn(40, 4)), batch_size=4, sampler=self.sampler)
    def on_train_start(self):
        self.first = self.head.weight.detach().clone()
    def training_step(self, batch):
        if self.count == 3:
            self.hidden.append(copy.deepcopy(self.head))
        self.count += 1
        self.config.heat *= 0.99
        self.hparams.rate *= 0.99
        loss = (self.head(batch[0]) - 1).pow(2).mean() + (self.head.weight - self.first).pow(2).sum()
        self.outputs.append(loss.detach()), seen.append(1), self.mean.data.lerp_(loss.detach(), 0.1)
        scale = self.config.heat * self.hparams.rate * (1 + self.mean) / (self.count + len(seen) + sum(self.outputs))
        return loss * scale * (1 + sum(each.bias.item() for each in self.hidden))
    def on_train_epoch_end(self):
        self.sampler.weights[:20] *= 3
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)

torch.manual_seed(0)
model = Habits()
run = ns.fit(model, trainer={"max_epochs": 4, "callbacks": [Average(), Interrupt(("train", 1, 4), ("train", 2, 4))]})
torch.manual_seed(0)
L.Trainer(max_epochs=4, callbacks=Average(), accelerator="cpu", enable_progress_bar=False).fit(twin := Habits())
"""


def test_the_state_that_notebook_code_keeps_survives_a_requeue(kernel):
    kernel.run(f"import sys; sys.path.append({str(CHECKOUT)!r})")
    kernel.run(HABITS)
    assert kernel.value("all(map(torch.equal, run.result().parameters(), twin.parameters()))")
    assert resumes(ns.attach("habits")) == ["resumed exactly at step 15", "resumed exactly at step 25"]
