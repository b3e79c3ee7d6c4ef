"""Kills, races, damage and full disks. Each ends in the right result or in a clear error.

The victims are real processes. They are forked from a server that has imported torch once.
"""

import ctypes
import io
import multiprocessing
import os
import resource
import shutil
import signal
import sys
import time
from collections import Counter
from itertools import count
from pathlib import Path

import nbformat
import numpy as np
import pandas as pd
import pytest
import torch
from filelock import FileLock
from nbformat.v4 import new_code_cell, new_notebook
from PIL import Image

from oodlib import cli
from oodlib._utils import cache, writing
from oodlib.book import report
from oodlib.data import official, parquet, sources
from oodlib.experiment import protocol, trials
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.results import Results
from oodlib.workflow import execution

pytestmark = pytest.mark.slow

PATIENCE = 300  # seconds, for what takes one
EPOCHS, STEPS = 3, 3
COLD = {"decodings": 3, "steps": EPOCHS * STEPS, "extractions": 4, "nudges": 2}
FORKS = multiprocessing.get_context("forkserver")
# A test module cannot be imported by name, so the child runs this file.
CHILD = """
import os, runpy, torch
os.environ.clear()
os.environ.update(environment)
os.chdir(folder)
torch.set_num_threads(1)
try:
    answer.send(runpy.run_path(file)[name](*arguments))
except Exception as error:
    answer.send(f"{type(error).__name__}: {error}")
"""


class Child:
    """Calls a function of this file in a process of its own."""

    def __init__(self, function, *arguments):
        self.answers, answer = FORKS.Pipe(duplex=False)
        names = {"file": __file__, "name": function.__name__, "arguments": arguments}
        names |= {"environment": dict(os.environ), "folder": os.getcwd(), "answer": answer}
        self.process = FORKS.Process(target=exec, args=(CHILD, names), daemon=True)
        self.process.start()

    def outcome(self):
        """Return the function's result, the text of its error, or the signal that ended it."""
        self.process.join(PATIENCE)
        if self.process.exitcode is None:
            self.process.kill()
            pytest.fail("The process hangs.")
        code = self.process.exitcode
        return signal.Signals(-code) if code < 0 else self.answers.recv()


def in_child(function, *arguments):
    return Child(function, *arguments).outcome()


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


# What the children do.


def study(output, detectors=("msp", "odin"), fault=None, force=False):
    """A whole small study. Returns how much work of each kind it did."""
    work = Counter()

    def counted(owner, name, kind):
        def call(*arguments, **options):
            work[kind] += 1
            if fault == (kind, work[kind]):
                os.kill(os.getpid(), signal.SIGKILL)
            return original(*arguments, **options)

        original = getattr(owner, name)
        setattr(owner, name, call)

    counted(torch.autograd, "backward", "steps")
    counted(protocol, "extract", "extractions")
    counted(torch.autograd, "grad", "nudges")
    counted(sources, "to_tensors", "decodings")
    torch.seed()  # a result may depend on no seed but the study's
    np.random.seed()
    if fault == "read-only":
        obey_permissions()
    if fault == "full":
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    run, board = Run("demo", {"output_dir": str(output)}, force), Scoreboard()
    setup = trials.Setup("tiny", 8, EPOCHS, {"batch_size": 16, "learning_rate": 0.05})
    for trial in setup.trials({"known": ["other"]}, [0]):
        assert len(trial.data.train) // 16 == STEPS
        run.used(trial, keep_checkpoint=True)
        for name in detectors:
            board.evaluate(trial, name)
        run.table("logits", pd.DataFrame(trial.test.logits.numpy()))
    run.table("metrics", board.metrics())
    run.finish()
    return dict(work)


def obey_permissions():
    """Give up root's power to write anywhere (CAP_DAC_OVERRIDE)."""
    if os.geteuid() == 0:
        libc, header = ctypes.CDLL(None), (ctypes.c_uint32 * 2)(0x20080522, 0)
        powers = (ctypes.c_uint32 * 6)()
        assert libc.capget(header, powers) == 0
        powers[0] &= ~0b10
        assert libc.capset(header, powers) == 0


def die_at(step):
    """SIGKILL this process just before its ``step``-th change to the file system."""
    steps = count(1)

    def hook(event, arguments):
        writes = event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR)
        changes = event in ("os.rename", "os.remove", "os.rmdir", "os.mkdir", "os.chmod")
        if (writes or changes) and next(steps) == step:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.dont_write_bytecode = True
    sys.addaudithook(hook)


