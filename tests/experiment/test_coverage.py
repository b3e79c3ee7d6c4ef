"""How often the 95% interval holds the truth, in simulated studies. `pytest -s` prints the shares.

On a network with the separation d, ID scores are N(0, 1) and OOD scores N(d, 1), so its true AUROC
is known. Each seed draws its own d, and all seeds score the same images.
"""

import numpy as np
import pytest
from scipy.special import ndtr

from oodlib.metrics import Estimate, auroc_influence
from oodlib.statistics import auroc_bounds, judge

STUDIES, IMAGES = 2000, 200
SEPARATIONS = {
    "seeds alike": lambda rng, n: np.full(n, 1.2),
    "seeds as noisy as images": lambda rng, n: rng.normal(1.2, 0.12, n),
    # A mean AUROC of 73 with a spread of 20 points, like ODIN's on its least steady pair.
    "seeds far apart": lambda rng, n: rng.normal(1.05, 1.0, n),
    "near the ceiling": lambda rng, n: rng.normal(2.8, 0.4, n),
    "a tail of bad seeds": lambda rng, n: 1.5 - rng.exponential(0.3, n),
}


def true_auroc(draw):
    return ndtr(draw(np.random.default_rng(1), 1_000_000) / 2**0.5).mean()


def study(rng, images, separations):
    """Each seed's AUROC, and each image's part in the error of their mean."""
    scores = 0.8 * images + 0.6 * rng.normal(size=(len(separations), *images.shape))
    found = [auroc_influence(s[0], s[1] + d) for s, d in zip(scores, separations, strict=True)]
    return np.array([auroc for auroc, _ in found]), np.mean([part for _, part in found], axis=0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "seeds"),
    [*((case, 3) for case in SEPARATIONS), ("seeds far apart", 2), ("near the ceiling", 5)],
)
def test_the_interval_of_a_mean_covers(case, seeds):
    rng, truth, held = np.random.default_rng(0), true_auroc(SEPARATIONS[case]), []
    for _ in range(STUDIES):
        aurocs, parts = study(rng, rng.normal(size=(2, IMAGES)), SEPARATIONS[case](rng, seeds))
        intervals = [auroc_bounds(aurocs.mean(), parts, spread) for spread in (aurocs, ())]
        held.append([low <= truth <= high for low, high in intervals])
    covered, by_images_alone = np.mean(held, axis=0)
    print(f"\n{case}, {seeds} seeds: {covered:.1%}, and {by_images_alone:.1%} without the seeds")
    assert covered >= 0.93
    assert case != "seeds far apart" or by_images_alone < 0.5


@pytest.mark.slow
@pytest.mark.parametrize("case", ["seeds far apart", "a tail of bad seeds"])
def test_the_interval_of_a_difference_covers(case):
    draws = SEPARATIONS[case], SEPARATIONS["seeds as noisy as images"]
    rng, truth, held = np.random.default_rng(0), true_auroc(draws[0]) - true_auroc(draws[1]), []
    for _ in range(STUDIES):
        images = rng.normal(size=(2, IMAGES))
        (a, a_parts), (b, b_parts) = (study(rng, images, draw(rng, 3)) for draw in draws)
        found = judge(Estimate.normal((a - b).mean(), np.linalg.norm(a_parts - b_parts)), a - b)
        held.append(found["low"] <= truth <= found["high"])
    print(f"\n{case}, a difference over 3 seeds: {np.mean(held):.1%}")
    assert np.mean(held) >= 0.93
