# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: the error that no detector can remove
#
# A classifier keeps what it needs to tell its own classes apart. Li et al. argue that it may throw
# away what would tell an in-distribution (ID) image from an out-of-distribution (OOD) one, and that
# no detector built on it can get that back. This lab measures the loss with an *oracle*: a second
# classifier that is shown the OOD images.
#
# ## Parameters

# %% tags=["parameters"]
id_set = "digits"  # a path with a slash names a folder of your own images
ood_sets = ["letters", "photos"]  # the one nearest to the ID set goes first
seeds = [0, 1, 2]  # one classifier is trained for each
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16
epochs = 6
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
backbones = ["untrained_vit"]  # or pretrained ones, such as resnet50 and dinov2_small
backbone_pairs = {"digits": ["letters", "photos"]}  # again with the nearest OOD set first
backbone_size = 16
oracle_images = [30]  # of each side, along the learning curve; it ends with all there are
full_networks = []  # trained in full on the ID set, such as resnet56_cifar10
control_images = 100  # of each side, for the oracles that compare kinds of features
control_backbones = ["untrained_vit"]  # or self-supervised ones, such as dinov2_small
control_size = 16  # the pixels a side that they read
wide_set = "letters"  # an ID set of many classes, such as imagenet_val
wide_ood_set = "photos"
wide_backbones = ["untrained_vit"]  # or ones that were trained on those classes; [] for none
wide_size = 16
components = [4, 16]  # the numbers of principal components to choose from
few_classes = ["0", "1", "3"]  # of the ID set, for a classifier that knows only these
new_class = "8"  # the class that it then meets
few_epochs = 4
output_dir = None  # by default runs/notebook/irreducible

# %%
from functools import partial

import numpy as np
import pandas as pd
import torch

from oodlib import metrics, plots, training
from oodlib.data import IDData, OODData, load
from oodlib.detectors import create
from oodlib.detectors.gaussians import Gaussians
from oodlib.experiment.backbones import NativeTrial, backbone_trial
from oodlib.experiment.discriminators import capacity, oracle
from oodlib.experiment.own_model import model_trials
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup, Trial
from oodlib.models import create as untrained
from oodlib.statistics import judge_mean, outcome, tally
from oodlib.studies import published
from oodlib.studies.irreducible import features, figures, findings, spares

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("irreducible", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain, model)
plots.use_theme()
if len(few_classes) < 3 or new_class in few_classes:
    raise ValueError(f"few_classes needs three classes or more, and {new_class!r} may not be one.")
if not backbones:
    raise ValueError("backbones needs at least one entry.")
if min([control_images, *oracle_images]) < 3:
    raise ValueError("control_images and each of oracle_images must be 3 or more.")
theirs = published("wrong_questions")
floor = theirs["oracle_error"]

# %% [markdown]
# ## Two families of models
#
# Our own classifiers have only ever seen the ID set. A backbone comes ready-made, and gets a linear
# head for the ID classes. The default one is only a stand-in with random weights, so that nothing is
# downloaded. A *trial* is one model with its data. `cases` maps each to the labels of its results.

# %%
OWN, BACKBONES = "Our classifiers", "Backbones"
own = list(setup.trials({id_set: ood_sets}, seeds))
cases = {trial: {"family": OWN, "model": setup.name} for trial in own}
for name in dict.fromkeys(backbones):
    for known, oods in backbone_pairs.items():
        trial = backbone_trial(name, known, oods, backbone_size)
        cases[trial] = {"family": BACKBONES, "model": name}

# %% [markdown]
# Check the models first. A trial's first OOD set is its near one.

# %%
near = {trial: next(iter(trial.ood_data)) for trial in cases}
rows = []
for trial, labels in cases.items():
    run.used(trial)
    row = labels | {"id": trial.id, "near": near[trial], "train_images": len(trial.train)}
    row["parameters"] = sum(weights.numel() for weights in trial.model.parameters())
    rows.append(row | {"features": trial.train.features.shape[1], "accuracy": trial.accuracy})
by_model = pd.DataFrame(rows).groupby(["family", "model", "id", "near"], sort=False)
models = run.table("models", by_model.mean().reset_index())
models

