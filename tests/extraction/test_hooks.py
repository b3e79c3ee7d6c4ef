from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pandas as pd
import pytest
import timm
import torch
import torchvision
from torch import nn

from oodlib import Activations, detectors, extract, models


@pytest.fixture
def images(rng):
    return torch.rand(24, 3, 16, 16, generator=rng)


@pytest.mark.parametrize("training", [False, True])
def test_threads_that_share_a_model_get_the_serial_result(images, training):
    model = models.create("tiny", 4).train(training)
    odin = detectors.create("odin").fit(extract(model, [images]))

    def work(batch):
        if not training:
            model(1 - batch)  # the user's own call, beside another thread's hooks
        found = extract(model, [batch], keep_images=True)
        return found.rows() | {"odin": odin.score(found)}

    batches = images.split(2) * 4
    with ThreadPoolExecutor(8) as pool:
        torch.testing.assert_close(list(pool.map(work, batches)), list(map(work, batches)))
    assert {module.training for module in model.modules()} == {training}


def test_a_compiled_model_that_has_already_run(images):
    model = models.create("tiny", 4).eval()
    compiled = torch.compile(model, backend="eager")
    with torch.no_grad():
        compiled(images)
    torch.testing.assert_close(extract(compiled, [images]).rows(), extract(model, [images]).rows())
    names = ["blocks.0", "_orig_mod.blocks.1"]
    assert list(extract(compiled, [images], blocks=names).blocks) == names


@pytest.mark.parametrize("cuda", [False, True])
def test_tf32_is_off_for_a_model_on_cuda_alone(cuda, monkeypatch):
    monkeypatch.setattr(nn.Parameter, "is_cuda", cuda, raising=False)
    model, seen = nn.Linear(4, 2), []
    model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.conv.fp32_precision))
    extract(model, [torch.ones(1, 4)])
    assert set(seen) == {"ieee" if cuda else "tf32"}


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.twice, self.once = (nn.Sequential(nn.Linear(4, 4)) for _ in range(3))
        self.head = nn.Linear(4, 2)

    def forward(self, inputs):
        return self.head(self.once(self.twice(self.twice(self.body.forward(inputs)))))


@pytest.mark.parametrize(("name", "fault"), [("body", "never ran"), ("twice", "ran 2 times")])
def test_a_named_module_must_run_once(name, fault):
    for options in ({"features": name, "blocks": []}, {"blocks": [name]}):
        with pytest.raises(ValueError, match=f"'{name}' {fault}"):
            extract(Odd(), [torch.ones(3, 4)], **options)


def test_a_block_that_we_chose_is_left_out_with_a_word():
    with pytest.warns(UserWarning, match="2 of the model's blocks are left out: 'body' never ran"):
        assert list(extract(Odd(), [torch.ones(3, 4)]).blocks) == ["once"]


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv3d(2, 5, 1), nn.Conv3d(5, 2, 1)

    def forward(self, inputs):
        return inputs + self.second(self.first(inputs).relu())


def test_blocks_of_any_name_and_volumes(rng):
    model = nn.Sequential(Unit(), Unit(), nn.AdaptiveAvgPool3d(1), nn.Flatten(), nn.Linear(2, 3))
    volumes = torch.rand(4, 2, 2, 3, 2, generator=rng)
    found = extract(model, [volumes])
    assert list(found.blocks) == ["0", "1"]
    torch.testing.assert_close(found.blocks["0"], model[0](volumes).mean((2, 3, 4)))


@pytest.mark.parametrize(
    ("build", "kinds"),
    [
        (lambda: torchvision.models.resnet18(), {"BasicBlock": 8}),
        (lambda: torchvision.models.efficientnet_b0(), {"MBConv": 16}),
        (lambda: torchvision.models.vit_b_32(), {"EncoderBlock": 12}),
        (lambda: torchvision.models.swin_t(), {"SwinTransformerBlock": 12}),
        (lambda: torchvision.models.convnext_tiny(), {"CNBlock": 18}),
        (lambda: timm.create_model("resnet50"), {"Bottleneck": 16}),
        (lambda: timm.create_model("vit_small_patch14_dinov2"), {"Block": 12}),
        (lambda: timm.create_model("convnext_atto"), {"ConvNeXtBlock": 12}),
    ],
)
def test_blocks_are_found_by_structure(build, kinds, monkeypatch):
    from oodlib.extraction import blocks

    monkeypatch.setattr(blocks, "_LONE_BLOCKS", ())
    monkeypatch.setattr(torch.Tensor, "item", lambda self: 0.0)  # a meta tensor has no values
    with torch.device("meta"):
        modules = dict(build().named_modules())
    found = pd.Series(type(modules[name]).__name__ for name in blocks.find(modules))
    assert found.value_counts().to_dict() == kinds


