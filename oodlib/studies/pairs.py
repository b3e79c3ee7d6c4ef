"""The ``pairs`` study of Tajwar et al. (2021): its data, POD, side analyses and claims."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import chain, product
from typing import Any

import numpy as np
import pandas as pd
import torch

from oodlib import plots
from oodlib.activations import Activations
from oodlib.data import load, load_id, shared_classes
from oodlib.detectors import create
from oodlib.detectors.distance import POD
from oodlib.detectors.gaussians import Gaussians, squared_distances
from oodlib.experiment import Run, Scoreboard, Setup, Trial
from oodlib.experiment.claims import least_defeat
from oodlib.experiment.protocol import limit_tests
from oodlib.experiment.resizing import SUFFIX, without_antialiasing
from oodlib.experiment.validation import check_kind, check_spelling, set_names
from oodlib.metrics import Estimate
from oodlib.models import ResNet
from oodlib.statistics import judge, tally
from oodlib.studies import pairs_figures, published
from oodlib.training import Job
from oodlib.training.pod import PairLoss, PairNetwork

Pairs = Mapping[str, Sequence[str]]
Networks = Mapping[str, Sequence[Trial]]

_PAIR = ["network", "id", "ood"]
_DEFAULT = ["msp", "odin_no_noise", "mahalanobis"]
_TUNED = ["msp", "odin_tuned", "mahalanobis_tuned"]
_SKIPPED = "With a model, the low-data classifiers and POD's fine-tuning are skipped: they train."
_DIFFERS = (
    "The paper trains a ResNet-34 for 200 epochs, and some of its data sets differ from ours."
)


def against(trial: Trial, names: Sequence[str]) -> Trial:
    """Return the trial with just these OOD sets: its own, or resized twins of its own."""
    own = trial.ood_data
    sets = {n: own.get(n) or without_antialiasing(own[n.removesuffix(SUFFIX)]) for n in names}
    return replace(trial, ood_data=sets)


def judged_pairs(judged: Pairs | None, pairs: Pairs) -> Pairs:
    """Keep the ``judged`` pairs that are in ``pairs`` or are resized twins of one, or else all.

    A profile judges sets that a user's ``pairs`` may lack, so only a misspelt set is refused.
    """
    judged = judged or {}
    check_kind("judged", judged, {"id": ["ood"]})
    sets = set_names({"pairs": pairs})
    others = [name for name in chain(judged, *judged.values()) if name not in sets]
    check_spelling("judged set", [name.removesuffix(SUFFIX) for name in others], sets)
    kept = {
        known: [ood for ood in oods if {ood, ood.removesuffix(SUFFIX)} & {*pairs.get(known, ())}]
        for known, oods in judged.items()
    }
    return {known: oods for known, oods in kept.items() if oods} or pairs


def with_judged_sets(trials: Iterable[Trial], judged: Pairs) -> list[Trial]:
    """Put each trial's judged OOD sets first, and add those that are resized twins."""
    return [against(trial, [*judged.get(trial.id, []), *trial.ood_data]) for trial in trials]


def with_fewer_tests(trial: Trial, count: int | None) -> Trial:
    """Keep the first ``count`` test images of each set, or all of them for ``None``."""
    data, oods = limit_tests(trial.data, trial.ood_data, count)
    return replace(trial, data=data, ood_data=oods)


def on_pairs(board: Scoreboard, pairs: Pairs) -> Scoreboard:
    """Return a scoreboard of just the entries on these pairs, for reading."""
    part = board.only()
    part._entries = [e for e in part._entries if e.labels["ood"] in pairs.get(e.labels["id"], ())]
    return part