# %% [markdown]
# ## The oracle
#
# The oracle learns ID against OOD from the frozen features. The `linear` one is the paper's. The
# `tuned` one is non-linear, and chooses its settings on a part of its own images. Both `test` and
# `spare` have an ID side and an OOD side, and the oracle fits on the spare images. Where those are
# few it *cross-fits*: each third of the test images is scored by an oracle that also saw the other
# two thirds.

# %%
BOTH, TUNED = ["linear", "tuned"], ["tuned"]


def enter_oracles(board, kinds, test, spare, limit=None, **labels):
    ids = np.concatenate([side.ids for side in test])
    for kind in kinds:
        id_scores, ood_scores = oracle(test, spare, kind, limit)
        board.add(id_scores, ood_scores, ids, detector=f"{kind}_oracle", sees="target", **labels)


def about(trial):
    return {"id": trial.id, "seed": trial.seed, "accuracy": trial.accuracy}

# %% [markdown]
# First a check. Call every second ID image "OOD". There is nothing to learn, so an honest oracle
# scores about 50, and a leak would push it higher.

# %%
control = Scoreboard()
for trial in [own[0], list(cases)[-1]]:
    test = trial.test[0::2], trial.test[1::2]
    spare = trial.calibration[0::2], trial.calibration[1::2]
    enter_oracles(control, BOTH, test, spare, ood=trial.id, **about(trial), **cases[trial])
run.table("control", control.summary(["model"]))[["model", "detector", "auroc", "low", "high"]]

# %% [markdown]
# ## How low can the error go?
#
# The oracle's error, 1 − AUROC, is only an *upper bound* on the irreducible error: a better oracle,
# or one with more images, may miss less. So on the near pair we give it every image that is not
# scored. The function `read` turns images into features.

# %%
def read_pair(read, trial, limit=None):
    """Return the features of the near pair's test images, and of `limit` spare images a side."""
    ood = trial.ood_data[ood_sets[0]]
    sides = spares.spare_images(trial.data, ood)
    if limit:
        sides = [[spares.joined(parts)[:limit]] for parts in sides]
    for part in [*sides[0], *sides[1]]:
        run.used_images("oracle's", part)
    spare = tuple(features.read_all(read, parts) for parts in sides)
    return (read(trial.data.test), read(ood.test)), spare

# %% [markdown]
# A *learning curve* shows whether more images would still help.

# %%
curve = Scoreboard()


def enter_curve(kinds, test, spare, limit=None, **labels):
    most = min(capacity(test, spare), limit or np.inf)
    for count in sorted({min(count, most) for count in [*oracle_images, most]}):
        enter_oracles(curve, kinds, test, spare, count, images=count, **labels)

# %% [markdown]
# We draw it for our classifiers, and for any published networks. All know the ID classes alone.

# %% mystnb={"image": {"alt": "The error of the linear and of the tuned oracle against the number of images that they were fitted on."}}
NEAR, CURVE = {"id": id_set, "ood": ood_sets[0]}, ["model", "id", "ood", "images"]
classifiers = dict.fromkeys(own, setup.name)
for name in [] if model else full_networks:
    classifiers[model_trials(name, {id_set: ood_sets[:1]}, image_size, test_images)[0]] = name
everything = {trial: read_pair(trial.activations, trial) for trial in classifiers}
for trial, name in classifiers.items():
    enter_curve(BOTH, *everything[trial], model=name, **NEAR | about(trial))
figures.error_curves(findings.errors(curve.summary(CURVE)), floor)

# %% [markdown]
# A curve that still falls at its right end has not found the floor. The grey line is the paper's.
#
# ## Is supervised training to blame?
#
# To find out, give the same oracle the same images through other features. The closest control is
# the same network, trained for just as many steps, on the OOD classes as well as the ID ones.

# %%
JOINT, first = "Trained on both sets", own[0]
readers = {"Pixels": features.pixels}
if not model:
    unknown = spares.joined(spares.spare_images(first.data, first.ood_data[ood_sets[0]])[1])
    both = spares.with_ood_classes(first.data.train, unknown)
    run.used_images("train, with OOD classes", both)
    joint = training.train(network, both, setup.recipe_for(id_set), first.seed, retrain=retrain)
    readers[JOINT] = features.through(joint, first)
    readers["Random network"] = features.through(untrained(network, 2, first.seed), first)

# %% [markdown]
# A self-supervised backbone has seen no labels at all. It is dear to run, so it gets small images.

