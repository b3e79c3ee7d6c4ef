"""A kernel with no network, bounded memory, one folder to write in, and no answer in sight."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

import oodlib
from oodlib._utils import project
from oodlib.workflow.kernels import LocalKernel

_SYSTEM = "/bin /lib /lib64 /usr /etc/alternatives /etc/ld.so.cache /sys/devices/system/cpu"
_MAC_SYSTEM = "/usr /System/Library /opt/homebrew /private/var/db /dev/urandom"
_MAC_RULES = """(version 1) (deny default)
(allow process-exec sysctl-read file-read-metadata) (allow signal (target self))
(allow file-read* (literal "/")) (allow file-read* file-write-data (literal "/dev/null"))
(allow file-read* file-write* network* (subpath (param "ROOM")))"""


@dataclass
class Sandbox:
    """Where a course's hand-ins run. Making one refuses if this machine cannot."""

    course: Path
    gigabytes: float

    def __post_init__(self) -> None:
        cause = "Install bubblewrap on Linux (apt install bubblewrap), or in WSL on Windows."
        if shutil.which("sandbox-exec" if sys.platform == "darwin" else "bwrap"):
            with tempfile.TemporaryDirectory() as room:
                command = [*self.python(Path(room).resolve()), "-c", "import oodlib"]
                trial = subprocess.run(command, capture_output=True, text=True, cwd=room)
            if trial.returncode == 0:
                return
            cause = f"It does not start: {trial.stderr.strip()}"
        raise RuntimeError(
            f"Marking runs your students' code, so it needs a sandbox. {cause}\n"
            "On a machine that you can throw away, you may pass --no-sandbox."
        )

    def python(self, room: Path) -> list[str]:
        """Return the command that starts Python in the sandbox, with ``room`` as its folder."""
        libraries = [os.path.abspath(path) for path in sys.path]
        shown = (_MAC_SYSTEM if sys.platform == "darwin" else _SYSTEM).split()
        shown += [sys.executable, sys.prefix, sys.base_prefix, *libraries, *oodlib.__path__]
        shown += [str(project.installed() / "book" / "results")]
        # The course's parent holds the other weeks, and a project the assignments and solutions.
        course = self.course.resolve()
        hidden = [course.parent, Path.cwd(), project.installed()]
        hidden += filter(None, map(project.around, [course, Path.cwd(), *map(Path, libraries)]))
        visible = {Path(path).resolve(): True for path in shown}
        visible |= {path.resolve(): False for path in hidden}
        visible = dict(sorted(visible.items()))  # so that the innermost folder decides
        variables = [f"HOME={room}", f"TMPDIR={room}", "USER=student"]
        variables += [f"PYTHONPATH={os.pathsep.join(libraries)}"]
        variables += [f"{name}={os.getenv(name, '')}" for name in ("PATH", "LD_LIBRARY_PATH")]
        if sys.platform == "darwin":
            variables += [f"JPY_PARENT_PID={os.getpid()}"]  # the kernel ends if we do
            return ["env", "-i", *variables, *_seatbelt(room, visible), sys.executable]
        return ["env", "-i", *variables, *_bubblewrap(room, visible, shown), sys.executable]

    def kernel(self, room: Path) -> type[LocalKernel]:
        """Return the manager of a kernel that runs in the sandbox."""
        command, limit = self.python(room), self.gigabytes * 1e9

        class Kernel(LocalKernel):
            async def start_kernel(self: Any, **options: Any) -> None:  # type: ignore[override]
                self.transport, self.ip = "ipc", str(room / ".socket")
                self.connection_file = str(room / ".kernel.json")
                self.kernel_spec.argv = [*command, "-m", "ipykernel", "-f", "{connection_file}"]
                self.kernel_spec.interrupt_mode = "message"  # a signal would end the sandbox
                silent = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
                await super().start_kernel(**options, **silent)
                process = psutil.Process(self.provisioner.pid)
                threading.Thread(target=_limit_memory, args=(process, limit), daemon=True).start()

        return Kernel


def _bubblewrap(room: Path, visible: dict[Path, bool], shown: list[str]) -> list[str]:
    command: list[Any] = ["bwrap", "--unshare-all", "--die-with-parent", "--cap-drop", "ALL"]
    # A link stays a link. Mounted as a folder, it would show again what is covered in its target.
    for link in {link for path in shown for link in _links(Path(path))}:
        command += ["--symlink", link.resolve(), link]
    covered = []
    for path in visible:
        if visible[path]:
            command += ["--ro-bind-try", path, path]
        elif any(map(visible.get, path.parents)):
            command += ["--tmpfs", path]
            covered.append(path)
    command += ["--proc", "/proc", "--dev", "/dev", "--bind", room, "/dev/shm"]
    command += ["--bind", room, room, "--chdir", room]
    for path in [*covered, Path("/proc"), Path("/dev"), Path("/")]:
        command += ["--remount-ro", path]
    return list(map(str, command))


def _links(path: Path) -> Iterator[Path]:
    """Yield each symbolic link on the way to a path."""
    for part in (path, *path.parents):
        if part.is_symlink():
            yield part.parent.resolve() / part.name
            yield from _links(part.parent / part.readlink())


def _seatbelt(room: Path, visible: dict[Path, bool]) -> list[str]:
    """The last rule that fits decides. Paths go in as parameters, and so need no quoting."""
    command, rules = ["sandbox-exec", "-D", f"ROOM={room}"], _MAC_RULES
    for number, (path, seen) in enumerate([*visible.items(), (room, True)]):
        command += ["-D", f"PATH{number}={path}"]
        rules += f'({"allow" if seen else "deny"} file-read-data (subpath (param "PATH{number}")))'
    return [*command, "-p", rules]


def _limit_memory(process: psutil.Process, limit: float) -> None:
    """Kill a process that outgrows the limit with its children. An rlimit would not add them up."""
    with suppress(psutil.NoSuchProcess):
        while process.is_running():
            used = 0
            for member in [process, *process.children(recursive=True)]:
                with suppress(psutil.Error):
                    used += member.memory_info().rss
            if used > limit:
                process.kill()
            time.sleep(0.1)
