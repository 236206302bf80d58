"""The code that touches a GPU, run without one.

Three stand-ins serve: storages that say they are on `cuda:N`, torch's `meta` device as a GPU to move them to, and a
small library that answers as CUDA's driver does. tests/local/test_gpu.py has the tests for a real one.
"""

import io
import os
import pickle
import signal
import subprocess
import sys
import types
from pathlib import Path

import lightning as L
import pytest
import torch
from torch import nn

import notebook_slurm as ns
from notebook_slurm import job
from notebook_slurm.backends.slurm import commands
from notebook_slurm.payload import packing, results
from notebook_slurm.payload.data import devices
from notebook_slurm.payload.data.files import DataFiles
from notebook_slurm.payload.loading.unpickling import Unpickler
from notebook_slurm.resume import gpus, verify
from notebook_slurm.runtime.leader import metering
from notebook_slurm.store import metrics
from notebook_slurm.store.folder import RunFolder, Spec
from notebook_slurm.workloads import steps
from tests.conftest import require
from tests.support.cluster import IS_SECOND_SITE, until
from tests.training import (
    QUIET,
    Interrupt,
    Manual,
    Net,
    assert_same_weights,
    loaders,
    plain_ddp_fit,
    resumes,
    said,
    submit_fit,
)

META = torch.device("meta", 0)
DRIVER = """
static int started;
int cuInit(unsigned flags) { started = 1; return 0; }
int cuDeviceGetCount(int *count) { *count = 1; return started ? 0 : 3; }
"""


@pytest.fixture
def on_gpu(monkeypatch):
    """Return a function that marks a tensor's storage as being on a GPU."""
    marked, real = {}, torch.serialization.location_tag
    monkeypatch.setattr(torch.serialization, "location_tag", lambda each: marked.get(each.data_ptr()) or real(each))

    def mark(tensor, index=0):
        marked[tensor.untyped_storage().data_ptr()] = f"cuda:{index}"
        return tensor

    return mark


def shipped(work, placement):
    (folder := RunFolder(Path("run").absolute())).create()
    folder.write_spec(Spec("run", "function", "/", "python", versions={"Python": sys.version.split()[0]}))
    packing.dump(work, folder, DataFiles(folder.data))
    return packing.load(folder, {}, placement).work


def test_a_resume_puts_what_was_on_a_gpu_on_this_ranks_and_leaves_the_rest(on_gpu):
    frozen = verify.freeze({"was on a GPU": on_gpu(torch.ones(3), index=5), "was not": torch.ones(3)})
    assert {name: each.device.type for name, each in verify.thaw(frozen, META).items()} == {
        "was on a GPU": "meta",
        "was not": "cpu",
    }
    for device in (gpus.CPU, torch.device("cpu", 0)):  # the second is copied to as a GPU is, and keeps the values
        assert verify.thaw(frozen, device)["was on a GPU"].tolist() == [1, 1, 1]


def test_the_kernels_gpu_tensors_are_placed_once_each_and_keep_their_views(on_gpu):
    whole, asked = on_gpu(torch.arange(6.0), index=1), []
    loaded = shipped([whole, whole[2:], torch.ones(2)], lambda storage, where: asked.append(where) or storage)
    loaded[0][2] = -1
    assert (asked, loaded[1].tolist()) == (["cuda:1"], [-1, 3, 4, 5])


def test_a_gpu_tensor_that_an_earlier_release_pickled_is_placed_too(on_gpu):
    pickled = pickle.dumps(on_gpu(torch.arange(3.0), index=2))
    assert Unpickler(io.BytesIO(pickled)).load().tolist() == [0, 1, 2]
    assert Unpickler(io.BytesIO(pickled), placement=lambda each, _: devices.copy_to(each, META)).load().is_meta


