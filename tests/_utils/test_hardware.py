import pytest
import torch
from torch.backends import cuda, cudnn, mkldnn

from oodlib._utils import hardware

OPERATIONS = cudnn.conv, cudnn.rnn, cuda.matmul, mkldnn.conv, mkldnn.matmul
FULL = ["ieee"] * len(OPERATIONS)


@pytest.fixture(autouse=True)
def defaults():
    yield
    torch.set_float32_matmul_precision("highest")
    cuda.matmul.fp32_precision = mkldnn.matmul.fp32_precision = "none"


def precisions():
    return [operation.fp32_precision for operation in OPERATIONS]


def test_tf32_is_off_inside_and_back_after_an_error():
    before = precisions()
    assert cudnn.conv.fp32_precision == "tf32"
    with pytest.raises(KeyError), hardware.full_precision():
        assert precisions() == FULL
        raise KeyError
    assert precisions() == before and cudnn.allow_tf32
    with torch.backends.flags(fp32_precision="tf32"):
        assert cuda.matmul.fp32_precision == "tf32"  # it still inherits


def test_a_choice_made_with_the_newer_flags_is_restored():
    cuda.matmul.fp32_precision = "tf32"
    with torch.backends.flags(fp32_precision="bf16"):
        before = precisions()
        with hardware.full_precision():
            assert precisions() == FULL
        assert precisions() == before and torch.backends.fp32_precision == "bf16"


def test_a_choice_made_with_the_older_flags_is_restored():
    torch.set_float32_matmul_precision("medium")
    with hardware.full_precision():
        assert precisions() == FULL
    assert torch.get_float32_matmul_precision() == "medium" and cuda.matmul.allow_tf32


@pytest.fixture
def gpu(monkeypatch):
    """Pretend that there is a GPU of some kind, whose result is ``change`` of the true one."""

    def pretend(kind, change):
        true = hardware._gradient("cpu")
        monkeypatch.setattr(hardware, "_gradient", lambda k: true if k == "cpu" else change(true))
        for name in ("cuda", "mps"):
            monkeypatch.setattr(getattr(torch, name), "is_available", (name == kind).__bool__)

    monkeypatch.delenv("OODLIB_DEVICE", raising=False)
    hardware._best.cache_clear()
    yield pretend
    hardware._best.cache_clear()


def no_kernels(_):
    raise RuntimeError("no kernel image is available for execution on the device")


@pytest.mark.parametrize("kind", ["cuda", "mps"])
def test_a_gpu_that_works_is_used(kind, gpu):
    with torch.inference_mode():
        gpu(kind, torch.clone)
    assert hardware.device().type == kind


@pytest.mark.parametrize(("kind", "fault"), [("cuda", no_kernels), ("mps", torch.zeros_like)])
def test_a_gpu_that_fails_or_miscalculates_is_not_used(kind, fault, gpu, caplog):
    gpu(kind, fault)
    assert hardware.device().type == "cpu" and f"{kind} GPU is not used" in caplog.text


def test_apples_gpu_gets_neither_float64_nor_bfloat16(gpu):
    gpu("mps", torch.clone)
    assert hardware.place(torch.nn.Linear(1, 1).double()).weight.is_cpu
    assert hardware.training_precision() == "float32" and "GPU" in hardware.describe()
