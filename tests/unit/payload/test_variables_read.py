"""Which of the notebook's variables a cell needs."""

import ast

import pytest

from notebook_slurm.payload.inspection import variables_read


@pytest.mark.parametrize(
    ("source", "read"),
    [
        ("a = 1\nb = a + c", "c"),
        ("a += 1\nb = b\ndel c", "a b c"),
        ("import os.path as p, sys\nfrom x import y\np, sys, y", ""),
        ("[i * k for i in items if (last := i)]\nlambda z: z + w", "items k w"),
        ("if c:\n    a = b = 1\nelse:\n    a = 2\na, b", "c b"),
        ("for i, d.x in items:\n    t = i\n    if t: break\nt", "items d t"),
        ("with open(p) as f:\n    s = f.read()\ns", "open p"),
        ("try:\n    a = f()\nexcept E as e:\n    a = e\na", "f E"),
        ("class N(Base):\n    k = size\n    def f(self, x): return cfg, x, N\ncfg = 1\nN()", "Base size"),
        ("def f(): return g()\ndef g(): return cfg\nf()\ncfg = 1", "cfg"),
        ("def f(a=default): return late", "default late"),
        ("get_ipython().system('ls data $folder {x.y}')", "get_ipython folder x"),
        ("t.query('a > @limit'), eval('big'), f('text')", "t limit eval big f"),
        ("match v:\n    case K(a) if limit: out", "v K limit out"),
    ],
)
def test_a_cell_ships_what_it_reads_before_assigning(source, read):
    assert set(variables_read.before_assigning(ast.parse(source))) - {"__name__"} == set(read.split())