@pytest.mark.parametrize(
    ("count", "tasks", "rank", "saved", "expected"),
    [(4, 4, 3, 0, 3), (4, 4, 1, 2, 1), (4, 1, 0, 2, 2), (4, 2, 1, 1, 3), (1, 1, 0, 7, 0), (1, 2, 1, 0, 0)],
)
def test_each_rank_gets_the_kernels_tensors_on_its_own_gpu(count, tasks, rank, saved, expected, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(tasks))
    monkeypatch.setenv("LOCAL_RANK", str(rank))
    assert devices.own_device(f"cuda:{saved}") == torch.device("cuda", expected)


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint32, torch.float8_e4m3fn, torch.bfloat16, torch.complex64])
def test_every_dtype_travels_to_the_job_and_back(dtype, on_gpu):
    sent = {"small": torch.arange(4.0).to(dtype), "large": on_gpu(torch.ones(2_000_000).to(dtype))}
    results.dump(shipped(sent, devices.on_cpu), Path("result").absolute(), [])
    for name, back in results.load(Path("result"), list, None).items():
        assert (back.dtype, back.device) == (dtype, gpus.CPU)
        assert torch.equal(back.view(torch.uint8), sent[name].view(torch.uint8))


def test_a_loop_saves_the_generator_of_its_objects_device(monkeypatch):
    state = {"now": torch.tensor([1], dtype=torch.uint8)}
    backend = types.SimpleNamespace(
        get_rng_state=lambda device: state["now"], set_rng_state=lambda saved, device: state.update(now=saved)
    )
    monkeypatch.setattr(torch, "meta", backend, raising=False)
    monkeypatch.setattr(gpus, "is_gpu", lambda device: device.type == "meta")
    objects = steps._Objects({"model": nn.Linear(2, 2, device="meta")})
    saved = objects.capture()
    state["now"] = torch.tensor([2], dtype=torch.uint8)
    objects.restore(saved)
    assert state["now"].tolist() == [1]