# %%
for name in control_backbones:
    readers[name] = features.through(features.backbone_at(name, control_size), first)

# %% [markdown]
# Each control gets a learning curve up to `control_images`, and the closest one goes all the way.

# %%
read = {}
for name, reader in readers.items():
    limit = None if name == JOINT else control_images
    read[name] = read_pair(reader, first, limit)
    enter_curve(TUNED, *read[name], limit, model=name, seed=first.seed, **NEAR)

# %% [markdown]
# Now compare them at the same number of images. A control is one network, so we enter it beside
# each seed of our classifier.

# %% mystnb={"image": {"alt": "Bars of the tuned oracle's error on each kind of features."}}
read |= {name: everything[trial] for trial, name in classifiers.items() if trial not in own}
kinds, count = Scoreboard(), min(control_images, capacity(*everything[first]))
for trial in own:
    for name, pair in ({setup.name: everything[trial]} | read).items():
        enter_oracles(kinds, TUNED, *pair, count, model=name, seed=trial.seed, images=count, **NEAR)
figures.error_bars(findings.errors(run.table("features", kinds.summary(CURVE))))
matches = [(name, setup.name) for name in read]
leads = run.table("feature_gains", kinds.compare(matches, [], label="model")).set_index("a")

# %% [markdown]
# Every feature is computed from the pixels, so no features can hold more than the pixels do. If
# their bar is not the shortest, that shows how loose a bound can be.
#
# ## A backbone with its own classes as ID
#
# The paper's ID set is all that its networks were trained on. So we take many classes as ID, and
# drop each OOD class that has the name of an ImageNet class. A fifth of each side is spare.

# %%
def wide_trial(name):
    known = load(wide_set, "ood", wide_size)
    unknown = features.unknown_to_imagenet(load(wide_ood_set, "ood", wide_size)).without(known)
    spare, test = known.split(0.2)
    oods = {wide_ood_set: OODData(*unknown[: len(known)].split(0.2))}
    backbone = features.backbone_at(name, wide_size)
    return NativeTrial(wide_set, 0, backbone, IDData(spare[:0], spare, test), oods)


def tuning(trial, ood):
    return trial.activations(trial.ood_data[ood].tuning)


def test_and_spare(trial, ood):
    return (trial.test, trial.ood[ood]), (trial.calibration, tuning(trial, ood))

# %% [markdown]
# Those curves join the others. From each we keep the lowest error, and how far it still `falls`
# from its last point with at most a tenth of the images.

# %%
wide = {name: wide_trial(name) for name in wide_backbones}
for name, trial in wide.items():
    run.used(trial)
    labels = {"model": name, "ood": wide_ood_set, "id": wide_set, "seed": 0}
    labels["accuracy"] = np.nan if trial.test.logits is None else trial.accuracy
    enter_curve(BOTH, *test_and_spare(trial, wide_ood_set), **labels)
bounds = findings.bounds(run.table("learning_curve", curve.summary(CURVE)))
bounds[["model", "id", "ood", "detector", "error", "low", "high", "falls"]]

# %% [markdown]
# ## A detector beside the oracle
#
# On every pair, here is the Mahalanobis distance beside the paper's oracle. On the near pairs the
# tuned oracle joins them. Apart from our classifiers' near pair, the spare images are just the
# calibration images and the OOD set's *tuning* part.

# %%
board, mahalanobis = Scoreboard(), {}
for trial, labels in cases.items():
    mahalanobis[trial] = board.evaluate(trial, "mahalanobis", **labels).score
    for ood in trial.ood_data:
        is_near = ood == near[trial]
        pair = everything[trial] if is_near and trial in own else test_and_spare(trial, ood)
        limit, marks = capacity(*pair) if is_near else None, labels | about(trial)
        enter_oracles(board, BOTH if is_near else ["linear"], *pair, limit, ood=ood, **marks)
BY = ["family", "model", "id", "ood"]
board.summary(BY).pivot_table("auroc", ["model", "id", "ood"], "detector", sort=False)

# %% [markdown]
# ## Irrelevant features
#
# Mahalanobis counts every direction, also those in which ID and OOD images do not differ. *Oracle
# PCA* keeps only the directions in which an even mix of ID and OOD images varies most.

