"""Find the OOD images in an unlabelled pool, with a bound on the false discovery rate.

The construction is AdaDetect's (Marandon, Lei, Mary and Roquain, 2024). The known images are split
into a *null* part and a *calibration* part, and the calibration part is mixed into the pool. Any
score that is learnt without knowing which rows of that *mixture* are which treats a calibration
image and an ID image of the pool alike, so the first give valid p-values for the second.
"""

import hashlib
import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import scipy
import torch

from oodlib.activations import Activations
from oodlib.calibration import p_values
from oodlib.detectors import Detector
from oodlib.detectors.adaptive import adapt
from oodlib.detectors.copies import shared_images
from oodlib.detectors.fusion import LEAST_CALIBRATION, Fusion
from oodlib.detectors.linalg import CHUNK, l2_normalise
from oodlib.detectors.nearest import NearestNeighbour

#: Up to this many known images all calibrate. Beyond twice as many, half of them do.
FIRST_CALIBRATE = 100


class Screening(NamedTuple):
    """An entry for each image of the pool, in order. ``pd.DataFrame(it._asdict())`` is a table."""

    score: np.ndarray
    p_value: np.ndarray
    flagged: np.ndarray


def screen(
    train: Activations, known: Activations, pool: Activations, false_discovery_rate: float = 0.1
) -> Screening:
    """Flag the OOD images of a pool, so that on average at most this share of the flags is false.

    Args:
        train: Activations of the classifier's training images.
        known: Those of ID images that nothing was fitted on, drawn as the pool's ID images are.
            Their labels are not read.
        pool: Those of the images to judge. Their order and their labels change nothing.
        false_discovery_rate: The bound on the expected share of ID images among those flagged.
    """
    _check_rate(false_discovery_rate)
    return discoveries(
        *rescore(known, pool, *fixed_scores(train, known, pool)), false_discovery_rate
    )


def drift(train: Activations, known: Activations, pool: Activations) -> float:
    """Return a p-value for "the pool is drawn as the known images are"."""
    return drift_of_scores(*rescore(known, pool, *fixed_scores(train, known, pool)))


def fixed_scores(
    train: Activations, known: Activations, pool: Activations
) -> tuple[np.ndarray, np.ndarray]:
    """Score the known images and the pool with the ID-only detector that screening starts from.

    That is fusion, standardised on the null part. Without logits, or with too small a null part,
    it is the nearest neighbour.
    """
    _check_alike(train=train, known=known, pool=pool)
    for name, other in {"known images": known, "images of the pool": pool}.items():
        if again := shared_images(train, other):
            raise ValueError(f"{again} of the {name} are training images too. Leave them out.")
    known, pool = essentials(known), essentials(pool)
    null = known[_split(known)[0]]
    detector: Detector
    if train.logits is None or len(null) < LEAST_CALIBRATION:
        detector = NearestNeighbour().fit(train)
    else:
        labels = train.logits.argmax(1) if train.labels is None else train.labels
        detector = Fusion().fit(replace(train, labels=labels), null)
    # In the order of their content, so that even rounding cannot tell where a row came from.
    digests = np.r_[_digests(known), _digests(pool)]
    _, first, place = np.unique(digests, return_index=True, return_inverse=True)
    chunks = (_rows(known, pool, rows) for rows in torch.from_numpy(first).split(CHUNK))
    scores = torch.cat([detector.score(chunk) for chunk in chunks]).numpy()[place]
    return scores[: len(known)], scores[len(known) :]