def test_a_loop_saves_a_model_that_is_partly_offloaded():
    objects = steps._Objects({"model": nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta"))})
    assert objects.devices() == [gpus.CPU]
    assert objects.restore(verify.thaw(verify.freeze(objects.capture()), gpus.CPU)) == []


def test_a_distributed_tensor_is_read_at_once_by_the_rank_that_logs_it(monkeypatch):
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.tensor import DTensor

    monkeypatch.setattr(metrics.tensors, "_is_on_a_gpu", lambda value: isinstance(value, torch.Tensor))
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        norm = DTensor.from_local(torch.tensor(2.0), DeviceMesh("cpu", [0]))
        assert type(metrics.frozen_number(norm)) is float
        assert metrics.tensors.as_floats([torch.tensor(1.0), norm]) == [1, 2]
    finally:
        torch.distributed.destroy_process_group()


class OnAGpu(torch.Tensor):
    """Counts the calls that would wait for the GPU."""

    is_cpu = False
    waits = 0

    @classmethod
    def __torch_function__(cls, function, kinds, args=(), kwargs=None):
        cls.waits += function.__name__ in ("__float__", "item", "tolist", "cpu")
        return super().__torch_function__(function, kinds, args, kwargs)


def test_logging_never_waits_for_the_gpu_and_a_flush_waits_once(monkeypatch):
    monkeypatch.setattr(metrics.writer, "FLUSH_SECONDS", 3600)
    monkeypatch.setattr(OnAGpu, "waits", 0)
    writer, total = metrics.MetricsWriter(Path("metrics").absolute()), torch.zeros(1).as_subclass(OnAGpu)
    monkeypatch.setattr(job.link, "current", types.SimpleNamespace(rank=0, counts_steps=False, step=0, metrics=writer))
    for _ in range(50):
        job.log(total=total.add_(1), plain=0.5)
    assert OnAGpu.waits == 0
    writer.flush()
    assert OnAGpu.waits == 1
    (reader := metrics.Metrics(Path("metrics"), metrics.Series)).refresh()
    assert list(reader.series["total"].values) == list(range(1, 51))


@pytest.mark.parametrize(("layers", "dropout", "is_doubted"), [(2, 0.1, True), (2, 0, False)])
def test_cudnns_dropout_is_never_called_exact(layers, dropout, is_doubted, monkeypatch):
    monkeypatch.setattr(gpus, "holding", lambda objects: [torch.device("cuda", 0)])
    monkeypatch.setattr(gpus.torch_private, "has_generated_kernels", lambda: False)
    said = verify.verdict(7, [], gpus.doubts([nn.Sequential(nn.LSTM(2, 2, layers, dropout=dropout))]))
    assert said.startswith("resumed at step 7, perhaps not exactly: cuDNN" if is_doubted else "resumed exactly")


@pytest.mark.slow
def test_generated_kernels_are_never_called_exact():
    def loop():
        from notebook_slurm.runtime.worker import link

        # As inductor counts a graph that it has compiled, which takes a C++ compiler and half a minute.
        torch._dynamo.utils.counters["inductor"]["fxgraph_cache_miss"] += 1
        for step in job.steps(2):
            if step == 0:
                os.kill(os.getpid(), signal.SIGUSR2)
                until(lambda: link.current._gates._orders)

    assert resumes(ns.submit(loop).wait()) == [
        "resumed at step 1, perhaps not exactly: torch.compile may choose other kernels than it had before"
    ]


@pytest.mark.slow
def test_what_the_ranks_have_in_common_is_saved_once():
    class Wide(Manual):
        def __init__(self):
            super().__init__()
            self.layers[0] = nn.Sequential(nn.Linear(8, 20_000), nn.Linear(20_000, 16))

    def build():
        return Wide(), loaders(), {"max_epochs": 1}

    run = submit_fit(build, Interrupt(("train", 0, 0)), ntasks=3)
    assert_same_weights(run.result(), plain_ddp_fit(build, ntasks=3).result())
    saved = torch.load(run.checkpoints[0])
    gradients = sum(each.nbytes for each in saved["state_dict"].values())
    assert gradients < sum(piece.nbytes for piece in saved["notebook_slurm"]["pieces"].values()) < 1.2 * gradients


@pytest.mark.slow
def test_states_are_gathered_beside_the_training_process_group():
    def gather():
        import torch.distributed as dist

        from notebook_slurm.frameworks.lightning.saving import rank_states

        dist.init_process_group("cuda:gloo")  # as NCCL does, it refuses tensors on the CPU
        entry = rank_states.collect(verify.freeze(dist.get_rank()), dist.get_rank(), 2, every_rank_writes=False)
        ranks = range(2) if dist.get_rank() == 0 else []
        return [verify.thaw(rank_states.of_rank({rank_states.KEY: entry}, rank), gpus.CPU) for rank in ranks]

    assert ns.submit(gather, ntasks=2).result() == [0, 1]


def test_a_device_that_was_chosen_on_the_login_node_is_named(kernel):
    kernel.run("""
import torch, notebook_slurm as ns
device = "cuda" if torch.cuda.is_available() else "cpu"
class Settings:
    use_cuda = torch.cuda.is_available()
    load_to = "cpu"
def train():
    return torch.ones(1, device=device), Settings
""")
    run = kernel.run("run = ns.submit(train, gpus=1).wait()").text
    assert "train -> device is 'cpu', and train -> Settings.use_cuda is False, as it was set here" in run
    assert "the job holds GPUs, and none had been seen in use" in kernel.value("run.history[-2]")
    assert kernel.run("ns.submit(train).wait();").text == ""


@pytest.mark.parametrize(
    ("samples", "note"),
    [
        ([(4, True), (0, True)], None),
        ([(1, True), (0, True)], "only 1 of the job's 4 GPUs"),
        ([(0, True)], "the job holds GPUs, and none"),
        ([(None, False)], "the job holds GPUs, and none"),
        ([(None, True)], None),  # the driver is open, and there is no nvidia-smi to say more
    ],
)
def test_idle_gpus_are_named_only_on_evidence(samples, note):
    notes, submission = [], types.SimpleNamespace(gpus=4, nodes=1)
    history = types.SimpleNamespace(submission=submission, spec=types.SimpleNamespace(kind="fit"))
    idle = metering.IdleGpus(types.SimpleNamespace(history=history, note=notes.append))
    for in_use, has_driver_open in samples:
        idle.hear(0, in_use, has_driver_open)
    idle.report("so far"), idle.report("so far")
    assert [each[: len(note)] for each in notes] == ([note] if note else [])


@pytest.mark.parametrize(
    ("workers", "options", "cpus"), [(1, {}, 2), (8, {}, 2), (0, {}, None), (8, {"cpus_per_task": 1}, 1)]
)
def test_a_gpu_fit_asks_for_its_loaders_cpus_up_to_a_gpus_share_of_the_node(cluster, workers, options, cpus):
    class Data(L.LightningDataModule):
        def __init__(self, num_workers):
            super().__init__()
            self.save_hyperparameters()

    for data in (loaders(num_workers=workers), [Data(workers)]):
        run = ns.fit(Net(), *data, trainer=QUIET | {"max_epochs": 1}, gpus=2, hold=True, **options)
        assert run.tracker.history.submission.options.get("cpus_per_task") == cpus


def test_the_history_says_when_workers_outnumber_cpus(cluster):
    run = submit_fit(lambda: (Net(), loaders(num_workers=2), {"max_epochs": 1})).wait()
    assert said(run, "each task has 1 CPU for training and 2 loader workers")


@pytest.mark.parametrize(
    ("source", "options", "tasks_and_cpus", "words"),
    [
        ("os.environ['LOCAL_RANK']", {"ntasks_per_node": 1, "gpus_per_node": 4}, (4, 8), "written for torchrun"),
        ("mp.spawn(f); init_process_group()", {"ntasks_per_node": 1, "gpus_per_node": 4}, (1, 32), "stay idle"),
        ("nn.DataParallel(model)", {"ntasks_per_node": 1, "gpus_per_node": 4}, (1, 32), "stay idle"),
        ("os.environ['LOCAL_RANK']", {"ntasks_per_node": 1, "gpus_per_task": "4"}, (1, 32), ""),
    ],
)
def test_a_torchrun_header_gives_a_process_per_gpu(source, options, tasks_and_cpus, words, capsys, monkeypatch):
    monkeypatch.setattr(commands, "is_present", lambda: True)
    Path("train.py").write_text(source)
    ns.script("train.py", nodes=2, cpus_per_task=32, **options, local=False, dry_run=True)
    script, warning = capsys.readouterr()
    assert "--ntasks-per-node={} --cpus-per-task={} ".format(*tasks_and_cpus) in script
    assert words in warning and bool(words) == bool(warning)


@pytest.fixture
def library_that_starts_the_driver(monkeypatch):
    """Install a library that calls cuInit as it is imported, and return its name."""
    (packages := Path("site-packages").absolute()).mkdir()
    driver = packages / "libcuda.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-xc", "-", "-o", driver],
        input=DRIVER,
        text=True,
        check=True,
    )
    (packages / "eager.py").write_text(
        f"import ctypes, os\nctypes.CDLL({str(driver)!r}).cuInit(0)\nSTARTED_IN = os.getpid()"
    )
    (packages / "patient.py").write_text(f"import ctypes, os\nctypes.CDLL({str(driver)!r})\nLOADED_IN = os.getpid()")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [str(packages), os.environ.get("PYTHONPATH")])))
    monkeypatch.syspath_prepend(packages)


