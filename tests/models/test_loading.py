"""Every kind of name that ``models.load`` takes."""

import pytest
import safetensors.torch
import timm
import torch

from oodlib import data, extract, models, training

IMAGES = torch.rand(2, 3, 16, 16, generator=torch.Generator().manual_seed(0))


def test_one_of_our_checkpoints(classifier):
    model = models.load(training.checkpoint(classifier))
    torch.testing.assert_close(model(IMAGES), classifier(IMAGES))
    torch.testing.assert_close(model.features(IMAGES), classifier.features(IMAGES))
    torch.testing.assert_close(models.load(model.source)(IMAGES), model(IMAGES))


def test_nobody_gets_our_untrained_network_by_accident():
    assert models.load("tiny", classes=["cat", "dog"])(IMAGES).shape == (2, 2)
    for name, classes in [("small", None), ("resnet18", ["cat", "dog"])]:
        with pytest.raises(ValueError, match="are untrained"):
            models.load(name, classes=classes)


def test_a_folder_that_timm_saved_by_any_of_its_names(tmp_path, monkeypatch):
    saved = timm.create_model("test_resnet", num_classes=2).eval()
    folder, config = tmp_path / "my" / "saved", {"label_names": ["cat", "dog"]}
    timm.models._hub.save_for_hf(saved, folder, config, safe_serialization=True)
    monkeypatch.chdir(tmp_path)
    for name in ("./my/saved", "my/saved", "local-dir:my/saved", folder, {"pretrained": folder}):
        model = models.load(name)
        assert model.source == f"local-dir:{folder}" and model.class_names == {0: "cat", 1: "dog"}
    torch.testing.assert_close(model(IMAGES), saved(model.preprocessing(IMAGES)))
    with pytest.raises(ValueError, match="file of weights needs a factory"):
        models.load("my/saved/model.safetensors")
    with pytest.raises(FileNotFoundError, match=r"there is no .*config\.json"):
        models.load("./my")


@pytest.mark.slow
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_folder_that_transformers_saved(dtype, tmp_path):
    transformers = pytest.importorskip("transformers")
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 16], depths=[1, 1])
    saved = transformers.ResNetForImageClassification(config).eval()
    processor = transformers.ConvNextImageProcessor(size={"shortest_edge": 64}, crop_pct=0.875)
    saved.to(dtype).save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    images = data.load("photos", "test", 96).images[:4]
    expected = saved.float()(**processor(list(images), return_tensors="pt")).logits.detach()
    model = models.load(tmp_path)
    torch.testing.assert_close(extract(model, [images / 255]).logits, expected, atol=2e-3, rtol=0)
    assert model.preprocessing.side == 73 and model.features(images / 255).shape == (4, 16)

    state = safetensors.torch.load_file(tmp_path / "model.safetensors")
    state = {k: v.clone() for k, v in state.items() if "classifier" not in k}
    safetensors.torch.save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="lacks 2 of its model's weights"):
        models.load(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "source", "features", "outputs"),
    [
        ("timm/resnet18.a1_in1k", "hf-hub:timm/resnet18.a1_in1k", 512, 1000),
        ("microsoft/resnet-50", "hf-hub:microsoft/resnet-50", 2048, 1000),
        ("facebook/dinov2-small", "dinov2_small", 384, None),
    ],
)
def test_a_hub_id(name, source, features, outputs):
    model = models.load(name)
    found = extract(model, [IMAGES[:1]])
    assert (model.source, found.features.shape[1], model.class_names) == (source, features, {})
    assert (None if found.logits is None else found.logits.shape[1]) == outputs
