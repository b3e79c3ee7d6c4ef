"""The one safe write: a file is replaced only if its bytes are what the same job wrote.

A job is any text that says what a file was made from, such as a command and its input. Each write
leaves a receipt, a digest of the job, the file's name and its bytes, in a hidden file of the same
folder. Receipts are only ever added, and before the file lands, so neither a kill nor another
process can leave a file of ours without one. If they are lost, the worst that follows is a refusal.
"""

import glob
import hashlib
import json
import os
import shutil
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

RECEIPTS = ".oodlib-receipts"


def checksum(data: bytes) -> str:
    """Digest a file's bytes. Line endings do not count, because git may convert them."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:20]


def receipt(job: str, name: str, digest: str) -> str:
    """Return the proof that a job wrote a file of this name and :func:`checksum`."""
    return checksum(json.dumps([job, name, digest]).encode())


def receipts(folder: Path) -> set[str]:
    """Return the receipts that a folder holds."""
    path = folder / RECEIPTS
    return set(path.read_text("latin-1").split()) if path.is_file() else set()


def add_receipts(folder: Path, new: Iterable[str]) -> None:
    """Keep these receipts in a folder."""
    lines = "".join(f"{line}\n" for line in sorted(set(new) - receipts(folder)))
    with (folder / RECEIPTS).open("a", encoding="latin-1") as file:
        file.write(lines)


def proven(folder: Path, name: str, job: str, proofs: Collection[str]) -> bool:
    """Whether one of these receipts shows that the job wrote a file as it is now."""
    path = folder / name
    return path.is_file() and receipt(job, name, checksum(path.read_bytes())) in proofs


def check_all(
    folder: Path, names: Iterable[str], job: str, proofs: Collection[str], force: bool = False
) -> None:
    """Refuse unless each of these names is free in the folder, or is :func:`proven` the job's."""
    refused = []
    for name in sorted(set(names)):
        path = folder / name
        if path.is_dir() or path.parent.is_file():  # which no force would get past
            raise FileExistsError(f"A folder or a file is in the way of {path}.")
        if not force and os.path.lexists(path) and not proven(folder, name, job, proofs):
            refused.append(str(path))
    if refused:
        more = f" and {len(refused) - 5} more" if len(refused) > 5 else ""
        raise FileExistsError(
            "Refusing to replace what has changed since oodlib wrote it, or was made from "
            f"something else: {', '.join(refused[:5])}{more}. Move it away, or pass --force."
        )


def check(path: Path, job: str, force: bool = False) -> None:
    """Raise ``FileExistsError`` if :func:`write` would. Call it before the work."""
    check_all(path.parent, [path.name], job, receipts(path.parent), force)


def write(path: Path, data: bytes, job: str, force: bool = False) -> None:
    """Write a file whole or not at all. Only ``force`` replaces one that is not the job's own."""
    check(path, job, force)
    for leftover in path.parent.glob(f".{glob.escape(path.name)}.????????.part"):
        shutil.rmtree(leftover, ignore_errors=True)  # of a write that lost power, or the like
    with atomic(path) as scratch, scratch.open("wb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
        add_receipts(path.parent, [receipt(job, path.name, checksum(data))])


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block ends without an error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, because safetensors puts a scratch file of its own beside the one that it writes.
    with tempfile.TemporaryDirectory(".part", f".{path.name}.", path.parent) as folder:
        scratch = Path(folder, path.name)
        yield scratch
        scratch.replace(path)


@contextmanager
def exclusive(folder: Path, job: str) -> Iterator[None]:
    """Make the folder, and refuse if another process is doing this job in it."""
    folder.mkdir(parents=True, exist_ok=True)
    try:
        held = FileLock(folder / f".{job}.lock").acquire(blocking=False)
    except Timeout as error:
        raise RuntimeError(f"Another process is writing {folder}. Wait for it to end.") from error
    with held:
        yield
