"""What the ``cures`` lab calls: an extra class, many members, generative models, and the claims."""

import copy
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import torch
import zuko
from scipy.special import expit
from scipy.stats import entropy
from torch import nn
from torch.nn.functional import adaptive_avg_pool2d, cross_entropy, pad
from torch.utils.data import DataLoader, TensorDataset

from oodlib._utils import cache, hardware
from oodlib._utils.fingerprint import fingerprint
from oodlib.activations import Activations
from oodlib.data import ImageSet
from oodlib.detectors.gaussians import class_means, second_moment, squared_distances
from oodlib.experiment import Run, Scoreboard, Trial
from oodlib.models import ResNet
from oodlib.statistics import judge_mean
from oodlib.studies import published
from oodlib.training import Batch

with warnings.catch_warnings():
    # A dependency of laplace-torch calls the deprecated torch.jit.script when it is imported.
    warnings.filterwarnings("ignore", message=".*torch.jit.script")
    from laplace import Laplace

BATCH_SIZE = 64
LAPLACE = "Last-layer Laplace"


def with_extra_class(model: ResNet) -> ResNet:
    """Return a copy whose head has one more output. It starts as the mean of the others."""
    wider = copy.deepcopy(model)
    for name, old in model.head.named_parameters():
        setattr(wider.head, name, nn.Parameter(torch.cat([old, old.mean(0, keepdim=True)])))
    wider.head.out_features += 1
    return wider


@dataclass(frozen=True)
class ExtraClass:
    """Cross-entropy, with ``outliers`` added to each batch as the last class.

    They are as frequent as an average ID class.
    """

    outliers: ImageSet

    def __call__(self, model: nn.Module, batch: Batch) -> Iterator[torch.Tensor]:
        extra = model.get_parameter("head.bias").numel() - 1
        count = max(1, round(len(batch.images) / extra))
        logits = model(torch.cat([batch.images, batch.draw(self.outliers, count)]))
        yield cross_entropy(logits, pad(batch.labels, (0, count), value=extra))


def extra_class_odds(test: Activations) -> torch.Tensor:
    """Return the log-odds of the last class. Higher is more OOD."""
    logits = test.logits.double()
    return logits[:, -1] - logits[:, :-1].logsumexp(1)


class LastLayerLaplace:
    """Heads drawn from a Gaussian around the trained head (Daxberger et al., 2021).

    The Gaussian's precision is ``prior_precision`` plus the Kronecker-factored curvature of the
    cross-entropy summed over ``train``. More images therefore give heads that differ less.
    """

    def __init__(
        self, train: Activations, draws: int = 100, prior_precision: float = 1.0, seed: int = 0
    ) -> None:
        train.require(["features", "labels"], type(self).__name__)
        weight, bias = train.head()
        head = nn.utils.skip_init(nn.Linear, weight.shape[1], len(weight))
        head.load_state_dict({"weight": weight, "bias": bias})
        posterior = Laplace(head, "classification", "all", "kron", prior_precision=prior_precision)
        images = TensorDataset(train.features.float(), train.labels)
        posterior.fit(DataLoader(images, 1024, generator=torch.Generator()))
        drawn = posterior.sample(draws, generator=torch.Generator().manual_seed(seed)).detach()
        self.weights = drawn[:, : weight.numel()].reshape(draws, *weight.shape)
        self.biases = drawn[:, weight.numel() :]

    def logits(self, test: Activations) -> torch.Tensor:
        """Return the ``(draws, images, classes)`` logits of every head."""
        return test.features.float() @ self.weights.mT + self.biases[:, None]


def total_uncertainty(logits: torch.Tensor) -> torch.Tensor:
    """Return the entropy, in nats, of the mean prediction of ``(members, images, classes)``."""
    return torch.special.entr(logits.double().softmax(2).mean(0)).sum(1)


def disagreement(logits: torch.Tensor) -> torch.Tensor:
    """Return the epistemic part: the total uncertainty less the members' own mean entropy.

    It is the mutual information between the member and the predicted class.
    """
    return total_uncertainty(logits) - torch.special.entr(logits.double().softmax(2)).sum(2).mean(0)


