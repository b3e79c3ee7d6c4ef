import numpy as np
import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset

from oodlib import Activations, detectors, extract, models
from oodlib.extraction.hooks import hooked


@pytest.fixture
def images(rng):
    return torch.rand(10, 3, 16, 16, generator=rng)


def test_one_pass_gives_every_field(images):
    model, calls = models.create("tiny", 4).eval(), []
    model.register_forward_pre_hook(lambda _, inputs: calls.append(len(inputs[0])))
    found = extract(model, DataLoader(TensorDataset(images, torch.arange(10)), batch_size=4))
    assert sum(calls) == len(images) + 4  # the first two run twice more, as a check
    first = model.blocks[0](model.stem((images - 0.5) / 0.25))
    torch.testing.assert_close(found.logits, model(images))
    torch.testing.assert_close(found.features @ found.weight.T + found.bias, found.logits)
    torch.testing.assert_close(found.blocks["blocks.0"], first.mean((2, 3)))
    torch.testing.assert_close(found.block_energies["blocks.0"], -first.flatten(1).logsumexp(1))
    assert list(found.blocks) == ["blocks.0", "blocks.1", "blocks.2"]
    assert found.labels.tolist() == list(range(10))


@pytest.mark.parametrize(
    ("options", "rows"),
    [
        ({"shuffle": True}, range(10)),
        ({"drop_last": True}, range(10)),
        ({"shuffle": True, "drop_last": True}, range(10)),
        ({"sampler": SubsetRandomSampler([7, 1, 4, 2, 9]), "drop_last": True}, [7, 1, 4, 2, 9]),
    ],
)
def test_a_loader_gives_each_input_once_and_in_order(options, rows, images):
    loader = DataLoader(TensorDataset(images, torch.arange(10)), batch_size=4, **options)
    found = extract(nn.Sequential(nn.Flatten(), nn.Linear(768, 3)), loader)
    assert found.labels.tolist() == list(rows)
    assert found.features.equal(images[list(rows)].flatten(1))


def test_a_loader_with_its_own_iteration_keeps_it_but_may_drop_nothing(images):
    class Doubling(DataLoader):
        def __iter__(self):
            return (2 * batch for batch in super().__iter__())

    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 3))
    found = extract(model, Doubling(images, batch_size=4, shuffle=True))
    torch.testing.assert_close(found.features.sum(0), 2 * images.flatten(1).sum(0))
    with pytest.raises(ValueError, match="drop_last=False"):
        extract(model, Doubling(images, batch_size=4, drop_last=True))


@pytest.mark.parametrize("fails", [False, True])
def test_the_model_is_handed_back_as_it_was(images, fails):
    model = models.create("tiny", 4).train()
    model.stem.eval().requires_grad_(False)

    def snapshot():
        modes = [(m.training, len(m._forward_hooks)) for m in model.modules()]
        values = {k: v.tolist() for k, v in model.state_dict().items()}
        return modes, values, [p.requires_grad for p in model.parameters()]

    before = snapshot()
    if fails:
        with pytest.raises(RuntimeError, match="channels"):
            extract(model, [images, images[:, :2]])
    else:
        extract(model, [images])
    assert snapshot() == before


def test_a_final_softmax_is_looked_through(images):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 3), nn.Softmax(1)).double()
    torch.testing.assert_close(extract(model, [images]).logits, model[:2](images.double()))


def test_what_follows_the_last_linear_layer_is_part_of_the_logits(rng):
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval()
    nn.init.constant_(model[1].weight, -0.5)
    inputs = torch.randn(50, 4, generator=rng)
    found = extract(model, [inputs])
    assert found.logits.equal(model(inputs)) and found.features.equal(inputs)
    weight, bias = found.head()
    torch.testing.assert_close((inputs.double() @ weight.T + bias).float(), found.logits)


@pytest.mark.parametrize("batch", [["a sentence"], {"a": torch.ones(2, 4), "b": torch.ones(2, 4)}])
def test_a_batch_that_has_no_clear_input_is_refused(batch):
    with pytest.raises(TypeError, match=r"not str|Which of \['a', 'b'\]"):
        extract(nn.Linear(4, 2), [batch])


def test_named_features_are_pooled(images):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.Conv2d(5, 2, 14), nn.Flatten())
    assert extract(model, [images]).features is None
    found = extract(model, [images], features="0")
    torch.testing.assert_close(found.features, model[0](images).mean((2, 3)))


def test_a_flattened_map_is_what_the_head_reads(images):
    model = nn.Sequential(nn.Conv2d(3, 2, 8, 8), nn.Flatten(), nn.Linear(8, 4))
    found = extract(model, [images])
    torch.testing.assert_close(found.features, model[:2](images))
    assert found.head()[0].shape == (4, 8)
    pooled = extract(model, [images], features="0")
    assert pooled.features.shape == (10, 2)
    assert pooled.weight is None


@pytest.mark.parametrize("end", [nn.Identity(), nn.Softmax(1), nn.LogSoftmax(1)])
@pytest.mark.parametrize("pool_first", [False, True])
def test_a_convolution_can_be_the_head(images, pool_first, end):
    layers = [nn.AdaptiveAvgPool2d(1), nn.Conv2d(5, 4, 1)][:: 1 if pool_first else -1]
    model = nn.Sequential(nn.Conv2d(3, 5, 3), *layers, nn.Flatten(), end)
    found = extract(model, [images])
    torch.testing.assert_close(found.features, model[0](images).mean((2, 3)))
    torch.testing.assert_close(found.logits, model[:-1](images))
    torch.testing.assert_close(found.features @ found.weight.T + found.bias, found.logits)


