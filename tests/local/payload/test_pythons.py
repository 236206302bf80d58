"""What differs between builds and versions of Python."""

import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch

import notebook_slurm as ns
from tests.conftest import require
from tests.support.cluster import IS_SECOND_SITE, sh
from tests.support.kernel import MODEL_CELL
from tests.support.system import CHECKOUT, SECOND_SITE_FOLDER

pytestmark = pytest.mark.both_sites
LOADER_CELL = """
import multiprocessing
from dataclasses import dataclass
from torch.utils.data import DataLoader, Dataset
import notebook_slurm as ns

@dataclass
class Sample:
    number: int

class Samples(Dataset):
    def __len__(self):
        return 3

    def __getitem__(self, index):
        return Sample(index)

def load_all():
    found = {}
    for method in (None, "spawn", "forkserver"):
        loader = DataLoader(Samples(), batch_size=None, num_workers=1, multiprocessing_context=method, timeout=100)
        found[method] = list(loader) == [Sample(0), Sample(1), Sample(2)]
    return found
"""
AWKWARD_CELL = """
import functools, typing
from dataclasses import dataclass, field
import notebook_slurm as ns

class Pair(typing.NamedTuple):
    left: int
    right: int = 2

@dataclass(frozen=True, order=True)
class Key:
    name: str = field(default="a")

def twice(function):
    @functools.wraps(function)
    def wrapper(*args):
        return 2 * function(*args)
    return wrapper

def factorial(n):
    return n * factorial(n - 1) if n else 1

class Base:
    def size(self):
        return 1

class Thing(Base):
    def __init__(self):
        self.__hidden = {Key(): Pair(1)}
        self.two, self.three = (lambda: 2), (lambda: 3)
        self.more = dict(é=1,
            half=lambda x: (x / 2), next=lambda x, by=1: x + by)
        self.without_source = eval("lambda: 4")

    @twice
    def size(self):
        text = '''a
b'''
        return super().size() + sum(factorial(each) for each in self.__hidden[Key()]) + len(text)

run = ns.submit(lambda thing: (thing, Thing(), Pair(5), {Key("b"): Key() < Key("b")}), Thing(), name="awkward").wait()
"""
ANNOTATED_SCRIPT = """
from dataclasses import InitVar, dataclass
from typing import ClassVar, Generic, Optional, Protocol, TypeVar, Union
import notebook_slurm as ns

T = TypeVar("T")

class HasArea(Protocol):
    def area(self) -> Union[int, float]: ...

@dataclass
class Square(Generic[T]):
    corners: "ClassVar[int]" = 4
    side: int
    scale: "InitVar[int]" = 1
    parent: Optional["Square"] = None

    def __post_init__(self, scale):
        self.side *= scale

    def area(self, like: Optional[HasArea] = None, unit: list[T] | None = None) -> Optional[float]:
        return self.side**2

ns.submit(Square, 2, 3, name="annotated").wait()
"""


def test_loader_workers_return_a_cells_class_however_they_are_started(kernel):
    kernel.run(LOADER_CELL)
    assert kernel.value("ns.submit(load_all).result()") == {None: True, "spawn": True, "forkserver": True}


def test_a_segfault_shows_pythons_stack():
    with pytest.raises(ns.RunFailed, match=r"(?s)Segmentation fault.*ctypes\.string_at\(0\)"):
        ns.submit(lambda: ctypes.string_at(0)).result()


def test_code_is_compiled_again_for_another_python(kernel):
    kernel.run(AWKWARD_CELL)
    [spec] = Path("slurm_runs").glob("*/run.json")
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"versions": {"Python": "3.99.0"}}))
    thing, made_in_job, pair, keys = ns.attach("awkward").result()
    assert (thing.size(), pair, repr(keys)) == (2 * (1 + 1 + 2 + 3), (5, 2), "{Key(name='b'): True}")
    assert (made_in_job.three(), thing.two(), thing.three(), thing.more["half"](1), thing.more["next"](1)) == (
        3,
        2,
        3,
        0.5,
        2,
    )
    with pytest.raises(RuntimeError, match="compiled by another version of Python"):
        thing.without_source()


def test_weights_load_even_where_the_payload_does_not(kernel):
    kernel.run(MODEL_CELL)
    kernel.run("import notebook_slurm as ns; ns.fit(model, dm, max_epochs=1).wait()")
    total = kernel.value("float(ns.attach('net').result().layers[0].weight.sum())")
    [payload] = Path("slurm_runs").glob("*/payload.pkl")
    payload.write_bytes(payload.read_bytes().replace(b"torch.nn.modules.activation", b"torch.nn.modules.renamed_it"))
    run, model = ns.attach("net"), torch.nn.Module()
    with pytest.raises(ns.UsageError, match=r"renamed_it.*run\.load\(model\)"):
        run.result()
    model.layers = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Tanh(), torch.nn.Linear(8, 1))
    assert run.load(model).layers[0].weight.sum().item() == total


@pytest.mark.parametrize("direction", ["from the second site's", "to the second site's"])
def test_annotated_classes_open_under_another_python(direction):
    theirs = SECOND_SITE_FOLDER / "conda/bin/python"
    if IS_SECOND_SITE:
        pytest.skip("the first site runs this, with both sites' Pythons")
    require(not theirs.exists() and "this needs the Python that tests/support/install-second-site installs")
    maker, opener = (theirs, sys.executable) if direction.startswith("from") else (sys.executable, theirs)
    Path("notebook.py").write_text(ANNOTATED_SCRIPT)
    with_this_checkout = ["env", f"PYTHONPATH={CHECKOUT}"]
    sh(*with_this_checkout, maker, "notebook.py")
    code = "import notebook_slurm as ns; made = ns.attach('annotated').result(); print(made, type(made)(2, 5).area())"
    assert sh(*with_this_checkout, opener, "-c", code) == "Square(side=6, parent=None) 100"
