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
# Every detector fails on some pair, and they fail on different pairs. This lab tests a detector
# that joins several of them. It is fitted on ID images alone, reads one forward pass, and retrains
# nothing. We judge it by its *regret*: how far it falls behind the best single detector on a pair.
# Since that means scoring every detector, the lab also makes the leaderboard's rankings.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
near = {"digits": ["letters"], "letters": ["digits"]}  # any other OOD set counts as far
designed_on = ["digits"]  # ID sets to report apart; the real design used cifar10 and mnist
later_oods = []  # OOD sets that had no say in the design, whatever their ID set
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
backbones = ["untrained_vit"]  # as in the layers lab; this one has random weights; [] for none
backbone_pairs = {"digits": ["letters", "photos"]}
backbone_size = 16  # images are loaded at this size, before a backbone's own preprocessing
imagenet_oods = []  # OOD sets for torchvision's ResNet-50, with imagenet_val as ID
corrupted_images = 50  # of each kind, for every network but the backbones
severity = 3  # of the corruptions, from 1 to 5
saturated_from = 0.99  # a pair is not ranked if MSP or Mahalanobis has this AUROC
# The single detectors to measure regret against.
detectors = [
    "msp", "max_logit", "energy", "entropy", "gen", "odin", "react", "ash", "scale",
    "mahalanobis", "mahalanobis_pp", "relative_mahalanobis", "vim", "knn", "pod",
    "layer_energy", "layer_mahalanobis", "hybrid_add", "excel", "rankood_score",
]  # fmt: skip
output_dir = None  # by default runs/notebook/fusion

# %%
import time
from functools import cache, partial
from statistics import median

import pandas as pd
import torch

from oodlib import extract, metrics, plots
from oodlib.calibration import surprise
from oodlib.detectors import create, label
from oodlib.experiment.backbones import backbone_trial
from oodlib.experiment.own_model import model_trials
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.statistics import outcome
from oodlib.studies.fusion.cases import Case, imagenet_case
from oodlib.studies.fusion.figures import regret_strips, signal_plane

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("fusion", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain, model)
detectors = [label(entry) for entry in detectors]  # {"knn": {"k": 5}} becomes "knn(k=5)"
plots.use_theme()

# %% [markdown]
# ## The networks
#
# A *case* is one network with its ID and OOD sets. First come the classifiers that we train, one
# for each ID set and seed, or your `model` in their place.

# %%
trained = []
for trial in setup.trials(pairs, seeds):
    run.used(trial)
    trained.append(Case.of(trial, setup.name))

# %% [markdown]
# Then come networks that others trained in full, and pretrained backbones under a new head. With a
# `model` of yours, the published networks and ImageNet are skipped.

# %%
published, pretrained = [], []
for name, known in published_networks.items():
    if known in pairs and not model:
        [trial] = model_trials(name, {known: pairs[known]}, image_size, test_images)
        published.append(Case.of(trial, name))
for name in backbones:
    for known, oods in backbone_pairs.items():
        pretrained.append(Case.of(backbone_trial(name, known, oods, backbone_size), name))
imagenet = [imagenet_case(imagenet_oods, backbone_size)] if imagenet_oods and not model else []

# %% [markdown]
# Corrupted copies of the ID test images are a third kind of shift, beside near and far OOD.

# %%
cases = trained + published + pretrained
damaged = {case: case.corrupted(corrupted_images, severity) for case in trained + published}
for case in [*cases, *damaged.values(), *imagenet]:
    run.used(case)


# %% [markdown]
# Several sections need the same fitted detectors and the same scores, so `cache` keeps them. ViM's
# default needs more training images than the backbones have, so we give it a dimension that fits.