def store(step=None, size=None):
    if size:  # the kernel ends the process in the middle of the file
        signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    die_at(step)
    return int(cache.tensors("kind", "a[1]", lambda: {"x": torch.arange(1000)})["x"].sum())


def publish(folder, step=None, size=resource.RLIM_INFINITY):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))
    die_at(step)
    execution.publish(folder, with_models=True)


def fetch(fault):
    def read(root, split):
        if (split, fault) == ("test", "kill"):
            os.kill(os.getpid(), signal.SIGKILL)
        return [(Image.new("L", (2, 2)), 0)], ["a"]

    if fault == "read-only":
        obey_permissions()
    official.SETS["mine"] = official.OfficialSet(read, {"train": None, "test": None}, "")
    return sorted(path.name for path in official.download("mine").iterdir())


def command(*arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # as in a terminal
    sys.stderr = io.StringIO()
    try:
        cli.main(list(arguments))
    except SystemExit as end:
        return end.code, sys.stderr.getvalue()


# The project that they do it in.


def write_set(path, seed, images):
    rows = []
    for i, pixels in enumerate(np.random.default_rng(seed).integers(0, 128, (images, 8, 8))):
        Image.fromarray((pixels * (1 + i % 2)).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        rows.append((file.getvalue(), f"{i}.png", i % 2))
    parquet.write(path, rows, [f"{path.parent.name} {shade}" for shade in ("dark", "light")])


def enter(home, patch):
    patch.chdir(home)
    patch.setenv("OODLIB_CACHE", str(home / "cache"))
    patch.setenv("OODLIB_DATA", str(home / "data"))


LOOP = """import os, pathlib, time, filelock
from oodlib._utils import writing
held = filelock.FileLock("alive.lock").acquire()
with writing.scratch(pathlib.Path("download")):
    writing.write(pathlib.Path("pid"), str(os.getpid()).encode(), "test")
    while True:
        time.sleep(0.05)"""


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    """A project in which the study has run once, into ``right``."""
    home = tmp_path_factory.mktemp("undisturbed")
    for seed, (name, images) in enumerate(
        {"known/train": 62, "known/test": 20, "other/test": 30}.items()
    ):
        write_set(home / "data" / f"{name}.parquet", seed, images)
    (home / "notebooks").mkdir()
    (home / "notebooks" / "profiles.yml").write_text("standard:\n")
    cells = [new_code_cell("output_dir = None", metadata={"tags": ["parameters"]})]
    kernel = {"kernelspec": {"name": "python3", "language": "python", "display_name": "Python"}}
    notebook = new_notebook(cells=[*cells, new_code_cell(LOOP)], metadata=kernel)
    nbformat.write(notebook, home / "notebooks" / "demo.ipynb")
    with pytest.MonkeyPatch.context() as patch:
        enter(home, patch)
        assert in_child(study, "right") == COLD
    return home


@pytest.fixture
def warm(undisturbed, tmp_path, monkeypatch):
    enter(home := shutil.copytree(undisturbed, tmp_path / "home"), monkeypatch)
    return home


@pytest.fixture
def cold(warm):
    shutil.rmtree(warm / "cache")
    return warm


def stored(folder):
    """Every table of a run, as the library reads it."""
    results = Results(folder)
    return {name: results[name].to_csv() for name in results.record["tables"]}


def is_right(folder):
    weights = [cache.read(*Path(run).glob("models/*"))[1]["checksum"] for run in (folder, "right")]
    return stored(folder) == stored("right") and weights[0] == weights[1]


def litter(folder):
    hidden = [*Path(folder).rglob(".*"), *Path(folder).rglob("*.resume")]
    return [path for path in hidden if path.suffix != ".lock" and path.name != writing.RECEIPTS]


def cut(path):
    path.write_bytes(path.read_bytes()[:-3])


def flip(path):
    data = path.read_bytes()
    path.write_bytes(data[:-1] + bytes([data[-1] ^ 1]))


def edit(path, old, new):
    assert old in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old, new, 1))


def forbid_writing(folder):
    for path in [folder, *folder.rglob("*")]:
        path.chmod(0o555)


# Reruns.


def test_two_cold_runs_give_the_same_tables_and_weights(cold):
    assert in_child(study, "again") == COLD
    assert is_right("again")


def test_another_detector_trains_nothing_and_extracts_nothing(warm):
    assert in_child(study, "again", ["msp", "odin", "mahalanobis", "vim"]) == {}
    assert len(Results("again")["metrics"]) == 4