# %%
def principal_directions(*sides):
    """Return unit columns in order of variance. Each side weighs the same."""
    features = [side.features[:2000].double() for side in sides]
    centre = torch.stack([rows.mean(0) for rows in features]).mean(0)
    weighted = torch.cat([(rows - centre) / len(rows) ** 0.5 for rows in features])
    return torch.linalg.svd(weighted, full_matrices=False).Vh.T

# %% [markdown]
# The score is the Mahalanobis distance along those directions. A scoreboard wants a function of
# test images alone, so `partial` fills in the other arguments.

# %%
def distance_along(directions, classes, test):
    return classes.nearest(test.features.double() @ directions)


def mahalanobis_along(trial, directions):
    classes = Gaussians.fit(trial.train.features.double() @ directions, trial.train.labels)
    return partial(distance_along, directions, classes)

# %% [markdown]
# The OOD images come from the tuning part. Half of them give directions, and the other half choose
# how many to keep. Then the directions are found again from all of them.

# %%
def oracle_pca(trial, unknown):
    directions, aurocs = principal_directions(trial.train, unknown[0::2]), {}
    for count in sorted(components):
        score = mahalanobis_along(trial, directions[:, :count])
        aurocs[count] = metrics.auroc(score(trial.calibration), score(unknown[1::2]))
    best = max(aurocs, key=aurocs.get)
    return principal_directions(trial.train, unknown)[:, :best]

# %% [markdown]
# As many directions from ID images alone will show whether the OOD images helped to find them.

# %%
pca, rows = {}, []
for trial, labels in cases.items():
    from_id = principal_directions(trial.train)
    for ood in trial.ood_data:
        directions = oracle_pca(trial, tuning(trial, ood))
        count = directions.shape[1]
        pca[trial, ood] = mahalanobis_along(trial, directions)
        id_pca = mahalanobis_along(trial, from_id[:, :count])
        board.record(trial, "oracle_pca", pca[trial, ood], [ood], sees="target", **labels)
        board.record(trial, "id_pca", id_pca, [ood], sees="target", **labels)
        rows.append(labels | {"id": trial.id, "ood": ood, "seed": trial.seed, "components": count})

# %%
run.table("components", pd.DataFrame(rows))
GAIN = ("oracle_pca", "mahalanobis")
pca_gains = run.table("pca_gains", board.compare([GAIN, ("oracle_pca", "id_pca")], ["family"]))
pca_gains

# %% [markdown]
# The rows are the gains of oracle PCA over plain Mahalanobis, and over the directions from ID images.
#
# Do the directions transfer? We try those of each `source` set on every OOD set. `step` counts how
# far along the list of sets we have gone, so it is 0 for the source itself.

# %%
moved = Scoreboard()
for trial, labels in cases.items():
    oods = list(trial.ood_data)
    for place, source in enumerate(oods):
        for step, ood in enumerate(oods[place:] + oods[:place]):
            marks = labels | {"source": source, "step": step}
            sees = "target" if ood == source else "outliers"
            moved.record(trial, "oracle_pca", pca[trial, source], [ood], sees=sees, **marks)
            moved.record(trial, "mahalanobis", mahalanobis[trial], [ood], **marks)

# %% mystnb={"image": {"alt": "Matrices of the AUROC that oracle PCA gains, by the OOD set it was fitted on and the one scored."}}
run.table("transfer_by_model", moved.compare([GAIN], [*BY, "source"]))
figures.transfers(run.table("transfer", moved.compare([GAIN], ["family", "id", "ood", "source"])))

# %% [markdown]
# Each cell is a gain over plain Mahalanobis. If the directions do not transfer, the boxed cell is
# the best of its column.
#
# ## The error in three parts
#
# Now split the error of Mahalanobis, 1 − AUROC. What the linear oracle also misses is put down to
# *indistinguishable* features. What oracle PCA wins back is put down to *irrelevant* ones.

# %% mystnb={"image": {"alt": "Stacked bars of the three parts of the Mahalanobis error, for each model and pair."}}
summary = board.summary(BY)
auroc = summary.pivot_table("auroc", BY, "detector", sort=False)
parts = {
    "Indistinguishable": 1 - auroc.linear_oracle,
    "Irrelevant": auroc.oracle_pca - auroc.mahalanobis,
    "The rest": auroc.linear_oracle - auroc.oracle_pca,
}
whole = findings.errors(summary).query("detector == 'mahalanobis'")
table = whole[BY].join(pd.DataFrame(parts), on=BY).join(whole[["error", "low", "high"]])
run.table("decomposition", table, keys=BY, intervals={"error": ("low", "high")})
figures.error_parts(table, list(parts))

