"""Callbacks and loggers record an interrupted fit as they do a plain one."""

import csv
import struct
from pathlib import Path

import pytest
import torch
from lightning.pytorch import callbacks, loggers

from tests.support.fits import check_resumes
from tests.training import Interrupt, Net, assert_same_weights, loaders, plain_fit, submit_fit


def rows(folder):
    [path] = Path(folder).rglob("metrics.csv")
    with path.open() as file:
        return [{name: value for name, value in row.items() if value} for row in csv.DictReader(file)]


def scalars(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    [version] = Path(folder, "tensorboard").iterdir()
    events = EventAccumulator(str(version)).Reload()
    names = ("train_loss_step", "train_loss_epoch", "train_accuracy", "val_loss")
    return {name: [(each.step, each.value) for each in events.Scalars(name)] for name in names}


def wandb_steps(files):
    """An offline run is a LevelDB log: 32 KB blocks of checksummed pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    for data in (file.read_bytes() for file in files):
        place, record = 7, b""
        while place + 7 <= len(data):
            length, kind = struct.unpack_from("<4xHB", data, place)
            record += data[place + 7 : (place := place + 7 + length)]
            place += left if (left := -place % 32768) < 7 else 0
            if kind in (1, 4):  # whole, or the last piece
                items, record = Record.FromString(record).history.item, b""
                logged = {item.key or item.nested_key[0]: item.value_json for item in items}
                if "train_loss_step" in logged:
                    yield int(logged["trainer/global_step"])


@pytest.mark.parametrize(
    "tracked_cluster", [pytest.param("cgroup", marks=pytest.mark.both_ends), "linuxproc"], indirect=True
)
def test_early_stopping_best_models_and_loggers_keep_one_history(tracked_cluster, monkeypatch):
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")

    def build(folder):
        logger = [loggers.CSVLogger(folder, "csv"), loggers.TensorBoardLogger(folder, "tensorboard")]
        if folder == "job":
            logger.append(loggers.WandbLogger(save_dir=".", offline=True))
        watchers = [
            callbacks.EarlyStopping("val_loss", min_delta=0.05, patience=3),
            callbacks.ModelCheckpoint(monitor="val_loss", save_top_k=2),
        ]
        arguments = {"max_epochs": 30, "logger": logger, "callbacks": watchers, "log_every_n_steps": 1}
        return Net(), loaders(), arguments | {"enable_checkpointing": True}

    run = submit_fit(lambda: build("job"), Interrupt(("train", 1, 5), ("validation", 1, 2), ("train", 3, 2)))
    expected = plain_fit(lambda: build("plain"))
    assert_same_weights(run.result(), expected)
    check_resumes(run, 3)
    assert rows("job") == rows("plain")
    assert int(rows("job")[-1]["epoch"]) < 29
    assert scalars("job") == scalars("plain")
    job, plain = (sorted(Path(folder).rglob("*.ckpt")) for folder in ("job", "plain"))
    assert [path.name for path in job] == [path.name for path in plain]

    [state] = [each for name, each in torch.load(plain[-1])["callbacks"].items() if "ModelCheckpoint" in name]
    assert_same_weights(run.load(checkpoint="best"), torch.load(state["best_model_path"])["state_dict"])

    files = sorted(Path("wandb").glob("offline-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    assert list(wandb_steps(files)) == list(range(run.step))

    ours = run.metrics.set_index("step")
    assert list(ours["train_loss_step"].dropna().index) == list(range(1, run.step + 1))
    for name in ("val_loss", "train_loss_epoch", "train_accuracy"):
        assert list(ours[name].dropna()) == [float(row[name]) for row in rows("plain") if name in row]