def test_two_runs_at_once_share_the_work(cold):
    checkpoint = next(Path("right/models").iterdir()).name
    with cache.lock(cold / "cache" / "checkpoints" / checkpoint):  # so neither can finish early
        children = [Child(study, name) for name in "ab"]
        wait_for(lambda: len(list(cold.glob("cache/images/*.safetensors"))) == 3)
    assert sum((Counter(child.outcome()) for child in children), Counter()) == COLD
    assert is_right("a") and is_right("b")


# Kills.


def test_a_run_killed_in_training_resumes_to_the_same_weights(cold):
    assert in_child(study, "out", ["msp"], ("steps", STEPS + 2)) == signal.SIGKILL
    assert in_child(study, "out")["steps"] == (EPOCHS - 1) * STEPS
    assert is_right("out")
    assert not litter(cold)


def test_a_kill_at_any_step_of_a_cache_write_leaves_no_wrong_entry_and_no_litter(empty_cache):
    for step in count(1):
        shutil.rmtree(empty_cache, ignore_errors=True)
        if (outcome := in_child(store, step)) != signal.SIGKILL:
            break
        assert cache.tensors("kind", "a[1]", lambda: {"x": torch.arange(1000)})["x"].sum() == 499500
        assert not [path for left in litter(empty_cache) for path in left.iterdir()]
    assert outcome == 499500 and step > 5


def test_kills_in_the_middle_of_a_file_do_not_pile_up(empty_cache):
    for _ in range(3):
        assert in_child(store, None, 4000) == signal.SIGXFSZ
    assert len(list(empty_cache.glob("kind/.*"))) == 1
    assert in_child(store) == 499500
    assert not litter(empty_cache)


def test_a_killed_download_leaves_no_half_set_and_no_litter(empty_cache):
    assert in_child(fetch, "kill") == signal.SIGKILL
    assert "mine" not in sources.names()
    assert in_child(fetch, None) == ["test.parquet", "train.parquet"]
    assert not litter(empty_cache)
    forbid_writing(empty_cache)
    assert in_child(fetch, "read-only") == ["test.parquet", "train.parquet"]


@pytest.fixture
def earlier(warm):
    """Another run of the study, with a table of its own."""
    run = Run("demo", {"output_dir": "earlier"})
    for name in ("metrics", "dropped"):
        run.table(name, pd.DataFrame({"auroc": [0.25]}))
    run.finish()
    return warm / "earlier"


def test_the_book_reads_a_whole_run_after_a_kill_at_any_step_of_publishing(warm, earlier):
    book, shown = execution.publish(earlier), []
    (book / "notes.txt").write_text("mine")
    for step in count(1):
        outcome = in_child(publish, warm / "right", step)
        shown.append([stored(earlier), stored("right")].index(stored(report.load("demo").folder)))
        for checkpoint in book.parent.glob("models/[!.]*"):
            cache.read(checkpoint)
        if outcome != signal.SIGKILL:
            break
        execution.publish(earlier)  # the next publication clears up
        assert not litter(warm) and stored(book) == stored(earlier)
        assert not (book / "logits.csv").exists()
    assert outcome is None and shown == sorted(shown)
    assert min(shown.count(0), shown.count(1)) > 3
    assert {path.stem for path in book.glob("[!.]*")} == {"logits", "metrics", "notes", "run"}


@pytest.mark.parametrize(
    ("victim", "sent", "outcome"),
    [
        ("command", signal.SIGINT, "Aborted"),
        ("command", signal.SIGTERM, "Aborted"),
        ("command", signal.SIGKILL, "SIGKILL"),
        ("kernel", signal.SIGKILL, "was killed, perhaps for want of memory"),
    ],
)
def test_a_stopped_command_leaves_no_kernel_and_the_earlier_run(warm, victim, sent, outcome):
    before = stored("right")
    child = Child(command, "run", "demo", "-o", "right")
    wait_for(lambda: Path("pid").exists() or not child.process.is_alive())
    kernel = int(Path("pid").read_text())
    with pytest.raises(RuntimeError, match="Another process is writing"):
        execution.run("demo", "quick", {}, Path("right"))
    os.kill(kernel if victim == "kernel" else child.process.pid, sent)
    assert outcome in repr(child.outcome())
    assert outcome == "SIGKILL" or not litter(warm / "right")
    assert sent == signal.SIGKILL or not litter(warm)
    with FileLock("alive.lock", timeout=PATIENCE):  # the kernel holds it for as long as it lives
        assert stored("right") == before
    Run("demo", {"output_dir": "right"}).finish()
    assert not litter(warm / "right")


# Damage.