@pytest.mark.parametrize(
    "labels",
    [
        ["dog", "cat", "dog"],
        np.array(["dog", "cat", "dog"], dtype=object),
        pd.Series(["dog", "cat", "dog"], dtype="category"),
        torch.tensor([[1], [0], [1]], dtype=torch.uint8),
        torch.tensor([[0.0, 1], [1, 0], [0, 1]]),
        np.array([1.0, 0, 1]),
        [True, False, True],
    ],
)
def test_labels_of_any_ordinary_kind(labels):
    inputs = np.ones((3, 4), dtype=np.float32)
    batches = [{"image": inputs[rows], "label": labels[rows]} for rows in (slice(1), slice(1, 3))]
    for found in (extract(nn.Linear(4, 2), batches), Activations(features=inputs, labels=labels)):
        assert (found.labels.tolist(), found.labels.dtype) == ([1, 0, 1], torch.long)
        assert found[1:].classes == (("cat", "dog") if isinstance(labels[0], str) else None)


def test_text_labels_are_numbered_anew_when_joined():
    whole = Activations.concatenate([Activations(labels=["dog"]), Activations(labels=["cat"])])
    assert (whole.labels.tolist(), whole.classes) == ([1, 0], ("cat", "dog"))


@pytest.mark.parametrize("labels", [["a", None], ["a", np.nan], [0, np.nan]])
def test_missing_labels_are_refused(labels):
    with pytest.raises(ValueError, match="missing"):
        Activations(labels=labels)


@pytest.mark.parametrize(
    "labels", [torch.ones(24, 3).tril(), torch.zeros(24, 5, 5), {"boxes": torch.ones(24, 4)}]
)
def test_labels_that_give_no_one_class_stop_only_a_detector_that_needs_them(labels, images):
    found = extract(models.create("tiny", 3), [(images, labels)])
    assert detectors.create("energy").fit(found).score(found).shape == (24,)
    with pytest.raises(ValueError, match=r"needs labels.*multi-hot"):
        detectors.create("mahalanobis").fit(found)


def test_accuracy_counts_only_labels_that_name_a_logit():
    logits = torch.eye(3)[[0, 1, 2, 2, 0]]
    assert Activations(logits=logits, labels=[0, 1, 2, 0, -1]).accuracy == 0.75
    assert np.isnan(Activations(logits=logits, labels=[*"abcca"]).accuracy)
    assert np.isnan(Activations(logits=logits).accuracy)


def test_labels_of_minus_and_plus_one_are_kept():
    found = extract(nn.Linear(4, 1), [(torch.ones(2, 4), torch.tensor([-1.0, 1]))])
    assert found.labels.tolist() == [-1, 1]


@pytest.mark.parametrize("wrap", [list, np.array, lambda v: torch.tensor(v)[:, None, None]])
def test_noise_for_each_channel_undoes_the_loaders_scaling(images, wrap):
    class Scaled(nn.Module):
        def forward(self, inputs):
            return inputs * spread

    model, spread = models.create("tiny", 4).eval(), torch.tensor([0.5, 0.25, 2])[:, None, None]
    plain = extract(model, [images], keep_images=True)
    scaled = extract(nn.Sequential(Scaled(), model), [images / spread], keep_images=True)
    each = detectors.create("odin", noise=wrap([0.02, 0.04, 0.005]), temperature=1).fit(scaled)
    one = detectors.create("odin", noise=0.01, temperature=1).fit(plain)
    torch.testing.assert_close(each.score(scaled), one.score(plain))
    with pytest.raises(ValueError, match="each of the 3 channels"):
        detectors.create("odin", noise=[0.1, 0.1]).fit(plain).score(plain)


