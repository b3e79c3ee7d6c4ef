# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: MCD, with and without its leak
#
# Maximum classifier discrepancy (MCD), by Yu and Aizawa, trains two heads to disagree on a *pool*
# of unlabelled images. In the paper that pool is the test set. This lab starts there, and then
# takes away what the pool knows about the test images, a step at a time.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with a near and a far OOD set. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
image_size = 16
epochs = 6  # of the baseline classifier: one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 60  # the most to score from each set, and to put in a pool; None for all
retrain = False  # True trains again even where a stored checkpoint matches
detectors = ["knn", "mahalanobis_pp"]  # baselines beside MSP, which always runs
frozen_blocks = 2  # fine-tuning leaves this many blocks as they are; 0 trains everything
fine_tuning_images = 384  # the most labelled ID images to fine-tune on
fine_tuning = {"epochs": 2, "batch_size": 32, "learning_rate": 0.05}
margin = 1.2  # the entropy gap that MCD asks for on the pool, in nats
exposure_rungs = ["disjoint", "other_set"]  # where outlier exposure gets the same pool
shares = [0.1]  # of OOD images in the pool, besides 0 and 0.5; first seed only
false_alarm_rate = 0.05  # for the threshold that is set on held-out ID images
output_dir = None  # by default runs/notebook/discrepancy

# %%
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from scipy.stats import binomtest

from oodlib import plots, training
from oodlib._utils.names import check_name
from oodlib.calibration import p_values
from oodlib.data import ImageSet, OODData
from oodlib.data.pools import mix
from oodlib.detectors import create, label
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup, Trial
from oodlib.metrics import Estimate
from oodlib.statistics import judge_mean, outcome
from oodlib.studies import published
from oodlib.studies.discrepancy import figures
from oodlib.studies.discrepancy.findings import draws_per_image, leak_shares
from oodlib.studies.discrepancy.frozen_blocks import freeze
from oodlib.studies.discrepancy.mcd import MaximumDiscrepancy, TwoHeads, entropy_gap

run = Run("discrepancy", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain)
detectors = [label(entry) for entry in detectors]  # {"knn": {"k": 5}} becomes "knn(k=5)"
plots.use_theme()

# %% [markdown]
# There are five pools, which we call the *rungs* of a ladder. Each is marked with what it lets a
# method see: the target OOD set, other outliers, or ID images only.

# %%
SEES = {
    "leak": "target",
    "disjoint": "target",
    "held_out": "target",
    "other_set": "outliers",
    "id_only": "id",
}

# %% [markdown]
# Training takes a while, so we refuse a parameter that cannot work before it starts.

# %%
for rung in exposure_rungs:
    check_name("rung", rung, SEES)
if not all(0 < share < 0.5 for share in shares):
    raise ValueError(f"Each of the shares must be above 0 and below 0.5, not {shares}.")
if not 0 < false_alarm_rate < 1:
    raise ValueError(f"false_alarm_rate must be between 0 and 1, not {false_alarm_rate}.")
if fine_tuning_images < 2:
    raise ValueError(f"fine_tuning_images must be at least 2, not {fine_tuning_images}.")


# %% [markdown]
# ## One test set for every rung
#
# Rungs can be compared image by image only if they are scored on the same images. One rung keeps
# half of the OOD classes out of its pool, so *every* rung is tested on that half: the classes with
# an even label.

# %%
def even(images):
    return images[images.labels % 2 == 0]


def odd(images):
    return images[images.labels % 2 == 1]


# %% [markdown]
# The pools must also be of one size, so the smallest supply of images sets it.

