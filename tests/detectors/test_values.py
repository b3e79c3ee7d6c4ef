"""Scores against hand calculations, SciPy, scikit-learn and pytorch-ood."""

import copy
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from pytorch_ood import detector as peer
from scipy import optimize, special, stats
from scipy.spatial.distance import cdist
from sklearn.covariance import EmpiricalCovariance
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler, normalize

from oodlib import Activations, detectors


@pytest.fixture(scope="module")
def centred(seen):
    """The same classifier with a mean training logit of 0, which the papers' formulas assume."""
    train = seen[0]
    weight, bias = train.weight - train.weight.mean(0), train.bias - train.bias.mean()
    return [replace(a, logits=a.features @ weight.T + bias, weight=weight, bias=bias) for a in seen]


def ours(name, train, test, **settings):
    return detectors.create(name, **settings).fit(train).score(test).numpy()


def close(actual, expected, rtol=1e-6):
    np.testing.assert_allclose(actual, np.asarray(expected), rtol=rtol, atol=rtol * 1e-2)


def test_energy_by_hand():
    logits = Activations(logits=[[0.0, 0.0]])
    close(ours("energy", logits, logits, temperature=2), [-2 * math.log(2)])


def test_mahalanobis_by_hand():
    train = Activations(features=[[-1], [1], [9], [11]], labels=[3, 3, 8, 8])
    close(ours("mahalanobis", train, Activations(features=[[3]])), [9])


@pytest.mark.parametrize(("name", "setting"), [("vim", "dimension"), ("react", "percentile")])
def test_a_changed_setting_scores_only_after_a_new_fit(name, setting, seen):
    train, _, test = seen
    detector = detectors.create(name).fit(train)
    setattr(detector, setting, 40)
    with pytest.raises(RuntimeError, match=f"{setting} changed after fit"):
        detector.score(test)
    close(detector.fit(train).score(test), ours(name, train, test, **{setting: 40}))


def test_ash_keeps_only_its_share_of_tied_features():
    rows = Activations(features=[[2.0, 2, 2, 0], [4, 0, 0, 0]], weight=torch.ones(2, 4))
    logits = np.array([4 * math.exp(6 / 4), 4 * math.e])
    close(ours("ash", rows, rows, percentile=50), -logits - math.log(2))


@pytest.mark.parametrize("name", ["msp", "entropy", "gen"])
def test_confident_images_keep_their_order(name):
    logits = Activations(logits=torch.tensor([[200.0, 0], [100, 0], [50, 0], [20, 0]]))
    assert (logits.logits.softmax(1).amax(1) == 1).all()
    assert (np.diff(ours(name, logits, logits)) > 0).all()


def test_logit_scores_against_scipy(seen):
    train, _, test = seen
    z = test.logits.double().numpy()
    p = special.softmax(z, axis=1)
    top = np.sort(p)[:, -3:]
    close(ours("msp", train, test), -np.log(p.max(1)))
    close(ours("max_logit", train, test), -z.max(1))
    close(ours("energy", train, test), -special.logsumexp(z, axis=1))
    close(ours("entropy", train, test), stats.entropy(p, axis=1))
    close(ours("gen", train, test, top=3), ((top * (1 - top)) ** 0.1).sum(1))


def nearest_class(f, y, queries):
    means = np.stack([f[y == c].mean(0) for c in np.unique(y)])
    pooled = EmpiricalCovariance(assume_centered=True).fit(f - means[y])
    return np.min([pooled.mahalanobis(queries - mean) for mean in means], axis=0)