class Tokens(nn.Module):
    """Reads each token alone, and is told nothing of the padding."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(9, 4)

    def forward(self, input_ids):
        return {"last_hidden_state": self.table(input_ids)}


class Wrapper(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *args, **kwargs):
        assert set(kwargs) == {"input_ids", "attention_mask"}
        return self.inner(kwargs["input_ids"])


@pytest.mark.parametrize(("name", "wrap"), [("input_ids", 0), ("words", 0), ("input_ids", 1)])
def test_a_mask_counts_whether_or_not_the_model_names_it(name, wrap):
    model, ids = Tokens(), torch.tensor([[1, 2, 0], [3, 0, 0]])
    batch = {name: ids, "attention_mask": ids > 0, "row": torch.arange(2)}
    options = {"blocks": ["inner"]} if wrap else {"blocks": ["table"]}
    found = extract(Wrapper(model) if wrap else model, batch, **options)
    expected = torch.stack([model.table.weight[1:3].mean(0), model.table.weight[3]])
    torch.testing.assert_close([found.features, *found.blocks.values()], [expected] * 2)


def test_a_mask_in_the_place_of_the_labels_is_refused_at_the_first_batch():
    ids = torch.tensor([[1, 2, 0], [3, 0, 0]])
    with pytest.raises(ValueError, match="make each batch a dictionary"):
        extract(Tokens(), [(ids, ids > 0, [0, 1]), "not reached"])
    with pytest.raises(TypeError, match="return_tensors"):
        extract(Tokens(), {"input_ids": ids.tolist()})


def test_energies_can_be_skipped(images):
    model = models.create("tiny", 4)
    every, some = (extract(model, [images], energies=on).rows() for on in (True, False))
    assert {name.partition("/")[0] for name in every.keys() - some.keys()} == {"block_energies"}
    torch.testing.assert_close(some, {name: every[name] for name in some})


class Masked(Tokens):
    def forward(self, input_ids, mask):
        return {"logits": (self.table(input_ids) * mask[..., None]).sum(1)}


def test_a_mask_under_another_name_lets_no_padding_into_an_average(monkeypatch):
    model, ids = Masked(), torch.tensor([[1, 2, 0], [3, 0, 0]])
    batch = {"input_ids": ids, "mask": ids > 0}
    with pytest.raises(ValueError, match="does not take the batch's 'mask'"):
        extract(Tokens(), batch)
    with pytest.raises(ValueError, match="Add an attention_mask"):
        extract(model, batch, blocks=["table"], output="logits")
    found = extract(model, batch | {"attention_mask": ids > 0}, blocks=["table"], output="logits")
    torch.testing.assert_close(found.blocks["table"][1], model.table.weight[3])
    monkeypatch.setattr("oodlib.extraction.blocks.find", lambda _: ["table"])
    with pytest.warns(UserWarning, match="left out: 'table' may hold padding"):
        bare = extract(model, batch, output="logits")
    assert not bare.blocks and bare.logits.equal(found.logits)


def test_data_parallel_on_several_gpus_is_read_as_its_module(images):
    model = models.create("tiny", 4)
    parallel = nn.DataParallel(model)
    parallel.device_ids = [0, 1]
    found, expected = extract(parallel, [images]), extract(model, [images])
    assert found.features.equal(expected.features) and len(found.blocks) == 3
    assert parallel.device_ids == [0, 1]


class Applied(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, inputs):
        return self.function(inputs)


@pytest.mark.parametrize(
    ("layer", "size", "cause"),
    [
        (nn.BatchNorm2d(3, track_running_stats=False), 24, "BatchNorm '0' keeps no running"),
        (nn.BatchNorm2d(3, track_running_stats=False), 1, "BatchNorm '0' keeps no running"),
        (Applied(lambda x: x - x.mean(0)), 24, "the rest of the batch"),
        (Applied(nn.functional.dropout), 24, "chance"),
        (Applied(nn.functional.dropout), 1, "chance"),
        (Applied(lambda x: x * (1 + torch.randn_like(x) / 500)), 24, "chance"),
    ],
)
def test_a_model_that_depends_on_its_batch_or_on_chance_is_refused(layer, size, cause, images):
    model = nn.Sequential(layer, nn.Flatten(), nn.Linear(768, 3))
    batches = (images * torch.arange(1, 25)[:, None, None, None]).split(size)
    with pytest.raises(ValueError, match=cause):
        extract(model, batches)
    assert len(extract(model, batches, check=False)) == 24


def test_a_model_that_changes_its_input_in_place_is_not_taken_for_a_random_one(images):
    model = nn.Sequential(Applied(lambda x: x.mul_(2)), nn.Flatten(), nn.Linear(768, 3))
    assert extract(model, [images.clone()]).features.equal(2 * images.flatten(1))
