# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: no detector wins everywhere
#
# Tajwar et al. compared MSP, ODIN and Mahalanobis on many pairs of an in-distribution (ID) set and
# an out-of-distribution (OOD) set, and found that the winner changes with the pair. This lab
# repeats that comparison, widens it to many more detectors, and asks how much of the change is
# only noise.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
judged = None  # those of the pairs that the verdicts rest on, in the same form; None for all
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
model = (
    None  # or a trained network of yours, in their place: see "The model parameter" in the manual
)
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
# Compared after MSP, ODIN and Mahalanobis, which always run. An entry may also have settings,
# as in {"knn": {"k": 5}}, or be a class of yours, as in "my_module:Mine".
detectors = [
    "max_logit", "energy", "entropy", "gen", "react", "ash", "scale",
    "mahalanobis_pp", "relative_mahalanobis", "vim", "knn", "pod",
]  # fmt: skip
resized = ["photos"]  # OOD sets to shrink without antialiasing too; judged calls one photos_resized
low_data_share = 0.1  # of the training images
low_data_epochs_factor = 2  # the low-data models train this many times as many epochs,
low_data_steps = 0  # or more, if they need that to take this many steps
temperatures = [1.0, 1000.0]  # ODIN's tuning grid
noises = [0.0, 0.0014, 0.02]  # the tuning grid of ODIN and Mahalanobis, on pixels from 0 to 1
tuning_images = 60  # from each set, for that tuning
noise_images = None  # input noise costs four passes, so score only this many with it; None for all
pod_steps = 20  # at least this many steps of fine-tuning for POD
pod_with_full_data = True  # False fine-tunes only the low-data models
output_dir = None  # by default runs/notebook/pairs

# %%
import math
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from IPython.display import display

from oodlib import Activations, metrics, plots, training
from oodlib.data import load, load_id
from oodlib.data.twin_classes import shared_classes
from oodlib.detectors import create, label
from oodlib.detectors.gaussians import Gaussians, squared_distances
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup, limit_tests
from oodlib.statistics import tally
from oodlib.studies import published
from oodlib.studies.pairs import figures, findings
from oodlib.studies.pairs.pod_fine_tuning import PairLoss, PairNetwork
from oodlib.studies.pairs.resizing import SUFFIX, against, among

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("pairs", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain, model)
detectors = [label(entry) for entry in detectors]  # {"knn": {"k": 5}} becomes "knn(k=5)"
plots.use_theme()

# %% [markdown]
# ## Classifiers
#
# The verdicts rest on the *judged* pairs, and any others are an extension. `JUDGED` is the query
# that picks their rows from a table.

# %%
chosen = among(judged or {}, pairs) or pairs
JUDGED = " or ".join(f"(id == {known!r} and ood in {oods})" for known, oods in chosen.items())
JUDGED, OURS = f"({JUDGED})", f"network == {setup.name!r}"
chosen

# %% [markdown]
# A *trial* is one trained classifier with its data. We train one for each ID set and seed, and a
# published network gives one more. Each *case* is a trial with its labels for the tables.

# %%
ours = list(setup.trials(pairs, seeds))
named = [(setup.name, trial) for trial in ours]
for name, known in published_networks.items():
    if known in pairs and not model:
        named += [(name, *replace(setup, model=name).trials({known: pairs[known]}, seeds))]
full = [
    (
        {"network": name, "data": "full"},
        against(trial, [*chosen.get(trial.id, []), *pairs[trial.id]]),
    )
    for name, trial in named
]

# %% [markdown]
# We train again on a small share of the images. An epoch is then short, so these classifiers get
# more epochs, to fit their data. If you bring a `model`, nothing is trained.