def low_data_trials(run: Run, setup: Setup, judged: Pairs) -> list[Trial]:
    """Train on the run's ``low_data_share``. An epoch is then short, so there are more of them."""
    if setup.model:
        run.note(_SKIPPED)
        return []
    given, low = run.parameters, []
    for known, oods in judged.items():
        share, usual = given["low_data_share"], setup.recipe_for(known)
        few = setup.load(known, [])[0].train.thin(share)
        steps = usual.epochs * max(1, len(few) // usual.batch_size)
        factor = max(given["low_data_epochs_factor"], math.ceil(given["low_data_steps"] / steps))
        trials = setup.trials({known: given["pairs"][known]}, given["seeds"], share, factor)
        low += [against(trial, oods) for trial in trials]
    return low


def record_classifiers(run: Run, setup: Setup, full: Networks, low: list[Trial]) -> pd.DataFrame:
    """Record the trials, and the OOD classes that an ID set has too. Return mean accuracies."""
    cases = [(name, "full", trial) for name, trials in full.items() for trial in trials]
    cases += [(setup.name, "low", trial) for trial in low]
    rows, size = [], setup.image_size
    for name, data, trial in cases:
        run.used(trial, keep_checkpoint=data == "full")
        whole = data == "full" and not trial.about
        test = trial.activations(load_id(trial.id, size).test) if whole else trial.test
        row = {"id": trial.id, "network": name, "data": data, "seed": trial.seed}
        row["train_images"], row["features"] = trial.train.features.shape
        row["train_accuracy"] = _accuracy(trial.train)
        rows.append(row | {"test_images": len(test), "accuracy": _accuracy(test)})
    models = run.table("models", pd.DataFrame(rows))
    removed = [
        (known, ood, name)
        for known, oods in run.parameters["pairs"].items()
        for ood in oods
        for name in shared_classes(load(known, "test", size), load(ood, "ood", size))
    ]
    run.table("removed_classes", pd.DataFrame(removed, columns=["id", "ood", "label"]))
    return pairs_figures.classifiers(models)


def _accuracy(images: Activations) -> float:
    return float((images.logits.argmax(1) == images.labels).double().mean())


def enter_fine_tuned_pod(
    run: Run, setup: Setup, board: Scoreboard, full: list[Trial], low: list[Trial], steps: int
) -> None:
    """Enter POD after its fine-tuning, and with low data also after a quarter of the ``steps``.

    If the last three quarters change little, still more would probably do the same.
    """
    for name, trials, length in [
        ("pod_fine_tuned", full + low, steps),
        ("pod_quarter_tuned", low, steps / 4),
    ]:
        tuned = setup.train(_pod_job(setup, trial, length) for trial in trials)
        for trial, model in zip(trials, tuned, strict=True):
            data = "low" if trial in low else "full"
            _enter_pod(board, replace(trial, model=model), name, network=setup.name, data=data)
    rungs = [("pod_quarter_tuned", "pod"), ("pod_fine_tuned", "pod_quarter_tuned")]
    run.table("pod_budget", board.only(data="low").compare(rungs, by=[]))


def _pod_job(setup: Setup, trial: Trial, steps: float) -> Job:
    size = min(64, setup.recipe_for(trial.id).batch_size)  # as the authors' 32 pairs have
    epochs = math.ceil(steps / max(1, len(trial.train) // size))
    changes = {"epochs": epochs, "batch_size": size, "learning_rate": 0.01, "schedule": "cosine"}
    assert isinstance(trial.model, ResNet)
    start = PairNetwork.of(trial.model, trial.train.features, trial.train.labels)
    recipe = setup.recipe_for(trial.id, **changes)
    return Job(start, trial.data.train, recipe, PairLoss(), trial.seed)


def _enter_pod(board: Scoreboard, trial: Trial, name: str, **labels: Any) -> None:
    """POD reads a ``PairNetwork``'s outputs. The accuracy is that of POD's nearest class."""

    def points(outputs: Activations) -> Activations:
        return Activations(features=outputs.logits, labels=outputs.labels, ids=outputs.ids)

    pod = POD().fit(points(trial.activations(trial.data.train.first_of_each_class(POD.per_class))))
    right = (pod.predict(points(trial.test)) == trial.test.labels).numpy().mean()
    board.record(trial, name, lambda test: pod.score(points(test)), accuracy=right, **labels)


def seed_noise(board: Scoreboard) -> pd.DataFrame:
    """Split the variance of the gaps between detectors into that of the pairs and of the seeds."""
    every, found = board.metrics(), []
    groups = {"The paper's three": every[every.detector.isin(_DEFAULT)], "All ID-only": every}
    for name, rows in groups.items():
        # What is left would be zero if the gaps were the same on every pair and seed.
        left = rows.auroc - rows.groupby(["id", "ood", "seed"]).auroc.transform("mean")
        left -= left.groupby(rows.detector).transform("mean")
        cells = left.groupby([rows.id, rows.ood, rows.detector])
        from_seeds = cells.var().mean()
        of_means = cells.mean().groupby("detector").var().mean()
        # A mean over few seeds still holds some seed noise, so take that out of the pairs' part.
        from_pairs = np.maximum(0, of_means - from_seeds / rows.seed.nunique())
        share = from_seeds / (from_seeds + from_pairs)
        found.append((name, from_pairs**0.5, from_seeds**0.5, share))
    return pd.DataFrame(found, columns=["group", "pair_sd", "seed_sd", "seed_share"])


def compare_resizing(run: Run, full: Networks, pairs: Pairs, resized: Sequence[str]) -> Any:
    """Return the AUROC gained if the ``resized`` sets are shrunk without antialiasing, if any."""
    board = Scoreboard()
    for network, trials in full.items():
        for trial in trials:
            names = [ood for ood in pairs[trial.id] if ood in resized]
            twins = {ood: without_antialiasing(trial.ood_data[ood]) for ood in names}
            ways = {"antialiased": trial, "not antialiased": replace(trial, ood_data=twins)}
            for way, name in product(ways if names else (), ["msp", "mahalanobis"]):
                board.evaluate(against(ways[way], names), name, network=network, way=way)
    if not len(board):
        return None
    run.table("resized", board.summary([*_PAIR, "way"]))
    gains = board.compare(
        [("not antialiased", "antialiased")], ["network", "detector"], label="way"
    )
    return run.table("resizing", gains)[["network", "detector", "difference", "low", "high"]]


def take_mahalanobis_apart(run: Run, full: Networks, judged: Pairs) -> pd.DataFrame:
    """Return the AUROCs of the distance's parts. Record what the features' length does to it."""
    board, rows = Scoreboard(), []
    for network, trials in full.items():
        for trial in trials:
            if trial.id in judged:
                rows += _enter_parts(board, trial, judged[trial.id], network)
    parts = board.summary(_PAIR)
    parts = run.table("anatomy", parts[parts.detector != "mahalanobis_pp"])
    scaling = [("mahalanobis_pp", "mahalanobis")]
    run.table("normalising", board.compare(scaling, by=["network"]))
    columns = [*_PAIR, "other_share", "length_ratio", "length_correlation"]
    shapes = pd.DataFrame(rows, columns=columns).groupby(_PAIR, sort=False).mean().reset_index()
    run.table("geometry", shapes.merge(board.compare(scaling, _PAIR)[[*_PAIR, "difference"]]))
    return parts


def _enter_parts(board: Scoreboard, trial: Trial, oods: Sequence[str], network: str) -> list[Any]:
    """Once whitened, the distance is Euclidean, and C class means span at most C - 1 directions."""
    fit = Gaussians.fit(trial.train.features, trial.train.labels)
    span = torch.linalg.svd(fit.means, full_matrices=False).Vh[: len(fit.means) - 1].T

    def class_part(test: Activations) -> torch.Tensor:
        return squared_distances(fit.whiten(test.features) @ span, fit.means @ span).amin(1)

    scores = {
        "mahalanobis": lambda test: fit.nearest(test.features),
        "Class directions": class_part,
        "Other directions": lambda test: fit.nearest(test.features) - class_part(test),
        "Short features": lambda test: -test.features.norm(dim=1),
        "mahalanobis_pp": create("mahalanobis_pp").fit(trial.train).score,
    }
    for name, score in scores.items():
        board.record(trial, name, score, oods, network=network)
    length, distance = trial.test.features.norm(dim=1), fit.nearest(trial.test.features)
    other_share = float((distance - class_part(trial.test)).mean() / distance.mean())
    correlation = np.corrcoef(length, distance)[0, 1]
    ratios = {ood: trial.ood[ood].features.norm(dim=1).mean() / length.mean() for ood in oods}
    return [(network, trial.id, ood, other_share, float(ratios[ood]), correlation) for ood in oods]


def _record_matches(run: Run, board: Scoreboard, theirs: pd.DataFrame) -> pd.DataFrame:
    """Play the paper's matches at default and tuned settings, as it does not say which it used."""
    tuned = dict(zip(_DEFAULT, _TUNED, strict=True)) | {"pod": "pod_fine_tuned"}
    is_pod = theirs.a == "pod"
    either = pd.concat(
        [theirs, theirs[~is_pod].replace(tuned), theirs[is_pod].replace({"a": tuned})]
    )
    matches = [*zip(either.a, either.b, strict=True), ("pod_fine_tuned", "pod")]
    games = run.table("games", board.compare(matches, [*_PAIR, "data"]))
    keys = ["network", "data", "a", "b"]
    ahead = games.assign(ahead=games.difference > 0).groupby(keys, as_index=False).ahead.sum()
    leads = board.compare(matches, ["network", "data"]).merge(ahead).merge(tally(games, keys))
    leads = leads.merge(
        either.melt(["a", "b"], var_name="data", value_name="published"), how="left"
    )
    run.table("matches", leads, keys, {"difference": ("low", "high")})
    return games


def _record_openood(run: Run, board: Scoreboard) -> None:
    """Set OpenOOD's AUROCs beside ours, on the sets that it calls near and far or our stand-ins."""
    theirs = pd.DataFrame(published("openood_auroc"))
    theirs = theirs.melt(["id", "detector"], var_name="group", value_name="published")
    theirs = theirs.sort_values("id", kind="stable")[["id", "group", "detector", "published"]]
    theirs["published"] /= 100
    near = ["cifar10", "cifar100", "tiny_imagenet"]
    near += [f"{name}_full" for name in near]
    groups = {"near": near, "far": ["mnist", "svhn", "svhn_crops", "textures", "miniplaces"]}
    ours = pd.concat(
        board.summary(["network", "id"], f"data == 'full' and ood in {oods}").assign(group=group)
        for group, oods in groups.items()
    ).reindex(columns=["id", "group", *board.only(detector="msp").summary(["network"])])
    beside = theirs.merge(ours.assign(id=ours.id.astype(str).str.removesuffix("_full")))
    run.table("openood", beside, ["network", "id", "group", "detector"], {"auroc": ("low", "high")})


def record_claims(run: Run, board: Scoreboard, judged: Pairs, classifiers: pd.DataFrame) -> None:
    """Record the published figures beside ours, and a verdict for each claim and architecture."""
    theirs, total = pd.DataFrame(published("tajwar_wins")), published("tajwar_setup")["pairs"]
    judged_board, wins = on_pairs(board, judged), theirs.set_index(["a", "b"])
    games = _record_matches(run, judged_board, theirs)
    _record_openood(run, board)
    classifiers = classifiers[classifiers.id.isin(judged)]
    named = classifiers.network.map(pairs_figures.architecture)
    architectures = classifiers.network.groupby(named, sort=False).agg(list)
    ours, count = classifiers.network.iloc[0], sum(map(len, judged.values()))

    def fitted(networks: list[str], data: str) -> dict[str, bool]:
        rows = classifiers[classifiers.network.isin(networks) & (classifiers.data == data)]
        least = rows.train_accuracy.min()
        return {f"with {data} data, 95% of the training images are right": least > 0.95}

    cases = [(name, "default", _DEFAULT) for name in architectures.index]
    for name, how, trio in [*cases, (named.iloc[0], "tuned", _TUNED)]:
        duels = judged_board.only(data="full", network=architectures[name], detector=trio).compare()
        defeat = least_defeat(duels)
        winner, loser = plots.title(defeat.a), plots.title(defeat.b)
        pair = f"{plots.set_name(defeat.id)} vs {plots.set_name(defeat.ood)}"
        settled = defeat.won or set(duels.id) == set(judged)
        run.claim(
            f"None of MSP, ODIN and Mahalanobis is best on all pairs ({name}, {how} settings).",
            f"The main claim of Tajwar et al., on {total} pairs.",
            f"AUROC points by which the least beaten ({loser}) trails {winner} on {pair}",
            defeat,
            _DIFFERS + " It does not say whether it reports default or tuned settings.",
            source="tajwar2021",
            conditions={
                "there are several pairs": count > 1,
                "every ID set is covered, or the covered ones settle it": settled,
            },
        )

    draft = f"of {total} pairs, in a draft table of Tajwar et al."
    against_msp = games.query("data == 'full' and a == 'mahalanobis' and b == 'msp'")
    for name, networks in architectures.items():
        own = against_msp[against_msp.network.isin(networks)]
        won, lost = (own.outcome == "win").sum(), (own.outcome == "loss").sum()
        settled = len(own) == count or 2 * won > count or 2 * lost >= count
        run.claim(
            f"With full data, Mahalanobis is usually ahead of MSP ({name}).",
            f"Ahead on {wins.full['mahalanobis', 'msp']} {draft}",
            "Pairs on which it is ahead, in %",
            _usually_ahead(own),
            _DIFFERS + " Its Mahalanobis may have had input noise, tuned on the test pair.",
            source="tajwar2021",
            size=wins.full["mahalanobis", "msp"] / total,
            conditions=fitted(networks, "full")
            | {"every pair is covered, or the covered ones settle it": settled},
        )

    trained = not run.parameters["model"]
    few = _DIFFERS + " Its share of the images is not known, and its network has more features."
    shrinking_lead = {
        "data == 'full' and detector == 'mahalanobis'": 1,
        "data == 'full' and detector == 'odin_no_noise'": -1,
        "data == 'low' and detector == 'mahalanobis'": -1,
        "data == 'low' and detector == 'odin_no_noise'": 1,
    }
    before, after = wins.loc["mahalanobis", "odin_no_noise"][["full", "low"]]
    run.claim(
        "With little data, Mahalanobis loses ground to ODIN.",
        f"From {before} down to {after} {draft}",
        "Its mean lead in AUROC with full data, less that with low data",
        judged_board.only(network=ours).contrast(shrinking_lead) if trained else _SKIPPED,
        few,
        source="tajwar2021",
        conditions=fitted([ours], "full") | fitted([ours], "low"),
    )

    pod = games.query("data == 'low' and a == 'pod_fine_tuned' and b == 'mahalanobis'")
    last = [("pod_fine_tuned", "pod_quarter_tuned")]
    converged = trained and abs(board.only(data="low").compare(last, []).difference[0]) < 0.01
    run.claim(
        "With little data, POD is usually ahead of Mahalanobis.",
        f"Ahead on {wins.low['pod', 'mahalanobis']} {draft}",
        "Pairs on which POD + fine-tune is ahead, in %",
        _usually_ahead(pod) if trained else _SKIPPED,
        few + " Our fine-tuning is shorter, and uses every pair in a batch.",
        source="tajwar2021",
        size=wins.low["pod", "mahalanobis"] / total,
        conditions=fitted([ours], "low")
        | {"the last three quarters of the fine-tuning move AUROC by under a point": converged},
    )


def _usually_ahead(games: pd.DataFrame) -> dict[str, Any]:
    """Judge the share of pairs won against a half. Its ends count ties as losses, and as wins."""
    least, most = (games.outcome == "win").mean(), (games.outcome != "loss").mean()
    outcome = "win" if least > 0.5 else "loss" if most <= 0.5 else "tie"
    ahead = (games.difference > 0).mean()
    return {"difference": ahead, "low": least, "high": most, "outcome": outcome}


# What the exercises are checked against.


def decide(leads: list[float], image_margin: float) -> str:
    """Judge the mean lead against the margins of the images and of the seeds together."""
    lead = float(np.mean(leads))
    images = Estimate(lead, lead - image_margin, lead + image_margin, error=np.nan)
    return judge(images, np.array(leads))["outcome"]


def draw_leads(random: np.random.Generator) -> tuple[list[float], float]:
    """Return arguments for :func:`decide`."""
    leads = random.normal(random.uniform(-5, 5), size=random.integers(2, 7))
    return leads.round(1).tolist(), round(random.uniform(0, 3), 1)


def pod_score(train: np.ndarray, labels: np.ndarray, test: np.ndarray) -> np.ndarray:
    """Return the library's POD score."""
    pod = POD(per_class=len(train)).fit(Activations(features=train, labels=labels))
    return pod.score(Activations(features=test)).numpy()


def draw_features(random: np.random.Generator) -> tuple[np.ndarray, ...]:
    """Return arguments for :func:`pod_score`, with classes of unequal sizes."""
    labels = random.permutation(np.repeat([0, 1, 2], [2, 3, 5]))
    return random.normal(size=(10, 2)), labels, random.normal(size=(4, 2))