def test_distances_against_scikit_learn(seen):
    train, _, test = seen
    f, y, q = train.features.double().numpy(), train.labels.numpy(), test.features.double().numpy()
    background = EmpiricalCovariance().fit(f).mahalanobis(q)
    neighbours = NearestNeighbors(n_neighbors=50).fit(normalize(f)).kneighbors(normalize(q))[0]
    pairwise = [cdist(q, f[y == c][:20], "sqeuclidean").mean(1) for c in range(10)]
    close(ours("mahalanobis", train, test), nearest_class(f, y, q))
    close(ours("relative_mahalanobis", train, test), nearest_class(f, y, q) - background)
    close(ours("mahalanobis_pp", train, test), nearest_class(normalize(f), y, normalize(q)), 1e-4)
    unit_f, unit_q = normalize(f), normalize(q)
    relative = nearest_class(unit_f, y, unit_q) - EmpiricalCovariance().fit(unit_f).mahalanobis(
        unit_q
    )
    close(ours("relative_mahalanobis_pp", train, test), relative, 1e-4)
    close(ours("knn", train, test), neighbours[:, -1], 1e-5)
    close(ours("knn", train, test, k=3, normalise=False), np.sort(cdist(q, f))[:, 2])
    close(ours("pod", train, test), np.min(pairwise, axis=0))


@pytest.mark.parametrize(("count", "width", "classes"), [(200, 12, 3), (200, 4, 9), (33, 30, 3)])
def test_relative_mahalanobis_at_any_shape(count, width, classes):
    rng = np.random.default_rng(0)
    y = np.r_[np.arange(classes), rng.integers(classes, size=count - classes)]
    f = rng.normal(size=(count, width)) + 3 * rng.normal(size=(classes, width))[y]
    q = 5 * rng.normal(size=(50, width))
    found = ours("relative_mahalanobis", Activations(features=f, labels=y), Activations(features=q))
    close(found, nearest_class(f, y, q) - EmpiricalCovariance().fit(f).mahalanobis(q), 1e-8)


@pytest.mark.parametrize("name", ["mahalanobis", "relative_mahalanobis"])
def test_a_dead_channel_is_ignored(name, seen):
    train, _, test = seen
    dead = replace(train, features=torch.nn.functional.pad(train.features, (0, 1)))
    awake = replace(test, features=torch.nn.functional.pad(test.features, (0, 1), value=5))
    close(ours(name, dead, awake), ours(name, train, test))


def test_the_peer_agrees(seen, classifier):
    train, _, test = seen
    f, y, q, z = train.features, train.labels, test.features, test.logits
    maps = q[:, :, None, None]

    def head(x):
        return classifier.head(x.flatten(1))

    expected = {
        "max_logit": peer.MaxLogit(None).predict_logits(z),
        "energy": peer.EnergyBased(None).predict_logits(z),
        "entropy": peer.Entropy(None).predict_logits(z),
        "knn": peer.KNN(None).fit_features(f, y).predict_features(q),
        "react": peer.ReAct(None, head).fit_feature_maps(f, y).predict_feature_maps(q),
        "ash": peer.ASH(None, head, percentile=0.85).predict_feature_maps(maps),
        "scale": peer.SCALE(None, head, percentile=0.85).predict_feature_maps(maps),
        "fdbd": peer.fDBD(None, classifier.head).fit_features(f).predict_features(q),
        "nci": peer.NCI(None, classifier.head, 1e-4).fit_features(f).predict_features(q),
        "she": peer.SHE(None, head).fit_features(f, y).predict_features(q),
        "dice": peer.DICE(None, train.weight, train.bias, 0.9)
        .fit_features(f, y)
        .predict_features(q),
        "gradnorm": peer.GradNorm(classifier.head, lambda name: name == "weight").predict(q),
    }
    for name, scores in expected.items():
        np.testing.assert_allclose(
            ours(name, train, test), scores, rtol=2e-3, atol=2e-3, err_msg=name
        )


def test_the_peer_agrees_on_centred_logits(centred):
    train, _, test = centred
    rivals = {
        "vim": peer.ViM(None, 24, train.weight, train.bias),
        "nnguide": peer.NNGuide(None, lambda f: f.flatten(1) @ train.weight.T + train.bias),
    }
    for name, rival in rivals.items():
        scores = rival.fit_features(train.features, train.labels).predict_features(test.features)
        np.testing.assert_allclose(ours(name, train, test), scores, rtol=2e-3, atol=2e-3)