# %% [markdown]
# The parts add up to the black mark. They are differences between methods, so one can be negative.
# With several pretrained `backbones`, their rows show what a larger or a self-supervised model
# changes. We also keep the paired interval of each step from one method to the next.

# %%
steps = [GAIN, ("linear_oracle", "oracle_pca"), ("tuned_oracle", "linear_oracle")]
run.table("steps", board.compare(steps, BY));

# %% [markdown]
# ## Logits answer another question
#
# The top probability says how sure the classifier is *which* class it sees, and not *whether* it
# sees one. Backbones with an ImageNet head are tested under that head too, on OOD sets that hold
# none of its classes.

# %%
natives = {}
for trial, labels in cases.items():
    if labels["family"] == BACKBONES and trial.native and trial.native.ood_data:
        natives[trial.native] = labels | {"family": "Backbones, own head"}

# %%
LOGITS = ["msp", "max_logit", "energy", "entropy"]
for trial, labels in (cases | natives).items():
    for name in LOGITS:
        board.evaluate(trial, name, **labels)
logits = run.table("logits", board.summary(["family"], f"detector in {LOGITS}"))
findings.accepted(logits)

# %% [markdown]
# That is the share of OOD images accepted when 95% of ID images are, as a mean over the four scores.
# To see why it is not zero, look at the top probability itself.

# %%
def histogram(group, parts):
    tops = [part.logits.softmax(1).amax(1).numpy() for part in parts]
    shares = np.mean([np.histogram(top, 10, (0, 1))[0] / len(top) for top in tops], axis=0)
    return pd.DataFrame({"group": group, "confidence": np.arange(10) / 10, "share": shares})

# %% mystnb={"image": {"alt": "Histograms of the top probability for ID and OOD images, for each family of models."}}
histograms = []
for family in logits.family.unique():
    members = [trial for trial, labels in (cases | natives).items() if labels["family"] == family]
    known = histogram("ID", [trial.test for trial in members])
    unknown = histogram("OOD", [part for trial in members for part in trial.ood.values()])
    histograms.append(pd.concat([known, unknown]).assign(family=family))
confidence = run.table("confidence", pd.concat(histograms, ignore_index=True))
figures.confidences(confidence)
findings.tails(confidence)

# %% [markdown]
# Blue on the left is uncertain ID images, and orange on the right is confident OOD ones. The table
# gives the shares under one half and over nine tenths.
#
# A mean can also hide a class on which a detector fails outright. So we score each OOD class on its
# own, if it has ten images or more.

# %%
def ood_classes(trial):
    """Yield the set, the name and the test images of each class."""
    for ood, test in trial.ood.items():
        for number, count in enumerate(test.labels.bincount()):
            if count >= 10:
                yield ood, trial.ood_data[ood].test.classes[number], test[test.labels == number]

# %%
by_class = Scoreboard()
for trial, labels in (natives or cases).items():
    for name in ["msp", "max_logit", "energy"]:
        score = create(name).fit(trial.train).score
        id_scores = score(trial.test)
        marks = labels | {"id": trial.id, "seed": trial.seed, "detector": name}
        for ood, label, test in ood_classes(trial):
            ids = np.concatenate([trial.test.ids, test.ids])
            by_class.add(id_scores, score(test), ids, ood=ood, label=label, **marks)

# %%
classes = run.table("by_class", by_class.summary(["model", "id", "ood", "label"]))
classes.nsmallest(5, "auroc")[["model", "ood", "label", "detector", "auroc", "low", "high"]]

# %% [markdown]
# These are the five worst of many, so expect them to look a little better on new images.
#
# Features and logits fail on different images, so adding their scores might help. *Hybrid-Add* is
# the sum of the standardised Mahalanobis and MSP scores.

# %% mystnb={"image": {"alt": "The AUROC that Hybrid-Add gains over MSP and over Mahalanobis, for each model and pair."}}
for trial, labels in cases.items():
    board.evaluate(trial, "hybrid_add", **labels)
