"""An interrupted run ends with the very weights that plain `trainer.fit` gives."""

import os
import random

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import notebook_slurm as ns
from tests.support.cluster import obstacle
from tests.support.fits import check_resumes
from tests.training import (
    Interrupt,
    Manual,
    Net,
    Noisy,
    Resumable,
    Stream,
    assert_same_weights,
    loaders,
    plain_ddp_fit,
    plain_fit,
    resumes,
    said,
    submit_fit,
)

EPOCHS = {"max_epochs": 4}
# In the first epoch, in a validation, and on an epoch's last batch.
PLACES = (("train", 0, 4), ("validation", 0, 1), ("train", 2, 11))
LATER = (("train", 1, 4), ("validation", 1, 1))
WORKERS = {"num_workers": 2}
PERSISTENT = {"num_workers": 2, "persistent_workers": True}


class DrawsAsItGoes:
    def __len__(self):
        return 12

    def __iter__(self):
        for _ in range(12):
            yield torch.randperm(96)[:8].tolist()


class Curriculum(Net):
    """Makes its data anew each epoch, freezes a layer half-way, and initialises weights in a hook."""

    def train_dataloader(self):
        return DataLoader(Noisy(noise=random.random()), batch_size=8, shuffle=True)

    def val_dataloader(self):
        return DataLoader(Noisy(32, noise=0), batch_size=8)

    def on_train_start(self):
        torch.nn.init.constant_(self.layers[0].bias, 0.1)

    def on_train_epoch_start(self):
        self.layers[0].requires_grad_(self.current_epoch < 1)
        self.trainer.train_dataloader.dataset.noise += 0.5


def persistent_loaders():
    return loaders(**PERSISTENT)[0], DataLoader(Noisy(32, noise=0), batch_size=8, **PERSISTENT)


def stream(kind=DataLoader, dataset=Stream, **arguments):
    return kind(dataset(), batch_size=8, **arguments), loaders()[1]


CASES = {
    "plain": (lambda: (Net(), loaders(), EPOCHS), PLACES),
    "accumulation, plateau and mid-epoch validation": (
        lambda: (Net("plateau"), loaders(), EPOCHS | {"accumulate_grad_batches": 2, "val_check_interval": 4}),
        (("train", 0, 0), ("validation", 0, 1), ("train", 2, 10)),
    ),
    "workers and an epoch scheduler": (lambda: (Net("epoch"), loaders(**WORKERS), EPOCHS), PLACES),
    "persistent workers": (lambda: (Net(), persistent_loaders(), EPOCHS), (*LATER, ("train", 2, 11))),
    "persistent workers and a batch limit": (
        lambda: (Net(), persistent_loaders(), EPOCHS | {"limit_train_batches": 7}),
        (("train", 1, 0), ("train", 1, 6)),
    ),
    "stream": (lambda: (Net(), stream(), EPOCHS), LATER),
    "stream with workers": (lambda: (Net(), stream(**WORKERS), EPOCHS), LATER),
    "stateful loader": (lambda: (Net(), loaders(StatefulDataLoader), EPOCHS), LATER),
    "stateful loader with workers": (lambda: (Net(), loaders(StatefulDataLoader, **WORKERS), EPOCHS), LATER),
    "stateful loader, persistent": (lambda: (Net(), loaders(StatefulDataLoader, **PERSISTENT), EPOCHS), LATER),
    "stateful stream": (lambda: (Net(), stream(StatefulDataLoader, Resumable), EPOCHS), LATER),
    "manual optimisation": (lambda: (Manual(), loaders(), EPOCHS), (("train", 1, 3),)),
    "own generator, last step in validation": (
        lambda: (Net(), loaders(generator=torch.Generator().manual_seed(5)), {"max_steps": 24}),
        LATER,
    ),
    "lazy sampler": (
        lambda: (Net(), (DataLoader(Noisy(), batch_sampler=DrawsAsItGoes(), **WORKERS), loaders()[1]), EPOCHS),
        (("train", 1, 4),),
    ),
    "two loaders": (
        lambda: (Net(), ({"long": loaders()[0], "short": loaders(size=24)[0]}, loaders()[1]), EPOCHS),
        (("train", 1, 7),),
    ),
    "hooks and reloaded data": (
        lambda: (Curriculum(), (), EPOCHS | {"reload_dataloaders_every_n_epochs": 2}),
        (("train", 1, 4), ("train", 2, 4)),
    ),
}
# These also run under the oldest Lightning that is supported.
BOTH_ENDS = (
    "plain",
    "accumulation, plateau and mid-epoch validation",
    "persistent workers",
    "stream",
    "stateful loader",
)