def test_vims_origin_ignores_the_rounding_of_a_head_whose_rows_sum_to_zero(rng):
    features, weight = (torch.randn(rows, 12, generator=rng).double() for rows in (100, 5))
    weight, bias = weight - weight.mean(0), torch.tensor([2.0, 1, 0, -1, -2]).double()
    logits = features @ weight.T + bias
    train = Activations(features=features, logits=logits, weight=weight.float(), bias=bias.float())
    close(detectors.create("vim").fit(train).origin_, -weight.pinverse(rcond=1e-9) @ bias, 1e-4)


def test_the_peer_agrees_up_to_its_own_scale(seen, classifier):
    train, _, test = seen
    f, y, q, z = train.features, train.labels, test.features, test.logits
    # It returns -p where we return -log p, and it averages GEN's terms where the paper sums them.
    close(-np.exp(-ours("msp", train, test)), peer.MaxSoftmax(None).predict_logits(z), 1e-5)
    close(-np.exp(-ours("odin", train, test)), peer.ODIN(classifier).predict(test.images), 1e-6)
    # It also clamps probabilities at 1e-7, so GEN is compared on logits too mild to reach that.
    mild = Activations(logits=3 * z / z.abs().max())
    close(ours("gen", mild, mild) / 10, peer.GEN(None).predict_logits(mild.logits), 1e-4)
    # It inverts the scatter matrix, which is n times the covariance, and halves Mahalanobis.
    theirs = peer.Mahalanobis(None).fit_features(f, y).predict_features(q)
    close(ours("mahalanobis", train, test), 2 * len(f) * theirs, 1e-2)
    theirs = len(f) * peer.RMD(None).fit_features(f, y).predict_features(q)
    np.testing.assert_allclose(
        ours("relative_mahalanobis", train, test), theirs, rtol=1e-2, atol=0.5
    )


def test_kl_matching_against_the_peer(seen):
    train, held, test = seen
    expected = peer.KLMatching(None).fit_logits(held.logits).predict_logits(test.logits)
    close(detectors.create("kl_matching").fit(train, held).score(test), expected, 1e-4)


def test_openmax_against_the_peer(seen):
    parts = seen[0][seen[0].labels < 4], Activations.concatenate([seen[1][:20], seen[2][:10]])
    train, test = (Activations(logits=p.logits[:, :4], labels=p.labels) for p in parts)
    # It fits on misclassified images too, and returns the probability of which we give the odds.
    correct = train[train.logits.argmax(1) == train.labels]
    theirs = peer.OpenMax(None, 20, 3).fit_logits(correct.logits.double(), correct.labels)
    found = special.expit(ours("openmax", train, test))
    close(found, theirs.predict_logits(test.logits.double()), 1e-4)
    # It takes the distance to be 0 for a class that no image of the batch is predicted to be.
    assert len(test.logits.argmax(1).unique()) == 4
    alone = torch.cat([theirs.predict_logits(z[None]) for z in test.logits.double()])
    assert np.abs(alone.numpy() - found).max() > 0.01


def test_temperature_scaling_against_scipy_and_the_peer(seen):
    train, held, test = seen
    held = replace(held, labels=held.labels.index_fill(0, torch.arange(8), 0))  # some mistakes
    fitted = detectors.create("temperature_scaling").fit(train, held)
    best = optimize.minimize_scalar(
        lambda t: torch.nn.functional.cross_entropy(held.logits.double() / t, held.labels).item(),
        bounds=(0.1, 10),
    )
    assert fitted.temperature_ == pytest.approx(best.x, abs=1e-4)
    # One fit of the peer's gets less than halfway to the best temperature. Further fits carry on.
    theirs = peer.TemperatureScaling(None).fit_logits(held.logits, held.labels)
    assert 0 < (theirs.t.item() - 1) / (best.x - 1) < 0.5
    for _ in range(30):
        theirs.fit_logits(held.logits, held.labels)
    close(-(-fitted.score(test)).exp(), theirs.predict_logits(test.logits).detach(), 1e-2)
    expected = peer.MaxSoftmax(None, t=float(best.x)).predict_logits(test.logits)
    close(-(-fitted.score(test)).exp(), expected, 1e-4)
    with pytest.raises(ValueError, match="needs labels"):
        fitted.fit(train, replace(held, labels=None))