hybrid = board.compare([("hybrid_add", "msp"), ("hybrid_add", "mahalanobis")], BY)
ax = plots.intervals(figures.by_case(run.table("hybrid", hybrid)), "case", "b", "difference")
ax.set_xlabel("Hybrid-Add less this detector (AUROC points)")
tally(hybrid)

# %% [markdown]
# Hybrid-Add beats both of its parts only where both marks are right of zero. The table counts its
# wins, ties and losses against each.
#
# ## A classifier meets a new class
#
# The fewer the classes, the less a classifier needs to keep. We train one on a few classes, and
# show it another that looks like one of them.

# %%
def train_narrow(data):
    few = IDData(**{part: images.select(few_classes) for part, images in vars(data).items()})
    new = {new_class: OODData(data.calibration.select([new_class]), data.test.select([new_class]))}
    shorter, loss = setup.recipe_for(id_set, epochs=few_epochs), training.CrossEntropy()
    jobs = [training.Job(network, few.train, shorter, loss, seed) for seed in seeds]
    trained = zip(seeds, setup.train(jobs), strict=True)
    return [Trial(id_set, seed, classifier, few, new) for seed, classifier in trained]

# %% [markdown]
# If you bring a `model`, nothing is trained, and the rest of this section has nothing to show.

# %%
SKIPPED = "With a model, the classifier of a few classes and the trained control are skipped."
narrow = [] if model else train_narrow(own[0].data)
if model:
    run.note(SKIPPED)

# %% [markdown]
# Does Mahalanobis notice? We note which images of the new class pass its threshold, which accepts
# 95% of the calibration images.

# %%
SHOWN = ["detector", "auroc", "low", "high", "accuracy"]
meeting, passed = Scoreboard(), []
for trial in narrow:
    run.used(trial)
    meeting.evaluate(trial, "msp")
    distance = meeting.evaluate(trial, "mahalanobis").score
    pair = test_and_spare(trial, new_class)
    enter_oracles(meeting, ["linear"], *pair, ood=new_class, **about(trial))
    passed.append(distance(trial.ood[new_class]) <= distance(trial.calibration).quantile(0.95))
met = meeting.summary() if narrow else pd.DataFrame(columns=SHOWN)
run.table("new_class", met)[SHOWN]

# %% [markdown]
# And on which known class does the new one land?

# %%
landed = np.array([trial.ood[new_class].logits.argmax(1).numpy() for trial in narrow])
shares = [np.mean(landed == number) if narrow else np.nan for number in range(len(few_classes))]
run.table("landing", pd.DataFrame({"label": few_classes, "share": shares}))

# %% [markdown]
# Three class means span a plane. We draw the first classifier's whitened features in it.

# %% mystnb={"image": {"alt": "Scatter plot of the known classes and the new class in the plane of the class means."}}
def in_plane(trial):
    fit = Gaussians.fit(trial.train.features, trial.train.labels)
    plane = torch.linalg.svd(fit.means, full_matrices=False).Vh[:2].T
    shown = {name: trial.test[trial.test.labels == n] for n, name in enumerate(few_classes)}
    for name, test in (shown | trial.ood).items():
        x, y = (fit.whiten(test.features[:150]) @ plane).numpy().T
        yield pd.DataFrame({"x": x, "y": y, "label": name, "new": name == new_class})


if narrow:
    figures.class_plane(run.table("plane", pd.concat(in_plane(narrow[0]))))

# %% [markdown]
# Crosses that lie inside a known class cannot be found by any distance in this plane.
#
# ## Verdicts
#
# The paper finds that the oracle's error on near OOD images stays above a floor. An error under the
# floor refutes that. One above it supports the claim only if the learning curve is *flat*: ten
# times the images gain less than one point. That is the claim's *condition*.

# %%
run.table("metrics", board.metrics())
run.table("summary", board.summary(BY))


def against_floor(rows):
    """Judge the lowest of these bounds. Return its name, what we found, and the condition."""
    best = rows.loc[rows.error.idxmin()]
    found = {"difference": best.error, "low": best.low, "high": best.high}
    found["outcome"] = outcome([best.low - floor / 100, best.high - floor / 100])
    settled = best.falls < 0.01 or found["outcome"] == "loss"
    case = f"{figures.model_name(best.model)}, {plots.pair_names(rows)[best.name]}"
    condition = {f"the learning curve is flat, or has gone under {floor}": settled}
    return f"Lowest error of an oracle, against {floor} ({case})", found, condition