@pytest.mark.slow
def test_a_session_leaves_a_library_that_starts_the_driver_to_its_runs(library_that_starts_the_driver):
    def look():
        import eager
        import patient

        return os.getpid() == eager.STARTED_IN, os.getpid() == patient.LOADED_IN

    with ns.session(preload="patient,eager") as session:
        assert ns.submit(look).result() == (True, False)
        assert said(session, "importing eager starts the GPU's driver")


def test_trials_get_new_processes_once_an_import_has_started_the_driver(cluster, library_that_starts_the_driver):
    Path("trials.py").write_text(
        "import os, eager\ndef trial(config):\n    return {'is_own': int(eager.STARTED_IN == os.getpid())}"
    )
    code = "import trials, notebook_slurm as ns; ns.tune(trials.trial, name='eager').wait()"
    subprocess.run([sys.executable, "-c", code], check=True)
    assert list(ns.attach("eager").trials["is_own"]) == [1]


def test_a_sweep_on_amd_gpus_with_a_tensor_from_the_kernels_gpu(cluster, on_gpu):
    table = on_gpu(torch.ones(3))
    # This notes which process would have moved the tensor to a GPU.
    Path("site-packages").mkdir()
    Path("site-packages/sitecustomize.py").write_text("""
import os
from notebook_slurm.payload.data import devices
def own_device(location, real=devices.own_device):
    os.environ["PLACED_BY"] = str(os.getpid())
    return real(location)
devices.own_device = own_device
""")

    def trial(config):
        names = ("HIP_VISIBLE_DEVICES", "PYTORCH_NVML_BASED_CUDA_CHECK", "SLURM_SCRATCH")
        print("sees", *map(os.environ.get, names), os.environ["PLACED_BY"] == str(os.getpid()), table.tolist())

    setup = [f"export SLURM_SCRATCH=/fast PYTHONPATH={Path('site-packages').absolute()}"]
    only_rocr = "env -u CUDA_VISIBLE_DEVICES -u PYTORCH_NVML_BASED_CUDA_CHECK ROCR_VISIBLE_DEVICES=3"
    sweep = ns.tune(trial, gpus=1, setup=setup, wrapper=only_rocr).wait()
    assert "sees 0 1 /fast True [1.0, 1.0, 1.0]" in sweep.logs()


