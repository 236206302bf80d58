"""What differs between builds and versions of Python."""

import ctypes
import json
import os
import sys
from pathlib import Path

import pytest

import notebook_slurm as ns
from notebook_slurm.store import index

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

    @twice
    def size(self):
        text = '''a
b'''
        return super().size() + sum(factorial(each) for each in self.__hidden[Key()]) + len(text)

run = ns.submit(lambda thing: (thing, Pair(5), {Key("b"): Key() < Key("b")}), Thing(), name="awkward").wait()
"""


def test_loader_workers_return_a_cells_class_however_they_are_started(kernel):
    kernel.run(LOADER_CELL)
    assert kernel.value("ns.submit(load_all).result()") == {None: True, "spawn": True, "forkserver": True}


@pytest.mark.slow
def test_a_segfault_shows_pythons_stack():
    with pytest.raises(ns.RunFailed, match=r"(?s)Segmentation fault.*ctypes\.string_at\(0\)"):
        ns.submit(lambda: ctypes.string_at(0)).result()


def test_code_is_compiled_again_for_another_python(kernel):
    kernel.run(AWKWARD_CELL)
    [spec] = Path("slurm_runs").glob("*/run.json")
    spec.write_text(json.dumps(json.loads(spec.read_text()) | {"versions": {"Python": "3.99.0"}}))
    thing, pair, keys = ns.attach("awkward").result()
    assert (thing.size(), pair, repr(keys)) == (2 * (1 + 1 + 2 + 3), (5, 2), "{Key(name='b'): True}")
    assert type(thing)().two() == 2
    # Two lambdas on one line cannot be told apart, and a guess could be wrong.
    with pytest.raises(RuntimeError, match="compiled by another version of Python"):
        thing.two()


def test_notebooks_of_one_folder_have_their_own_sessions_in_vs_code(monkeypatch):
    root = Path("slurm_runs").absolute()
    for name in ("a", "b"):
        monkeypatch.setattr(sys.modules["__main__"], "__vsc_ipynb_file__", f"{os.getcwd()}/{name}.ipynb", raising=False)
        assert index.session(root) is None
        index.set_session(root / name, root)
        assert index.session(root) == root / name
