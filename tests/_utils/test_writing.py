import os
import shutil
from pathlib import Path

import pytest

from oodlib._utils import writing


@pytest.fixture
def path(tmp_path):
    path = tmp_path / "out" / "verdicts [1].csv"
    writing.write(path, b"a\nb\n", "site A")
    return path


def test_a_job_replaces_its_own_file_also_after_the_folder_has_moved(path, tmp_path):
    moved = Path(shutil.move(path.parent, tmp_path / "moved"), path.name)
    writing.write(moved, b"c\n", "site A")
    assert moved.read_bytes() == b"c\n"
    assert set(os.listdir(moved.parent)) == {path.name, writing.RECEIPTS}


@pytest.mark.parametrize(
    ("data", "job"), [(b"a\n", "site A"), (b"", "site A"), (b"a\nb\n", "site B")]
)
def test_a_changed_file_or_another_jobs_is_replaced_only_by_force(path, data, job):
    path.write_bytes(data)
    with pytest.raises(FileExistsError, match=r"verdicts \[1\].csv.*--force"):
        writing.write(path, b"new", job)
    assert path.read_bytes() == data
    writing.write(path, b"new", job, force=True)
    writing.write(path, b"newer", job)
    assert path.read_bytes() == b"newer"


def test_a_copy_under_another_name_is_the_users(path):
    with pytest.raises(FileExistsError):
        writing.check(Path(shutil.copy(path, path.with_name("kept.csv"))), "site A")


def test_damaged_receipts_prove_nothing(path):
    (path.parent / writing.RECEIPTS).write_bytes(b"\xff\x00")
    with pytest.raises(FileExistsError):
        writing.check(path, "site A")


def test_no_force_replaces_a_folder(path):
    with pytest.raises(FileExistsError, match="in the way"):
        writing.write(path.parent, b"new", "site A", force=True)


def test_an_interrupted_write_leaves_the_old_file_replaceable_and_no_scratch(path, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    (path.parent / f".{path.name}.abcd1234.part").mkdir()
    monkeypatch.setattr(Path, "replace", interrupt)
    with pytest.raises(KeyboardInterrupt):
        writing.write(path, b"new", "site A")
    assert path.read_bytes() == b"a\nb\n"
    assert set(os.listdir(path.parent)) == {path.name, writing.RECEIPTS}
    writing.check(path, "site A")
