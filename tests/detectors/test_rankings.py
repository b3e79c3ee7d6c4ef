"""Rank matrices, assignment and Plackett-Luce, against enumeration."""

import math
from itertools import permutations

import pytest
import torch

from oodlib.detectors import rankings


def random(*shape, seed=0):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))


def test_probabilities_count_each_class_at_each_rank():
    logits = torch.tensor([[3.0, 1, 2], [3, 2, 1], [1, 3, 2], [3, 1, 2]])
    counts = torch.tensor([[3, 0, 1], [1, 1, 2], [0, 3, 1]])
    assert torch.equal(rankings.probabilities(logits), counts.double() / 4)


@pytest.mark.parametrize("seed", range(5))
@pytest.mark.parametrize("ranks", [6, 3])
def test_assignment_matches_brute_force(seed, ranks):
    matrix = random(6, ranks, seed=seed)
    cells = matrix.tolist()
    best = max(
        permutations(range(6), ranks), key=lambda p: sum(cells[i][j] for j, i in enumerate(p))
    )
    assert rankings.assign(matrix).tolist() == list(best)


@pytest.mark.parametrize("ranks", [[0, 1, 2, 3, 4], [0, 1, 4]])
def test_canonical_rankings_agree_most_with_the_correct_images(ranks):
    labels = torch.arange(300) % 5
    logits = random(300, 5) + torch.eye(5)[labels]
    for label, found in enumerate(rankings.canonical(logits, labels, ranks).tolist()):
        orders = [sorted(range(5), key=lambda i: -z[i]) for z in logits[labels == label].tolist()]
        orders = [order for order in orders if order[0] == label]
        agreements = {
            p: sum(order[j] == i for order in orders for i, j in zip(p, ranks, strict=True))
            for p in permutations(range(5), len(ranks))
        }
        assert agreements[tuple(found)] == max(agreements.values())


def test_a_class_with_no_correct_image_still_leads_its_ranking():
    found = rankings.canonical(torch.tensor([[2.0, 1, 0]]), torch.tensor([0]), [0, 1, 2])
    assert found[:, 0].tolist() == [0, 1, 2]


@pytest.mark.parametrize("listed", [(0, 1, 2, 3, 4), (0, 2, 4)])
@pytest.mark.parametrize("scale", [1, 1000])
def test_plackett_luce_sums_to_one(listed, scale):
    orders = torch.tensor(list(permutations(listed)))
    logits = scale * random(1, 5).expand(len(orders), 5)
    assert float(rankings.log_likelihood(logits, orders).exp().sum()) == pytest.approx(1)


def test_plackett_luce_draws_without_replacement():
    logits = torch.tensor([[1.0, 2, 3]]).log()
    found = rankings.log_likelihood(logits, torch.tensor([[1, 2, 0]]))
    assert float(found) == pytest.approx(math.log(2 / 6 * 3 / 4))


def test_ends_lists_each_rank_once():
    assert rankings.ends(7, 2, 1) == [0, 1, 6]
    assert rankings.ends(3, 10, 10) == [0, 1, 2]
    with pytest.raises(ValueError, match="top ranks"):
        rankings.ends(7, 0, 1)


@pytest.mark.parametrize(("label", "message"), [(2, "from 0 to 1"), (1, "No image")])
def test_labels_that_do_not_fit_the_logits_are_refused(label, message):
    with pytest.raises(ValueError, match=message):
        rankings.correct_rows(torch.tensor([[1.0, 0]]), torch.tensor([label]))