def rescore(
    known: Activations, pool: Activations, known_scores: Any, pool_scores: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Return the scores of the calibration part and of the pool, given any detector's scores."""
    _check_alike(known=known, pool=pool)
    if again := shared_images(known, pool):
        raise ValueError(f"{again} images of the pool are known images too. Leave them out.")
    scores = np.r_[_scores(known_scores, len(known)), _scores(pool_scores, len(pool))]
    null, calibration = _split(known)
    scores = _learn(essentials(known), essentials(pool), scores, null)
    return scores[calibration], scores[len(known) :]


def learn(
    null: Activations, mixture: Activations, null_scores: Any, mixture_scores: Any
) -> np.ndarray:
    """Improve a detector's scores of a mixture, by what tells it from the null images.

    The order of the mixture's rows changes nothing. With under 60 null images, nothing is learnt.
    """
    _check_alike(null=null, mixture=mixture)
    scores = np.r_[_scores(null_scores, len(null)), _scores(mixture_scores, len(mixture))]
    return _learn(essentials(null), essentials(mixture), scores, np.arange(len(null)))[len(null) :]


def discoveries(
    calibration_scores: Any, pool_scores: Any, false_discovery_rate: float = 0.1
) -> Screening:
    """Flag by Benjamini and Hochberg's rule on conformal p-values (Bates et al., 2023).

    It flags the ``k`` smallest of ``m`` p-values, for the largest ``k`` at which they are all at
    most ``false_discovery_rate * k / m``.
    """
    _check_rate(false_discovery_rate)
    scores = _scores(pool_scores)
    p = p_values(torch.tensor(scores), torch.tensor(_scores(calibration_scores))).numpy()
    ordered = np.sort(p)
    passing = ordered[ordered <= false_discovery_rate * np.arange(1, len(p) + 1) / len(p)]
    return Screening(scores, p, p <= passing.max(initial=0))


def drift_of_scores(calibration_scores: Any, pool_scores: Any) -> float:
    """Return a p-value for "both sets of scores are drawn alike".

    It asks Fisher's exact test whether the pool holds too many of the highest half of all scores,
    of the highest quarter, and so on, or too few of the highest half, and allows for the number of
    questions by Bonferroni's rule.
    """
    pool = _scores(pool_scores)
    both = np.sort(np.r_[_scores(calibration_scores), pool])[::-1]
    cuts = both[(len(both) >> np.arange(1, max(2, len(both).bit_length() - 2))) - 1, None]
    above, ours = (both >= cuts).sum(1), (pool >= cuts).sum(1)
    chance = scipy.stats.hypergeom(len(both), len(pool), above)
    tails = np.r_[
        chance.sf(ours - 1), scipy.stats.hypergeom.cdf(ours[0], len(both), len(pool), above[0])
    ]
    return float(min(1, len(tails) * tails.min()))


def least_known(
    pool_size: int, outliers: int, false_discovery_rate: float = 0.1, learning: bool = True
) -> int:
    """Return the fewest known images with which this many clear outliers can be flagged.

    With ``outliers=pool_size`` it is the fewest with which anything can be. With ``learning`` off,
    the scores are fixed, and every known image calibrates.
    """
    _check_rate(false_discovery_rate)
    if not 1 <= outliers <= pool_size:
        raise ValueError(f"outliers must be from 1 to the pool's {pool_size}, not {outliers}.")
    level = false_discovery_rate * outliers / pool_size
    count = max(1, math.floor(1 / level) - 2)
    while 1 / (count + 1) > level:  # the formula can round either way, so ask the rule itself
        count += 1
    return 2 * count - 1 if learning and count > FIRST_CALIBRATE else count


def calibration_count(known: int) -> int:
    """Return how many of this many known images calibrate. The rest are the null part."""
    return max((known + 1) // 2, min(known, FIRST_CALIBRATE))


def essentials(images: Activations) -> Activations:
    """Keep only what screening reads: the features, and any logits and blocks."""
    return Activations(features=images.features, logits=images.logits, blocks=images.blocks)


def embed(known: Activations, images: Activations) -> np.ndarray:
    """Return a row of length 1 for each image. Images that depart alike from the known ones have
    a high cosine, and unrelated ones a cosine near 0."""
    _check_alike(known=known, images=images)
    usual, rows = _matrix(known), _matrix(images)
    return l2_normalise((rows - usual.mean(0)) / usual.std(0, correction=0).clamp(min=1e-6)).numpy()


def _learn(a: Activations, b: Activations, scores: np.ndarray, null: np.ndarray) -> np.ndarray:
    """Score the rows of ``a``, then of ``b``. The learner meets each once, in order of score."""
    digests = np.r_[_digests(a), _digests(b)]
    _, first, place = np.unique(digests, return_index=True, return_inverse=True)
    order = scores[first].argsort(kind="stable")
    rows, mixed = torch.from_numpy(first[order]), ~np.isin(order, place[null])
    if (~mixed).sum() < LEAST_CALIBRATION or not mixed.any():
        return scores
    ordered = torch.from_numpy(scores)[rows]
    learnt = adapt(lambda some: _matrix(_rows(a, b, rows[some])), ordered, torch.from_numpy(mixed))
    return learnt.numpy()[order.argsort()][place]


def _rows(a: Activations, b: Activations, rows: torch.Tensor) -> Activations:
    """Take rows from ``a`` followed by ``b``, which may be too large to join."""
    in_b = rows >= len(a)
    taken = Activations.concatenate([a[rows[~in_b]], b[rows[in_b] - len(a)]])
    return taken[in_b.argsort(stable=True).argsort()]


def _matrix(images: Activations) -> torch.Tensor:
    return torch.cat([part.float() for part in (images.features, *images.blocks.values())], 1)


def _digests(images: Activations) -> np.ndarray:
    """Return 16 bytes for each row, which only its content decides."""
    digests = [hashlib.blake2b(digest_size=16) for _ in range(len(images))]
    for _, matrix in sorted(essentials(images).rows().items()):
        for digest, row in zip(digests, matrix.float().numpy(), strict=True):
            digest.update(row.tobytes())
    return np.array([digest.digest() for digest in digests])


def _split(known: Activations) -> list[np.ndarray]:
    """Return the row numbers of the null part and of the calibration part, drawn at random."""
    order = np.random.default_rng(0).permutation(_digests(known).argsort())
    return np.split(order, [len(known) - calibration_count(len(known))])


def _scores(values: Any, count: int | None = None) -> np.ndarray:
    scores = np.asarray(values, dtype=np.float64)
    if scores.ndim != 1 or not len(scores) or len(scores) != (count or len(scores)):
        raise ValueError(f"Screening needs one score an image, but got the shape {scores.shape}.")
    if np.isnan(scores).any():
        raise ValueError(f"The score of row {np.isnan(scores).argmax()} is NaN.")
    return scores


def _check_rate(rate: float) -> None:
    if not 0 < rate < 1:
        raise ValueError(
            f"false_discovery_rate must be between 0 and 1, as 0.1 is for 10%, not {rate}."
        )


def _check_alike(**sets: Activations) -> None:
    widths = {}
    for name, images in sets.items():
        if not isinstance(images, Activations):
            raise TypeError(
                f"{name} must be Activations, not {type(images).__name__}. "
                "Wrap it: Activations(features=...)."
            )
        fields = {"features", *(row.partition("/")[0] for row in essentials(images).rows())}
        widths[name] = images.require(sorted(fields), f"Screening ({name})")
    first, *others = widths.values()
    if any(other != first for other in others):
        raise ValueError(f"Screening needs activations read alike, but the widths are {widths}.")