# %%
@cache
def fitted(name, case):
    settings = {"dimension": min(case.train.features.shape) // 2} if name == "vim" else {}
    return create(name, **settings).fit(case.train, case.calibration)


@cache
def score(name, case, test):
    return case.score(fitted(name, case), test)


# %% [markdown]
# ## Two signals
#
# Fusion turns each of its scores into a *surprise*, $-\log p$, where $p$ is the share of held-out
# ID images that score as high. The mean surprise of four last-layer scores is the *meaning* signal.
# The mean surprise of a distance at every block is the *look* signal.

# %% mystnb={"image": {"alt": "Scatter plots of ID and OOD images by their meaning and look signals, one for each OOD set."}}
first = cases[0]
fusion = fitted("fusion", first)
tables = []
for ood, test in {None: first.test, **first.ood}.items():
    both = pd.DataFrame(fusion.signals(test[:200]), columns=["meaning", "look"]).round(2)
    tables.append(both.assign(id=first.id, ood=ood, margin=fusion.margin))
signal_plane(run.table("signals", pd.concat(tables)), fusion.margin)

# %% [markdown]
# The black line is the threshold. Its corner is at the *margin*. Below the margin the look is
# ignored. Above it the look adds to the meaning, and can flag an image alone.
#
# ## Three labels for each pair
#
# A design always looks good on the pairs that shaped it. So a pair's *group* keeps those apart from
# the ones that had no say in it.

# %%
DESIGN, OTHER, LATER = "design pairs", "other ID sets", "other OOD sets"
PUBLISHED, PRETRAINED = "published networks", "pretrained backbones"


def group_of(case, ood):
    if case not in trained:
        return PUBLISHED if case in published else PRETRAINED
    return LATER if ood in later_oods else DESIGN if case.id in designed_on else OTHER


# %% [markdown]
# A pair is *saturated* if one of the two oldest detectors all but solves it, on the mean over
# seeds. The best detectors then tie at the ceiling, and the pair cannot order them.

# %%
rows = []
for case in cases:
    for ood, test in (case.ood | (damaged[case].ood if case in damaged else {})).items():
        for name in ("msp", "mahalanobis"):
            auroc = metrics.auroc(score(name, case, case.test), score(name, case, test))
            rows.append((case.network, case.id, ood, name, auroc))
PAIR = ["network", "id", "ood"]
baselines = pd.DataFrame(rows, columns=[*PAIR, "detector", "auroc"])
saturated = baselines.pivot_table("auroc", PAIR, "detector").max(axis=1) >= saturated_from


# %% [markdown]
# The third label is the *kind* of shift: near, far or corrupted.


# %%
def labels(case, ood):
    kind = "near" if ood in near.get(case.id, []) else "far" if ood in case.ood else "corrupted"
    return {
        "network": case.network,
        "group": group_of(case, ood),
        "kind": kind,
        "saturated": bool(saturated[case.network, case.id, ood]),
    }


# %% [markdown]
# ## Score everything
#
# A network that we did not train has no seed, so it enters unchanged under every seed. That gives
# each pair the same weight in a mean, and narrows no interval, since the images are the same.


# %%
def enter(board, case, name, scorer, corrupted=False):
    """Enter the scores `scorer(case, test)` on each of the case's pairs."""
    once, shifts = cache(partial(scorer, case)), damaged[case] if corrupted else case
    for seed in [case.seed] if case in trained else seeds:
        for ood in shifts.ood:
            board.record(shifts, name, once, [ood], seed=seed, **labels(case, ood))


# %% [markdown]
# ODIN's extra passes would triple the cost of the study on the large networks, so it sits them out.
# Corrupted images still show known classes, so they get a scoreboard of their own.

# %%
NAMES = list(dict.fromkeys(["fusion", *detectors]))
board, corrupted_board = Scoreboard(), Scoreboard()
for case in cases:
    for name in NAMES:
        if name != "odin" or case in trained:
            enter(board, case, name, partial(score, name))
            if case in damaged:
                enter(corrupted_board, case, name, partial(score, name), corrupted=True)

# %%
by_seed = board.metrics()
copies = by_seed.group.isin([PUBLISHED, PRETRAINED]) & (by_seed.seed != seeds[0])
run.table("metrics", by_seed[~copies])
LABELS = ["group", *PAIR, "kind", "saturated"]
summary, corrupted = board.summary(LABELS), corrupted_board.summary(LABELS)
singles = pd.concat([summary, corrupted]).query("detector != 'fusion'")


# %% [markdown]
# ## Regret
#
# On each pair, take the best AUROC of any single detector, and subtract. That best is picked with
# hindsight, so no single detector has a regret below zero. Fusion can.


# %%
def with_regret(table, rivals=singles):
    best = rivals.groupby(PAIR).auroc.max().rename("best")
    return table.assign(regret=table.join(best, on=PAIR).best - table.auroc)


# %% mystnb={"image": {"alt": "Each detector's regret on every pair, in a panel for each group of pairs."}}
summary, corrupted = with_regret(summary), with_regret(corrupted)
run.table("summary", summary.round(4))
run.table("corrupted", corrupted.drop(columns=["group", "sees", "fpr95_ood_positive"]).round(4))
regret_strips(run.table("regrets", summary[["group", *PAIR, "detector", "regret"]].round(4)))

# %% [markdown]
# Each tick is a pair, and the large mark is the worst one. A detector that is never bad keeps all
# of its ticks near zero.
#
# We sum up each group, all the held-out groups together, and the first two together. Each of these
# *pools* is a query that picks rows.

# %%
pools = {group: f"group == '{group}'" for group in summary.group.unique()}
pools |= {"held out": f"group != '{DESIGN}'", "trained": f"group in {[DESIGN, OTHER]}"}
pools = {pool: where for pool, where in pools.items() if len(summary.query(where))}


# %% [markdown]
# A pool's standing gives each detector's mean AUROC, and its mean and worst regret. A detector that
# missed some of the pool's pairs cannot be compared there, and is left out.


# %%
def standing(board, regrets, where):
    own = regrets.query(where).groupby("detector").regret
    own = own.agg(pairs="size", mean_regret="mean", worst_regret="max")
    table = board.summary([], where).join(own, on="detector")
    return table[table.pairs == table.pairs.max()]


def standings(board, regrets):
    return pd.concat(standing(board, regrets, q).assign(group=pool) for pool, q in pools.items())


# %%
AUROC = {"auroc": ("low", "high")}
table = run.table("standings", standings(board, summary), ["group", "detector"], AUROC)
table.pivot_table("worst_regret", "detector", "group", sort=False)

# %% [markdown]
# Compare fusion's worst regret on the design pairs with that on the held-out ones.
#
# ## Rankings
#
# The leaderboard ranks the detectors on each network and kind of shift, without the saturated
# pairs. The last kind puts those back, to show what leaving them out changes.

# %%
NETWORKS = {"all": "network == network"}
NETWORKS |= {name: f"network == {name!r}" for name in summary.network.unique()}
KINDS = {kind: f"kind == '{kind}' and not saturated" for kind in ("near", "far", "corrupted")}
KINDS = {"near and far": "not saturated", **KINDS, "with saturated": "kind != 'corrupted'"}


# %% [markdown]
# A ranking also says which detectors are `tied` with its leader: those that the leader does not
# beat in a paired comparison.


# %%
def ranking(board, regrets, where):
    found = standing(board, regrets, where).sort_values("auroc", ascending=False, kind="stable")
    games = board.compare([(found.detector.iloc[0], name) for name in found.detector], [], where)
    return found.assign(tied=games.outcome.ne("win").to_numpy())


# %%
tables = []
for name, which in NETWORKS.items():
    for kind, shifts in KINDS.items():
        source = (corrupted_board, corrupted) if kind == "corrupted" else (board, summary)
        where = f"{which} and {shifts}"
        if len(source[1].query(where)) and (name == "all" or kind != "with saturated"):
            tables.append(ranking(*source, where).assign(network=name, kind=kind))

# %%
RANKED = ["network", "kind", "detector"]
rankings = pd.concat(tables).set_index(RANKED).drop(columns=["sees", "fpr95_ood_positive"])
rankings = run.table("rankings", rankings.round(4).reset_index(), RANKED, AUROC)
rankings.query("network == 'all'").pivot_table("auroc", "detector", "kind", sort=False)


# %% [markdown]
# See whether the leader on near OOD is also the leader on far OOD.
#
# ## What each part is worth
#
# These variants were scored after the design was fixed, and did not change it. The first three
# take fusion's two signals apart.


# %%
@cache
def signals(case, test):
    return fitted("fusion", case).signals(test)


def one_signal(column, case, test):
    return signals(case, test)[:, column]


def no_margin(case, test):
    return signals(case, test).sum(1)


# %% [markdown]
# The last is a plain starting point: the mean surprise of energy, KNN and Mahalanobis++, plus that
# of the Mahalanobis distance at every block.


# %%
def last_layer(case, test):
    return torch.stack([score(n, case, test) for n in ("energy", "knn", "mahalanobis_pp")], 1)


def plain_sum(case, test):
    blocks = fitted("layer_mahalanobis", case)
    meaning = surprise(last_layer(case, test), last_layer(case, case.calibration))
    look = surprise(blocks.by_block(test), blocks.held_out_)
    return meaning.mean(1) + look.mean(1)


# %% [markdown]
# The variants get a scoreboard of their own, so that they do not count as single detectors.

# %%
VARIANTS = {
    "fusion": partial(score, "fusion"),
    "Meaning alone": partial(one_signal, 0),
    "Look alone": partial(one_signal, 1),
    "No margin": no_margin,
    "Plain sum": plain_sum,
}
ablation = Scoreboard()
for case in cases:
    for name, scorer in VARIANTS.items():
        enter(ablation, case, name, scorer)

# %% mystnb={"image": {"alt": "The regret of fusion and four variants of it on every pair."}}
KEYS = ["group", *PAIR]
lost = with_regret(ablation.summary(KEYS))[[*KEYS, "detector", "auroc", "low", "high", "regret"]]
run.table("variant_regrets", lost.round(4), [*KEYS, "detector"], AUROC)
run.table("variants", standings(ablation, lost), ["group", "detector"], AUROC)
regret_strips(lost)

# %% [markdown]
# See whether each signal alone has a bad pair. Then compare "No margin" with fusion, to see whether
# the margin helps.
#
# ## ImageNet-1k as ID
#
# With 1,000 classes and few images, only detectors that estimate nothing class by class can be
# fitted, so not fusion. ASH also runs at the percentile that its authors chose for this network.

# %%
LIGHT = ["msp", "max_logit", "energy", "entropy", "gen", "gradnorm", "react", "dice"]
LIGHT += ["ash", "ash(percentile=90)", "scale"]
imagenet_board = Scoreboard()
for case in imagenet:
    for name in LIGHT:
        scorer = create(name).fit(case.train).score
        imagenet_board.record(case, name, scorer, network=case.network)
    run.table("imagenet", imagenet_board.summary(PAIR))


# %% [markdown]
# ## Cost
#
# We time each detector on one network, beside the forward pass that all of them share.


# %%
def median_seconds(work, *arguments):
    times = []
    for _ in range(3):
        start = time.process_time()
        work(*arguments)
        times.append(time.process_time() - start)
    return median(times)


# %%
forward = median_seconds(extract, first.model, first.data.test[:256])
rows = []
for name in NAMES:
    scoring = median_seconds(fitted(name, first).score, first.test[:256])
    rows.append({"detector": name, "passes": 1 + scoring / forward})
run.table("cost", pd.DataFrame(rows)).set_index("detector").T

# %% [markdown]
# `passes` is the processor time from images to scores, in forward passes. ODIN makes extra
# passes, and the others share one.
#
# ## Verdicts
#
# We set two targets before scoring any held-out pair, so they are judged on all of those, saturated
# or not. First, fusion should beat the *strongest* single detector: the one with the best mean.


# %%
def against_strongest(pool):
    rivals = table.query("group == @pool and detector != 'fusion'").set_index("detector")
    strongest = rivals.auroc.idxmax()
    measure = f"Its mean AUROC less that of the best single detector, {plots.title(strongest)}"
    return measure, board.compare([("fusion", strongest)], [], pools[pool]).iloc[0]


# %%
judged = "held out" if "held out" in pools else DESIGN
CAVEAT = "This is our own design. The held-out pairs share data sets with the design pairs."
run.claim(
    "Fusion has the best mean AUROC of the ID-only detectors, on pairs it was not designed on.",
    "",
    *against_strongest(judged),
    CAVEAT + " Every single detector runs at its default settings.",
    source="ours",
)

# %% [markdown]
# It was designed on small networks, so we ask the same of the fully trained ones alone.

# %%
SKIPPED = "Its mean AUROC less that of the best single detector", "No published network was run."
run.claim(
    "Fusion keeps that lead on networks that others trained in full.",
    "",
    *(against_strongest(PUBLISHED) if published else SKIPPED),
    "Each network is a single checkpoint, so the interval covers only the test images.",
    source="ours",
)


# %% [markdown]
# Second, its worst regret should be under half that of the *safest* single detector. A maximum over
# pairs has no DeLong interval, so this verdict asks for the same answer on the mean and every seed.


# %%
def room(entries):
    """Return how far fusion's worst regret is below the target."""
    means = entries.groupby([*PAIR, "detector"], as_index=False).auroc.mean()
    worst = with_regret(means, means[means.detector != "fusion"]).groupby("detector").regret.max()
    return worst[safest] / 2 - worst["fusion"]


rivals = table.query("group == @judged and detector != 'fusion'").set_index("detector")
safest, held = rivals.worst_regret.idxmin(), by_seed.query(pools[judged])
rooms = [room(held), *(room(entries) for _, entries in held.groupby("seed"))]

# %%
run.claim(
    "On the held-out pairs, fusion's worst regret is under half that of any single detector.",
    "",
    f"Half the worst regret of the safest single detector, {plots.title(safest)}, less fusion's",
    {"difference": rooms[0], "low": None, "high": None, "outcome": outcome(rooms)},
    CAVEAT + " A worst case rests on one pair, so it is less certain than a mean.",
    source="ours",
)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - Regret measures what it costs not to know the OOD set in advance.
# - Surprise puts unlike scores on one scale, using held-out ID images only.
# - Joining signals that fail on different pairs can lower the worst regret, but guarantees nothing.
# - A design must be judged on pairs and networks that had no say in it.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/fusion.md). The claim to criticise is
# made up.

# %% [markdown]
# ### 1. Predict: weaker rivals
#
# Set `detectors = ["msp"]`, so that MSP is the only single detector. What will happen to fusion's
# AUROC on each pair, to fusion's regret, and to MSP's regret? Can any of the three rise? Write
# down your answers, then run the lab again.

# %% [markdown]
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
from oodlib.studies.fusion import reference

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
    agrees(fuse, reference.fuse, reference.p_values)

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

# %% [markdown]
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
from oodlib.studies.fusion import reference

with check():
    aurocs = np.array([[90, 60, 99], [70, 80, 95]])
    found = worst_regret(np.array([88, 78, 87]), aurocs)
    assert found == 12, "The worst pair is where it is furthest behind, not where it is lowest."
    found = worst_regret(np.array([89, 70, 98]), aurocs)
    assert found == 10, "Each pair has its own best detector."
    found = worst_regret(np.array([93, 82, 100]), aurocs)
    assert found == -1, "A detector that is ahead of every single one has a negative regret."
    agrees(worst_regret, reference.worst_regret, reference.aurocs)
