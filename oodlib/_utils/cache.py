"""The cache: tensors stored under a key made of everything that decides them."""

import glob
import hashlib
import json
import logging
import os
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import platformdirs
import safetensors.torch
import torch
from filelock import FileLock
from safetensors import SafetensorError, safe_open

from oodlib._utils import writing
from oodlib._utils.writing import atomic

Tensors = dict[str, torch.Tensor]
FORMAT_VERSION = 1
log = logging.getLogger(__name__)
#: The processor seconds that each entry saved this process: 0 if it made the entry, NaN if unknown.
saved: dict[Path, float] = {}


def directory() -> Path:
    """Return the cache's folder: ``OODLIB_CACHE``, else the platform's usual place."""
    chosen = os.environ.get("OODLIB_CACHE") or platformdirs.user_cache_dir("oodlib")
    return Path(chosen).expanduser().resolve()


def data_folders() -> list[Path]:
    """Return where to look for data sets and published weights. Downloads go to the last."""
    first = filter(None, os.environ.get("OODLIB_DATA", "").split(os.pathsep))
    return [*(Path(folder).expanduser() for folder in first), directory() / "data"]


def key(**parts: object) -> str:
    """Digest JSON-like values into a short name. The order of the keywords is ignored."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:20]


def digest(tensors: Mapping[str, torch.Tensor]) -> str:
    """Digest the names, types, shapes and values of some tensors."""
    state = hashlib.sha256()
    for name, tensor in sorted(tensors.items()):
        state.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        state.update(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
    return state.hexdigest()[:20]


def write(path: Path, tensors: Mapping[str, torch.Tensor], **notes: str) -> None:
    """Store tensors as safetensors, atomically, with a format version and checksums."""
    plain = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    header = {**notes, "format_version": str(FORMAT_VERSION), "checksum": digest(plain)}
    with _writing(path), atomic(path) as scratch:
        scratch.touch()
        usual = scratch.stat().st_mode
        safetensors.torch.save_file(plain, scratch, header | {"notes_checksum": key(**header)})
        scratch.chmod(usual)  # safetensors hides it from the others who share the cache


def read(path: Path) -> tuple[Tensors, dict[str, str]]:
    """Return the tensors and the notes that :func:`write` stored."""
    path.open("rb").close()  # safetensors would report any failure to open it as a missing file
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            # A copy is aligned as a new tensor is. Otherwise a product's last bit could differ.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
        version = int(header.get("format_version", 0))
    except (SafetensorError, ValueError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    if version > FORMAT_VERSION:
        raise ValueError(f"{path} was written by a newer oodlib. Upgrade to open it.")
    of_notes = header.pop("notes_checksum", None)  # the first files were written without one
    if header.get("checksum") != digest(tensors) or of_notes not in (None, key(**header)):
        raise ValueError(f"{path} is damaged: its contents do not match its checksum.")
    return tensors, header


def lookup(path: Path) -> tuple[Tensors, dict[str, str]] | None:
    """Read a cache entry. One that is absent or damaged is a miss."""
    try:
        return read(path) if path.exists() else None
    except ValueError as error:
        log.warning("%s Computing it again.", error)
        return None


def cost(path: Path, started: float) -> dict[str, str]:
    """Return the note of an entry that this process has been making since ``started``."""
    saved.setdefault(path, 0.0)
    return {"cpu_seconds": f"{time.process_time() - started:.2f}"}


def reuse(path: Path, found: tuple[Tensors, dict[str, str]]) -> Tensors:
    """Return an entry's tensors, and count the time that it saved."""
    saved.setdefault(path, float(found[1].get("cpu_seconds", "nan")))
    return found[0]


@contextmanager
def lock(path: Path) -> Iterator[None]:
    """Let one process at a time make the cache entry at ``path``.

    What a killed process left of this entry is cleared away, as nobody else can be writing it.
    """
    with _writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        held = FileLock(path.with_suffix(".lock")).acquire()
    with held:
        sweep(path)
        yield


def sweep(path: Path) -> None:
    """Delete the scratch of :func:`atomic` for this path, under any suffix. Hold its lock first."""
    writing.sweep(path.parent, f"{glob.escape(path.stem)}.*")


@contextmanager
def _writing(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        hint = " OODLIB_CACHE moves the cache." if path.is_relative_to(directory()) else ""
        raise OSError(f"Cannot write {path}: {error}.{hint}") from error


def tensors(kind: str, name: str | None, compute: Callable[[], Tensors]) -> Tensors:
    """Return the entry ``kind/name``, calling ``compute`` only if no process has stored it.

    With no name, as where a fingerprint cannot be taken, nothing is looked up or stored.
    """
    if name is None:
        return compute()
    path = directory() / kind / f"{name}.safetensors"
    if found := lookup(path):
        return reuse(path, found)
    with lock(path):
        if found := lookup(path):
            return reuse(path, found)
        started = time.process_time()
        computed = compute()
        write(path, computed, **cost(path, started))
        return computed
