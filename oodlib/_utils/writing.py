"""The one safe write: a file is replaced only if its bytes are what the same job wrote.

A job is any text that says what a file was made from, such as a command and its input. Each write
leaves a receipt, with digests of the job and of the bytes, in a hidden file of the same folder. A
receipt is added before its file lands, so a kill cannot leave a file of ours without one. If they
are lost, the worst that follows is a refusal.
"""

import glob
import hashlib
import json
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote, unquote

from filelock import FileLock, Timeout

RECEIPTS = ".oodlib-receipts"
#: A whole set of new files, which are moving into the folder that holds this one.
_WAITING = ".run.waiting"


def checksum(data: bytes) -> str:
    """Digest a file's bytes. Line endings do not count, because git may convert them."""
    return hashlib.sha256(data.replace(b"\r\n", b"\n")).hexdigest()[:20]


def checksums(folder: Path) -> dict[str, str]:
    """Digest each file under a folder, by its relative path."""
    return {name: checksum((folder / name).read_bytes()) for name in _files(folder)}


def add_receipts(folder: Path, job: str, digests: Mapping[str, str]) -> None:
    """Note that a job wrote files of these names, each with its :func:`checksum`."""
    new = {_receipt(job, *file) for file in digests.items()} - _receipts(folder)
    if new:
        with (folder / RECEIPTS).open("a", encoding="latin-1") as file:
            file.write("".join(f"{line}\n" for line in sorted(new)))


def migrate(listing: Path, job: str) -> None:
    """Turn a JSON file of names and checksums, which a job kept before receipts, into receipts."""
    if listing.is_file():
        add_receipts(listing.parent, job, json.loads(listing.read_bytes()))
        listing.unlink()


def written(folder: Path, job: str) -> set[str]:
    """Name the files that a job has written in a folder, whatever has become of them since."""
    names = {unquote(line.split()[-1]) for line in _receipts(folder) if line.startswith(_mark(job))}
    return {name for name in names if not (Path(name).anchor or ".." in Path(name).parts)}


def check_all(folder: Path, names: Iterable[str], job: str, force: bool = False) -> None:
    """Refuse unless each of these names is free in the folder, or is as the job left it."""
    paths = {name: folder / name for name in names}
    for path in paths.values():
        if path.is_dir() or path.parent.is_file():  # which no force would get past
            raise FileExistsError(f"A folder or a file is in the way of {path}.")
    taken = set() if force else {name for name in paths if os.path.lexists(paths[name])}
    if refused := sorted(str(paths[name]) for name in taken - untouched(folder, taken, job)):
        more = f" and {len(refused) - 5} more" if len(refused) > 5 else ""
        raise FileExistsError(
            "Refusing to replace what has changed since oodlib wrote it, or was made from "
            f"something else: {', '.join(refused[:5])}{more}. Move it away, or pass --force "
            "(in Python, force=True)."
        )


def check(path: Path, job: str, force: bool = False) -> None:
    """Raise ``FileExistsError`` if :func:`write` would. Call it before the work."""
    check_all(path.parent, [path.name], job, force)


def write(path: Path, data: bytes, job: str, force: bool = False) -> None:
    """Write a file whole or not at all. Only ``force`` replaces one that is not the job's own."""
    check(path, job, force)
    with scratch(path) as new:
        new.write_bytes(data)
        _flush(new)
        add_receipts(path.parent, job, {path.name: checksum(data)})
        new.replace(path)


@contextmanager
def replacing(folder: Path, job: str, force: bool = False) -> Iterator[Path]:
    """Yield an empty folder, whose files take the place of all the job's if the block ends well.

    One rename makes them the :func:`current` ones, so a kill leaves the old set or the new, whole.
    Other files stay. If one of those is in the way, the new set is kept in a subfolder.
    """
    with exclusive(folder, "run"):
        _move_in(folder)
        with scratch(folder / "new") as staged:
            staged.mkdir()
            yield staged
            new = checksums(staged)
            for name in new:
                _flush(staged / name)
            try:
                check_all(folder, new, job, force)
            except FileExistsError as error:
                aside = staged.rename(folder / f"new.{uuid.uuid4().hex[:8]}")
                raise FileExistsError(f"{error} The new files are kept in {aside}.") from None
            add_receipts(folder, job, new)
            staged.rename(folder / _WAITING)
        _move_in(folder)
        for name in untouched(folder, written(folder, job) - new.keys(), job):
            (folder / name).unlink()
        kept = {line for line in _receipts(folder) if not line.startswith(_mark(job))}
        kept |= {_receipt(job, *file) for file in new.items()}
        with scratch(folder / RECEIPTS) as shorter:
            shorter.write_text("".join(f"{line}\n" for line in sorted(kept)), "latin-1")
            shorter.replace(folder / RECEIPTS)


def current(folder: Path, name: str) -> Path:
    """Return where a file of the set that :func:`replacing` last wrote is now."""
    waiting = folder / _WAITING / name
    return waiting if waiting.exists() else folder / name


@contextmanager
def scratch(path: Path) -> Iterator[Path]:
    """Yield a hidden, free path that goes when the block ends, as do those left by a kill."""
    sweep(path.parent, f"{glob.escape(path.name)}.????????")
    with _beside(path) as free:
        yield free


def sweep(folder: Path, pattern: str = "*") -> None:
    """Delete the scratch that killed processes left in a folder. Nobody may be writing it now."""
    for leftover in folder.glob(f".{pattern}.part"):
        shutil.rmtree(leftover, ignore_errors=True)


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a scratch path that replaces ``path`` only if the block ends without an error."""
    with _beside(path) as new:
        yield new
        new.replace(path)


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


@contextmanager
def _beside(path: Path) -> Iterator[Path]:
    path.parent.mkdir(parents=True, exist_ok=True)
    # A folder, because safetensors puts a scratch file of its own beside the one that it writes.
    with tempfile.TemporaryDirectory(".part", f".{path.name}.", path.parent) as folder:
        yield Path(folder, path.name)


def _mark(job: str) -> str:
    return checksum(os.fsencode(job))


def _receipt(job: str, name: str, digest: str) -> str:
    return f"{_mark(job)} {digest} {quote(os.fsencode(name))}"


def _receipts(folder: Path) -> set[str]:
    path = folder / RECEIPTS
    return set(path.read_text("latin-1").splitlines()) if path.is_file() else set()


def untouched(folder: Path, names: Iterable[str], job: str) -> set[str]:
    """Return those of the names whose files are as the job wrote them."""
    receipts, present = _receipts(folder), [name for name in names if (folder / name).is_file()]
    digests = {name: checksum((folder / name).read_bytes()) for name in present}
    return {name for name in digests if _receipt(job, name, digests[name]) in receipts}


def _files(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name not in (RECEIPTS, ".run.lock"))
    return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())


def _flush(path: Path) -> None:
    with path.open("r+b") as file:  # Windows flushes only a file that is open for writing
        os.fsync(file.fileno())


def _move_in(folder: Path) -> None:
    if (waiting := folder / _WAITING).exists():
        for name in _files(waiting):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (waiting / name).replace(folder / name)
        shutil.rmtree(waiting)