# %% [markdown]
# The paper's own measurement is the linear oracle's. We judge it on the classifier where that does
# best.

# %%
on_near = bounds.merge(pd.DataFrame({"model": list(set(classifiers.values()))} | NEAR))
measure, found, flat = against_floor(on_near.query("detector == 'linear_oracle'"))
run.claim(
    f"On a classifier's features, a linear oracle's error is over {floor}% on near OOD images.",
    f"Li et al.: over {floor}% on ImageNet against ImageNet-OOD.",
    measure,
    found,
    "Our pair is not theirs, and our networks are far smaller.",
    source="li2025",
    size=floor / 100,
    conditions=flat,
)

# %% [markdown]
# The paper calls that error irreducible. Then no other oracle may get under the floor either.

# %%
for name in dict.fromkeys(classifiers.values()):
    measure, found, flat = against_floor(on_near[on_near.model == name])
    shown = "our network" if name == network else figures.model_name(name)
    run.claim(
        f"An error of over {floor}% is irreducible: no detector can remove it ({shown}).",
        "Li et al. read the linear oracle's error as one that no detector on the features removes.",
        measure,
        found,
        "Our figure is an upper bound. A flat curve is evidence for a floor, and no proof.",
        source="li2025",
        size=floor / 100,
        conditions=flat,
    )

# %% [markdown]
# A claim about the largest models needs one of them.

# %%
measure, found, flat = "Lowest error of an oracle", "wide_backbones is empty.", {}
if wide:
    measure, found, flat = against_floor(
        bounds.query("id == @wide_set and model in @wide_backbones")
    )
sizes = [sum(weights.numel() for weights in trial.model.parameters()) for trial in wide.values()]
run.claim(
    f"The oracle's error stays over {floor}% even for the largest pretrained models.",
    f"Li et al.: over {floor}% on ImageNet against ImageNet-OOD, up to DINOv2's ViT-G.",
    measure,
    found,
    f"Our OOD set is not theirs, and our backbones read images of {wide_size} px.",
    source="li2025",
    size=floor / 100,
    conditions=flat | {"a backbone has a billion parameters": max(sizes, default=0) > 1e9},
)

# %% [markdown]
# The controls test predictions of our own. If training on the ID classes alone is what loses the
# evidence, then features that were learnt in another way should keep more of it.

# %%
rivals = {JOINT: "The same network, trained on the OOD classes too,"}
rivals |= {name: f"The backbone {figures.model_name(name)}" for name in control_backbones}
for name, words in rivals.items():
    run.claim(
        f"{words} gives the oracle better features than the classifier does.",
        "",
        "AUROC of the tuned oracle on its features, less that on the classifier's",
        leads.loc[name] if name in leads.index else SKIPPED,
        "The control is one network, so the interval covers only the classifier's seeds.",
        source="ours",
    )

# %% [markdown]
# The verdicts on oracle PCA come from our own classifiers, which have seeds to vary.

# %%
gains = pca_gains.query("b == 'mahalanobis'").set_index("family")
room = 100 * whole.query("family == @OWN").error.mean()
run.claim(
    "Dropping irrelevant features, with help from OOD images, improves Mahalanobis.",
    f"Li et al.: oracle PCA gains over {theirs['pca_gain']} points of AUROC.",
    "Mean AUROC of oracle PCA less Mahalanobis, on our classifiers",
    gains.loc[OWN],
    f"Their figure is for ViTs. On our backbones it is {100 * gains.difference[BACKBONES]:.1f}. "
    "We choose the components on tuning images only.",
    source="li2025",
    size=theirs["pca_gain"] / 100,
    conditions={f"Mahalanobis has {theirs['pca_gain']} points to gain": room > theirs["pca_gain"]},
)

# %% [markdown]
# For transfer, a *contrast* takes the mean AUROC at step 0, less its mean over the other steps. That
# needs two OOD sets or more.

# %%
if others := len(ood_sets) - 1:
    at_step = f"family == '{OWN}' and detector == 'oracle_pca' and step == "
    weights = {f"{at_step}{step}": -1 / others if step else 1 for step in range(others + 1)}
    run.claim(
        "The relevant features of one OOD set serve less well on another.",
        "Li et al.: the components do not transfer between OOD sets.",
        "Mean AUROC of oracle PCA with a set's own components, less that with another set's",
        moved.contrast(weights),
        "The verdict is for our own classifiers.",
        source="li2025",
        conditions={"a set's own components help": gains.outcome[OWN] == "win"},
    )

