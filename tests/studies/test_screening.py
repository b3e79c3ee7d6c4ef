from types import SimpleNamespace

import numpy as np
import pytest

from oodlib.experiment import Scoreboard
from oodlib.studies.screening import Pool, take


def test_caught_is_a_share_of_the_outliers_and_false_of_the_flags():
    rows = SimpleNamespace(ids=np.arange(109))
    supply = SimpleNamespace(
        given={"false_discovery_rate": 0.1}, rows=rows, scores={"fusion": None}
    )
    pool = Pool(supply, {"id": "a", "ood": "b", "seed": 0}, *np.split(rows.ids, [99, 104]))
    scores = np.r_[np.ones(99), [2, 0, 0, 0, 0], [2, 2, 2, 0, 0]]
    row = pool.enter(board := Scoreboard(), "screening", scores)
    assert (row["caught"], row["false"]) == (3 / 5, 1 / 4)
    assert board.metrics().auroc.item() == pytest.approx(0.7)
    for name in ("fusion", "best_in_hindsight"):
        pool.enter(board, name, scores)
    assert list(board.metrics().sees) == ["pool", "id", "target"]


def test_too_few_images_for_a_pool_are_named():
    with pytest.raises(ValueError, match="needs 4 images of b, but there are 3"):
        take(np.arange(3), 4, "images of b", np.random.default_rng(0))
