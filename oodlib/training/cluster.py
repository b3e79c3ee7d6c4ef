"""Run independent tasks that fill the cache: in this process, or on a Dask cluster."""

import logging
import os
import pickle
import socket
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any

from tqdm import tqdm

from oodlib._utils import cache

Task = Callable[[], None]
log = logging.getLogger(__name__)

# Taken on import, so that it describes the code that this process runs.
_CODE = cache.key(
    source=[path.read_text("utf-8") for path in sorted(Path(__file__).parents[1].rglob("[!.]*.py"))]
)
_RESUME = "Finished epochs are in the cache, so the same command resumes from them."
_PAUSED = (
    "%d of %d workers are paused near Dask's memory limit, and start no training: %s. "
    "Start workers with `--memory-limit 0`, and this run will use them."
)


def run(tasks: Mapping[str, Task]) -> None:
    """Call each named task: on the workers of ``OODLIB_SCHEDULER`` if it is set, else in turn.

    A task stores its result in the cache. It is called again if its worker dies, and may share a
    process with others, so it must not use torch's global random generator.
    """
    address = os.environ.get("OODLIB_SCHEDULER")
    if not address or not tasks:
        for task in tasks.values():
            task()
        return
    cache.directory().mkdir(parents=True, exist_ok=True)
    with (
        _connect(address) as client,
        tempfile.TemporaryDirectory(prefix="cluster-", dir=cache.directory()) as token,
    ):
        # One copy of the images serves every task. Unlike scattered data, it outlives a worker.
        with warnings.catch_warnings(action="ignore", category=UserWarning):  # of a large graph
            grid = client.submit(bytes, _pack(tasks), pure=False)
        futures = {
            client.submit(_call, grid, name, Path(token), _CODE, pure=False): name for name in tasks
        }
        _wait(client, futures, address)


def _connect(address: str) -> Any:
    try:
        from distributed import Client
    except ImportError as error:
        raise RuntimeError("A scheduler needs Dask. Run `pip install distributed`.") from error
    try:
        return Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise ConnectionError(
            f"No Dask scheduler answers at {address!r}: {error}. Give the address that "
            "`dask scheduler` prints, such as tcp://127.0.0.1:8786."
        ) from error


def _pack(tasks: Mapping[str, Task]) -> bytes:
    """Pickle the tasks with the user's own modules, which a worker may lack or have older."""
    import cloudpickle  # comes with Dask, and can send a class that a notebook defines

    own = [module for module in list(sys.modules.values()) if _is_users(module)]
    for module in own:
        cloudpickle.register_pickle_by_value(module)
    try:
        return cloudpickle.dumps(tasks)
    finally:
        for module in {module.__name__: module for module in own}.values():
            cloudpickle.unregister_pickle_by_value(module)


def _is_users(module: ModuleType) -> bool:
    file = Path(getattr(module, "__dict__", {}).get("__file__") or "")
    if file.suffix != ".py" or {"site-packages", "dist-packages"} & set(file.parts):
        return False
    package = module.__name__.partition(".")[0]
    return module.__name__ in sys.modules and package not in {"oodlib", *sys.stdlib_module_names}


def _call(grid: bytes, name: str, token: Path, code: str) -> None:
    """On a worker, call one task. ``token`` is in the cache, which may be mounted elsewhere."""
    worker = f"A worker on {socket.gethostname()}"
    if code != _CODE:
        raise RuntimeError(
            f"{worker} runs other oodlib code than this run, from {Path(__file__).parents[1]}. "
            "Start the workers again, from the same installation."
        )
    if not (cache.directory() / token.name).exists():
        raise FileNotFoundError(
            f"{worker} does not share this run's cache, {token.parent}. Its own is "
            f"{cache.directory()}. Give the run and the workers one folder as OODLIB_CACHE."
        )
    pickle.loads(grid)[name]()


def _wait(client: Any, futures: dict[Any, str], address: str) -> None:
    """Show progress until ``futures`` is empty, and raise the first error."""
    lost = ConnectionError(f"Lost the scheduler at {address}. {_RESUME}")
    shown = None
    with tqdm(desc=f"on {address}", total=len(futures), unit="task") as bar:
        while futures:
            try:
                workers = client.sync(client.scheduler.identity)["workers"]
            except OSError as error:
                raise lost from error
            paused = sorted(name for name, about in workers.items() if about["status"] == "paused")
            if shown != (len(workers), paused):
                shown = len(workers), paused
                bar.set_postfix(workers=len(workers) - len(paused))
                if not workers:
                    log.warning("The scheduler at %s has no workers. Waiting for one.", address)
                if paused:
                    log.warning(_PAUSED, len(paused), len(workers), ", ".join(paused))
            time.sleep(0.2)
            for future in [future for future in futures if future.done()]:
                if future.cancelled():
                    raise lost
                _check(future, futures.pop(future))
                future.release()  # or Dask would do it again when its worker dies
                bar.update()


def _check(future: Any, name: str) -> None:
    from distributed import KilledWorker

    try:
        future.result()
    except KilledWorker as error:
        raise RuntimeError(
            f"Every worker that took up {name} died. Look in their logs for a limit on memory "
            f"or time. {_RESUME}"
        ) from error
