"""What a model returns is read rightly, or not at all."""

import pytest
import timm
import torch
import torchvision
from torch import nn
from torch.nn.functional import linear, normalize

from oodlib import Activations, Guard, detectors, extract


class Ending(nn.Module):
    def __init__(self, end, outputs=3):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.ReLU())
        self.head, self.other, self.end = nn.Linear(6, outputs), nn.Linear(6, outputs), end

    def forward(self, inputs):
        return self.end(self, self.body(inputs))


@pytest.fixture
def inputs(rng):
    return torch.randn(20, 4, generator=rng)


def scores(name, found):
    return detectors.create(name).fit(found).score(found)


@pytest.mark.parametrize(
    "end",
    [
        lambda z: z,
        lambda z: z.squeeze(),
        lambda z: z.sigmoid(),
        lambda z: z.sigmoid()[:, 0],
        lambda z: 100 * z.sigmoid(),
        lambda z: z.sigmoid().log(),
        nn.LogSigmoid(),
        lambda z: torch.cat([torch.zeros_like(z), z], 1),
        lambda z: torch.cat([-z / 2, z / 2], 1),
        lambda z: torch.cat([1 - z.sigmoid(), z.sigmoid()], 1),
        lambda z: torch.cat([0 * z, z], 1).softmax(1),
    ],
)
@pytest.mark.parametrize("size", [1, 20])
def test_one_logit_is_two_classes_however_it_is_spelt(end, size, inputs):
    model = Ending(lambda m, f: end(m.head(f)), 1)
    found, z = extract(model, inputs.split(size)), model.head(model.body(inputs))
    torch.testing.assert_close(found.logits, torch.cat([-z / 2, z / 2], 1))
    torch.testing.assert_close(found.features @ found.weight.T + found.bias, found.logits)


@pytest.mark.parametrize("name", ["msp", "max_logit", "energy", "entropy", "gen"])
def test_with_one_logit_the_undecided_image_is_the_most_ood(name):
    low, middle, high = scores(name, Activations(logits=[[-10.0], [0], [10]]))
    assert middle > low == high


@pytest.mark.parametrize(
    "end",
    [
        *(nn.Softmax(1), nn.LogSoftmax(1), nn.Sigmoid(), nn.LogSigmoid()),
        *(lambda z: z.softmax(1).log(), lambda z: 100 * z.softmax(1)),
    ],
)
def test_probabilities_are_never_logits(end):
    model = Ending(lambda m, f: end(m.head(f) / 2), 2)
    model.head.load_state_dict({"weight": torch.zeros(2, 6), "bias": torch.tensor([8.0, 0])})
    found = extract(model, [torch.zeros(2, 4)])
    assert scores("msp", found).tolist() == pytest.approx([0.01815] * 2, abs=1e-5)


def test_the_logits_are_what_went_into_the_softmax(inputs):
    model = Ending(lambda m, f: (m.head(f) / 2).softmax(1))
    found = extract(model, [inputs])
    torch.testing.assert_close(found.logits, model.head(found.features) / 2)


@pytest.mark.parametrize("end", [lambda p: p, torch.log])
def test_probabilities_with_no_logits_behind_them_serve_msp_but_not_energy(end, inputs):
    model = Ending(lambda m, f: end((m.head(f).softmax(1) + m.other(f).softmax(1)) / 2))
    found = extract(model, [inputs])
    torch.testing.assert_close(end(found.logits.exp()), model(inputs))
    torch.testing.assert_close(scores("msp", found).float(), -found.logits.amax(1))
    with pytest.raises(ValueError, match="log-probabilities"):
        scores("energy", found)


@pytest.mark.parametrize("name", ["max_logit", "vim", "nnguide", "openmax", "excel", "fusion"])
def test_a_detector_of_the_logits_level_refuses_log_probabilities(name, inputs):
    found = Activations(features=inputs, logits=inputs.log_softmax(1), labels=inputs.argmax(1))
    with pytest.raises(ValueError, match="log-probabilities"):
        detectors.create(name).fit(found)


@pytest.mark.parametrize("digits", [3, 7])
def test_probabilities_passed_as_logits_stop_only_a_detector_of_logits(inputs, digits):
    found = Activations(features=inputs, logits=inputs.softmax(1).round(decimals=digits))
    with pytest.raises(ValueError, match="probabilities as logits"):
        scores("msp", found)
    detectors.create({"knn": {"k": 1}}).fit(found)