DEEPSPEED_CELL = """
import lightning as L, torch, notebook_slurm as ns
from dataclasses import dataclass

@dataclass
class Shape:
    width: int

class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.norm = torch.nn.Linear(4, 6), torch.nn.BatchNorm1d(6)

    def forward(self, x):
        return self.norm(self.layer(x)).pow(3).mean()

    def on_load_checkpoint(self, checkpoint):
        self.shape = checkpoint["shape"]

def train(model):
    '''Write what Lightning's DeepSpeedStrategy writes. That strategy itself refuses to run on a CPU.'''
    import deepspeed
    from notebook_slurm.runtime.worker import link
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which it would compile first
    config = {"train_micro_batch_size_per_gpu": 8, "zero_optimization": {"stage": 2}}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.Adam(model.parameters()), config=config)
    engine.backward(engine(torch.randn(8, 4)))
    engine.step()
    engine.save_checkpoint(link.current.folder.checkpoints / "last.ckpt", "checkpoint", {"shape": Shape(6)})
    return model.state_dict()

run = ns.submit(train, Net(), ntasks=2)
trained = run.result()
del Shape
"""


@pytest.mark.slow
def test_deepspeeds_checkpoint_loads_in_the_kernel(monkeypatch, request):
    packages = Path(sys.prefix, "deepspeed/site-packages")
    if IS_SECOND_SITE:
        pytest.skip("DeepSpeed is installed for the first site only")
    require(not packages.exists() and f"`make test` has yet to fill {packages}")
    monkeypatch.setenv("PYTHONPATH", str(packages), prepend=os.pathsep)
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    kernel = request.getfixturevalue("kernel")
    kernel.run(DEEPSPEED_CELL)
    kernel.run("loaded = run.load(Net(), run.path / 'checkpoints/last.ckpt')")
    assert kernel.value("all(torch.equal(each, trained[name]) for name, each in loaded.state_dict().items())")
    assert kernel.value("loaded.shape.width, 'Shape' in globals()") == (6, False)
