import threading
import time

import pytest
import torch

from oodlib._utils import cache


@pytest.fixture
def compute(empty_cache):
    def count():
        count.calls += 1
        time.sleep(0.02)
        return {"x": torch.arange(100.0)}

    count.calls = 0
    return count


def test_an_entry_is_computed_once_even_by_two_at_a_time(compute):
    threads = [threading.Thread(target=cache.tensors, args=("kind", "a", compute)) for _ in "12"]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert cache.tensors("kind", "a", compute)["x"].sum() == 4950
    assert compute.calls == 1


@pytest.mark.parametrize("damage", [lambda b: b[:-9], lambda b: b[:-1] + b"\x01", lambda b: b""])
def test_a_damaged_entry_is_computed_again(compute, empty_cache, damage):
    cache.tensors("kind", "a", compute)
    path = empty_cache / "kind" / "a.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    assert cache.tensors("kind", "a", compute)["x"].sum() == 4950
    assert compute.calls == 2


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (path := tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), cache.atomic(path) as scratch:
        scratch.write_text("half")
        raise KeyboardInterrupt
    assert [(p.name, p.read_text()) for p in tmp_path.iterdir()] == [("file", "old")]


def test_a_cache_that_cannot_be_written_says_so(compute, empty_cache):
    empty_cache.write_text("a file, where the folder should be")
    with pytest.raises(OSError, match="OODLIB_CACHE"):
        cache.tensors("kind", "a", compute)


def test_what_is_read_is_aligned_as_a_new_tensor_is(tmp_path):
    cache.write(tmp_path / "a", {name: torch.rand(3) for name in "abc"})
    assert [t.data_ptr() % 64 for t in cache.read(tmp_path / "a")[0].values()] == [0, 0, 0]
