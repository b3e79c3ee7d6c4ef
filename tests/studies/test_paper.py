"""Every study runs to its end under the ``paper`` profile, for a few steps, on stand-in files.

The stand-ins have the names of the paper's sets and their classes. ``pytest -m paper`` runs every
pair and network of the profile. Plain ``pytest`` runs some of them, at a sixteenth of their width.
Nothing is downloaded, so the backbones have random weights. A new study needs only its large
parameters in ``CUTS``.
"""

import io
import json
import string
import zlib
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image
from timm.data import ImageNetInfo

from oodlib import models
from oodlib._utils import hardware
from oodlib.data import official, parquet
from oodlib.data.twin_classes import TINY_IMAGENET
from oodlib.models import pretrained
from oodlib.results import Results
from oodlib.workflow import parameters

pytestmark = pytest.mark.slow

SIDE = 8


def ends(values):
    return [values[0], values[-1]]


#: By parameter name, in any study: a new value, or a function of the profile's value.
CUTS = {
    "seeds": [0],
    "image_size": SIDE,
    "backbone_size": SIDE,
    "generative_size": SIDE,
    "epochs": 1,
    "few_epochs": 1,
    "extra_epochs": 1,
    "pilot_epochs": 1,
    "long_epochs": 2,
    "fine_tuning": lambda changes: changes | {"epochs": 1},
    "pod_steps": 1,
    "flow_steps": [0, 2],
    "diffusion_steps": 2,
    "low_data_share": 0.8,  # ViM needs more training images than half of 512 features
    "fine_tuning_images": 32,
    "tuning_images": 8,
    "corrupted_images": 8,
    "oracle_images": [6, 12],
    "laplace_images": [30, 100],
    "laplace_draws": 2,
    "test_points": 50,
    "draws": 2,
    "calibration_images": [20, 30],
    "steps": 100,
    "strengths": lambda slides: {name: ends(steps) for name, steps in slides.items()},
    "shape": {"width": 16, "classes": 5, "fitted": 200, "scored": 40},
    "more_shapes": [{"width": 8, "classes": 3}],
    "peer_queries": 8,
    "score_count": 1000,
    "growth": 2,
    "repeats": 1,
    "guard_size": 32,
    "photo_models": ["untrained_resnet"],
    "photo_size": [64, 48],
    "known_rows": [40],
    "folder_sizes": [24],
    "class_counts": ends,
    "shares": lambda shares: shares[:1],
    **dict.fromkeys(["temperatures", "noises", "gammas", "severities", "components"], ends),
    **dict.fromkeys(["ensemble_shares", "ensemble_epochs_factors"], ends),
    **dict.fromkeys(["radii", "heights", "angles", "sizes"], ends),
}
#: For one study, over ``CUTS``.
OWN_CUTS = {
    "cures": {"seeds": [0, 1]},  # an ensemble needs two members
    "irreducible": {
        "control_images": 12,
        "control_size": 28,
        "wide_size": SIDE,
        "wide_classifier": "untrained_resnet",
    },
    "foundation": {
        "backbones": ["resnet50", "dinov2_small", "dinov2_base", "untrained_clip"],
        "zero_shot_detectors": ["mcm", "neglabel(words=50)"],
        "detectors": ["msp", "knn(k=1)", "mahalanobis_pp"],  # too few images calibrate fusion
        "train_images": 200,
        "test_images": 20,
        "shots": [1, 2],
        "domain_sets": ["coffee_leaves"],
        "domain_images": 400,
        "wide_set": "trash",
        "wide_training_set": "trash",
    },
    "safety": {"false_alarm_rate": 0.5},  # so few images can promise no less
    "speed": {"pairs": lambda pairs: dict([*pairs.items()][:1])},  # it uses only the first
    "your_data": {"domains": {"design": ["imagenette"], "test": ["flowers", "textures"]}},
    "screening": {
        "null_images": 60,
        "calibration_images": 15,
        "pool_inliers": [10],
        "pool_outliers": [4, 2],
        "clean_pools": 2,
        "shifted_pools": 2,
        "timed_pools": [],
        "detectors": ["msp", "knn"],
        "mcd_oods": ["svhn"],
        "domains": [],  # the quick profile runs that part, and a stand-in has too few images
        "domain_images": 400,
    },
}
#: Further cuts, for the narrow run.
NARROW_CUTS = {
    "pairs": lambda pairs: {k: oods[:2] + oods[2:][-1:] for k, oods in list(pairs.items())[:2]},
    "backbones": ends,
}