# %% [markdown]
# For the new class, the tuning images name the known class that it resembles most. A test image is
# *hidden* if it lands on that twin and passes the threshold.

# %%
def hidden_share():
    """Return the measure's name, and what we found."""
    answers = torch.cat([tuning(trial, new_class).logits.argmax(1) for trial in narrow])
    twin = int(answers.mode().values)
    hidden = ((landed == twin) & np.array(passed)).astype(float)
    found = judge_mean(hidden) | {"outcome": judge_mean(hidden - 0.5)["outcome"]}
    return f"Share of '{new_class}' labelled '{few_classes[twin]}' and accepted, against 50", found

# %%
measure, found = hidden_share() if narrow else ("Share of the new class that is hidden", SKIPPED)
run.claim(
    "Most images of a new class are taken for a similar known class, and pass Mahalanobis.",
    "Li et al.: with airplanes, cats and trucks as ID, dogs land on cats; Mahalanobis fails.",
    measure,
    found,
    f"Our network is the {network} one, trained for {few_epochs} epochs. Theirs is a ResNet-18.",
    source="li2025",
    conditions={"the classifier's accuracy is over 80%": met.accuracy.min() > 0.8}
    if narrow
    else {},
)

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - An oracle measures what the features hold, whatever the detector. It must be scored on images
#   that it has not seen, and ID against ID must give it 50.
# - Its error is an upper bound on the irreducible error. Check its learning curve and a non-linear
#   oracle before you call it a floor.
# - To blame the training, compare with other features under the same oracle and the same images.
# - A distance can fail on features that would serve, because it counts irrelevant directions too.
# - Confidence in a class is not evidence that the image belongs to any of the classes.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/irreducible.md). The claim to
# criticise is made up.

# %% [markdown]
# ### 1. Predict: keep every direction
#
# Set `components = [1000]`. That is more than either model has features, so oracle PCA keeps
# every direction. It still finds those directions with the help of OOD images, and still turns
# the features to face them. What will happen to the matrices of gains, and to each of the three
# parts of the error? Write it down, then run the lab again.

# %% [markdown]
# ### 2. Implement: cross-fitting
#
# An oracle can learn its training images by heart. Write the loop that scores every image with an
# oracle that has not seen it.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def cross_fitted(features, is_ood, fit, folds):
    """Return a score for each row of `features`, in their order.

    Row `i` is in fold `i % folds`, and is scored by an oracle fitted on all the other folds.
    `fit(features, is_ood)` trains an oracle, and returns a function from rows to scores.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.irreducible import reference

with check():
    # Each row is a power of two, so a sum tells which rows went into it.
    rows, is_ood = 2.0 ** np.arange(7)[:, None], np.array([0, 0, 0, 0, 1, 1, 1])
    found = cross_fitted(rows, is_ood, lambda x, y: lambda new: np.isin(new[:, 0], x), 3)
    assert not np.any(found), "A row was scored by an oracle that was fitted on it."
    found = cross_fitted(rows, is_ood, lambda x, y: lambda new: new[:, 0] / 4, 3)
    assert np.array_equal(found, rows[:, 0] / 4), "Put each score, a float, in its own row's place."
    found = cross_fitted(rows, is_ood, lambda x, y: lambda new: np.full(len(new), x.sum()), 3)
    assert np.array_equal(found, [54, 109, 91, 54, 109, 91, 54]), "Fit on all the other folds."
    agrees(cross_fitted, reference.cross_fitted, reference.draw, "Keep each row with its label.")

# %% [markdown]
# ### 3. Criticise: a proof of impossibility
#
# > We trained a linear oracle on a classifier's features. It saw thousands of OOD images, its
# > learning curve is flat, and ID against ID gives it 50. On held-out images its AUROC is 80. A
# > detector sees no OOD images at all, so no detector on these features can do better than 80.
#
# Draw ID and OOD points in a plane so that the best linear oracle can only guess, while
# Mahalanobis is almost perfect. What do the flat curve and the control each rule out? What may
# the authors claim?
