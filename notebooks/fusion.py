# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: a detector that is never bad?
#
# Every detector fails on some pair, and they fail on different pairs. In part one you join several
# into one, *fusion*, which is fitted on ID images alone and retrains nothing. Part two judges it by
# how far it falls behind the best single detector, and makes the leaderboard's rankings.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
near = {"digits": ["letters"], "letters": ["digits"]}  # any other OOD set counts as far
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16
epochs = 6  # one number, or one for each ID set
test_images = 300  # the most to score from each set; None for all
# The single detectors to measure regret against.
detectors = [
    "msp", "max_logit", "energy", "entropy", "gen", "odin", "react", "ash", "scale",
    "mahalanobis", "mahalanobis_pp", "relative_mahalanobis", "vim", "knn", "pod",
    "layer_energy", "layer_mahalanobis", "hybrid_add", "excel", "rankood_score",
]  # fmt: skip
output_dir = None  # by default runs/notebook/fusion

# Advanced
designed_on = ["digits"]  # ID sets to report apart; the real design used cifar10 and mnist
later_oods = []  # OOD sets that had no say in the design, whatever their ID set
added_last = []  # networks that no earlier run had scored, to judge apart
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
train_images = None  # the most to train and fit on, of each ID set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
backbones = ["untrained_vit"]  # as in the layers lab; this one has random weights; [] for none
backbone_pairs = {"digits": ["letters", "photos"]}
backbone_size = 16  # images are loaded at this size, before a backbone's own preprocessing
imagenet_oods = []  # OOD sets for torchvision's ResNet-50, with imagenet_val as ID
corrupted_images = 50  # of each kind, for every network but the backbones
severity = 3  # of the corruptions, from 1 to 5
saturated_from = 0.99  # a pair is not ranked if MSP or Mahalanobis has this AUROC

# %%
from functools import cache, partial

import pandas as pd
import torch

from oodlib import Activations, metrics, plots
from oodlib.calibration import p_values, surprise
from oodlib.detectors import create, label
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.studies import fusion as study
from oodlib.studies import fusion_figures as figures

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("fusion", globals())
plots.use_theme()

# %% [markdown]
# ## Part one: many scores, one detector
#
# We take the first classifier. Its OOD images may differ from the ID ones in what they show, or in
# how they look. Fusion will have a signal for each.

# %% mystnb={"image": {"alt": "A row of ID test images, above a row for each OOD set."}}
setup = Setup(
    network, image_size, epochs, recipe, test_images, retrain, model, train_images=train_images
)
trials = list(setup.trials(pairs, seeds))
first = trials[0]
plots.images({f"ID: {first.id}": first.test, **first.ood})

# %% [markdown]
# Four detectors read the last layer. *GEN* suspects probabilities that are spread over many classes,
# and *energy* logits that are all low. *KNN* suspects features far from the nearest training images,
# and *Mahalanobis++* features that are far from every class, once they are scaled to length 1.

# %%
parts = ["gen", "energy", f"knn(k={min(50, len(first.train))})", "mahalanobis_pp"]
last_layer = [create(name).fit(first.train) for name in parts]


def four_scores(images):
    return torch.stack([detector.score(images) for detector in last_layer], dim=1)


unknown = first.ood[pairs[first.id][0]][:200]
pd.DataFrame(four_scores(unknown[:4]), columns=parts)

# %% [markdown]
# Each row is an OOD image. The scales differ so much that a plain sum would hear only one column.
# So we ask of each score how rare it is. Its *p-value* is the share of held-out ID images that score
# as high, with the image itself counted among them.

# %%
held_out = first.calibration[torch.arange(len(first.calibration)) % 3 != 2]  # fusion saves a third
usual, found = four_scores(held_out), four_scores(unknown)
as_high = (usual[None] >= found[:, None]).sum(dim=1)
p = (1 + as_high).double() / (1 + len(usual))
assert torch.allclose(p[:, 0], p_values(found[:, 0], usual[:, 0]))
pd.DataFrame(-p[:4].log(), columns=parts)

# %% [markdown]
# The table shows $-\log p$, the *surprise*. Now the columns share a scale, on which 3 means "one ID
# image in 20". But all the clear outliers tie, at $p = 1 / (n + 1)$. So the library's `surprise`
# goes on rising along a fitted tail. The mean of the four, as a surprise again, is the *meaning*.

# %%
def signal(scores, images):
    usual = scores(held_out)
    mean = surprise(scores(images), usual).mean(dim=1)
    return surprise(mean, surprise(usual, usual).mean(dim=1))


fusion = create("fusion").fit(first.train, first.calibration)
assert torch.allclose(signal(four_scores, unknown), fusion.signals(unknown)[:, 0])

