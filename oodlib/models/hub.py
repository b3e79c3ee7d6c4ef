"""Models of timm and of transformers: by name, from the Hugging Face Hub or from a folder."""

import json
from pathlib import Path
from typing import Any

import torch
from torch import nn

from oodlib.extraction.hooks import hooked
from oodlib.models import pretrained
from oodlib.models.wrapper import Preprocessing, Pretrained, linear_head


def from_folder(folder: Path) -> Pretrained:
    """Build the model that timm or transformers saved in a folder."""
    source, config = f"local-dir:{folder}", folder / "config.json"
    if not config.is_file():
        raise FileNotFoundError(f"Cannot get the model {folder}: there is no {config}.")
    if _is_of_transformers(config):
        return _from_transformers(source, str(folder))
    return from_timm(source)


def from_hub(name: str) -> Pretrained:
    """Build the model of a repository, which is ``OWNER/NAME`` or ``OWNER/NAME@REVISION``."""
    from huggingface_hub import hf_hub_download

    repository, _, revision = name.partition("@")
    try:
        config = hf_hub_download(repository, "config.json", revision=revision or None)
    except OSError as error:
        raise OSError(f"Cannot get the model {name}, as a folder or a Hub id: {error}") from error
    if _is_of_transformers(Path(config)):
        return _from_transformers(f"hf-hub:{name}", repository, revision=revision or None)
    return from_timm(f"hf-hub:{name}")


def from_timm(name: str) -> Pretrained:
    """Build one of the ``BACKBONES``, or any model that ``timm.create_model`` has weights for."""
    preprocessing, network = pretrained.build(name)
    if network.num_classes:
        model = _split(preprocessing, network, "logits")
    else:
        model = Pretrained(preprocessing, network, nn.Identity())
    classifier = network.get_classifier()
    if _are_same(classifier, model.head):  # the usual case, which needs no hooks
        places = {module: place for place, module in network.named_modules()}
        network.set_submodule(places[classifier], nn.Identity())
        model.head, model.reading = classifier, None

    config = network.pretrained_cfg
    bare = name == config["architecture"] and name not in pretrained.BACKBONES
    model.source = f"{name}.{config['tag']}" if bare and config.get("tag") else name
    names = config.get("label_names") or []
    pairs = names.items() if isinstance(names, dict) else enumerate(names)
    model.class_names = {int(output): label for output, label in pairs}
    return model


def _are_same(layer: Any, head: Any) -> bool:
    linear = isinstance(layer, nn.Linear) and isinstance(head, nn.Linear)
    return linear and torch.equal(layer.weight, head.weight)


@torch.no_grad()
def _split(preprocessing: Preprocessing, network: nn.Module, output: str) -> Pretrained:
    """Give a network the linear head that ``extract`` finds in it, if it finds one."""
    image = torch.rand(1, 3, 8, 8, generator=torch.Generator().manual_seed(0))
    with hooked(network.eval(), output=output) as read:
        found = read(preprocessing(image))
    head: nn.Module | None = None
    if "weight" in found:
        head = linear_head(found["weight"], found.get("bias"))
    elif "logits" not in found:
        head = nn.Identity()
    return Pretrained(preprocessing, network, head, {"output": output})


def _is_of_transformers(config: Path) -> bool:
    return "model_type" in json.loads(config.read_bytes())


def _from_transformers(source: str, place: str, **options: Any) -> Pretrained:
    try:
        import transformers
    except ImportError as error:
        raise RuntimeError(f"{place} needs `pip install transformers`.") from error

    options["trust_remote_code"] = False
    config = transformers.AutoConfig.from_pretrained(place, **options)
    classifies = any("Classification" in name for name in config.architectures or ())
    kind: Any = (transformers.AutoModel, transformers.AutoModelForImageClassification)[classifies]
    processor = transformers.AutoImageProcessor.from_pretrained(place, **options)
    network, loaded = kind.from_pretrained(
        place, output_loading_info=True, weights_only=True, **options
    )
    if missing := sorted(loaded["missing_keys"]):
        raise ValueError(f"{place} lacks {len(missing)} of its model's weights: {missing[0]}.")
    output = "logits" if classifies else "features"
    model = _split(_preprocessing_of(processor, place), network.float(), output)
    model.source = source
    if classifies and not config.id2label[0].startswith("tench"):  # ImageNet's first class
        model.class_names = dict(config.id2label)
    return model


def _preprocessing_of(processor: Any, name: str) -> Preprocessing:
    """Return what a transformers processor does, in a form that ODIN can differentiate."""
    wave = (1 + torch.linspace(0, 20, 256).sin()) / 2
    image = (255 * (wave[:, None] * wave).expand(3, -1, -1)).byte()
    expected = processor(image, return_tensors="pt")["pixel_values"]
    size = expected.shape[-1]
    colours = tuple(processor.image_mean), tuple(processor.image_std)
    interpolation = "bilinear" if processor.resample == 2 else "bicubic"  # as Pillow numbers them
    # Each processor has its own rule for the crop, so we look for the one that gives its result.
    for side in range(size, 3 * size // 2):
        ours = Preprocessing(size, size / (side + 1e-6), interpolation, *colours)
        if (ours(image[None] / 255) - expected).abs().mean() < 0.01:
            return ours
    raise ValueError(
        f"The preprocessing of {name} is more than a resize, a crop, a mean and a std. "
        "Write it into a network of your own, and give that as the model's factory."
    )