# %%
def low_data_trials(known):
    few = load_id(known, image_size).train.thin(low_data_share)
    usual = setup.recipe_for(known)
    steps = usual.epochs * max(1, len(few) // usual.batch_size)
    factor = max(low_data_epochs_factor, math.ceil(low_data_steps / steps))
    trials = setup.trials({known: pairs[known]}, seeds, low_data_share, factor)
    return [against(trial, chosen[known]) for trial in trials]

# %%
SKIPPED = "With a model, the low-data classifiers and POD's fine-tuning are skipped: they train."
low = []
if model:
    run.note(SKIPPED)
else:
    low = [({"network": setup.name, "data": "low"}, t) for k in chosen for t in low_data_trials(k)]
for labels, trial in full + low:
    run.used(trial, keep_checkpoint=labels["data"] == "full")

# %% [markdown]
# A detector can only be as good as the features that it reads, so check the classifiers first.

# %%
def accuracy(activations):
    return float((activations.logits.argmax(1) == activations.labels).double().mean())


def describe(labels, trial):
    whole = labels["data"] == "full" and not trial.about
    test = load_id(trial.id, image_size).test if whole else trial.data.test
    row = {"id": trial.id, **labels, "seed": trial.seed, "train_images": len(trial.train)}
    row |= {"features": trial.train.features.shape[1], "train_accuracy": accuracy(trial.train)}
    return row | {"test_images": len(test), "accuracy": accuracy(trial.activations(test))}

# %%
models = run.table("models", pd.DataFrame(describe(*case) for case in full + low))
findings.classifiers(models)

# %% [markdown]
# The paper's networks train until they get nearly every training image right. Look at
# `train_accuracy`: where ours fall short, some of its claims cannot be tested.
#
# An "OOD" class that the ID set also has is not out of distribution. The loader removes such
# classes. We keep the list, and count it here.

# %%
removed = [
    {"id": known, "ood": ood, "label": name}
    for known, oods in pairs.items()
    for ood in oods
    for name in shared_classes(load(known, "test", image_size), load(ood, "ood", image_size))
]
len(run.table("removed_classes", pd.DataFrame(removed, columns=["id", "ood", "label"])))

# %% [markdown]
# ## The paper's three detectors
#
# First with their default settings. The paper's default ODIN is a temperature of 1000 with no input
# noise. The other detectors cost almost nothing more, because they read the same forward pass.

# %%
board = Scoreboard()
for labels, trial in full + low:
    board.evaluate(trial, "msp", **labels)
    board.evaluate(trial, "odin_no_noise", create("odin", noise=0), **labels)
    for name in dict.fromkeys(["mahalanobis", *detectors, "pod"]):
        try:
            board.evaluate(trial, name, **labels)
        except ValueError as error:  # a small folder leaves some detectors too few images
            if labels["data"] == "full" or name not in detectors:
                raise
            run.note(f"With low data on {trial.id}, {name} is left out. {error}")

# %% [markdown]
# ODIN's own authors add noise to the image, which takes a backward pass and a second forward pass.
# We spend that on one kind of network only.

# %%
noisy = []
for labels, trial in full[: len(ours)]:
    data, oods = limit_tests(trial.data, trial.ood_data, noise_images)
    noisy.append((labels, replace(trial, data=data, ood_data=oods)))
for labels, trial in noisy:
    board.evaluate(trial, "odin", **labels)

# %% [markdown]
# Then we tune for each judged pair. The settings are chosen on held-out ID images and on the OOD
# set's *tuning* part, never on a test image. A *sweep* gives a row of scores for each noise.

# %%
def best_setting(trial, candidates, ood):
    known = trial.calibration[:tuning_images]
    unknown = trial.activations(trial.ood_data[ood].tuning[:tuning_images])
    grid = {}
    for detector in candidates:
        sweeps = trial.sweep(detector, known, noises), trial.sweep(detector, unknown, noises)
        for noise, id_scores, ood_scores in zip(noises, *sweeps, strict=True):
            grid[detector, noise] = metrics.auroc(id_scores, ood_scores)
    return max(grid, key=grid.get)

# %% [markdown]
# ODIN has a candidate for each temperature. A scoreboard wants a function of test images alone, so
# `partial` will fill in the other arguments of `with_noise`.

# %%
def fit_candidates(trial):
    odins = [create("odin", temperature=float(t)).fit(trial.train) for t in temperatures]
    return {"odin_tuned": odins, "mahalanobis_tuned": [create("mahalanobis").fit(trial.train)]}


def with_noise(trial, detector, noise, test):
    return trial.sweep(detector, test, [noise])[0]

# %% [markdown]
# A tuned detector has seen the kind of OOD data that it will meet, so the tables mark it with
# `sees="target"`.

# %%
rows = []
for labels, trial in noisy:
    candidates = fit_candidates(trial)
    for ood, name in product(chosen.get(trial.id, []), candidates):
        detector, noise = best_setting(trial, candidates[name], ood)
        score = partial(with_noise, trial, detector, noise)
        board.record(trial, name, score, [ood], sees="target", **labels)
        temperature = getattr(detector, "temperature", np.nan)
        rows.append((trial.id, ood, name, trial.seed, "full", temperature, noise))

# %%
columns = ["id", "ood", "detector", "seed", "data", "temperature", "noise"]
settings = run.table("tuned_settings", pd.DataFrame(rows, columns=columns))
pd.crosstab(settings.detector, settings.noise)

# %% [markdown]
# The table counts how often each noise was chosen. See whether one value suits every pair.

# %% mystnb={"image": {"alt": "AUROC of MSP, ODIN and Mahalanobis on each pair, with default and with tuned settings."}}
TRIOS = {
    "default": ["msp", "odin_no_noise", "mahalanobis"],
    "tuned": ["msp", "odin_tuned", "mahalanobis_tuned"],
}
figures.trios(board.summary(where=f"{OURS} and {JUDGED} and data == 'full'"), TRIOS)

# %% [markdown]
# In each row, look for the mark furthest to the right. A thin line is the 95% interval, and a
# pale band is the range over training seeds.
#
# ## POD's fine-tuning
#
# POD is the paper's own detector. Its fine-tuning trains the whole network to tell whether two
# images are of different classes. A batch has at most 64 images, as the authors' 32 pairs have.

# %%
def pod_job(trial, steps):
    size = min(64, setup.recipe_for(trial.id).batch_size)
    length = math.ceil(steps / max(1, len(trial.train) // size))
    changes = {"epochs": length, "batch_size": size, "learning_rate": 0.01, "schedule": "cosine"}
    start = PairNetwork.of(trial.model, trial.train.features, trial.train.labels)
    schedule = setup.recipe_for(trial.id, **changes)
    return training.Job(start, trial.data.train, schedule, PairLoss(), trial.seed)

# %% [markdown]
# Such a network puts out its scaled features where a classifier puts out logits. So POD must read
# its outputs.

# %%
def as_features(outputs):
    return Activations(features=outputs.logits, labels=outputs.labels, ids=outputs.ids)


def on_outputs(detector, test):
    return detector.score(as_features(test))

# %% [markdown]
# POD is fitted on only the first few training images of each class, so only those go through the
# network. With no logits, the accuracy is that of POD's nearest class.

# %%
def enter_pod(scoreboard, name, cases, steps):
    trained = setup.train(pod_job(trial, steps) for _, trial in cases)
    for (labels, trial), pod_model in zip(cases, trained, strict=True):
        tuned, pod = replace(trial, model=pod_model), create("pod")
        few = trial.data.train.first_of_each_class(pod.per_class)
        pod.fit(as_features(tuned.activations(few)))
        right = (pod.predict(as_features(tuned.test)) == tuned.test.labels).numpy().mean()
        scoreboard.record(tuned, name, partial(on_outputs, pod), accuracy=right, **labels)

# %% [markdown]
# A fair test needs a fine-tuning that has converged. So with low data we also stop at a quarter of
# the steps. If the last three quarters change little, still more would probably do the same.

# %%
if low:
    also = full[: len(ours)] if pod_with_full_data else []
    enter_pod(board, "pod_fine_tuned", also + low, pod_steps)
    enter_pod(board, "pod_quarter_tuned", low, pod_steps / 4)
    rungs = [("pod_quarter_tuned", "pod"), ("pod_fine_tuned", "pod_quarter_tuned")]
    budget = run.table("pod_budget", board.compare(rungs, by=[], where="data == 'low'"))
    display(budget[["a", "b", "difference", "low", "high"]])

# %% [markdown]
# Every detector is in. Keep the results by seed, by pair, and as a mean over the judged pairs.

# %%
by_seed = run.table("metrics", board.metrics())
summary = board.summary(["network", "id", "ood", "data"])
summary = run.table("summary", summary.assign(judged=summary.eval(JUDGED)))
means = run.table("means", board.summary(["network", "data"], JUDGED))

# %% [markdown]
# ## Who wins where
#
# From here on we compare the detectors that saw ID images only, on the full data.

# %% mystnb={"image": {"alt": "Heat map of AUROC with a row for each pair and a column for each detector."}}
FAIR = f"data == 'full' and sees == 'id' and {JUDGED}"
plots.heat_map(summary.query(f"{FAIR} and {OURS}"))

# %% [markdown]
# The box marks the best detector in each row, and a darker cell is further behind it. If one
# detector won everywhere, the boxes would form a column.
#
# But a box ignores how small a lead is. So we say that A *beats* B on a pair only if the paired
# interval of their difference excludes zero. Anything else is a tie. The interval covers both the
# test images and the seeds, so with few seeds it is wide.

# %% mystnb={"image": {"alt": "Matrix of the wins, ties and losses of each detector against each other one."}}
games = run.table("comparisons", board.compare(by=["network", "id", "ood"], where=FAIR))
everyone = games.query(OURS)
plots.win_matrix(everyone)

# %% [markdown]
# A cell with both wins and losses is a *reversal*: each of the two detectors beats the other
# somewhere. Is any detector never beaten? These five are beaten on the fewest pairs.

# %%
findings.pairs_lost(everyone).nsmallest(5, "pairs")

# %% [markdown]
# ## How much is seed noise?
#
# Count the reversals three ways, from the most trusting to the most careful: by the sign of the
# difference on a single seed, by the sign of its mean over seeds, and by the rule above.

# %%
def reversals(ahead):
    """Count the duos {a, b} where `ahead` has a row for a over b and a row for b over a."""
    duos = set(zip(ahead.a, ahead.b, strict=True))
    return sum((b, a) in duos for a, b in duos) // 2

# %%
single = [board.compare(where=f"{FAIR} and {OURS} and seed == {seed}") for seed in seeds]
counts = {
    "Ahead on one seed": np.mean([reversals(one.query("difference > 0")) for one in single]),
    "Ahead on the mean of the seeds": reversals(everyone.query("difference > 0")),
    "Beats, by the rule": reversals(everyone.query("outcome == 'win'")),
}
table = pd.DataFrame(counts.items(), columns=["evidence", "reversals"])
run.table("reversals", table.assign(duos=math.comb(everyone.a.nunique(), 2)))

# %% [markdown]
# The reversals that vanish down the table cannot be told from noise.
#
# We can also measure the noise directly. Take away each trial's mean over detectors, and then each
# detector's overall mean. What is left would be zero if the gaps between detectors were the same on
# every pair. Part of its variance comes back when we only change the seed.

# %%
def inconsistency(rows):
    left = rows.auroc - rows.groupby(["id", "ood", "seed"]).auroc.transform("mean")
    left -= left.groupby(rows.detector).transform("mean")
    cells = left.groupby([rows.id, rows.ood, rows.detector])
    from_seeds = cells.var().mean()
    of_means = cells.mean().groupby("detector").var().mean()
    # A mean over few seeds still holds some seed noise, so take that out of the pairs' part.
    from_pairs = np.maximum(0, of_means - from_seeds / len(seeds))
    share = from_seeds / (from_seeds + from_pairs)
    return {"pair_sd": from_pairs**0.5, "seed_sd": from_seeds**0.5, "seed_share": share}

# %%
fair, three = by_seed.query(f"{FAIR} and {OURS}"), TRIOS["default"]
groups = {"The paper's three": fair[fair.detector.isin(three)], "All ID-only": fair}
rows = [{"group": name} | inconsistency(group) for name, group in groups.items()]
run.table("seed_noise", pd.DataFrame(rows))

# %% [markdown]
# A `seed_share` near 0 means that the pair decides the ranking, and one near 1 that luck does.
# It needs two seeds or more.
#
# ## Full data against low data
#
# The paper expects Mahalanobis to suffer most when training images are few.

# %% mystnb={"image": {"alt": "Each detector's mean AUROC over the pairs, with the full and with the low training data."}}
ax = plots.intervals(means.query(f"sees == 'id' and {OURS}"), "detector", "data")
ax.set_xlabel("Mean AUROC over the pairs (%)");

# %% [markdown]
# Look for detectors whose two marks are unusually far apart. The paper counts the pairs on which
# `a` is ahead of `b`, in four matches. Its figures come from a draft table in the authors'
# repository.

# %%
their_pairs = published("tajwar_setup")["pairs"]
their_wins = pd.DataFrame(published("tajwar_wins"))
their_wins.assign(out_of=their_pairs)

# %% [markdown]
# We do not know whether their detectors were tuned, or their POD fine-tuned, so we play each match
# both ways.

# %%
TUNED = dict(zip([*three, "pod"], [*TRIOS["tuned"], "pod_fine_tuned"], strict=True))
is_pod = their_wins.a == "pod"
if_tuned = [their_wins[~is_pod].replace(TUNED), their_wins[is_pod].replace({"a": TUNED})]
either = pd.concat([their_wins, *if_tuned])
matches = [*zip(either.a, either.b, strict=True), ("pod_fine_tuned", "pod")]
played = board.compare(matches, by=["network", "id", "ood", "data"], where=JUDGED)
played = run.table("games", played)

# %% [markdown]
# For each match we put the mean lead beside our counts of pairs, and beside theirs.

# %%
MATCH = ["network", "data", "a", "b"]
ahead = played.assign(ahead=played.difference > 0).groupby(MATCH, as_index=False).ahead.sum()
leads = board.compare(matches, MATCH[:2], JUDGED).merge(ahead).merge(tally(played, MATCH))
leads = leads.merge(either.melt(["a", "b"], var_name="data", value_name="published"), how="left")
run.table("matches", leads, keys=MATCH, intervals={"difference": ("low", "high")})
leads[[*MATCH, "published", "ahead", "win", "tie", "loss"]]

# %% [markdown]
# `ahead` counts pairs as the paper does, by the sign alone. `win`, `tie` and `loss` follow our rule.
#
# ## Does the resizing matter?
#
# To shrink an image, one normally averages the pixels that merge. Without that *antialiasing*, fine
# detail turns into noise, and the benchmark's "resized" sets have such noise. We score the same
# images shrunk both ways.

# %%
shrunk = Scoreboard()
for labels, trial in full:
    if not (names := [ood for ood in pairs[trial.id] if ood in resized]):
        continue
    rough = against(trial, [ood + SUFFIX for ood in names])
    rough = replace(rough, ood_data=dict(zip(names, rough.ood_data.values(), strict=True)))
    for way, one in {"antialiased": against(trial, names), "not antialiased": rough}.items():
        shrunk.evaluate(one, "msp", network=labels["network"], way=way)
        shrunk.evaluate(one, "mahalanobis", network=labels["network"], way=way)

# %%
if len(shrunk):
    run.table("resized", shrunk.summary(["network", "id", "ood", "way"]))
    ways = [("not antialiased", "antialiased")]
    moved = run.table("resizing", shrunk.compare(ways, ["network", "detector"], label="way"))
    display(moved[["network", "detector", "difference", "low", "high"]])

# %% [markdown]
# A positive difference means that the detector finds the noise, since the content is the same.
#
# ## Inside the Mahalanobis distance
#
# After whitening, the Mahalanobis distance is a plain Euclidean one, so it splits into two parts.
# With $C$ classes, the class means span at most $C - 1$ *class directions*. The classes do not
# differ in any of the *other directions*, yet each of those counts just as much.

# %%
def whole_distance(fit, test):
    return fit.nearest(test.features)


def class_part(fit, test):
    span = torch.linalg.svd(fit.means, full_matrices=False).Vh[: len(fit.means) - 1].T
    return squared_distances(fit.whiten(test.features) @ span, fit.means @ span).amin(1)


def other_part(fit, test):
    return whole_distance(fit, test) - class_part(fit, test)

# %% [markdown]
# We score the two parts on their own, and beside them the simplest score of all: how short the
# feature vector is.

# %%
def shortness(test):
    return -test.features.norm(dim=1)


on_judged = [(labels["network"], trial) for labels, trial in full if trial.id in chosen]
fits = {trial: Gaussians.fit(trial.train.features, trial.train.labels) for _, trial in on_judged}

# %% mystnb={"image": {"alt": "AUROC on each pair of Mahalanobis, its two parts and feature length."}}
anatomy = Scoreboard()
for name, trial in on_judged:
    enter = partial(anatomy.record, trial, oods=chosen[trial.id], network=name)
    enter("mahalanobis", partial(whole_distance, fits[trial]))
    enter("Class directions", partial(class_part, fits[trial]))
    enter("Other directions", partial(other_part, fits[trial]))
    enter("Short features", shortness)
parts = run.table("anatomy", anatomy.summary(["network", "id", "ood"]))
plots.intervals(parts.query(OURS), "pair", "detector");

# %% [markdown]
# Where "Short features" does well, OOD images have shorter features than ID images. That hurts
# Mahalanobis if its distance grows with the length, so measure both.

# %%
rows = []
for name, trial in on_judged:
    length, distance = trial.test.features.norm(dim=1), whole_distance(fits[trial], trial.test)
    other_share = float(other_part(fits[trial], trial.test).mean() / distance.mean())
    correlation = np.corrcoef(length, distance)[0, 1]
    for ood in chosen[trial.id]:
        ratio = float(trial.ood[ood].features.norm(dim=1).mean() / length.mean())
        rows.append((name, trial.id, ood, other_share, ratio, correlation))
columns = ["network", "id", "ood", "other_share", "length_ratio", "length_correlation"]
shapes = pd.DataFrame(rows, columns=columns).groupby(columns[:3], sort=False).mean()

# %% [markdown]
# Mahalanobis++ scales every feature vector to length 1, so its gain is a test of this account.

# %%
for name, trial in on_judged:
    scaled = create("mahalanobis_pp").fit(trial.train)
    anatomy.record(trial, "mahalanobis_pp", scaled.score, chosen[trial.id], network=name)
scaling = [("mahalanobis_pp", "mahalanobis")]
run.table("normalising", anatomy.compare(scaling, by=["network"]))
gains = anatomy.compare(scaling, by=columns[:3])[[*columns[:3], "difference"]]
run.table("geometry", shapes.reset_index().merge(gains))

# %% [markdown]
# `other_share` is the part of an ID image's distance that comes from the other directions.
# `length_ratio` is the mean length of OOD features over that of ID features, and
# `length_correlation` ties length to distance among ID images. `difference` is the AUROC that
# Mahalanobis++ gains.
#
# ## Beside OpenOOD
#
# OpenOOD v1.5 (Zhang et al., 2023) has published AUROCs for a ResNet-18, on near and far OOD with a
# CIFAR set as ID. We bring them into the form of our own tables.

# %%
openood = pd.DataFrame(published("openood_auroc"))
openood = openood.melt(["id", "detector"], var_name="group", value_name="published")
openood = openood.sort_values("id", kind="stable")[["id", "group", "detector", "published"]]
openood["published"] /= 100

# %% [markdown]
# We take the sets that it calls near and far, or their stand-ins, all shrunk with antialiasing.

# %%
GROUPS = {
    "near": [n + end for n in ("cifar10", "cifar100", "tiny_imagenet") for end in ("", "_full")],
    "far": ["mnist", "svhn", "svhn_crops", "textures", "miniplaces"],
}
found = pd.concat(
    board.summary(["network", "id"], f"data == 'full' and ood in {oods}").assign(group=group)
    for group, oods in GROUPS.items()
).reindex(columns=["id", "group", *means.columns.drop("data")])
beside = openood.merge(found.assign(id=found.id.astype(str).str.removesuffix("_full")))

# %%
keys = ["network", "id", "group", "detector"]
run.table("openood", beside, keys=keys, intervals={"auroc": ("low", "high")})
if len(beside.query(OURS)):
    plots.against_published(beside.query(OURS), "OpenOOD v1.5")

# %% [markdown]
# The figure appears only when a CIFAR set is among the ID sets.
#
# ## Verdicts
#
# Each architecture gets its own verdicts. The DenseNets for CIFAR-10 and CIFAR-100 are one.

# %%
architectures = {}
for name in dict.fromkeys(name for name, _ in on_judged):
    architectures.setdefault(findings.architecture(name), []).append(name)
classifiers = findings.classifiers(models[models.id.isin(chosen)])


def fit_their_data(names, data):
    rows = classifiers[classifiers.network.isin(names) & (classifiers.data == data)]
    return {
        f"with {data} data, 95% of the training images are right": rows.train_accuracy.min() > 0.95
    }

# %% [markdown]
# "None of the three is best on all pairs" is reproduced if each of them is beaten somewhere. It is
# not reproduced if one of them beats both others on every pair. Our figure is the largest defeat of
# the detector that comes closest to escaping.

# %%
def closest_escape(names, trio):
    where = f"data == 'full' and network in {names} and detector in {trio} and {JUDGED}"
    duels = board.compare(where=where)
    duels["won"] = duels.outcome == "win"
    defeat = duels.sort_values(["won", "difference"]).groupby("b").tail(1).iloc[0].copy()
    one_wins_all = duels.groupby("a").won.all().any()
    defeat["outcome"] = "win" if defeat.won else "loss" if one_wins_all else "tie"
    return defeat, defeat.won or set(duels.id) == set(chosen)

# %%
DIFFERS = "The paper trains a ResNet-34 for 200 epochs, and some of its data sets differ from ours."
for name, how in [
    *((name, "default") for name in architectures),
    (next(iter(architectures)), "tuned"),
]:
    defeat, enough_pairs = closest_escape(architectures[name], TRIOS[how])
    winner, loser = plots.title(defeat.a), plots.title(defeat.b)
    pair = f"{plots.set_name(defeat.id)} vs {plots.set_name(defeat.ood)}"
    run.claim(
        f"None of MSP, ODIN and Mahalanobis is best on all pairs ({name}, {how} settings).",
        f"The main claim of Tajwar et al., on {their_pairs} pairs.",
        f"AUROC points by which the least beaten ({loser}) trails {winner} on {pair}",
        defeat,
        DIFFERS + " It does not say whether it reports default or tuned settings.",
        source="tajwar2021",
        conditions={"every ID set is covered, or the covered ones settle it": enough_pairs},
    )

# %% [markdown]
# The other claims count pairs, so we do too. Our figure is the share of pairs on which `a` is ahead.
# Its interval runs from counting every tie as a loss to counting every tie as a win, and "usually"
# means more than half.

# %%
def games_of(names, data, a, b):
    return played.query("network in @names and data == @data and a == @a and b == @b")


def usually_ahead(names, data, a, b):
    rows = games_of(names, data, a, b)
    least, most = (rows.outcome == "win").mean(), (rows.outcome != "loss").mean()
    outcome = "win" if least > 0.5 else "loss" if most <= 0.5 else "tie"
    share = (rows.difference > 0).mean()
    return {"difference": share, "low": least, "high": most, "outcome": outcome}


their_counts = their_wins.set_index(["a", "b"])
DRAFT = f"of {their_pairs} pairs, in a draft table of Tajwar et al."

# %% [markdown]
# A network may meet only some of the pairs. They settle "usually" only if the missing ones could not
# change the answer.

# %%
def covers(names, data, a, b):
    outcomes = games_of(names, data, a, b).outcome
    total = sum(map(len, chosen.values()))
    settled = 2 * (outcomes == "win").sum() > total or 2 * (outcomes == "loss").sum() >= total
    enough = len(outcomes) == total or settled
    return {"every pair is covered, or the covered ones settle it": enough}

# %% [markdown]
# Mahalanobis depends on the shape that long training gives the features. So this claim is tested
# only on a network that fits its training images, as the paper's do.

# %%
count = their_counts.full["mahalanobis", "msp"]
for name, names in architectures.items():
    run.claim(
        f"With full data, Mahalanobis is usually ahead of MSP ({name}).",
        f"Ahead on {count} {DRAFT}",
        "Pairs on which it is ahead, in %",
        usually_ahead(names, "full", "mahalanobis", "msp"),
        DIFFERS + " Its Mahalanobis may have had input noise, tuned on the test pair.",
        source="tajwar2021",
        size=count / their_pairs,
        conditions=fit_their_data(names, "full") | covers(names, "full", "mahalanobis", "msp"),
    )

# %% [markdown]
# "Mahalanobis suffers with little data" is a difference of differences: its lead over ODIN should
# shrink. A *contrast* adds up mean AUROCs, each with a sign.

# %%
signs = {
    f"{OURS} and {JUDGED} and data == {data!r} and detector == {name!r}": sign * side
    for data, sign in {"full": +1, "low": -1}.items()
    for name, side in {"mahalanobis": +1, "odin_no_noise": -1}.items()
}
counts = their_counts.loc["mahalanobis", "odin_no_noise"]
FEW = " Its share of the images is not known, and its network has more features."

# %%
run.claim(
    "With little data, Mahalanobis loses ground to ODIN.",
    f"From {counts.full} down to {counts.low} {DRAFT}",
    "Its mean lead in AUROC with full data, less that with low data",
    SKIPPED if model else board.contrast(signs),
    DIFFERS + FEW,
    source="tajwar2021",
    conditions=fit_their_data([setup.name], "full") | fit_their_data([setup.name], "low"),
)

# %% [markdown]
# POD is the paper's remedy, and we judge it with its fine-tuning.

# %%
count = their_counts.low["pod", "mahalanobis"]
converged = bool(low) and abs(budget.difference.iloc[-1]) < 0.01
run.claim(
    "With little data, POD is usually ahead of Mahalanobis.",
    f"Ahead on {count} {DRAFT}",
    "Pairs on which POD + fine-tune is ahead, in %",
    SKIPPED if model else usually_ahead([setup.name], "low", "pod_fine_tuned", "mahalanobis"),
    DIFFERS + FEW + " Our fine-tuning is shorter, and uses every pair in a batch.",
    source="tajwar2021",
    size=count / their_pairs,
    conditions=fit_their_data([setup.name], "low")
    | {"the last three quarters of the fine-tuning move AUROC by under a point": converged},
)

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - A comparison of detectors is a statement about a pair, a network and a seed.
# - A lead counts only if it survives both the sampling of test images and a new training seed.
# - Tuning on OOD images changes what a detector has seen, so tuned detectors are listed apart.
# - A detector may find how an image was resized, and not what it shows.
# - The Mahalanobis distance mixes directions that separate the classes with many that do not, and
#   it is sensitive to the length of the features.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/pairs.md). The claim to criticise is
# made up.

# %% [markdown]
# ### 1. Predict: ten test images
#
# The table in "How much is seed noise?" counts reversals by sign, in its first two rows. Note those
# counts, and the number of wins, `(everyone.outcome == "win").sum()`. Now set `test_images = 10`.
# The classifiers stay as they are. Which will fall a long way, and which will stay large? Write
# down your answer and your reason, then run the lab again.

# %% [markdown]
# ### 2. Implement: the rule for a win
#
# Every win, tie and loss in this book comes from one rule. Write it. Over $n$ seeds whose leads have
# the standard deviation $s$, the seeds' margin is $t s / \sqrt{n}$, where $t$ is
# `scipy.stats.t.ppf(0.985, n - 1)`: a little over the usual 0.975, as AUROCs are skewed. The two
# margins add in squares.

# %% tags=["exercise"]
from oodlib.book.exercises import check


def decide(leads, image_margin):
    """Return "win", "loss" or "tie" for detector A against detector B.

    `leads` lists A's AUROC less B's on each of two seeds or more. `image_margin` is half the width
    of their mean's paired interval over the test images.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.pairs import reference

with check():
    assert decide([4, 5, 6], 1) == "win", "The lead is clear of both margins."
    assert decide([-4, -5, -6], 1) == "loss", "A loses exactly when B wins."
    assert decide([2, 2, 2], 3) == "tie", "Other test images could undo this lead."
    assert decide([6, -1, 4], 1) == "tie", "Other seeds could undo this lead."
    assert decide([1, 2, 3], 0) == "tie", "Three seeds need Student's t, which is 5.6 and not 1.96."
    assert decide([2, 3, 4], 0) == "tie", "A sample's standard deviation divides by n - 1."
    assert decide([4, 5, 6], 3) == "win", "Add the squares of the margins, and take the root."
    assert decide([3, 4, 5], 3) == "tie", "Each margin is under the lead, but not both together."
    assert decide([-1, *[3] * 9], 1) == "win", "One bad seed in ten need not undo a win."
    hint = "Judge the mean lead, with one degree of freedom less than seeds."
    agrees(decide, reference.decide, reference.draw_leads, hint)

# %% [markdown]
# ### 3. Criticise: a new state of the art
#
# > With CIFAR-10 as ID and textures as OOD, our detector leads ODIN by 1.2 points. We use the
# > public checkpoint and every test image, and the paired 95% interval is [0.9, 1.5]. We chose
# > our detector's temperature on that pair, and left ODIN at its default. The lead is
# > significant, so our detector should replace ODIN.
#
# What exactly does the interval show? Name three things that the conclusion needs and the
# interval does not give, and an experiment for each.

# %% [markdown]
# ### 4. Implement: the Mahalanobis score
#
# The lab took this score apart. Now build it. All classes share one covariance: the mean outer
# product of each training row's offset from its own class's mean.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def mahalanobis_score(train, labels, test):
    """Return each test row's squared Mahalanobis distance to the nearest class mean.

    `train` and `test` are (images, features) arrays, and `labels` has a class for each training
    row. A feature may be constant, so use `np.linalg.pinv`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.pairs import reference

with check():
    # One feature, class means of 0 and 10, and a variance of 1 around them.
    labels, line = np.array([0, 0, 1, 1]), np.array([[-1.0], [1], [9], [11]])
    found = mahalanobis_score(line, labels, np.array([[0.0], [10]]))
    assert np.allclose(found, [0, 0]), "Measure to the nearest class's mean."
    found = mahalanobis_score(line, labels, np.array([[3.0], [8]]))
    assert np.allclose(found, [9, 4]), "Use offsets from class means, divide by n, take no root."
    # Together these classes have a variance of 4 along (1, 1), and of 1 along (1, -1).
    plane = np.array([[2.0, 2], [-2, -2], [21, -1], [19, 1]])
    found = mahalanobis_score(plane, labels, np.array([[2.0, 2], [2, -2]]))
    assert np.allclose(found, [2, 8]), "Share one full covariance, not only its diagonal."
    hint = "Pool the offsets of all the images: classes differ in size."
    agrees(mahalanobis_score, reference.mahalanobis_score, reference.draw_features, hint)

