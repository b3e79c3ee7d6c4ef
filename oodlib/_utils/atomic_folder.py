"""Replace the run in a folder, so that a kill at any moment leaves one whole run to read.

The new run is written to a hidden subfolder, and one rename of that subfolder makes it the run.
Its files then move into place. Readers take any that are still waiting from there, and the next
writer finishes the move.

Only what the folder's ``run.json`` proves that we wrote is replaced or deleted. Any other file is
left alone, and a run that needs its name is refused unless it is forced.
"""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from oodlib._utils.writing import checksum, exclusive

_WAITING = ".run.waiting"


def current(folder: Path, name: str) -> Path:
    """Return where a file of the folder's run is now."""
    waiting = folder / _WAITING / name
    return waiting if waiting.exists() else folder / name


def checksums(folder: Path) -> dict[str, str]:
    """Digest each file under a folder that is not hidden."""
    return {name: checksum((folder / name).read_bytes()) for name in _files(folder)}


def record_checksum(record: Mapping[str, Any]) -> str:
    """Digest a run's record, without the checksum that it holds of itself."""
    return checksum(json.dumps({k: v for k, v in record.items() if k != "checksum"}).encode())


def refuse(paths: Iterable[Path], advice: str = "") -> None:
    """Raise if there are any paths: they are in the way, and not provably ours."""
    if names := sorted(map(str, paths)):
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if names[5:] else "")
        raise FileExistsError(
            f"Refusing to replace what oodlib did not write, or what has changed since: {listed}. "
            f"Move it away, or pass --force (in a notebook, force=True to Run). {advice}".strip()
        )


def check(folder: Path, names: Iterable[str], force: bool = False, advice: str = "") -> None:
    """Refuse unless each of these names is free in the folder, or is held by a file of its run."""
    paths = [folder / name for name in names]
    for path in paths:
        if path.is_dir() or path.parent.is_file():  # which no force would get past
            raise FileExistsError(f"A folder or a file is in the way of {path}. {advice}".strip())
    if not force:
        refuse({path for path in paths if os.path.lexists(path)} - _own(folder), advice)


@contextmanager
def replacing(folder: Path, force: bool = False) -> Iterator[Path]:
    """Yield an empty folder, whose files become the run in ``folder`` if the block ends well.

    If the user's files are in the way by then, they stay, and the run is kept in a subfolder.
    """
    with exclusive(folder, "run"):
        _move_in(folder)
        for leftover in folder.glob(".run.*.new"):
            shutil.rmtree(leftover, ignore_errors=True)
        # The name is new each time, as a killed run's kernel lives on for up to a second.
        staged = folder / f".run.{uuid.uuid4().hex[:8]}.new"
        staged.mkdir()
        yield staged
        for name in _files(staged):
            with (staged / name).open("rb") as file:
                os.fsync(file.fileno())
        aside = folder / f"run{staged.stem.removeprefix('.run')}"
        try:
            check(folder, _files(staged), force, f"The new run is kept in {aside}.")
        except FileExistsError:
            staged.rename(aside)
            raise
        staged.rename(folder / _WAITING)
        _move_in(folder)


def _move_in(folder: Path) -> None:
    waiting = folder / _WAITING
    if (waiting / "run.json").exists():
        for path in _own(folder) - {folder / "run.json"}:
            path.unlink()
        (waiting / "run.json").replace(folder / "run.json")
    if waiting.exists():
        for name in _files(waiting):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (waiting / name).replace(folder / name)
        shutil.rmtree(waiting)


def _own(folder: Path) -> set[Path]:
    """Return the folder's record, if it is ours and whole, and the files that are as it says."""
    try:
        record = json.loads((folder / "run.json").read_bytes())
        sums = record.get("table_checksums", {})
        listed = {f"{name}.csv": sums.get(name) for name in record["tables"]}
        listed |= {f"models/{name}.safetensors": None for name in record["checkpoints"]}
        listed |= record["files"] if "files" in record else _undigested_notebook(folder, record)
        if record.get("checksum") not in (None, record_checksum(record)):
            return set()
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return set()
    return {folder / "run.json"} | {
        path
        for name, digest in listed.items()
        if not (os.path.isabs(name) or ".." in Path(name).parts)
        if (path := folder / name).is_file() and digest in (None, checksum(path.read_bytes()))
    }


def _undigested_notebook(folder: Path, record: Mapping[str, Any]) -> dict[str, None]:
    """Version 0.1 kept no checksum of the notebook, but wrote it here just before the record."""
    path = folder / f"{record['study']}.ipynb"
    if "profile" not in record or not path.is_file():
        return {}
    untouched = path.stat().st_mtime <= (folder / "run.json").stat().st_mtime
    return {path.name: None} if untouched and b"/.run." in path.read_bytes() else {}


def _files(folder: Path) -> list[str]:
    return sorted(p.relative_to(folder).as_posix() for p in folder.rglob("[!.]*") if p.is_file())