@pytest.mark.parametrize(
    "end",
    [
        lambda m, f: m.head.forward(f),
        lambda m, f: linear(f, weight=m.head.weight, bias=m.head.bias),
        lambda m, f: linear(normalize(f), normalize(m.head.weight)),
        lambda m, f: (m.head(f), m.other(f).relu())[0],
        lambda m, f: (m.head(f) + m.other(f.square())) / 2,
        lambda m, f: torch.stack([m.head(f), m.other(f), m.head(2 * f)]).sum(0),
    ],
)
def test_the_head_is_the_one_that_gives_the_output(end, inputs):
    found = extract(model := Ending(end), [inputs])
    weight, bias = found.head()
    assert found.weight is not None
    torch.testing.assert_close((found.features.double() @ weight.T + bias).float(), model(inputs))


def test_an_output_that_no_head_explains_is_refused_until_it_is_declared(inputs):
    model = Ending(lambda m, f: 0.3 * m.head(f) + 0.7 * m.other(f))
    with pytest.raises(ValueError, match="logits or features"):
        extract(model, [inputs])
    with pytest.raises(ValueError, match="logits or features"):
        Guard.fit(model, [inputs], [torch.randn(200, 4)], detector="msp")
    assert extract(model, [inputs], check=False).logits.equal(model(inputs))  # as a stored guard
    assert extract(model, [inputs], output="logits").logits.equal(model(inputs))
    assert extract(model, [inputs], output="features").features.equal(model(inputs))


@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("convert", [lambda m, _: torch.jit.script(m), torch.jit.trace])
def test_torchscript_gives_logits_only_if_it_ends_in_a_linear_layer(convert, inputs):
    model = nn.Sequential(nn.Linear(4, 6), nn.ReLU(), nn.Linear(6, 3))
    torch.testing.assert_close(extract(convert(model, inputs), [inputs]).logits, model(inputs))
    with pytest.raises(ValueError, match="logits or features"):
        extract(convert(model[:2], inputs), [inputs])


def without_fc():
    model = torchvision.models.resnet.ResNet(torchvision.models.resnet.BasicBlock, [1] * 4)
    return nn.Sequential(*list(model.children())[:-1])


@pytest.mark.parametrize(
    "build",
    [
        lambda: timm.create_model("test_resnet", num_classes=0),
        lambda: timm.create_model("test_vit", num_classes=0, img_size=32),
        lambda: timm.create_model("test_convnext", num_classes=0),
        lambda: timm.create_model("test_efficientnet", num_classes=0),
        lambda: timm.create_model("mobilenetv3_small_050", num_classes=0),
        lambda: nn.Sequential(nn.Flatten(), nn.Linear(3072, 5), nn.ReLU(), nn.Dropout()),
        without_fc,
    ],
)
@pytest.mark.parametrize("count", [1, 3])
def test_an_embedding_is_features_and_not_logits(build, count, rng):
    model, images = build().eval(), torch.rand(count, 3, 32, 32, generator=rng)
    found = extract(model, [images])
    torch.testing.assert_close(found.features, model(images).flatten(1))
    with pytest.raises(ValueError, match="no head gives features only"):
        scores("msp", found)


def test_a_relu_that_changes_nothing_in_this_batch_still_ends_a_hidden_layer():
    model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
    nn.init.constant_(model[0].bias, 5)
    assert extract(model, [torch.zeros(3, 2)]).logits is None


@pytest.mark.parametrize(
    ("compare", "reads"),
    [
        (lambda f, w: 16 * linear(normalize(f), normalize(w)), normalize),
        (lambda f, w: normalize(f) @ normalize(w).T / 0.1, normalize),
        (lambda f, w: torch.einsum("cd,nd->nc", normalize(w), normalize(f)), normalize),
        (lambda f, w: 16 * torch.cosine_similarity(w[None], f[:, None], dim=2), torch.clone),
        (lambda f, w: -torch.cdist(f, w.to(f)), torch.clone),
    ],
)
@pytest.mark.parametrize("size", [1, 3, 20])  # with 3, the weights too have a row for each input
def test_a_cosine_or_a_distance_head_has_features(compare, reads, size, inputs):
    model = Ending(lambda m, f: compare(f, m.head.weight))
    found = extract(model, inputs.split(size))
    torch.testing.assert_close(found.features, reads(model.body(inputs)))
    torch.testing.assert_close(found.logits, model(inputs))