CIFAR10 = "airplane automobile bird cat deer dog frog horse ship truck"
CIFAR100 = """
    apple aquarium_fish baby bear beaver bed bee beetle bicycle bottle bowl boy bridge bus butterfly
    camel can castle caterpillar cattle chair chimpanzee clock cloud cockroach couch crab crocodile
    cup dinosaur dolphin elephant flatfish forest fox girl hamster house kangaroo keyboard lamp
    lawn_mower leopard lion lizard lobster man maple_tree motorcycle mountain mouse mushroom
    oak_tree orange orchid otter palm_tree pear pickup_truck pine_tree plain plate poppy porcupine
    possum rabbit raccoon ray road rocket rose sea seal shark shrew skunk skyscraper snail snake
    spider squirrel streetcar sunflower sweet_pepper table tank telephone television tiger tractor
    train trout tulip turtle wardrobe whale willow_tree wolf woman worm
"""
STL10 = "airplane bird car cat deer dog horse monkey ship truck"
TEXTURES = (
    "banded blotchy braided bubbly bumpy chequered cobwebbed cracked crosshatched crystalline"
)
IMAGENETTE = [0, 217, 482, 491, 497, 566, 569, 571, 574, 701]  # among ImageNet's classes


def stand_in_sets():
    """Return each set's classes, and its numbers of training and test images."""
    words = ImageNetInfo().label_descriptions(detailed=False, as_dict=True)
    imagenet = [f"{synset} {names.split(',')[0]}" for synset, names in words.items()]
    # Tiny ImageNet's classes that CIFAR shares, and others of ImageNet to make up 200.
    twins = {name for alike in TINY_IMAGENET.values() for names in alike.values() for name in names}
    tiny = sorted(sorted(imagenet, key=lambda name: name[10:] not in twins)[:200])
    # Fusion needs 60 held-out images, which sets the size of each ID set.
    return {
        "cifar10_full": (CIFAR10.split(), 560, 80),
        "cifar100_full": (CIFAR100.split(), 870, 400),
        "svhn": (list(string.digits), 490, 60),
        "mnist": (list(string.digits), 60, 60),
        "stl10": (STL10.split(), 0, 60),
        "celeba_full": (["face"], 0, 60),
        "lsun": (["scene"], 0, 60),
        "tiny_imagenet": (tiny, 200, 100),
        "tiny_imagenet_full": (tiny, 0, 100),
        "imagenette": ([imagenet[number] for number in IMAGENETTE], 300, 30),
        "imagenet_sample": (imagenet, 0, 50),
        "textures": (TEXTURES.split(), 0, 50),
        "coffee_leaves": (list("abcd"), 0, 200),
        "trash": (list("abcd"), 0, 200),
        "flowers": (["dandelion", "roses", "sunflowers", "tulips"], 0, 50),
    }


def pictures(name, split, classes, count):
    """Yield noisy copies of one pattern for each class, so that any network tells them apart."""
    source = name.removesuffix("_full")  # a subset repeats the images of its whole set
    patterns = np.random.default_rng(zlib.crc32(source.encode())).random((classes, SIDE, SIDE, 3))
    rng = np.random.default_rng(zlib.crc32(f"{source} {split}".encode()))
    for number in range(count):
        pixels = 200 * patterns[label := number % classes] + 55 * rng.random((SIDE, SIDE, 3))
        Image.fromarray(pixels.astype(np.uint8)).save(file := io.BytesIO(), "PNG")
        yield file.getvalue(), f"{number}.png", label


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    for name, (classes, train, test) in stand_in_sets().items():
        for split in official.SETS[name].splits:
            rows = pictures(name, split, len(classes), train if split == "train" else test)
            parquet.write(folder / name / f"{split}.parquet", rows, classes)
    return folder


