import functools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
from torch import nn

import oodlib
from oodlib import models, training
from oodlib._utils.fingerprint import fingerprint


def with_buffer(x):
    module = nn.ReLU()
    module.register_buffer("b", torch.tensor(x), persistent=False)
    return module


@pytest.mark.parametrize(
    "make",
    [
        lambda x: [{"a": x}],
        lambda x: np.full(5000, x),
        lambda x: functools.partial(max, torch.tensor(x)),
        lambda x: training.LogitNorm(x),
        lambda x: models.create("tiny", 2, seed=x),
        nn.LeakyReLU,
        with_buffer,
    ],
)
def test_it_changes_with_what_decides_the_result_and_with_nothing_else(make):
    one, again, two = (fingerprint(make(x)) for x in (1, 1, 2))
    assert None not in (one, two)
    assert one == again != two


def test_the_mode_does_not_count():
    assert fingerprint(nn.ReLU().train()) == fingerprint(nn.ReLU().eval())


@pytest.mark.parametrize(
    "source",
    [
        "found = lambda x: x",
        "@functools.cache\ndef found(): pass",
        "@torch.no_grad()\ndef found(): pass",
        "class Mine(nn.ReLU): pass\nfound = nn.Sequential(Mine())",
        "found = nn.ReLU()\nfound.forward = lambda x: x",
        "found = nn.ReLU()\nfound.register_forward_hook(lambda *_: 0)",
        "found = functools.partial(lambda x: x, 1)",
        "found = (x for x in 'a')",
        "found = [torch]",
    ],
)
def test_a_users_code_has_none(source):
    cell = {"__name__": "__main__", "functools": functools, "nn": nn, "torch": torch}
    exec(source, cell)
    assert fingerprint(cell["found"]) is None


def test_a_patched_class_has_none(monkeypatch):
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: x)
    assert fingerprint(nn.ReLU()) is None


def test_a_timm_model_has_one():
    assert fingerprint(timm.create_model("test_vit")) is not None


PROGRAM = """
import pathlib, sys
from oodlib import models, training
from oodlib._utils.fingerprint import fingerprint

value = models.create("tiny", 2), training.LogitNorm(), {"a", "b"}
print(fingerprint(value))
with pathlib.Path("oodlib/detectors/rankings.py").open("a") as file:
    file.write("EDITED = True")
print(fingerprint(value))
"""


@pytest.mark.slow
def test_it_holds_in_any_environment_until_the_library_is_edited(tmp_path):
    """The other processes find every library through PYTHONPATH, as in layered environments."""
    shutil.copytree(Path(oodlib.__file__).parent, tmp_path / "oodlib")
    layers = {"PYTHONPATH": os.pathsep.join(sys.path), "PYTHONHASHSEED": "7"}
    command = [sys._base_executable, "-c", PROGRAM]
    (before, during), (after, _) = (
        subprocess.check_output(command, cwd=tmp_path, env=os.environ | layers, text=True).split()
        for _ in range(2)
    )
    assert before == fingerprint((models.create("tiny", 2), training.LogitNorm(), {"a", "b"}))
    assert during == "None"
    assert after not in (before, "None")