@pytest.mark.parametrize("count", [30, 600])
def test_neco_against_scikit_learn(count, seen):
    train, test = seen[0][:count], seen[2]
    f, q = train.features.double().numpy(), test.features.double().numpy()
    scaler = StandardScaler().fit(f)
    f, q = scaler.transform(f), scaler.transform(q)

    def share(dimension):
        inside = PCA(dimension, svd_solver="full").fit(f).transform(q)
        return np.linalg.norm(inside, axis=1) / np.linalg.norm(q, axis=1)

    close(ours("neco", train, test), -share(0.9))
    top = (test.logits.amax(1).double() - train.logits.double().mean()).numpy()
    close(ours("neco", train, test, dimension=5, max_logit=True), -share(5) * top)


def test_fdbd_by_hand_where_two_classes_have_no_boundary():
    weight, features = torch.tensor([[1.0, 0], [1, 0], [-1, 0]]), torch.tensor([[3.0, 4], [-3, -4]])
    rows = Activations(features=features, logits=features @ weight.T, weight=weight)
    close(ours("fdbd", rows, rows), [-(0 + 3) / 2 / 5, -(3 + 3) / 2 / 5])


def test_nnguide_keeps_a_bounded_bank(seen):
    assert len(detectors.create("nnguide", bank_size=300).fit(seen[0]).bank_) == 300


def test_mahalanobis_with_noise_against_the_peer(seen, classifier):
    train, _, test = seen
    theirs = peer.MahalanobisODIN(copy.deepcopy(classifier).features, eps=0.01)
    expected = (
        2 * len(train) * theirs.fit_features(train.features, train.labels).predict(test.images)
    )
    nudged = ours("mahalanobis", train, test, noise=0.01)
    close(nudged, expected, 2e-2)
    assert nudged.mean() < 0.95 * ours("mahalanobis", train, test).mean()


def test_a_sweep_equals_separate_detectors(seen):
    train, _, test = seen
    with torch.inference_mode():
        rows = detectors.create("odin", temperature=10).fit(train).sweep(test, [0, 0.01, 0.1])
    for row, noise in zip(rows, [0, 0.01, 0.1], strict=True):
        close(row, ours("odin", train, test, temperature=10, noise=noise))
    assert all(parameter.grad is None for parameter in test.model.parameters())


def test_noise_says_how_to_get_the_images(seen):
    with pytest.raises(ValueError, match="keep_images=True"):
        ours("odin", seen[0], Activations(logits=seen[1].logits))


@pytest.mark.parametrize("name", ["vim", "react", "ash", "scale"])
def test_the_head_is_worked_out_from_features_and_logits(name, seen):
    train, _, test = seen
    bare = Activations(features=train.features, logits=train.logits)
    close(ours(name, bare, test), ours(name, train, test), 1e-3)
    with pytest.raises(ValueError, match="not linear in the features"):
        ours(name, replace(bare, logits=train.logits.flip(0)), test)


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("mahalanobos", {}, "Did you mean 'mahalanobis'"),
        ("energy", {"temprature": 2}, "Did you mean 'temperature'"),
        ("energy", {"temperature": 0}, "must be positive"),
        ("knn", {"k": 601}, "600 training images"),
        ("vim", {"dimension": 48}, "below the features' rank"),
        ("react", {"percentile": 0.9}, "from 1 to 100"),
    ],
)
def test_bad_names_and_settings(name, settings, message, seen):
    with pytest.raises(ValueError, match=message):
        detectors.create(name, **settings).fit(seen[0])


def test_probabilities_are_not_scored_as_the_logits_that_were_fitted():
    logits = torch.randn(20, 5, generator=torch.Generator().manual_seed(0))
    fitted = detectors.create("energy").fit(Activations(logits=logits))
    with pytest.raises(ValueError, match="probabilities as logits"):
        fitted.score(Activations(logits=logits.softmax(1)))