@pytest.mark.parametrize("damage", [cut, flip])
def test_a_damaged_cache_is_computed_again(warm, damage):
    for path in warm.glob("cache/*/*.safetensors"):
        damage(path)
    assert in_child(study, "out") == COLD
    assert is_right("out")


@pytest.mark.parametrize("damage", [cut, lambda path: edit(path, b'"epochs":"1"', b'"epochs":"2"')])
def test_training_starts_again_from_a_damaged_resume_state(cold, damage):
    assert in_child(study, "out", ["msp"], ("steps", STEPS + 2)) == signal.SIGKILL
    damage(*cold.glob("cache/checkpoints/*.resume"))
    assert in_child(study, "out")["steps"] == EPOCHS * STEPS
    assert is_right("out")


def test_a_damaged_checkpoint_is_neither_used_nor_published(warm):
    execution.publish(warm / "right", with_models=True)
    flip(published := next(warm.glob("book/results/models/[!.]*")))
    assert f"{published} is damaged" in in_child(study, "out")
    cut(*warm.glob("right/models/*"))
    with pytest.raises(ValueError, match="safetensors is damaged"):
        execution.publish(warm / "right", with_models=True)


def test_a_damaged_data_set_is_named_although_its_images_are_cached(warm):
    edit(path := warm / "data" / "known" / "train.parquet", b"IDAT", b"IDAU")
    assert f"{path} is damaged" in in_child(study, "out")


def test_a_damaged_run_is_replaced_only_by_force(warm):
    cut(warm / "right" / "run.json")
    assert "--force" in in_child(study, "right")
    assert in_child(study, "right", ["msp", "odin"], None, True) == {}
    assert len(Results("right")["metrics"]) == 2


def survives_any_damage(path, read):
    """Cut the file at each byte, and change each byte: ``read`` is right, or names the file."""
    whole, right, refusals = path.read_bytes(), read(), 0
    for i, byte in enumerate(whole):
        for damaged in (whole[:i], whole[:i] + bytes([byte ^ 1]) + whole[i + 1 :]):
            path.write_bytes(damaged)
            try:
                assert read() == right, f"byte {i}"
            except ValueError as error:
                assert str(path.parent) in str(error)
                refusals += 1
    assert refusals > len(whole)


def test_no_damage_to_tensors_is_misread(tmp_path):
    def read():
        tensors, notes = cache.read(path)
        return tensors["x"].tolist(), notes["epochs"]

    cache.write(path := tmp_path / "file", {"x": torch.arange(4.0)}, epochs="2")
    survives_any_damage(path, read)


def test_no_damage_to_a_data_set_is_misread(tmp_path):
    def read():
        return parquet.class_names(path), [(i.tobytes(), n) for i, n in parquet.read(path)]

    write_set(path := tmp_path / "test.parquet", 0, 2)
    survives_any_damage(path, read)


@pytest.mark.parametrize("file", ["metrics.csv", "run.json"])
def test_no_damage_to_a_run_is_misread(earlier, file):
    def read():
        results = Results(earlier)
        return {name: results.record[name] for name in names}, results["metrics"].to_csv()

    names = Results(earlier).record.keys() - {"checksum"}
    survives_any_damage(earlier / file, read)


# A cache or a disk that takes no more.


def test_a_warm_cache_may_be_read_only(warm):
    forbid_writing(warm / "cache")
    assert in_child(study, "out", ["msp", "odin"], "read-only") == {}
    assert is_right("out")


@pytest.mark.parametrize(("fault", "cause"), [("read-only", "denied"), ("full", "too large")])
def test_a_cache_that_takes_no_more_stops_the_run_and_loses_nothing(cold, fault, cause):
    before = stored("right")
    (cold / "cache").mkdir(0o555 if fault == "read-only" else 0o755)
    error = in_child(study, "right", ["msp"], fault)
    assert all(part in error for part in (f"Cannot write {cold / 'cache'}", cause, "OODLIB_CACHE"))
    assert stored("right") == before and not litter(cold)
    (cold / "cache").chmod(0o755)
    in_child(study, "out")
    assert is_right("out")


def test_publishing_to_a_full_disk_leaves_the_published_run(warm, earlier):
    book = execution.publish(earlier)
    assert "too large" in in_child(publish, warm / "right", None, 50_000)
    assert stored(book) == stored(earlier)
    assert not list(book.parent.glob("models/[!.]*"))


def test_others_who_share_the_cache_can_read_its_entries(empty_cache):
    cache.tensors("kind", "a", lambda: {"x": torch.zeros(1)})
    (plain := empty_cache / "plain").touch()
    assert (empty_cache / "kind" / "a.safetensors").stat().st_mode == plain.stat().st_mode