@pytest.fixture(scope="module")
def session(tmp_path_factory, request):
    if not obstacle():  # first, or the thread that watches the session would stay outside the cluster's network
        request.getfixturevalue("hosts")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(folder := tmp_path_factory.mktemp("session")))
        patch.chdir(folder)
        shared = ns.session(local=True, name="shared", preload="torchdata.stateful_dataloader")
    with shared:
        yield shared


@pytest.fixture
def interrupted(session):
    """Pauses and resumes in a session, where each attempt is a new process that need not import Lightning."""

    def fit(build, *places, rank=0, **options):
        del os.environ["PYTEST_CURRENT_TEST"]  # it looks like a secret that the session lacks
        session.use()
        run = submit_fit(build, Interrupt(*places, rank=rank, pauses=True), **options)
        while run.wait().state == "paused":
            run.resume()
        assert run.job_id == session.job_id
        return run

    return fit


def requeued(build, *places, rank=0, **options):
    return submit_fit(build, Interrupt(*places, rank=rank), **options)


@pytest.mark.parametrize(
    "case", [pytest.param(name, marks=[pytest.mark.both_ends] * (name in BOTH_ENDS)) for name in CASES]
)
def test_one_process(case, interrupted):
    build, places = CASES[case]
    run = (requeued if case == "plain" else interrupted)(build, *places)
    expected = plain_fit(build)
    assert_same_weights(run.result(), expected)
    check_resumes(run, len(places))


@pytest.mark.parametrize("ranks", [2, pytest.param(3, marks=pytest.mark.both_ends), 4])
def test_ddp(ranks, interrupted):
    def build():
        data = loaders(size=64 * ranks, num_workers=int(ranks == 2))
        return Net(width=700), data, {"max_epochs": 3, "accumulate_grad_batches": 1 + (ranks == 4)}

    places = [("train", 1, 2), ("validation", 1, 0)][: 1 + (ranks == 2)]
    run = interrupted(build, *places, rank=ranks - 1, ntasks=ranks)
    assert_same_weights(run.result(), plain_ddp_fit(build, ntasks=ranks).result())
    check_resumes(run, len(places))


def test_weight_averaging_is_not_saved_while_it_has_swapped_the_weights(interrupted):
    def build():
        return Net(), loaders(), EPOCHS | {"callbacks": [callbacks.WeightAveraging(use_buffers=False)]}

    run = interrupted(build, ("validation", 1, 1), ("train", 2, 3))
    expected = plain_fit(build)
    assert_same_weights(run.result(), expected)


def test_data_that_differs_on_resume_is_named(interrupted):
    class Unrepeatable(Noisy):
        def __getitem__(self, index):
            return self.x[index] + random.SystemRandom().random(), self.y[index]

    def build():
        return Net(), [DataLoader(Unrepeatable(), batch_size=8)], {"max_epochs": 1}

    run = interrupted(build, ("train", 0, 4))
    assert resumes(run) == ["resumed at step 5, not exactly: the next batch is not the one that would have come"]


def test_state_that_cannot_be_saved_is_named(interrupted):
    class Holds(Net):
        def on_train_batch_end(self, *_):
            self.lookahead = iter(range(3))

    run = interrupted(lambda: (Holds(), loaders(), {"max_epochs": 1}), ("train", 0, 4))
    assert said(run, "not exactly: Holds.lookahead changed in training and cannot be saved")


def test_a_sharded_strategy_saves_and_resumes_through_its_own_checkpoints(interrupted):
    from lightning.pytorch.strategies import ModelParallelStrategy

    class Sharded(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Dropout(0.2), torch.nn.Linear(16, 2))

        def configure_model(self):
            if self.device_mesh is not None:
                torch.distributed.fsdp.fully_shard(self.layers, mesh=self.device_mesh["data_parallel"])

        def training_step(self, batch):
            return torch.nn.functional.cross_entropy(self.layers(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.02)

    def build():
        strategy = ModelParallelStrategy(data_parallel_size=2, tensor_parallel_size=1)
        return Sharded(), loaders()[:1], {"max_epochs": 2, "strategy": strategy}

    run = interrupted(build, ("train", 1, 2), ntasks=2)
    expected = submit_fit(build, ntasks=2).result().state_dict()
    assert_same_weights(run.result(), expected)
    assert all(path.is_dir() for path in run.checkpoints)
    check_resumes(run, 1)