# %% [markdown]
# The last layer has learnt to ignore how an image looks, but earlier blocks have not. So the second
# signal, the *look*, is made in the same way from Mahalanobis++ at every block.

# %%
def block_scores(images):
    scores = []
    for block, features in first.train.blocks.items():
        train = Activations(features=features, labels=first.train.labels)
        detector = create("mahalanobis_pp").fit(train)
        scores.append(detector.score(Activations(features=images.blocks[block])))
    return torch.stack(scores, dim=1)


assert torch.allclose(signal(block_scores, unknown), fusion.signals(unknown)[:, 1])

# %% [markdown]
# Fusion's score is $\text{meaning} + \max(0, \text{look} - \text{margin})$. The look is weak on near
# OOD, so it counts only where it is clearly unusual. Here is each image, placed by its two signals.

# %% mystnb={"image": {"alt": "Scatter plots of ID and OOD images by their meaning and look signals, one for each OOD set."}}
tables = []
for ood, images in {None: first.test, **first.ood}.items():
    both = pd.DataFrame(fusion.signals(images[:200]), columns=["meaning", "look"]).round(2)
    tables.append(both.assign(id=first.id, ood=ood, margin=fusion.margin))
figures.signal_plane(run.table("signals", pd.concat(tables)), fusion.margin)

# %% [markdown]
# The black line is the threshold, and its corner is at the margin. Look for OOD images that only one
# of the two signals would catch.
#
# ## Part two: the study
#
# ### The networks
#
# A *case* is a trial with the name of its network. Beside ours come networks that others trained in
# full, and pretrained backbones under a new head. Corrupted ID images are a third kind of shift.

# %%
trained, published, pretrained = [study.Case.of(trial, setup.name) for trial in trials], [], []
for name, trial in setup.published(published_networks, pairs).items():
    published.append(study.Case.of(trial, name))
for name in backbones:
    theirs = Setup(image_size=backbone_size, backbone=name, train_images=train_images)
    pretrained += [study.Case.of(trial, name) for trial in theirs.trials(backbone_pairs)]
cases = trained + published + pretrained
damaged = {case: case.corrupted(corrupted_images, severity) for case in trained + published}
for trial in [*trials, *cases, *damaged.values()]:
    run.used(trial)

# %% [markdown]
# `cache` keeps each fit and score for later sections.

# %%
@cache
def fitted(name, case):
    return create(name).fit(case.train, case.calibration)


@cache
def score(name, case, images):
    return case.score(fitted(name, case), images)

# %% [markdown]
# A pair is *saturated* if MSP or Mahalanobis all but solves it, so that it cannot order the best.

# %%
rows = []
for case in cases:
    for ood, images in (case.ood | damaged.get(case, case).ood).items():
        for name in ["msp", "mahalanobis"]:
            auroc = metrics.auroc(score(name, case, case.test), score(name, case, images))
            rows.append([case.network, case.id, ood, name, auroc])
PAIR = ["network", "id", "ood"]
baselines = pd.DataFrame(rows, columns=[*PAIR, "detector", "auroc"])
saturated = baselines.pivot_table("auroc", PAIR, "detector").max(axis=1) >= saturated_from

# %% [markdown]
# A design looks good on the pairs that shaped it, so a pair's *group* keeps those apart. A network
# that we did not train enters under every seed, which gives each pair the same weight in a mean.

# %%
def labels(case, ood):
    if case in trained:
        group = "design pairs" if case.id in designed_on else "other ID sets"
        group = "other OOD sets" if ood in later_oods else group
    else:
        group = "published networks" if case in published else "pretrained backbones"
    kind = "near" if ood in near.get(case.id, []) else "far" if ood in case.ood else "corrupted"
    easy = bool(saturated[case.network, case.id, ood])
    return {"network": case.network, "group": group, "kind": kind, "saturated": easy}


def enter(board, case, name, scorer, corrupted=False):
    once, shifts = cache(partial(scorer, case)), damaged[case] if corrupted else case
    for seed in [case.seed] if case in trained else seeds:
        for ood in shifts.ood:
            board.record(shifts, name, once, [ood], seed=seed, **labels(case, ood))

# %% [markdown]
# Now we score everything. The manual describes the [detectors](../book/manual/detectors.md). ODIN's
# extra passes would triple the cost on the large networks, so it sits those out.

# %%
names = list(dict.fromkeys(["fusion", *map(label, detectors)]))
board, corrupted_board = Scoreboard(), Scoreboard()
for case in cases:
    for name in names:
        if name != "odin" or case in trained:
            enter(board, case, name, partial(score, name))
            if case in damaged:
                enter(corrupted_board, case, name, partial(score, name), corrupted=True)