def mixture(train: Activations, blend: float) -> Callable[[Activations], torch.Tensor]:
    """Fit a Gaussian to each class's features. Return minus the log-density, in nats a feature.

    The classes share one covariance, which ``blend`` moves towards a multiple of the identity.
    """
    index = train.labels.unique(return_inverse=True)[1]
    means, priors = class_means(train.features, index), index.bincount() / len(index)
    variances, directions = torch.linalg.eigh(second_moment(train.features, means, index))
    variances = (1 - blend) * variances + blend * variances.mean()
    whitening, volume = directions / variances.sqrt(), (2 * torch.pi * variances).log().sum() / 2

    def loss(test: Activations) -> torch.Tensor:
        distances = squared_distances(test.features.double() @ whitening, means @ whitening)
        return (volume - (priors.log() - distances / 2).logsumexp(1)) / len(variances)

    return loss


class Flow(nn.Module):
    """RealNVP (Dinh et al., 2016) on whitened pixels. Its loss is in bits per dimension.

    The couplings start as the identity, so the untrained flow is the Gaussian that fits ``train``.
    Images are first averaged down to ``size`` pixels a side.
    """

    mean: torch.Tensor
    whitening: torch.Tensor
    log_determinant: torch.Tensor

    def __init__(self, train: ImageSet, size: int, seed: int = 0, width: int = 256) -> None:
        super().__init__()
        self.size = size
        generator = torch.Generator().manual_seed(seed)
        pixels = torch.cat([self._dequantise(images, generator) for images, _ in train.batches()])
        variances, directions = torch.linalg.eigh(pixels.T.double().cov())
        # No direction truly varies less than the dequantisation noise, however few the images.
        variances = variances.clamp(min=1 / 12)
        self.register_buffer("mean", pixels.mean(0))
        self.register_buffer("whitening", (directions * variances.rsqrt() @ directions.T).float())
        self.register_buffer("log_determinant", -variances.log().sum().float() / 2)
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            self.flow = zuko.flows.RealNVP(
                pixels.shape[1], transforms=4, randmask=True, hidden_features=(width, width)
            )
        for coupling in self.flow.transform.transforms:
            for parameter in coupling.hyper[-1].parameters():
                nn.init.zeros_(parameter)

    def _dequantise(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        """Spread each of the 256 levels over a unit interval, so that a density is bounded."""
        levels = (255 * adaptive_avg_pool2d(images, self.size)).round().flatten(1)
        return levels + torch.rand(levels.shape, generator=generator).to(levels)

    def forward(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        white = (self._dequantise(images, generator) - self.mean) @ self.whitening
        nats = -self.flow().log_prob(white) - self.log_determinant
        return nats / (white.shape[1] * math.log(2))


class Diffusion(nn.Module):
    """A network that predicts the noise added to an image, as in Ho et al., 2020.

    Its loss is the mean squared error of that prediction: at one random noise level in training,
    and averaged over ``levels`` evenly spaced ones in evaluation. The schedule is a cosine.
    """

    def __init__(self, size: int, seed: int = 0, width: int = 32, levels: int = 5) -> None:
        super().__init__()
        self.size, self.levels = size, levels
        layers: list[nn.Module] = []
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            for widths, gap in zip(pairwise([5, width, width, width]), (1, 2, 3), strict=True):
                layers += [nn.Conv2d(*widths, 3, padding=gap, dilation=gap), nn.SiLU()]
            self.network = nn.Sequential(*layers, nn.Conv2d(width, 3, 3, padding=1))

    def _error(
        self, clean: torch.Tensor, times: torch.Tensor, generator: torch.Generator
    ) -> torch.Tensor:
        angle = (times.to(clean) * math.pi / 2).view(-1, 1, 1, 1).expand_as(clean[:, :1])
        noise = torch.randn(clean.shape, generator=generator).to(clean)
        noisy = angle.cos() * clean + angle.sin() * noise
        # Under heavy noise the input is itself the answer, so the network only corrects it.
        correction = self.network(torch.cat([noisy, angle.cos(), angle.sin()], 1))
        return (angle.sin() * noisy + angle.cos() * correction - noise).square().mean((1, 2, 3))

    def forward(self, images: torch.Tensor, generator: torch.Generator) -> torch.Tensor:
        clean = 2 * adaptive_avg_pool2d(images, self.size) - 1
        if self.training:
            return self._error(clean, torch.rand(len(clean), generator=generator), generator)
        times = (torch.arange(self.levels) + 0.5) / self.levels
        return torch.stack([self._error(clean, time, generator) for time in times]).mean(0)


Model = TypeVar("Model", Flow, Diffusion)


def fit(model: Model, train: ImageSet, steps: int, seed: int = 0) -> Model:
    """Return a copy of ``model`` after ``steps`` of Adam on its mean loss. The result is cached.

    The classifiers' loop does not serve here: it is SGD, and it rounds weights to 16 bits.
    """
    if steps < 0:
        raise ValueError(f"steps must be 0 or more, not {steps}.")
    key = fingerprint((fit, model, train.digest, steps, seed))
    model = copy.deepcopy(model).to(hardware.device())

    def compute() -> cache.Tensors:
        generator = torch.Generator().manual_seed(seed)
        optimizer = torch.optim.Adam(model.train().parameters(), fused=True)
        for step in range(steps):
            optimizer.param_groups[0]["lr"] = 2e-3 * min((step + 1) / 20, 1 - step / steps)
            rows = torch.randint(len(train), (BATCH_SIZE,), generator=generator)
            optimizer.zero_grad()
            model(train.images[rows].to(hardware.device()) / 255, generator).mean().backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0, error_if_nonfinite=True)
            optimizer.step()
        return dict(model.state_dict())

    model.load_state_dict(cache.tensors("generative", key, compute))
    return model.eval()


def losses(model: Flow | Diffusion, images: torch.Tensor) -> torch.Tensor:
    """Return a fitted model's loss on each of some uint8 images. The result is cached."""
    key = fingerprint((losses, model, model.training, images))

    @torch.no_grad()
    def compute() -> cache.Tensors:
        generator = torch.Generator().manual_seed(0)
        batches = (batch.to(hardware.device()) / 255 for batch in images.split(BATCH_SIZE))
        return {"losses": torch.cat([model(batch, generator).cpu() for batch in batches])}

    return cache.tensors("generative", key, compute)["losses"]


def reliability(odds: Mapping[tuple[Trial, str], Mapping[Activations, Any]]) -> pd.DataFrame:
    """Compare the predicted with the observed share of OOD images, in five bins of probability.

    ``odds`` has each test set's log-odds, for each trial and outlier model. Those models that are
    OOD sets are judged, on an even mix of ID and OOD images.
    """
    parts = []
    for (trial, source), found in odds.items():
        for ood in trial.ood_data if source in trial.ood_data else []:
            model = "Right outlier model" if source == ood else "Wrong outlier model"
            for is_ood, test in enumerate([trial.test, trial.ood[ood]]):
                p, weight = expit(found[test]), 1 / len(test)
                part = {"model": model, "bin": (5 * p).astype(int).clip(max=4), "seed": trial.seed}
                part |= {"predicted": weight * p.astype(float), "observed": weight * is_ood}
                parts.append(pd.DataFrame(part).assign(weight=weight))
    sums = pd.concat(parts).groupby(["model", "bin", "seed"]).sum()
    shares = sums[["predicted", "observed"]].div(sums.weight, axis=0).groupby(["model", "bin"])
    seeds = {"seed_min": shares["observed"].min(), "seed_max": shares["observed"].max()}
    return shares.mean().assign(**seeds).reset_index()


def record_claims(
    run: Run,
    unseen: Scoreboard,
    outliers: int,
    lost: np.ndarray,
    extra: Scoreboard,
    growth: Scoreboard,
    doubts: pd.DataFrame,
    density: Scoreboard,
    losses: pd.DataFrame,
) -> None:
    """Judge each cure. One that did not take says nothing of its price, so it has a condition."""
    theirs, laplace = published("cures")["accuracy_lost"], published("cures_laplace")
    gain = unseen.compare([("Outlier exposure", "Control")], []).iloc[0]
    run.claim(
        "Outlier exposure lowers the accuracy on corrupted images.",
        f"Li et al.: it falls by over {theirs}% on corrupted CIFAR.",
        "Accuracy of the control less that with outlier exposure, over all corruptions",
        judge_mean(lost),
        f"We fine-tune briefly, on {outliers:,} outliers, and the corruptions are our own. "
        "A longer training may cost more. We read the paper's figure as points of accuracy.",
        source="li2025",
        size=theirs / 100,
        conditions={"outlier exposure beats the control at detection": gain.outcome == "win"},
    )
    own = extra.only(ood=list(run.parameters["extra_classes"]), sees="target").summary()
    run.claim(
        "An extra class helps most on OOD images that resemble its examples.",
        "Li et al.: a class of cups, or of skyscrapers, works only for OOD images like it.",
        "Mean AUROC on the relatives of a model's own extra class, less that on the other's",
        extra.compare([("own", "other")], [], label="relation").iloc[0],
        "We fine-tune a trained classifier, and the lists of relatives are our choice.",
        source="li2025",
        conditions={"each model finds its own class with an AUROC above 90": own.low.min() > 0.9},
    )
    doubt = doubts[doubts.method == LAPLACE].set_index("images").on_ood
    fewest, most = doubt.index.min(), doubt.index.max()
    total = growth.only(method=LAPLACE, detector="Total uncertainty")
    narrows = doubt[most] < doubt[fewest] / 2
    run.claim(
        "Last-layer Laplace detects worse as it is given more data.",
        f"Li et al.: AUROC {laplace['with_fewest']} with {laplace['fewest']:,} images and "
        f"{laplace['with_most']} with {laplace['most']:,}, against {laplace['without']} "
        "without it.",
        f"Mean AUROC with {fewest:,} images less that with {most:,}",
        total.compare([(fewest, most)], [], label="images").iloc[0],
        "The network stays fixed. Our prior is the weight decay's, and a wider one may give more.",
        source="li2025",
        size=(laplace["with_fewest"] - laplace["with_most"]) / 100,
        conditions={"more images at least halve the heads' disagreement on OOD images": narrows},
    )
    # Held-out ID images pick the best and the worst fit, with no look at any OOD image.
    best, *_, worst = losses[losses.detector == "Mixture"].sort_values("loss").setting
    run.claim(
        "A model with a better likelihood can be a worse detector.",
        "Li et al.: shown for a Gaussian mixture whose covariance is moved towards the identity.",
        "Mean AUROC of the mixture that fits ID features worst, less that of the one that fits "
        "best",
        density.only(detector="Mixture").compare([(worst, best)], [], label="setting").iloc[0],
        "The features are our own classifier's, and the mean hides differences between OOD sets.",
        source="li2025",
    )
    run.claim(
        "Estimating P(OOD | x) directly does better than the classifier's confidence.",
        "Li et al. propose it, and give no method or figure.",
        "Mean AUROC with the auxiliary outliers as the outlier model, less that of MSP",
        unseen.compare([("Direct", "msp")], []).iloc[0],
        "The estimator is ours. It sees auxiliary outliers and every block, and MSP sees neither.",
        source="ours",
    )


def epistemic_part(probabilities: np.ndarray) -> np.ndarray:
    """The exercise's reference: the entropy of the members' mean, less their mean entropy."""
    return entropy(probabilities.mean(0), axis=1) - entropy(probabilities, axis=2).mean(0)


def draw_members(random: np.random.Generator) -> tuple[np.ndarray]:
    """Return the probabilities of a few members, for a few images."""
    return (random.dirichlet(np.ones(3), size=random.integers(2, 5, size=2)),)
