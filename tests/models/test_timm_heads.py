"""One small timm model for each kind of head, loaded from a folder as a user's would be."""

import json
import pickle

import pytest
import timm
import torch
from safetensors.torch import save_file
from torch import nn

from oodlib import extract, models

CLASSES = ["a", "b", "c", "d", "e"]
IMAGES = torch.rand(3, 3, 32, 32, generator=torch.Generator().manual_seed(1))
VIT = {"img_size": 32, "embed_dim": 12, "depth": 1}
DEIT = "deit_tiny_distilled_patch16_224"

# Each kind: the architecture, what makes it small, and the number of its features.
KINDS = {
    "linear": ("test_resnet", {"zero_init_last": False}, 96),
    "norm first": ("test_convnext", {}, 64),
    "hidden convolution": ("mobilenetv3_small_050", {}, 1024),
    "two tokens": (DEIT, VIT, 24),
    "two branches": (
        "crossvit_tiny_240",
        {"img_size": 240, "embed_dim": [6, 12], "depth": [[1, 1, 0]]},
        18,
    ),
    "two normed heads": ("levit_128s", {"img_size": 32, "depth": [1, 1, 1]}, 2 * 384),
    "two normed heads in one": ("repvit_m0_9", {"depth": [1, 1, 1, 1]}, 2 * 384),
    "norm outside the classifier": ("efficientvit_m0", {"depth": [1, 1, 1]}, 192),
    "convolution (BiT)": ("resnetv2_50x1_bit", {"channels": [256] * 4}, 256),
    "convolution (DLA)": ("dla46_c", {}, 256),
    "MobileViT": ("mobilevit_xxs", {}, 320),
    "TNT": ("tnt_s_patch16_224", VIT, 12),
}


def saved(folder, architecture, settings, classes=CLASSES):
    """Save a model whose biases and norm statistics all matter. Return it and its name."""
    with torch.random.fork_rng(), torch.no_grad():
        torch.manual_seed(0)
        model = timm.create_model(architecture, num_classes=len(classes), **settings).eval()
        for name, tensor in model.state_dict().items():
            if tensor.is_floating_point() and tensor.ndim == 1:
                tensor += torch.rand_like(tensor) / (1 if name.startswith("head") else 10)
            elif name.startswith("head") and tensor.is_floating_point():
                tensor.normal_(0, 0.1)
    save_file(model.state_dict(), folder / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "crop_pct": 1.0}
    config = {"architecture": architecture, "num_classes": len(classes), "label_names": classes}
    config |= {"model_args": settings, "pretrained_cfg": inputs}
    (folder / "config.json").write_text(json.dumps(config))
    return model, f"local-dir:{folder}"


@pytest.mark.filterwarnings("ignore:.*blocks are left out")
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_trained_head_is_one_linear_layer_on_the_features(kind, tmp_path):
    *source, width = KINDS[kind]
    theirs, name = saved(tmp_path, *source)
    ours = pickle.loads(pickle.dumps(models.load(name)))
    features, logits = ours.features(IMAGES), theirs(ours.preprocessing(IMAGES))
    assert isinstance(ours.head, nn.Linear) and features.shape == (len(IMAGES), width)
    torch.testing.assert_close(ours.head(features), logits, rtol=1e-4, atol=1e-4)
    found = extract(ours, [IMAGES])
    assert found.features.equal(features) and found.weight.equal(ours.head.weight)


def test_an_mlp_heads_features_are_its_hidden_layer(tmp_path, monkeypatch):
    build, small = timm.models.metaformer._create_metaformer, {"depths": [1], "dims": [8]}
    monkeypatch.setattr(
        timm.models.metaformer, "_create_metaformer", lambda *a, **k: build(*a, **k | small)
    )
    theirs, name = saved(tmp_path, "convformer_s18", {})
    ours = models.load(name)
    assert torch.equal(ours.head.weight, theirs.head.fc.fc2.weight)
    torch.testing.assert_close(ours(IMAGES), theirs(ours.preprocessing(IMAGES)))


def test_a_distilled_transformers_features_are_both_its_tokens(tmp_path):
    theirs, name = saved(tmp_path, DEIT, VIT)
    ours = models.load(name)
    tokens = theirs.forward_features(ours.preprocessing(IMAGES))
    torch.testing.assert_close(ours.features(IMAGES), tokens[:, :2].flatten(1))


@pytest.mark.parametrize("kind", ["linear", "two tokens", "two normed heads in one"])
def test_a_headless_model_gives_its_features(kind, tmp_path):
    theirs, name = saved(tmp_path, *KINDS[kind][:2], classes=[])
    ours = models.load(name)
    assert type(ours.head) is nn.Identity
    torch.testing.assert_close(ours.features(IMAGES), theirs(ours.preprocessing(IMAGES)))


@pytest.mark.parametrize("width", [len(CLASSES), 10])
def test_a_head_that_is_not_linear_keeps_its_logits_and_gets_no_weights(
    width, tmp_path, monkeypatch
):
    # VOLO adds the largest logit that any token gets. With as many features as classes, only the
    # values can tell.
    small = {"layers": [1] * 4, "embed_dims": [width] * 4, "num_heads": [1] * 4, "img_size": 32}
    build = timm.models.volo._create_volo
    monkeypatch.setattr(timm.models.volo, "_create_volo", lambda *a, **k: build(*a, **k | small))
    theirs, name = saved(tmp_path, "volo_d1_224", {})
    found = extract(ours := models.load(name), [IMAGES])
    torch.testing.assert_close(found.logits, theirs(ours.preprocessing(IMAGES)))
    assert ours.head is None and found.weight is None


def test_a_model_that_gives_a_map_has_its_average_as_features(tmp_path):
    theirs, name = saved(tmp_path, "test_resnet", {"global_pool": ""}, classes=[])
    found = extract(ours := models.load(name), [IMAGES])
    torch.testing.assert_close(found.features, theirs(ours.preprocessing(IMAGES)).mean((2, 3)))