by_seed = board.metrics()
run.table("metrics", by_seed[(by_seed.network == setup.name) | (by_seed.seed == seeds[0])])
summary = board.summary(by=["group", *PAIR, "kind", "saturated"])
corrupted = corrupted_board.summary(by=["group", *PAIR, "kind", "saturated"])

# %% [markdown]
# ### Regret
#
# A detector's *regret* on a pair is how far its AUROC falls behind the best single detector's. That
# best is picked with hindsight, so only fusion can have a regret below zero.

# %% mystnb={"image": {"alt": "Each detector's regret on every pair, in a panel for each group of pairs."}}
everything = pd.concat([summary, corrupted])
best = everything[everything.detector != "fusion"].groupby(PAIR).auroc.max().rename("best")


def with_regret(table):
    return table.assign(regret=table.join(best, on=PAIR).best - table.auroc)


summary, corrupted = with_regret(summary).round(4), with_regret(corrupted).round(4)
run.table("summary", summary)
run.table("corrupted", corrupted.drop(columns=["group", "sees", "fpr95_ood_positive"]))
figures.regret_strips(run.table("regrets", summary[["group", *PAIR, "detector", "regret"]]))

# %% [markdown]
# Each tick is a pair, and the large mark is the worst. A detector that is never bad stays near zero.
# We sum up each group, and two *pools* of groups. A detector that missed some pairs is left out.

# %%
def standing(board):
    regrets = with_regret(board.summary(by=PAIR)).groupby("detector").regret
    regrets = regrets.agg(pairs="size", mean_regret="mean", worst_regret="max")
    table = board.summary(by=[]).join(regrets, on="detector")
    return table[table.pairs == table.pairs.max()]


def record_standings(name, board):
    tables = [standing(board.only(group=pools[pool])).assign(group=pool) for pool in pools]
    return run.table(name, pd.concat(tables), ["group", "detector"], AUROC)


AUROC = {"auroc": ("low", "high")}  # the columns that bound it
pools = {group: [group] for group in summary.group}
if unseen := [group for group in pools if group != "design pairs"]:
    pools["held out"] = unseen
if ours := [group for group in pools if group in ["design pairs", "other ID sets"]]:
    pools["trained"] = ours
standings = record_standings("standings", board)
standings.pivot_table("worst_regret", "detector", "group", sort=False)

# %% [markdown]
# Compare fusion's worst regret on the design pairs with that on the held-out ones.
#
# ### Rankings
#
# For the leaderboard we rank the detectors on each network and kind of shift, without the saturated
# pairs, and once with them. A detector is `tied` if the leader does not beat it.

# %%
def ranking(board):
    table = standing(board).sort_values("auroc", ascending=False, kind="stable")
    games = board.compare([(table.detector.iloc[0], name) for name in table.detector], by=[])
    return table.assign(tied=games.outcome.ne("win").to_numpy())


networks, tables = list(summary.network.unique()), []
for name in ["all", *networks]:
    chosen = {"network": networks if name == "all" else name, "saturated": False}
    kinds = {"near and far": board.only(**chosen)}
    kinds |= {kind: board.only(kind=kind, **chosen) for kind in ["near", "far"]}
    kinds |= {"corrupted": corrupted_board.only(**chosen)}
    kinds |= {"with saturated": board} if name == "all" else {}
    tables += [ranking(kinds[k]).assign(network=name, kind=k) for k in kinds if len(kinds[k])]
keys = ["network", "kind", "detector"]
rankings = pd.concat(tables).set_index(keys).drop(columns=["sees", "fpr95_ood_positive"])
rankings = run.table("rankings", rankings.round(4).reset_index(), keys, AUROC)
rankings[rankings.network == "all"].pivot_table("auroc", "detector", "kind", sort=False)

# %% [markdown]
# See whether the leader on near OOD is also the leader on far OOD.
#
# ### What each part is worth
#
# These variants were scored after the design was fixed. Three take the signals apart, and the last
# is a plain starting point. See whether each signal alone has a bad pair, and if the margin helps.

# %% mystnb={"image": {"alt": "The regret of fusion and four variants of it on every pair."}}
def plain_sum(case, images):
    three = ["energy", "knn", "mahalanobis_pp"]
    meaning = [surprise(score(n, case, images), score(n, case, case.calibration)) for n in three]
    blocks = fitted("layer_mahalanobis", case)
    look = surprise(blocks.by_block(images), blocks.held_out_)
    return torch.stack(meaning, dim=1).mean(dim=1) + look.mean(dim=1)