# %%
def common_size(trial):
    sizes = [test_images, len(trial.data.test), len(trial.data.calibration) // 2]
    for parts in trial.ood_data.values():
        sizes += [len(even(parts.test)), len(even(parts.tuning)), len(odd(parts.tuning))]
    return min(size for size in sizes if size)


# %% [markdown]
# We train the baseline classifiers, and narrow their test sets to that size and those classes.

# %%
def narrow(trial):
    n = common_size(trial)
    oods = {name: OODData(p.tuning, even(p.test)[:n]) for name, p in trial.ood_data.items()}
    return replace(trial, data=replace(trial.data, test=trial.data.test[:n]), ood_data=oods)


baselines = [narrow(trial) for trial in replace(setup, test_images=None).trials(pairs, seeds)]
for trial in baselines:
    run.used(trial)

# %% [markdown]
# The baselines need no pool. They read the classifier as it is, on those same test images.

# %%
board = Scoreboard()
BASELINES = list(dict.fromkeys(["msp", *detectors]))
for trial in baselines:
    for name in BASELINES:
        board.evaluate(trial, name, rung="none")
board.summary()[["id", "ood", "detector", "auroc", "low", "high"]]


# %% [markdown]
# These are the figures to beat.
#
# Fine-tuning starts from the same classifiers. To save time, their first blocks stay frozen.
# `freeze` runs those blocks once, and gives us a trial whose "images" are their feature maps.

# %%
def for_fine_tuning(trial):
    data = replace(trial.data, train=trial.data.train[:fine_tuning_images])
    return freeze(replace(trial, data=data), frozen_blocks)


trials = [for_fine_tuning(trial) for trial in baselines]


# %% [markdown]
# ## The pools
#
# `mix` drops the labels, and refuses a test image unless we ask for the leak by name. Below the
# first rung, every pool has the same ID images, from the calibration part. Only its OOD images
# change, and they come from the tuning parts.

# %%
def clean_pool(trial, outliers=None):
    known = trial.data.calibration[: len(trial.data.test)]
    scored = [trial.data.test, *(parts.test for parts in trial.ood_data.values())]
    return mix([known] if outliers is None else [known, outliers], scored=scored)


# %% [markdown]
# Here is the ladder, from the top down.

# %%
def pools(trial, ood):
    n, parts, names = len(trial.data.test), trial.ood_data[ood], list(trial.ood_data)
    tested = [trial.data.test, parts.test]
    yield "leak", mix(tested, scored=tested, leak=True)
    yield "disjoint", clean_pool(trial, even(parts.tuning)[:n])
    if len(odd(parts.tuning)):  # a set with one class has none to hold out
        yield "held_out", clean_pool(trial, odd(parts.tuning)[:n])
    if (other := names[names.index(ood) - 1]) != ood:
        yield "other_set", clean_pool(trial, even(trial.ood_data[other].tuning)[:n])
    yield "id_only", clean_pool(trial)


# %% [markdown]
# A *case* is one fine-tuning to be done: a classifier, the OOD set to detect, a pool and a method.

# %%
@dataclass(frozen=True, eq=False)
class Case:
    trial: Trial
    ood: str
    rung: str
    pool: ImageSet
    detector: str = "mcd"

    def labels(self):
        return {"id": self.trial.id, "ood": self.ood, "rung": self.rung, "detector": self.detector}


# %%
cases = [
    Case(trial, ood, rung, pool)
    for trial in trials
    for ood in trial.ood_data
    for rung, pool in pools(trial, ood)
]

# %% [markdown]
# Before any training, count what each pool holds.

# %%
rows = []
for case in cases:
    run.used_images(f"pool, {case.rung}", case.pool)
    tested = torch.cat([case.trial.data.test.ids, case.trial.ood_data[case.ood].test.ids])
    leaked = int(torch.isin(case.pool.ids, tested).sum())
    rows.append(case.labels() | {"images": len(case.pool), "of_them_tested": leaked})
contents = run.table("pools", pd.DataFrame(rows).drop(columns="detector").drop_duplicates())
contents


# %% [markdown]
# Only the first rung holds test images, and it holds nothing else.
#
# ## MCD
#
# `TwoHeads` adds a second head, which starts as a noisy copy of the first. `MaximumDiscrepancy`
# then makes two updates a batch. Step A teaches both heads the ID labels. Step B does so again, and
# also pushes the *entropy gap* $H(p_1) - H(p_2)$ up to the margin, on average over the pool. Like
# the authors, we use no augmentation.

# %%
def schedule(trial):
    fixed = {"schedule": "cosine", "weight_decay": 1e-4, "shift": 0, "flip": False}
    return replace(setup, recipe=fixed).recipe_for(trial.id, **fine_tuning)


def mcd(trial, pool):
    start, loss = TwoHeads(trial.model, trial.seed), MaximumDiscrepancy(pool, margin)
    return training.Job(start, trial.data.train, schedule(trial), loss, trial.seed)


# %% [markdown]
# Rungs with equal pools share one stored model: the ID-only pool serves every pair, and one pair's
# disjoint pool is the next pair's other set.

# %%
def fine_tune(method, cases):
    """Train on each case's pool. Return, for each case, its trial with the new model."""
    models = setup.train(method(c.trial, c.pool) for c in cases)
    return {c: replace(c.trial, model=model) for c, model in zip(cases, models, strict=True)}


tuned = fine_tune(mcd, cases)


# %% [markdown]
# The score is the heads' disagreement, $\lVert p_1 - p_2 \rVert_1$.

# %%
def discrepancy(activations):
    return activations.model.discrepancy(activations.features)


for case, after in tuned.items():
    board.record(after, "mcd", discrepancy, [case.ood], rung=case.rung, sees=SEES[case.rung])


# %% [markdown]
# ## The fair rival
#
# Outlier exposure also trains on extra images: it pushes their softmax towards uniform, and scores
# with MSP. It gets the very same pool, ID images and all. With twice the epochs and half a pool
# image for each ID image, it makes as many updates as MCD and draws as many images of each kind.

# %%
def exposure(trial, pool):
    longer = replace(schedule(trial), epochs=2 * schedule(trial).epochs)
    loss = training.OutlierExposure(pool, ratio=0.5)
    return training.Job(trial.model, trial.data.train, longer, loss, trial.seed)


# %%
rivals = [replace(case, detector="pool_exposure") for case in cases if case.rung in exposure_rungs]
exposed = fine_tune(exposure, rivals)
for case, after in exposed.items():
    msp = create("msp").fit(after.activations(after.data.train[:8]))  # MSP learns nothing
    board.record(after, case.detector, msp.score, [case.ood], rung=case.rung, sees=SEES[case.rung])


# %% [markdown]
# We keep the cost: the images that pass forward and backward, beyond the baseline's training.

# %%
def cost(trial):
    plan, images = schedule(trial), len(trial.data.train)
    batches = max(1, images // plan.batch_size) * plan.epochs
    draws = batches * min(images, plan.batch_size)
    row = {"training_images": 3 * draws, "pool_draws": draws, "updates": 2 * batches}
    return row | {"trained_blocks": len(trial.model.blocks)}


# %%
spent = pd.DataFrame(map(cost, trials)).mean().round().astype(int)
costs = dict.fromkeys(BASELINES, 0 * spent) | dict.fromkeys(["mcd", "pool_exposure"], spent)
costs = run.table("cost", pd.DataFrame(costs).T.reset_index(names="detector"))
costs

# %% [markdown]
# The two trained methods cost the same. The more often they draw one image, the better they can
# memorise it, so here is that count for each pool.

# %%
draws_per_image(contents, costs).pivot_table("draws", ["id", "ood"], "rung", sort=False)

# %% [markdown]
# The ID-only pool is half the size, so its images are drawn twice as often.
#
# ## Down the ladder

# %% mystnb={"image": {"alt": "AUROC of MCD and outlier exposure with each pool, above the baselines, for each pair."}}
run.table("metrics", board.metrics())
summary = run.table("summary", board.summary(["id", "ood", "rung"]))
figures.ladder(summary)


# %% [markdown]
# Read each panel from the top down, and see where MCD crosses the dashed line, which is MSP. A thin
# line is the 95% interval, and a pale band is the range over seeds.
#
# To compare two entries of the ladder, we pick each with a query on the scoreboard. `lead` gives
# the paired difference in AUROC, among the entries that `where` allows.

# %%
def entry(detector, rung="none"):
    return f"detector == {detector!r} and rung == {rung!r}"


def lead(a, b, *where):
    return board.contrast({" and ".join([a, *where]): 1, " and ".join([b, *where]): -1})


# %% [markdown]
# MCD's gain over MSP under the paper's protocol is the sum of three steps. The *leak* is what it
# loses when the pool holds other images of the same kind. *Access* is what it then loses when the
# pool holds no OOD images. The *method* is what is left over MSP.

# %%
LEAK, DISJOINT, ID_ONLY = (entry("mcd", rung) for rung in ("leak", "disjoint", "id_only"))
MSP = entry("msp")
PARTS = {
    "gain": (LEAK, MSP),
    "leak": (LEAK, DISJOINT),
    "access": (DISJOINT, ID_ONLY),
    "method": (ID_ONLY, MSP),
}

# %%
PAIRS = {(i, o): f"id == {i!r} and ood == {o!r}" for i, oods in pairs.items() for o in oods}
DIFFERENCE = {"difference": ("low", "high")}
rows = []
for (known, ood), where in PAIRS.items():
    for part, (a, b) in PARTS.items():
        rows.append({"id": known, "ood": ood, "part": part} | lead(a, b, where))
parts = run.table("parts", pd.DataFrame(rows), ["id", "ood", "part"], DIFFERENCE)
parts[["id", "ood", "part", "difference", "low", "high", "outcome"]]

# %% [markdown]
# A part can be negative. It is a "win" only if its paired interval lies above zero. Here is the
# leak as a share of the gain.

# %%
leak_shares(parts)

# %% [markdown]
# That share means little on a pair whose gain is near zero.
#
# By the same rule for a win, we compare every rung with every other one, and each trained method
# with each baseline and with its rival.

# %%
run.table("steps", board.compare(where="detector == 'mcd'", label="rung"))
rows = []
for row in summary.query("rung != 'none'").itertuples():
    opponents = {name: entry(name) for name in BASELINES}
    if row.detector == "mcd" and row.rung in exposure_rungs:
        opponents["pool_exposure"] = entry("pool_exposure", row.rung)
    for name, opponent in opponents.items():
        labels = {"id": row.id, "ood": row.ood, "rung": row.rung, "a": row.detector, "b": name}
        rows.append(labels | lead(entry(row.detector, row.rung), opponent, PAIRS[row.id, row.ood]))

# %%
matches = run.table("matches", pd.DataFrame(rows), ["id", "ood", "rung", "a", "b"], DIFFERENCE)
matches.query("a == 'mcd'").pivot_table("outcome", ["id", "ood", "rung"], "b", "first", sort=False)

# %% [markdown]
# Each cell is MCD's outcome against the column's method.
#
# ## What the loss did
#
# The loss cannot tell the pool's ID images from its OOD ones, and asks for a gap on both. Measure
# the gap on the pool, to see whether training reached the margin, and on the test images.

# %%
rows = []
for case, after in tuned.items():
    sets = {"Pool": after.activations(case.pool), "ID test images": after.test}
    sets["OOD test images"] = after.ood[case.ood]
    for name, found in sets.items():
        with torch.no_grad():
            gap = entropy_gap(*after.model.heads(found.features))
        rows.append(case.labels() | {"images": name, "gap": gap.cpu().numpy()})


# %% [markdown]
# We average each image's gap over the seeds first, so that the interval counts an image once.

# %% mystnb={"image": {"alt": "Mean entropy gap on the pool and on ID and OOD test images, for each pool and pair."}}
def mean_gap(runs):
    each = np.mean(list(runs.gap), axis=0)
    mean = Estimate.normal(each.mean(), each.std(ddof=1) / len(each) ** 0.5)
    return pd.Series(mean, ["gap", "low", "high", "error"])


KEYS = ["id", "ood", "rung", "detector"]
by_images = pd.DataFrame(rows).groupby([*KEYS, "images"], sort=False)
gaps = by_images.apply(mean_gap, include_groups=False).reset_index()
figures.entropy_gaps(run.table("gaps", gaps, [*KEYS, "images"], {"gap": ("low", "high")}), margin)


# %% [markdown]
# The dashed line is the margin. Detection needs the two kinds of test image far apart. Compare the
# first two rungs to see what being *in* the pool does to an image of either kind.
#
# ## How much of the pool must be OOD?
#
# Keep the disjoint pool's ID images, and take OOD images away. This side experiment uses the first
# seed only.

# %%
diluted = {}
for trial in (t for t in trials if t.seed == seeds[0]):
    for ood, supply in trial.ood_data.items():
        for share in [0, *shares, 0.5]:
            count = int(np.ceil(round(len(trial.data.test) * share / (1 - share), 6)))
            pool = clean_pool(trial, even(supply.tuning)[:count])
            diluted[Case(trial, ood, "disjoint", pool)] = {"share": share, "outliers": count}

# %% [markdown]
# The pools with no OOD images and with half are rungs of the ladder, so only those between are new.

# %% mystnb={"image": {"alt": "AUROC of MCD against the share of OOD images in the pool, beside MSP, for each pair."}}
side = Scoreboard()
for case, after in fine_tune(mcd, diluted).items():
    sees = "target" if diluted[case]["outliers"] else "id"
    side.record(after, "mcd", discrepancy, [case.ood], sees=sees, **diluted[case])
for trial in (t for t in baselines if t.seed == seeds[0]):
    side.evaluate(trial, "msp")
figures.shares(run.table("shares", side.summary(["id", "ood", "share", "outliers"])))


# %% [markdown]
# Look for the share at which MCD passes MSP, if it does.
#
# ## The accuracy lost
#
# The calibration images that are in no pool give the cleanest measure. We call them *spare*.

# %%
def spare(trial):
    return trial.calibration[len(trial.data.test) :]


def right(logits, labels):
    return (logits.argmax(1).cpu() == labels).double().numpy()


# %% [markdown]
# We compare each model with the classifier that it started from, image by image. MCD has two heads,
# so we measure both.

# %%
rows = []
for case, after in (tuned | exposed).items():
    old, new = spare(case.trial), spare(after)
    was = right(old.logits, old.labels)
    heads = after.model.heads(new.features) if case.detector == "mcd" else [new.logits]
    for head, logits in enumerate(heads, 1):
        lost = was - right(logits, new.labels)
        rows.append(case.labels() | {"head": head, "before": was.mean(), "lost": lost})


# %%
def mean_loss(runs):
    lost = np.stack(runs.lost)  # a row for each seed, and a column for each image
    row = {"before": runs.before.mean()} | judge_mean(lost) | {"images": lost.shape[1]}
    return pd.Series(row).drop("outcome").astype(float)


by_head = pd.DataFrame(rows).groupby([*KEYS, "head"], sort=False)
accuracy = by_head.apply(mean_loss, include_groups=False)
run.table("accuracy", accuracy.reset_index(), [*KEYS, "head"], DIFFERENCE)
accuracy.difference.unstack(["detector", "head"])

# %% [markdown]
# A positive entry is accuracy lost, as a share of the images.
#
# ## A threshold chosen without test data
#
# AUROC needs no threshold, but a user does. The paper suggests a score near 1. The alternative is
# to calibrate on the spare ID images: flag an image when few of them score as high, that is, when
# its conformal p-value is at most `false_alarm_rate`.

# %%
rows = []
for case, after in tuned.items():
    held_out = discrepancy(spare(after))
    for kind, found in {"ID": after.test, "OOD": after.ood[case.ood]}.items():
        scores = discrepancy(found)
        calibrated = p_values(scores, held_out) <= false_alarm_rate
        for rule, flagged in {"score above 1": scores > 1, "calibrated": calibrated}.items():
            counts = {"count": int(flagged.sum()), "of": len(flagged)}
            rows.append(case.labels() | {"images": kind, "rule": rule} | counts)

# %% [markdown]
# The seeds share their test images, so we average their counts, and Wilson's interval takes each
# image once.

# %% mystnb={"image": {"alt": "Shares of ID and OOD test images flagged by a fixed and by a calibrated threshold."}}
RULE_KEYS = [*KEYS, "images", "rule"]
rates = pd.DataFrame(rows).groupby(RULE_KEYS, sort=False, as_index=False).mean()
rates["rate"] = rates["count"] / rates.of
rates[["low", "high"]] = [
    binomtest(round(flagged), round(total)).proportion_ci(method="wilson")
    for flagged, total in zip(rates["count"], rates.of, strict=True)
]
run.table("thresholds", rates, RULE_KEYS, {"rate": ("low", "high")})
figures.flagged(rates, false_alarm_rate)

# %% [markdown]
# Blue marks are false alarms, and belong on the dashed line or left of it. Red marks are OOD images
# caught. Calibration assumes that the spare images and the ID test images are alike to the model.
# On the first rung they are not: it has trained on the test images.
#
# ## Verdicts
#
# Each verdict comes with the published figure, and with what differs in our set-up. Our figures are
# means over the pairs, unless a pair is named.

# %%
paper, code = published("mcd_results"), published("mcd_code")
trained = "the whole network" if frozen_blocks == 0 else "only the last blocks"
SETUP = (
    f"We fine-tune {trained} of our {network} network for {spent.updates:,} updates, on other OOD "
    f"sets than the paper's. The authors' code makes about {code['updates']:,}, "
    "on a whole DenseNet."
)
AS_THEIRS = {
    "the whole network is fine-tuned": frozen_blocks == 0,
    "for at least half of the authors' updates": 2 * spent.updates >= code["updates"],
}
size = 2 * len(trials[0].data.test)
SIZE = f"Our pools hold up to {size:,} images, and the paper's {code['pool_images']:,}. "

# %% [markdown]
# First the paper's claim, under its own protocol. We read "almost perfect" as an AUROC above 99,
# over the whole interval.

# %%
for row in summary.query(LEAK).itertuples():
    low, high = row.low - 0.99, row.high - 0.99
    pair = f"{plots.set_name(row.id)} vs {plots.set_name(row.ood)}"
    run.claim(
        f"With the test set as its pool, MCD is almost perfect on {pair}.",
        f"AUROC of {paper['least_auroc']} to {paper['most_auroc']}, in Yu and Aizawa.",
        "AUROC less 99",
        {"difference": row.auroc - 0.99, "low": low, "high": high, "outcome": outcome([low, high])},
        SETUP,
        source="yu2019",
        conditions=AS_THEIRS,
    )

# %% [markdown]
# Then the question that the review raises: where does the gain come from? Here are its parts, over
# all the pairs.

# %%
overall = {part: lead(a, b) for part, (a, b) in PARTS.items()}
rows = [{"part": part} | found for part, found in overall.items()]
run.table("mean_parts", pd.DataFrame(rows), ["part"], DIFFERENCE)

# %% [markdown]
# "Most of the gain is the leak" means that the leak is more than half of the gain. So we judge
# (leak − disjoint) − (leak − MSP) / 2. A leak can show only on a pair where MCD gains something, and
# has room to gain more.

# %%
aurocs = {rung: summary.query(rung).set_index(["id", "ood"]).auroc for rung in (DISJOINT, MSP)}
room = aurocs[DISJOINT].between(aurocs[MSP] + 0.02, 0.98)
room

# %%
REVIEW = "No figure. A review of the paper objects to the leak, and asks for these controls."
gain, leak = (100 * overall[part]["difference"] for part in ("gain", "leak"))
run.claim(
    "Most of MCD's gain over MSP is the leak.",
    REVIEW,
    f"The leak ({leak:+.1f}) less half of the gain ({gain:+.1f})",
    board.contrast({LEAK: 0.5, DISJOINT: -1, MSP: 0.5}),
    SIZE + "Longer training may memorise more of the pool, and so may a larger network.",
    source="mcd_review",
    conditions={"on some pair MCD gains 2 points and stays under 98": room.any()} | AS_THEIRS,
)

# %%
run.claim(
    "MCD's gain comes from access to OOD data.",
    REVIEW,
    "AUROC with a disjoint pool, less that with an ID-only pool",
    overall["access"],
    SETUP,
    source="mcd_review",
)

# %% [markdown]
# Last, three things that a user would want to know, with no test image in the pool. Does the gain
# carry to an OOD set that nobody foresaw?

# %%
if carried := [known for known, oods in pairs.items() if len(oods) > 1]:
    run.claim(
        "MCD still beats MSP when its pool holds another OOD set.",
        "OpenOOD v1.5 has MCD ahead of MSP on CIFAR-10, and behind it on CIFAR-100.",
        "AUROC with another OOD set in the pool, less that of MSP",
        lead(entry("mcd", "other_set"), MSP, f"id in {carried}"),
        "Our other set is the other pair's, so it is unlike the target. " + SIZE,
        source="zhang2023",
    )

# %% [markdown]
# Is the second head needed?

# %%
openood = published("openood_pool_methods")
if "disjoint" in exposure_rungs:
    run.claim(
        "Given the same disjoint pool, MCD beats outlier exposure.",
        "OpenOOD v1.5 has outlier exposure ahead on CIFAR-10: "
        f"{openood['outlier_exposure_near']:.1f} against {openood['mcd_near']:.1f} on near OOD.",
        "AUROC of MCD less that of outlier exposure",
        lead(DISJOINT, entry("pool_exposure", "disjoint")),
        "Outlier exposure is meant for a pool of outliers only, and half of this one is ID.",
        source="ours",
    )

# %% [markdown]
# And are a few OOD images enough?

# %%
if shares:
    run.claim(
        "MCD still works when few of the pool's images are OOD.",
        f"It works with {paper['few_ood']:,} OOD images among {paper['among_id']:,} ID ones, "
        "in Yu and Aizawa.",
        f"AUROC with a disjoint pool that is {min(shares):.0%} OOD, less that of MSP, on one seed",
        side.contrast({f"share == {min(shares)}": 1, "detector == 'msp'": -1}),
        "The paper's pool is its test set. " + SIZE + "So the same share is far fewer images.",
        source="yu2019",
    )

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - MCD trains on a pool, so its score depends on what the pool knows about the test images.
# - Training on the test images and having OOD images of the right kind are different advantages.
#   A disjoint pool tells them apart.
# - A method that sees OOD data should be compared with another that sees the same data.
# - Held-out ID images are enough to set a threshold, if no pool holds them or the test images.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/discrepancy.md). The claim to
# criticise is made up.

# %% [markdown]
# ### 1. Predict: a margin out of reach
#
# The pool's loss is $\max(0, m - \text{mean gap})$, where $m$ is the margin. Run the lab with
# `margin = 3`, and then with `margin = 30`, which makes that loss more than ten times as large.
# First write down two things. How large can the entropy gap be with ten classes? And how will the
# AUROCs and the lost accuracy differ between the two runs?

# %% [markdown]
# ### 2. Implement: the loss on the pool
#
# Write the loss that step B adds. It wants the first head unsure and the second sure, until the
# mean gap on a batch from the pool reaches the margin.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def pool_loss(first, second, margin):
    """Return MCD's loss on one batch, from the two heads' (images, classes) probabilities.

    Entropies are in nats, and 0 log 0 counts as 0: see `scipy.special.entr`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.discrepancy import reference

with check():
    unsure, sure, gap = [0.5, 0.5], [1.0, 0.0], np.log(2)
    found = pool_loss(np.array([unsure]), np.array([sure]), 1)
    assert np.isclose(found, 1 - gap), "The gap is H(first) - H(second), each over the classes."
    found = pool_loss(np.array([sure]), np.array([unsure]), 1)
    assert np.isclose(found, 1 + gap), "A gap the wrong way round is negative."
    found = pool_loss(np.array([unsure]), np.array([sure]), 0.5)
    assert np.isclose(found, 0), "Once the margin is met, there is nothing more to gain."
    found = pool_loss(np.array([unsure, sure, sure]), np.array([sure, sure, sure]), 0.5)
    assert np.isclose(found, 0.5 - gap / 3), "The margin is for the mean gap, not for each image's."
    agrees(pool_loss, reference.pool_loss, reference.draw, "Take the mean gap over the images.")

# %% [markdown]
# ### 3. Criticise: no labels, no leak
#
# > Our pool has no labels, so it cannot leak anything about the test set. To be safe, we also ran
# > MCD with a pool of other images from the same two sets, and its AUROC hardly fell. It stays
# > far above MSP's. So the review is answered: two heads detect unforeseen inputs better than
# > one.
#
# Which rungs of the ladder did the authors run? Say what their second experiment does show, and
# which comparisons the words "two heads" and "unforeseen" each need.