def test_squeezenet_has_features_but_no_linear_head(rng):
    torch.manual_seed(0)
    model = torchvision.models.squeezenet1_1(num_classes=20)
    images = torch.randn(2, 3, 48, 48, generator=rng)
    found = extract(model, [images])
    torch.testing.assert_close(found.features, model.features(images).mean((2, 3)))
    torch.testing.assert_close(found.logits, model.eval()(images))
    assert found.weight is None


def test_the_last_convolution_of_a_body_is_not_taken_for_a_head(images):
    body = nn.Conv2d(3, 5, 1), nn.BatchNorm2d(5), nn.Sigmoid(), nn.AdaptiveAvgPool2d(1)
    assert extract(nn.Sequential(*body, nn.Flatten()), [images]).features is None


@pytest.mark.parametrize("size", [(16, 16), (32, 32), (32, 16), (16, 32)])
@pytest.mark.parametrize("family", ["swin", "convnext"])
def test_maps_are_pooled_over_position_in_either_layout(family, size, rng):
    # With 8 channels, a side of 32 px gives a map whose shape cannot tell channels from positions.
    if family == "swin":
        model = timm.models.SwinTransformer(
            size, embed_dim=8, depths=[1], num_heads=[1], window_size=4
        )
        block, positions = "layers.0.blocks.0", (1, 2)
    else:
        model = timm.models.ConvNeXt(depths=[1, 0, 0, 0], dims=[8] * 4, output_stride=8)
        block, positions = "stages.0.blocks.0", (2, 3)
    maps = []
    model.get_submodule(block).register_forward_hook(lambda _, __, output: maps.append(output))
    found = extract(model, [torch.rand(2, 3, *size, generator=rng)])
    torch.testing.assert_close(found.blocks, {block: maps[0].mean(positions)})
    torch.testing.assert_close(found.features @ found.weight.T + found.bias, found.logits)


def test_a_sequence_with_its_channels_first(rng):
    model = nn.Sequential(nn.Conv1d(2, 5, 3), nn.Flatten(), nn.Linear(35, 3))
    signals = torch.rand(4, 2, 9, generator=rng)
    found = extract(model, [signals], blocks=["0"])
    torch.testing.assert_close(found.blocks["0"], model[0](signals).mean(2))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_model_in_half_precision(images, dtype):
    model = nn.Sequential(nn.Flatten(), nn.Linear(768, 8), nn.ReLU(), nn.Linear(8, 3))
    exact = extract(model, [images])
    found = extract(model.to(dtype), [images], keep_images=True)
    torch.testing.assert_close(found.features, exact.features, rtol=0, atol=0.05)
    assert detectors.create("odin").fit(found).score(found).isfinite().all()
    assert {parameter.dtype for parameter in model.parameters()} == {dtype}


def test_inputs_go_to_the_models_device(images):
    model = nn.Sequential(nn.Conv2d(3, 4, 16), nn.Flatten()).to("meta")
    with hooked(model, blocks=["0"]) as read:
        assert {tensor.device.type for tensor in read(images).values()} == {"meta"}
    with pytest.raises(NotImplementedError, match=r"(?i)meta"):  # it has no values to bring back
        extract(model, [images])
    assert model.training
    assert all(parameter.is_meta for parameter in model.parameters())


def test_what_a_model_does_on_changing_mode_is_undone(images):
    class Merging(nn.Linear):
        """Like an adapter that adds itself to the weights for evaluation."""

        def train(self, mode=True):
            self.bias.data += self.training - mode
            return super().train(mode)

    model = nn.Sequential(nn.Flatten(), Merging(768, 3))
    nn.init.zeros_(model[1].bias)
    assert extract(model, [images]).bias.tolist() == [1, 1, 1]
    assert model[1].bias.tolist() == [0, 0, 0]


def test_odin_hands_back_a_frozen_model_in_training_mode(images):
    model = models.create("tiny", 4).train()
    model.stem.requires_grad_(False)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    found = extract(model, [images], keep_images=True)
    detectors.create("odin").fit(found).score(found)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert all(module.training for module in model.modules())
    assert all(parameter.grad is None for parameter in model.parameters())
    assert not any(parameter.requires_grad for parameter in model.stem.parameters())


def test_bad_input(images):
    model = models.create("tiny", 4)
    with pytest.raises(ValueError, match=r"Did you mean 'blocks\.1'"):
        extract(model, [images], blocks=["block.1"])
    with pytest.raises(ValueError, match="empty"):
        extract(model, [])
    with pytest.raises(ValueError, match="Batches must agree, but one gave images"):
        extract(model, [images, images[..., :8]], keep_images=True)
    with pytest.raises(ValueError, match="one row an input"):
        extract(model, [(images, [0, 1])])
    with pytest.raises(TypeError, match="batches"):
        extract(model, images)
    with pytest.raises(ValueError, match=r"\(inputs, classes\)"):
        extract(nn.Conv2d(3, 5, 3), [images])


def test_activations_check_their_shapes():
    with pytest.raises(ValueError, match="one row an input"):
        Activations(features=np.zeros((3, 2)), labels=[0, 1])
    with pytest.raises(ValueError, match="logits must be 2-dimensional"):
        Activations(logits=np.zeros(3))
    assert Activations(logits=np.eye(2)[::-1])[1:].logits.tolist() == [[1, 0]]