signals = cache(lambda case, images: fitted("fusion", case).signals(images))
ablation = Scoreboard()
for case in cases:
    enter(ablation, case, "fusion", partial(score, "fusion"))
    enter(ablation, case, "Meaning alone", lambda case, images: signals(case, images)[:, 0])
    enter(ablation, case, "Look alone", lambda case, images: signals(case, images)[:, 1])
    enter(ablation, case, "No margin", lambda case, images: signals(case, images).sum(dim=1))
    enter(ablation, case, "Plain sum", plain_sum)
keys = ["group", *PAIR, "detector"]
lost = with_regret(ablation.summary(by=keys[:-1]))[[*keys, "auroc", "low", "high", "regret"]]
run.table("variant_regrets", lost.round(4), keys, AUROC)
record_standings("variants", ablation)
figures.regret_strips(lost)

# %% [markdown]
# ### ImageNet, cost and verdicts
#
# ImageNet-1k has too few images of each class here to fit fusion, so only light detectors run on it.
# `passes` is the processor time from images to scores, in forward passes. Only ODIN makes extra ones.

# %%
if imagenet_oods and not model:
    study.record_imagenet(run, imagenet_oods, backbone_size)
cost = study.cost(cases[0], {name: fitted(name, cases[0]) for name in names})
run.table("cost", cost).set_index("detector").T

# %% [markdown]
# This call is bookkeeping, which you may skip. It judges the targets that we set in advance: on the
# held-out pairs, the best mean AUROC, and under half the worst regret of any single detector. A
# lead's interval covers the choice of networks.

# %%
study.record_claims(run, board, standings, pools)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - Regret measures what it costs not to know the OOD set in advance.
# - Surprise puts unlike scores on one scale, using held-out ID images only.
# - Joining signals that fail on different pairs can lower the worst regret, but guarantees nothing.
# - A design must be judged on pairs and networks that had no say in it.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/fusion.ipynb). The claim to criticise is
# made up.
#
# ### 1. Predict: weaker rivals
#
# Set `detectors = ["msp"]`, so that MSP is the only single detector. What will happen to fusion's
# AUROC on each pair, to fusion's regret, and to MSP's regret? Can any of the three rise? Write
# down your answers, then run the lab again.
#
# ### 2. Implement: join the two signals
#
# Write fusion's rule, starting from p-values. Each signal is the mean surprise of its scores. The
# meaning counts in full, and the look only by as much as it exceeds the margin. (The library also
# rescales each signal on held-out images. Leave that out.)

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def fuse(meaning, look, margin):
    """Return one score for each image. Higher is more OOD.

    `meaning` is an (images, scores) array of p-values, and `look` an (images, blocks) one.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import fusion as study

with check():
    meaning = np.exp([[-1.0, -3]])  # surprises of 1 and 3
    found = fuse(meaning, np.ones((1, 3)), 0)
    assert np.allclose(found, [2]), "Take -log p first, and then the mean."
    found = fuse(meaning, np.exp([[-1.0, -1, -1]]), 2.5)
    assert np.allclose(found, [2]), "A look below the margin neither adds nor takes away."
    found = fuse(meaning, np.exp([[-4.0, -4, -4]]), 2.5)
    assert np.allclose(found, [3.5]), "Add only the part of the look that is beyond the margin."
    found = fuse(np.exp([[-1.0, -3], [0, 0]]), np.exp([[0.0, 0, -6], [-3, -6, -9]]), 2.5)
    assert np.allclose(found, [2, 3.5]), "The margin applies to each image's mean over the blocks."
    agrees(fuse, study.fuse, study.draw_p_values)

# %% [markdown]
# ### 3. Criticise: held out, the second time
#
# > Our first design had a worst regret of nine points on the held-out pairs. We looked at the
# > pair where it failed, lowered the margin, and scored them again. The worst regret is now two
# > points. The detector is still fitted on ID images only, so it will be within two points of the
# > best detector on any new pair.
#
# Which pairs are held out now? Suppose that the authors had got two points at the first attempt.
# Would the last sentence then follow?
#
# ### 4. Implement: the worst regret
#
# The lab judges a detector by this one number. Compute it from a table of AUROCs.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def worst_regret(own, rivals):
    """Return a detector's largest regret over the pairs.

    `own` is an array of its AUROC on each pair. `rivals` is a (detectors, pairs) array of the
    single detectors' AUROCs.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import fusion as study

with check():
    aurocs = np.array([[90, 60, 99], [70, 80, 95]])
    found = worst_regret(np.array([88, 78, 87]), aurocs)
    assert found == 12, "The worst pair is where it is furthest behind, not where it is lowest."
    found = worst_regret(np.array([89, 70, 98]), aurocs)
    assert found == 10, "Each pair has its own best detector."
    found = worst_regret(np.array([93, 82, 100]), aurocs)
    assert found == -1, "A detector that is ahead of every single one has a negative regret."
    agrees(worst_regret, study.worst_regret, study.draw_aurocs)
