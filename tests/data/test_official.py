"""Tiny files in the official formats, fetched from a loopback server."""

import gzip
import hashlib
import io
import pickle
import re
import string
import struct
import subprocess
import sys
import tarfile
import zipfile
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from threading import Thread
from types import SimpleNamespace

import numpy as np
import pooch
import pyarrow.parquet as pq
import pytest
import requests
import scipy.io
from click.testing import CliRunner
from PIL import Image
from torchvision import datasets

from oodlib import cli
from oodlib._utils import fetching
from oodlib.data import official, parquet, readers
from oodlib.models import published


class Files(BaseHTTPRequestHandler):
    """Serves ``server.files``, whole unless ``server.faults`` has a fault for the next request."""

    def do_GET(self):
        self.server.asked.append(name := self.path[1:])
        if name not in self.server.files:
            return self.send_error(404)
        data, fault = self.server.files[name], self.server.faults.pop(name, None)
        if fault != "silence":
            self.send_response(200)
            if fault != "cut, of unknown length":
                self.send_header("Content-Length", str(len(data)))
            self.end_headers()
            changed = data[::-1] if fault == "other bytes" else data[: len(data) // 2]
            self.wfile.write(changed if fault else data)
        if fault in ("silence", "stall"):
            self.rfile.read()  # until the client hangs up

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """A loopback server in place of every host. A checksum becomes that of the file it holds."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Files)
    server.files, server.faults, server.asked = {}, {}, []
    Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    drive = {key: name for key, _, name in datasets.CelebA.file_list}
    get, fetch = requests.get, fetching.fetch

    def local_get(url, **options):
        name = url.removeprefix(fetching.DRIVE).rpartition("/")[2]
        return get(f"http://127.0.0.1:{server.server_port}/{drive.get(name, name)}", **options)

    def fetch_ours(url, md5, root, name=None):
        if md5 and md5.startswith("sha256:"):
            return fetch(url, md5, root, name)
        data = server.files.get(name or url.rpartition("/")[2], b"")
        return fetch(url, md5 and hashlib.md5(data).hexdigest(), root, name)

    def from_drive(url, output, timeout):
        pooch.HTTPDownloader(timeout=timeout)(url, output, None)

    monkeypatch.setenv("OODLIB_CACHE", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(requests, "get", local_get)
    monkeypatch.setattr(fetching, "fetch", fetch_ours)
    monkeypatch.setattr(readers, "fetch", fetch_ours)
    monkeypatch.setitem(sys.modules, "gdown", SimpleNamespace(download=from_drive))
    monkeypatch.setattr(datasets.utils, "check_md5", lambda path, md5: True)
    monkeypatch.delattr(datasets.utils, "_get_redirect_url")  # torchvision must fetch nothing
    yield server
    server.shutdown()
    server.server_close()


@pytest.fixture
def served(server):
    return server.files


@pytest.fixture
def shrink(monkeypatch):
    """Lower the number of images that a subset keeps of each class."""

    def apply(name, **per_class):
        monkeypatch.setitem(official.SETS, name, replace(official.SETS[name], per_class=per_class))

    return apply


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, dtype=np.uint8)


def jpeg(pixels):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "JPEG")
    return file.getvalue()


def photos(paths):
    return {path: jpeg(noise(8, 8, 3, seed=seed)) for seed, path in enumerate(paths)}


def idx(array):
    header = struct.pack(f">{array.ndim + 1}I", 0x800 + array.ndim, *array.shape)
    return gzip.compress(header + array.astype(np.uint8).tobytes())


def tarred(files):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w:gz") as archive:
        for name, data in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return file.getvalue()


def zipped(files):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)
    return file.getvalue()


def first(items, labels, per_class=None):
    """The subset rule, for pixel arrays or file names: ``(bytes, label)`` in digest order."""
    raw = [item.encode() if isinstance(item, str) else item.tobytes() for item in items]
    rows = [(hashlib.sha256(r).digest(), n, r) for r, n in zip(raw, labels, strict=True)]
    groups = [sorted(row for row in rows if row[1] == n)[:per_class] for n in set(labels)]
    return [(data, n) for _, n, data in sorted(row for group in groups for row in group)]


def pixels(path):
    return [(image.tobytes(), label) for image, label in parquet.read(path)]


def names(path):
    return [
        (row["image"]["path"].encode(), row["label"]) for row in pq.read_table(path).to_pylist()
    ]


def contents(path):
    return {image["path"]: image["bytes"] for image in pq.read_table(path)["image"].to_pylist()}


def cifar_batch(images, **labels):
    return pickle.dumps({"data": images.transpose(0, 3, 1, 2).reshape(-1, 3072), **labels})


def cifar10_archive(train, labels, test):
    files = {f"data_batch_{i + 1}": cifar_batch(train[i::5], labels=labels[i::5]) for i in range(5)}
    files["test_batch"] = cifar_batch(test, labels=[0] * len(test))
    files["batches.meta"] = pickle.dumps({"label_names": ["airplane", "automobile"]})
    return tarred({f"cifar-10-batches-py/{name}": data for name, data in files.items()})


def test_the_subsets_have_the_published_sizes():
    per_class = {name: dict(entry.per_class) for name, entry in official.SETS.items()}
    assert {name: sizes for name, sizes in per_class.items() if any(sizes.values())} == {
        "cifar10": {"train": 25_000 // 10, "test": None},
        "cifar100": {"train": 25_000 // 100, "test": None},
        "mnist": {"train": 10_000 // 10, "test": None},
        "fashion_mnist": {"train": 10_000 // 10, "test": None},
        "emnist_letters": {"test": 3_120 // 26},
        "tiny_imagenet": {"train": 4_000 // 200, "test": 5_000 // 200},
        "imagenette": {"train": 800 // 10, "test": 500 // 10},
        "imagenet_sample": {"test": 1},
        "textures": {"test": 800 // 10},
        "flowers": {"test": 400 // 4},
    }


def test_cifar10_and_its_whole_set_share_one_download(server, served, shrink, tmp_path):
    train, labels, test = noise(10, 32, 32, 3), [0, 1] * 5, noise(4, 32, 32, 3, seed=1)
    served["cifar-10-python.tar.gz"] = cifar10_archive(train, labels, test)
    shrink("cifar10", train=2, test=None)
    folder = official.download("cifar10")
    assert folder == tmp_path / "data/cifar10"
    assert pixels(folder / "train.parquet") == first(train, labels, 2)
    assert pixels(folder / "test.parquet") == first(test, [0] * 4)
    assert parquet.class_names(folder / "train.parquet") == ("airplane", "automobile")
    assert pixels(official.download("cifar10_full") / "train.parquet") == first(train, labels)
    assert server.asked == ["cifar-10-python.tar.gz"]


def test_file_order_changes_nothing(served, shrink, monkeypatch, tmp_path):
    train, labels = noise(10, 32, 32, 3), [0, 1] * 5
    train[1] = train[0]  # CIFAR-100 has exact copies under different labels
    shrink("cifar10", train=4)
    written = []
    for step in (1, -1):
        monkeypatch.setenv("OODLIB_CACHE", str(tmp_path / str(step)))
        served["cifar-10-python.tar.gz"] = cifar10_archive(train[::step], labels[::step], train)
        written.append((official.download("cifar10") / "train.parquet").read_bytes())
    assert written[0] == written[1]


def test_cifar100_has_fine_labels_and_counts_exact_copies(served, shrink):
    train, labels = noise(3, 32, 32, 3).repeat(2, axis=0), [0, 0, 0, 0, 1, 1]
    files = {
        "train": cifar_batch(train, fine_labels=labels, coarse_labels=[0] * 6),
        "test": cifar_batch(train[:1], fine_labels=[1], coarse_labels=[0]),
        "meta": pickle.dumps({"fine_label_names": ["apple", "baby"], "coarse_label_names": ["x"]}),
    }
    served["cifar-100-python.tar.gz"] = tarred({f"cifar-100-python/{n}": files[n] for n in files})
    shrink("cifar100", train=2, test=None)
    folder = official.download("cifar100")
    assert pixels(folder / "train.parquet") == first(train, labels, 2)
    assert pixels(folder / "test.parquet") == first(train[:1], [1])
    assert parquet.class_names(folder / "test.parquet") == ("apple", "baby")
    assert pixels(official.download("cifar100_full") / "train.parquet") == first(train, labels)


@pytest.mark.parametrize(("name", "zero"), [("mnist", "0"), ("fashion_mnist", "T-shirt/top")])
def test_idx_sets(served, shrink, name, zero):
    train, test, labels = noise(30, 28, 28), noise(30, 28, 28, seed=1), np.arange(30) % 10
    for prefix, images in {"train": train, "t10k": test}.items():
        served[f"{prefix}-images-idx3-ubyte.gz"] = idx(images)
        served[f"{prefix}-labels-idx1-ubyte.gz"] = idx(labels)
    shrink(name, train=2, test=None)
    folder = official.download(name)
    assert pixels(folder / "train.parquet") == first(train, labels, 2)
    assert pixels(folder / "test.parquet") == first(test, labels)
    assert parquet.class_names(folder / "test.parquet")[0] == zero


def test_emnist_is_turned_upright_before_it_is_chosen(served, shrink):
    upright, labels = noise(78, 28, 28), np.arange(78) % 26
    served["gzip.zip"] = zipped(
        {
            "gzip/emnist-letters-test-images-idx3-ubyte.gz": idx(upright.transpose(0, 2, 1)),
            "gzip/emnist-letters-test-labels-idx1-ubyte.gz": idx(labels + 1),
        }
    )
    shrink("emnist_letters", test=1)
    path = official.download("emnist_letters") / "test.parquet"
    assert pixels(path) == first(upright, labels, 1)
    assert parquet.class_names(path) == tuple(string.ascii_uppercase)


def svhn_file(images):
    file = io.BytesIO()
    scipy.io.savemat(file, {"X": images.transpose(1, 2, 3, 0), "y": [[10], [1], [9]]})
    return file.getvalue()


def test_svhn_labels_zero_as_zero(served):
    splits = {"train": noise(3, 32, 32, 3), "test": noise(3, 32, 32, 3, seed=1)}
    served.update({f"{split}_32x32.mat": svhn_file(splits[split]) for split in splits})
    folder = official.download("svhn")
    for split, images in splits.items():
        assert pixels(folder / f"{split}.parquet") == first(images, [0, 1, 9])
    assert parquet.class_names(folder / "test.parquet") == tuple(string.digits)


def test_stl10(served):
    images = noise(2, 96, 96, 3)
    files = {
        "test_X.bin": images.transpose(0, 3, 2, 1).tobytes(),
        "test_y.bin": bytes([2, 1]),
        **dict.fromkeys(["train_X.bin", "train_y.bin", "unlabeled_X.bin"], b""),
        "class_names.txt": b"airplane\nbird\n",
    }
    served["stl10_binary.tar.gz"] = tarred({f"stl10_binary/{n}": files[n] for n in files})
    path = official.download("stl10") / "test.parquet"
    assert pixels(path) == first(images, [1, 0])
    assert parquet.class_names(path) == ("airplane", "bird")


def serve_celeba(served):
    files = photos(["1.jpg", "2.jpg", "3.jpg", "4.jpg"])
    served["img_align_celeba.zip"] = zipped({f"img_align_celeba/{n}": files[n] for n in files})
    served["list_eval_partition.txt"] = b"1.jpg 0\r\n2.jpg 1\r\n3.jpg 2\r\n4.jpg 2\r\n"
    return files


def test_celeba_keeps_its_test_partition(served):
    files = serve_celeba(served)
    path = official.download("celeba") / "test.parquet"
    assert contents(path) == {name: files[name] for name in ("3.jpg", "4.jpg")}
    assert parquet.class_names(path) == ("face",)


def test_lsun(served):
    files = photos(["0.jpg", "1.jpg"])
    served["LSUN_resize.tar.gz"] = tarred({f"LSUN_resize/LSUN_resize/{n}": files[n] for n in files})
    path = official.download("lsun") / "test.parquet"
    assert contents(path) == files
    assert names(path) == first(files, [0, 0])
    assert parquet.class_names(path) == ("scene",)


def test_tiny_imagenet_keeps_its_jpegs_and_tests_on_val(served, shrink):
    wnids, labels = ["n01443537", "n02123045"], [0, 1] * 4
    train = [f"{wnids[n]}_{i}.JPEG" for i, n in enumerate(labels)]
    val = photos(f"val_{i}.JPEG" for i in range(8))
    files = {
        "wnids.txt": "n02123045\nn01443537\n",
        "words.txt": "n00001740\tentity\nn01443537\tgoldfish, Carassius auratus\nn02123045\ttabby",
        "val/val_annotations.txt": "".join(
            f"val_{i}.JPEG\t{wnids[n]}\t0\t0\t63\t63\n" for i, n in enumerate(labels)
        ),
        **photos(f"train/{name[:9]}/images/{name}" for name in train),
        **{f"val/images/{name}": data for name, data in val.items()},
    }
    served["tiny-imagenet-200.zip"] = zipped({f"tiny-imagenet-200/{n}": files[n] for n in files})
    shrink("tiny_imagenet", train=2, test=3)
    folder = official.download("tiny_imagenet")
    assert names(folder / "train.parquet") == first(train, labels, 2)
    assert names(folder / "test.parquet") == first(val, labels, 3)
    assert parquet.class_names(folder / "test.parquet") == ("n01443537 goldfish", "n02123045 tabby")
    assert contents(official.download("tiny_imagenet_full") / "test.parquet") == val


def test_imagenette_tests_on_imagenets_validation_images(served, shrink, tmp_path):
    train = [f"n01440764_{i}.JPEG" for i in range(3)]
    unused = [f"n01440764_{i}.JPEG" for i in range(3, 12)]
    held_out = [f"ILSVRC2012_val_{i:08}.JPEG" for i in range(4)]
    parts = {"train": train + held_out[:3], "val": unused + held_out[3:]}
    served["imagenette2-320.tgz"] = tarred(
        photos(f"imagenette2-320/{part}/n01440764/{n}" for part in parts for n in parts[part])
    )
    (tmp_path / "downloads/imagenette/imagenette2-320").mkdir(parents=True)  # half unpacked
    shrink("imagenette", train=2, test=4)
    folder = official.download("imagenette")
    assert names(folder / "train.parquet") == first(train, [0] * 3, 2)
    assert names(folder / "test.parquet") == first(held_out, [0] * 4)
    assert parquet.class_names(folder / "test.parquet") == ("n01440764 tench",)


def test_imagenet_sample_is_centre_cropped_webp_in_wordnet_order(served):
    wide = np.zeros((32, 96), np.uint8)
    wide[:, 24:72] = 200
    files = dict.fromkeys(["n01484850_great_white_shark.JPEG", "n01440764_tench.JPEG"], jpeg(wide))
    top, archive = f"imagenet-sample-images-{readers.SAMPLE_COMMIT}", f"{readers.SAMPLE_COMMIT}.zip"
    whole = zipped({f"{top}/README.md": "", **{f"{top}/{n}": files[n] for n in files}})
    served[archive] = whole[:100]
    with pytest.raises(OSError, match="'imagenet_sample': BadZipFile"):
        official.download("imagenet_sample")
    served[archive] = whole
    path = official.download("imagenet_sample") / "test.parquet"
    assert names(path) == first(files, [1, 0])
    assert parquet.class_names(path) == ("n01440764 tench", "n01484850 great white shark")
    image, _ = next(parquet.read(path))
    stored = pq.read_table(path)["image"][0]["bytes"].as_py()
    assert (stored[8:12], image.mode, image.size) == (b"WEBP", "RGB", (224, 224))
    assert np.allclose(image, 200, atol=3)


def test_textures_are_the_first_ten_classes_across_splits(served, shrink):
    classes = string.ascii_lowercase[:11]
    files = [f"{name}_{i}.jpg" for name in classes for i in range(3)]
    listed = "".join(f"{name}/{name}_0.jpg\n" for name in classes).encode()
    served["dtd-r1.0.1.tar.gz"] = tarred(
        {"dtd/labels/train1.txt": listed, **photos(f"dtd/images/{n[0]}/{n}" for n in files)}
    )
    shrink("textures", test=1)
    path = official.download("textures") / "test.parquet"
    assert names(path) == first(files[:30], np.arange(30) // 3, 1)
    assert parquet.class_names(path) == tuple(classes[:10])


def test_flowers_leave_out_daisies_and_refuse_a_short_class(served, shrink):
    classes = ["daisy", "dandelion", "roses", "sunflowers", "tulips"]
    files = [f"{i}.jpg" for i in range(10)]
    served["flower_photos.tgz"] = tarred(
        photos(f"flower_photos/{classes[i // 2]}/{name}" for i, name in enumerate(files))
    )
    with pytest.raises(OSError, match="'dandelion' has 2 of the 100 images"):
        official.download("flowers")
    shrink("flowers", test=1)
    path = official.download("flowers") / "test.parquet"
    assert names(path) == first(files[2:], np.arange(8) // 2, 1)
    assert parquet.class_names(path) == tuple(classes[1:])


@pytest.mark.parametrize("name", official.SETS)
def test_a_failed_download_names_the_set_and_the_cause(name, tmp_path):
    with pytest.raises(OSError, match=f"(?s)Cannot download '{name}'.*404"):
        official.download(name)
    assert not list((tmp_path / "data").iterdir())


def test_a_failed_second_split_leaves_no_first_split(served, tmp_path):
    served["train_32x32.mat"] = svhn_file(noise(3, 32, 32, 3))
    with pytest.raises(OSError, match="'svhn'"):
        official.download("svhn")
    assert not list((tmp_path / "data").iterdir())


def test_an_archive_with_another_layout_is_refused(served):
    served["LSUN_resize.tar.gz"] = tarred(photos(["elsewhere/0.jpg"]))
    with pytest.raises(OSError, match=r"'lsun'.*no images"):
        official.download("lsun")


def test_a_set_is_written_again_only_if_a_split_is_missing(served):
    served["train_32x32.mat"] = served["test_32x32.mat"] = svhn_file(noise(3, 32, 32, 3))
    folder = official.download("svhn")
    (folder / "train.parquet").write_bytes(b"untouched")
    assert (official.download("svhn") / "train.parquet").read_bytes() == b"untouched"
    (folder / "test.parquet").unlink()
    official.download("svhn")
    assert [len(pixels(path)) for path in folder.iterdir()] == [3, 3]


def test_a_misspelt_name_is_refused():
    with pytest.raises(ValueError, match="Did you mean 'svhn'"):
        official.download("shvn")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("silence", "timed out"),
        ("stall", "timed out"),
        ("cut", "IncompleteRead"),
        ("cut, of unknown length", "does not match the known hash"),
        ("other bytes", "does not match the known hash"),
    ],
)
@pytest.mark.parametrize("name", ["celeba", "lsun"])
def test_a_broken_transfer_is_reported_and_a_retry_recovers(
    server, monkeypatch, tmp_path, name, fault, cause
):
    serve_celeba(server.files)
    server.files["LSUN_resize.tar.gz"] = tarred(
        photos(f"LSUN_resize/LSUN_resize/{n}.jpg" for n in "ab")
    )
    server.faults = dict.fromkeys(["list_eval_partition.txt", "LSUN_resize.tar.gz"], fault)
    with monkeypatch.context() as patch, pytest.raises(OSError, match=f"'{name}'.*{cause}"):
        if cause == "timed out":
            patch.setattr(fetching, "TIMEOUT", 0.3)
        official.download(name)
    assert not [p for p in tmp_path.rglob("*") if p.is_file() and p.suffix != ".lock"]
    assert len(pixels(official.download(name) / "test.parquet")) == 2


def test_an_interrupted_unpacking_recovers_with_no_second_transfer(server, monkeypatch):
    def interrupted(archive, path):
        archive.extract("img_align_celeba/3.jpg", path)
        raise KeyboardInterrupt

    serve_celeba(server.files)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(zipfile.ZipFile, "extractall", interrupted)
        official.download("celeba")
    assert len(pixels(official.download("celeba") / "test.parquet")) == 2
    assert server.asked == ["list_eval_partition.txt", "img_align_celeba.zip"]


def test_half_unpacked_folders_and_cut_archives_do_no_harm(server, shrink, tmp_path):
    serve_celeba(server.files)
    left = {
        "celeba/celeba/img_align_celeba/3.jpg": b"\xff\xd8",
        "celeba/celeba/.img_align_celeba.zip.unpacked.killed.part/3.jpg": b"",
        "celeba/celeba/.img_align_celeba.zip.killed.part/tmp": b"PK",
        "celeba/celeba/img_align_celeba.zip": server.files["img_align_celeba.zip"][:99],
    }
    for name, _ in datasets.MNIST.resources:
        server.files[name] = idx(noise(10, 28, 28) if "images" in name else np.arange(10))
        left[f"mnist/MNIST/raw/{name}"] = server.files[name]
        left[f"mnist/MNIST/raw/{name.removesuffix('.gz')}"] = b""
    for name, data in left.items():
        (path := tmp_path / "downloads" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(data)
    shrink("mnist", test=None)
    assert len(pixels(official.download("mnist") / "test.parquet")) == 10
    assert not server.asked
    assert len(pixels(official.download("celeba") / "test.parquet")) == 2
    assert not list(tmp_path.rglob("*.part"))


def test_the_command_goes_on_after_a_failure_and_reports_each(served, tmp_path):
    serve_celeba(served)
    done = CliRunner().invoke(cli.main, ["download", "lsun", "celeba", "flowers"])
    assert done.exit_code == 1 and (tmp_path / "data/celeba/test.parquet").exists()
    assert re.findall(r"Cannot download '(\w+)'", done.stderr) == ["lsun", "flowers"]


def test_celeba_without_gdown_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "gdown", None)
    with pytest.raises(OSError, match=r"pip install .gdown"):
        official.download("celeba")


@pytest.mark.slow
def test_importing_loads_neither_torchvision_nor_matplotlib():
    code = "import sys, oodlib.data; print({'torchvision', 'matplotlib'} & set(sys.modules))"
    root = Path(official.__file__).parents[2]
    assert subprocess.check_output([sys.executable, "-c", code], cwd=root).strip() == b"set()"


def test_published_weights_are_kept_only_with_their_checksum(server, monkeypatch, tmp_path):
    name, weights = "densenet_cifar10", b"some weights"
    source = replace(published.NETWORKS[name], sha256=hashlib.sha256(weights).hexdigest())
    monkeypatch.setitem(published.NETWORKS, name, source)
    server.files["checkpoint_100.pth.tar"] = weights
    server.faults["checkpoint_100.pth.tar"] = "other bytes"
    failed = CliRunner().invoke(cli.main, ["download", name])
    assert failed.exit_code == 1 and f"Cannot download '{name}': SHA256 hash" in failed.output
    with pytest.raises(FileNotFoundError, match=f"Run `oodlib download {name}`"):
        published.entries(name)

    for _ in range(2):
        assert "Sun and Li" in CliRunner().invoke(cli.main, ["download", name]).output
    assert len(server.asked) == 2
    file = Path(published.entries(name)["weights"])
    assert file.read_bytes() == weights and tmp_path in file.parents

    file.write_bytes(weights[:-1])
    with pytest.raises(ValueError, match="its checksum differs"):
        published.entries(name)