def untrained(backbone, narrow):
    """Return a backbone with random weights, for images of two patches a side."""
    size = 28 if "patch14" in backbone.architecture else 32
    if "vit" in backbone.architecture:
        settings = {"img_size": size} | ({"embed_dim": 48, "depth": 2} if narrow else {})
    else:
        settings = {"channels": (4, 8, 16, 32), "layers": (1, 1, 1, 1)} if narrow else {}
    return replace(
        backbone,
        repository=None,
        preprocessing=replace(backbone.preprocessing, size=size),
        settings=backbone.settings | settings,
    )


@pytest.fixture(scope="module", params=["narrow", pytest.param("wide", marks=pytest.mark.paper)])
def paper(request, stand_ins, tmp_path_factory):
    """Put the stand-ins in place, and yield the cuts. Studies share a cache, as in a real run."""
    narrow = request.param == "narrow"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OODLIB_DATA", str(stand_ins))
        patch.setenv("OODLIB_CACHE", str(tmp_path_factory.mktemp("cache")))
        for name, backbone in pretrained.BACKBONES.items():
            if backbone.repository:
                patch.setitem(pretrained.BACKBONES, name, untrained(backbone, narrow))
        if narrow:
            # So few steps in float32 give nearly the same networks on any processor.
            patch.setattr(hardware, "training_precision", lambda: "float32")
            for name in ("resnet18", "resnet34"):
                widths, pool_stem = models.NETWORKS[name]
                patch.setitem(models.NETWORKS, name, (tuple(w // 16 for w in widths), pool_stem))
        yield CUTS | (NARROW_CUTS if narrow else {})


def largest(value):
    if isinstance(value, list | dict):
        return max(map(largest, value.values() if isinstance(value, dict) else value), default=0)
    return value if isinstance(value, int) else 0


def cut(study, cuts):
    """Return the study's parameters under ``paper``, with lengths and counts cut."""
    values = parameters.defaults(study) | parameters.resolve(study, "paper", {})
    cuts = cuts | OWN_CUTS.get(study, {})
    for name, value in values.items():
        if name in cuts:
            values[name] = cuts[name](value) if callable(cuts[name]) else cuts[name]
        else:
            assert largest(value) < 500, f"{study}'s {name} is {value}. Add it to CUTS."
    return values


@pytest.mark.parametrize("study", parameters.studies())
def test_a_study_runs_under_the_paper_profile(study, paper, tmp_path):
    values, namespace = cut(study, paper), {"__name__": "__main__", "display": lambda *_: None}
    with plt.rc_context():
        for number, cell in enumerate(
            json.loads(parameters.studies()[study].read_bytes())["cells"]
        ):
            if cell["cell_type"] == "code":
                # In a file, since a notebook may read its own functions' source.
                (path := tmp_path / f"cell{number}.py").write_text("".join(cell["source"]))
                exec(compile(path.read_text(), path, "exec"), namespace)
                plt.close("all")
            if "parameters" in cell["metadata"].get("tags", []):
                namespace |= values | {"output_dir": str(tmp_path / "run")}
    results = Results(tmp_path / "run")
    assert results["metrics"].auroc.between(0, 1).all()
    assert len(results[{"speed": "targets", "leaderboard": "standings"}.get(study, "claims")])
    asked = {name for known, oods in values.get("pairs", {}).items() for name in [known, *oods]}
    asked |= {values["id_set"], *values.get("ood_sets", [])} if "id_set" in values else set()
    assert asked <= {part["set"] for part in results.record["data"]}
