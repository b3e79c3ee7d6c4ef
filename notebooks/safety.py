# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: refusing to answer
#
# A detector is of use only once it has a threshold: above it, the model refuses to answer. A
# *conformal* threshold promises how often in-distribution (ID) images will be refused. In part one
# you write it. Part two checks that promise, and then measures what it leaves out.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16  # pixels a side
epochs = 6  # one number, or one for each ID set
test_images = 300  # the most to score from each set; None for all
detectors = ["energy", "knn", "mahalanobis_pp"]  # beside fusion and MSP, which are always scored
false_alarm_rate = 0.05  # the share of ID images that may be flagged
confidence = 0.95  # of the promise that holds for one calibration set
ood_share = 0.01  # how much of the input is OOD, when OOD is rare

# Advanced
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
train_images = None  # the most to train and fit on, of each ID set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
published_networks = {}  # more to find mistakes in, as in {"densenet_cifar10": "cifar10"}
calibration_images = [20, 60, 150]  # sizes to draw, up to half of the ID test images
draws = 100  # of each size, for each classifier and detector
severity = 1  # of the corruptions, from 1 to 5
corrupted_images = 100  # of each kind
output_dir = None  # by default runs/notebook/safety

# %%
from dataclasses import replace
from itertools import chain, product
from textwrap import fill

import numpy as np
import pandas as pd

from oodlib import Guard, calibration, plots
from oodlib.data import STRENGTHS, corrupt
from oodlib.detectors import create, label
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.statistics import share
from oodlib.studies import safety, safety_figures

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("safety", globals())
setup = Setup(
    network, image_size, epochs, recipe, test_images, retrain, model, train_images=train_images
)
plots.use_theme()
if not 0 < ood_share < 1 or draws < 2:
    raise ValueError("ood_share must be between 0 and 1, and draws must be 2 or more.")

# %% [markdown]
# ## Part one: a threshold by hand
#
# A *trial* is one trained classifier with its data. We take the first, and one of its
# out-of-distribution (OOD) sets. The *calibration* images are ID ones that it was not trained on.

# %% mystnb={"image": {"alt": "Rows of calibration images, of ID test images and of OOD images."}}
trials = {known: list(setup.trials({known: oods}, seeds)) for known, oods in pairs.items()}
first = trials[next(iter(pairs))][0]
unknown = first.ood[pairs[first.id][0]]
plots.images({"Calibration": first.calibration, "ID test": first.test, "OOD": unknown})

# %% [markdown]
# The score *MSP* is high where the largest softmax probability is low. But how high is too high? An
# image's *p-value* is the share of calibration images, itself counted in, that score as high.

# %%
msp = create("msp").fit(first.train).score
held = msp(first.calibration)


def p_value(images):
    as_high = (held >= msp(images)[:, None]).sum(dim=1)
    return (1 + as_high.numpy()) / (1 + len(held))


assert np.allclose(p_value(unknown), calibration.p_values(msp(unknown), held))

# %% [markdown]
# A new ID image is just like the calibration images, so it is as likely to take one place among
# them as another. Its p-value should therefore be spread evenly from 0 to 1.

# %% mystnb={"image": {"alt": "Histograms of the p-values of ID test images and of OOD images."}}
both = pd.DataFrame({"ID": pd.Series(p_value(first.test)), "OOD": pd.Series(p_value(unknown))})
both.plot.hist(bins=20, alpha=0.6, figsize=(6, 2)).set_xlabel("p-value");

# %% [markdown]
# That is the whole promise: flag p-values up to 5%, and 5% of ID images are flagged, whatever the
# score. It is the same as flagging the scores above the library's threshold.

# %%
alarms, caught = p_value(first.test) <= false_alarm_rate, p_value(unknown) <= false_alarm_rate
assert np.array_equal(caught, msp(unknown) > calibration.threshold(held, false_alarm_rate))
print(f"{alarms.mean():.1%} of the ID images are flagged, and {caught.mean():.1%} of the OOD ones.")

# %% [markdown]
# Nothing was promised about the second figure. And when OOD images are rare, even a few false alarms
# outnumber them. Bayes' rule gives the *precision*: the share of flags that are OOD.

# %%
true, false = ood_share * 1.0, (1 - ood_share) * false_alarm_rate
assert np.isclose(true / (true + false), safety.precision(1.0, false_alarm_rate, ood_share))
print(f"Even if every OOD image is caught, the precision is {true / (true + false):.1%}.")

# %% [markdown]
# ## Part two: the study
#
# We add [detectors](../book/manual/detectors.md). *Energy* is high where no logit is large. *KNN* and
# *Mahalanobis++* measure how far the features lie from the training images'. *Fusion* joins several
# scores, and learns their scales from half of the calibration images. The rest, `held`, are for
# thresholds. For later, we also score corrupted test images, and a `leak` of training images.
# Each such set is a *part*: `scores[trial, "msp"]["test"]` will be MSP's score for each test image.

# %%
names = list(dict.fromkeys(["fusion", "msp", *map(label, detectors)]))
networks = dict.fromkeys(chain(*trials.values()), setup.name)
networks |= {trial: name for name, trial in setup.published(published_networks, pairs).items()}
sets, scores = {}, {}
for trial in networks:
    cut = safety.for_fusion(trial, false_alarm_rate)  # how many calibration images fusion gets
    sets[trial] = parts = {"held": trial.calibration[cut:], "test": trial.test} | trial.ood
    parts["leak"] = replace(trial.train[: len(parts["held"])], ids=None)  # or it is refused
    for kind in STRENGTHS:
        images = corrupt(trial.data.test[:corrupted_images], kind, severity)
        run.used_images("corrupted test", images)
        parts[f"Drift: {kind}"] = trial.activations(images)
    run.used(trial)
    for name in names:
        detector = create(name).fit(trial.train, trial.calibration[:cut])
        scores[trial, name] = {part: trial.score(detector, parts[part]).numpy() for part in parts}

# %% [markdown]
# ### Two promises
#
# The threshold is the $k$-th highest of $n$ calibration scores. Part one's $k$ keeps the false-alarm
# rate *on average* over calibration sets. A smaller $k$ keeps it *for this set*, with the probability
# `confidence`. To test both, we shuffle the ID test scores again and again. The first $n$ set a
# threshold, and `tested` others count its false alarms.

# %%
rng, tested = np.random.default_rng(0), min(len(group[0].test) for group in trials.values()) // 2


def draw(trial, name, n, k):
    shuffled = rng.permuted(np.tile(scores[trial, name]["test"], (draws, 1)), axis=1)
    thresholds = np.sort(shuffled[:, :n])[:, [-k]]  # one for each shuffle
    caught = [(scores[trial, name][ood] > thresholds).mean(1) for ood in trial.ood]
    alarms = (shuffled[:, -tested:] > thresholds).sum(1)
    return pd.DataFrame({"detector": name, "alarms": alarms, "caught": np.mean(caught, axis=0)})

# %% mystnb={"image": {"alt": "Histograms of the measured false-alarm rate for each promise and calibration size, under the curves that theory predicts."}}
tables = []
for promise, sure in {safety.AVERAGE: None, safety.THIS_SET: confidence}.items():
    for n in dict.fromkeys(calibration_images):
        if calibration.least_held_out(false_alarm_rate, sure) <= n <= tested:
            k = calibration.threshold_rank(n, false_alarm_rate, sure)
            for known, name in product(pairs, names):
                found = pd.concat(draw(trial, name, n, k) for trial in trials[known])
                tables.append(found.assign(promise=promise, images=n, rank=k, tested=tested))
if not tables:
    least = calibration.least_held_out(false_alarm_rate)
    raise ValueError(f"calibration_images needs a size from {least} to {tested}.")
drawn = pd.concat(tables)
counts = drawn.groupby([*safety.DESIGN, "alarms"], sort=False).size().reset_index(name="draws")
safety_figures.false_alarm_laws(run.table("false_alarms", counts), false_alarm_rate)

# %% [markdown]
# Whatever the detector, the true rate follows the law $\text{Beta}(k, n + 1 - k)$. The measured rate
# is a count among a few images, so the histograms should match a wider law, the beta-binomial. How
# often is a rate over the promised one? In the table, `over` is how often our measured rate was.
# `law_over` is what the wider law predicts for that. `true_over` is how often the true rate is over,
# by the Beta law: it is what we would find with endless test images.

# %%
drawn["rate"] = drawn.alarms / tested
drawn["over"] = drawn.rate > false_alarm_rate
run.table("promises", safety.promises(drawn, false_alarm_rate)).drop(columns=["tested", "law_rate"])

# %% [markdown]
# `over` should match `law_over`. "For this set" promises only that `true_over` is at most
# 1 - `confidence`. Its price shows in `caught`, the share of OOD images that fusion flags.
#
# ### False alarms that are not covered
#
# From here on we do as a user would, and set one threshold on `held`. The promise is an average over
# all ID images, so we look at groups of them. The worst of many classes would look bad by chance
# alone. So our *suspect* is the class that is flagged most in `held`, and we measure it on `test`.
# For the ID set `known`, `flags` gives true or false in a row for each seed, a column for each image.

# %%
def flags(known, name, part, rate=false_alarm_rate, against="held"):
    by_seed = [scores[trial, name] for trial in trials[known]]
    return np.stack([calibration.p_values(one[part], one[against]) for one in by_seed]) <= rate


def wrong(trial, part="test"):
    return (sets[trial][part].logits.argmax(1) != sets[trial][part].labels).numpy()


def suspect(known, name):
    held, test = (sets[trials[known][0]][part].labels.numpy() for part in ("held", "test"))
    by_class = pd.Series(flags(known, name, "held").mean(0)).groupby(held).mean()
    return by_class[by_class.index.isin(test)].idxmax()

# %% [markdown]
# Brightness gives two more groups, which no label names. Then we break the promise's one condition
# in two ways: the images drift, or the threshold is set on training images. `share` gives the share
# of flags among all images, or among those of a mask, with its interval.

# %% mystnb={"image": {"alt": "The false-alarm rate of fusion and MSP on all test images, on groups of them, under drift, and with a threshold set on training images."}}
SHARE, rows = {"share": ("low", "high")}, []
for known, name in product(pairs, names):
    test, flagged = trials[known][0].data.test, flags(known, name, "test")
    light = test.images.float().mean((1, 2, 3)).numpy()
    cases = {
        "All test images": share(flagged),
        "Suspect class": share(flagged, test.labels.numpy() == suspect(known, name)),
        "Darkest tenth": share(flagged, light <= np.quantile(light, 0.1)),
        "Brightest tenth": share(flagged, light >= np.quantile(light, 0.9)),
        **{f"Drift: {kind}": share(flags(known, name, f"Drift: {kind}")) for kind in STRENGTHS},
        "Set on training images": share(flags(known, name, "test", against="leak")),
    }
    rows += [{"id": known, "detector": name, "case": case} | cases[case] for case in cases]
rates = run.table("rates", pd.DataFrame(rows), ["id", "detector", "case"], SHARE)
safety_figures.flag_rates(rates[rates.detector.isin(["fusion", "msp"])], false_alarm_rate)

# %% [markdown]
# Only the top row is promised to lie near the dotted line. To read the others, we need the name of
# fusion's suspect class, and the model's accuracy under each drift.

# %%
rows, suspects = [], []
for known in pairs:
    test, number = trials[known][0].data.test, suspect(known, "fusion")
    suspects.append(flags(known, "fusion", "test")[:, test.labels.numpy() == number])
    count = len(sets[trials[known][0]]["held"])
    row = {"id": known, "held": count, "suspect": test.classes[number]}
    row["accuracy"] = 1 - np.mean([wrong(trial)[:corrupted_images] for trial in trials[known]])
    for kind in STRENGTHS:
        row[kind] = 1 - np.mean([wrong(trial, f"Drift: {kind}") for trial in trials[known]])
    rows.append(row)
run.table("models", pd.DataFrame(rows))

# %% [markdown]
# A drift that leaves the accuracy as it was can still raise the flags.
#
# ### Misses, and flags when OOD is rare
#
# We measure what fusion catches, and its precision. If `held` allows, we try a stricter rate too.

# %% mystnb={"image": {"alt": "For each pair, the share of OOD images that fusion flags, and the share of its flags that are OOD when OOD is rare."}}
rows = []
for rate, known in product([false_alarm_rate, false_alarm_rate / 5], pairs):
    if len(sets[trials[known][0]]["held"]) >= calibration.least_held_out(rate):
        for ood in pairs[known]:
            caught, alarms = flags(known, "fusion", ood, rate), flags(known, "fusion", "test", rate)
            labels = {"id": known, "ood": ood, "rate": rate}
            rows.append(labels | {"measure": "caught"} | share(caught))
            found = safety.measured_precision(caught, alarms, ood_share)
            rows.append(labels | {"measure": "precision"} | found)
catches = run.table("catches", pd.DataFrame(rows), ["id", "ood", "rate", "measure"], SHARE)
safety_figures.caught_and_precision(catches, ood_share)

# %% [markdown]
# Even where nearly all OOD is caught, most flags can be false. Is a p-value the probability that an
# image is ID? Take those with a p-value between half the rate and the rate. How many are OOD?

# %%
def just_flagged(known, part):
    clearly = flags(known, "fusion", part, false_alarm_rate / 2)
    return (flags(known, "fusion", part) & ~clearly).mean()


rows = []
for prior, known in product(sorted({ood_share, 0.5}), pairs):
    for ood in pairs[known]:
        found = safety.precision(just_flagged(known, ood), just_flagged(known, "test"), prior)
        rows.append({"id": known, "ood": ood, "ood_share": prior, "share": found})
run.table("same_p", pd.DataFrame(rows)).pivot_table("share", ["id", "ood"], "ood_share", sort=False)

# %% [markdown]
# The p-values are the same throughout. The answer depends on which OOD images come, and how often.
#
# ### Catching the model's own mistakes
#
# We refuse in order to avoid wrong answers, and ID images get wrong answers too. So each detector
# gets a second task: among the ID test images, score the misclassified ones above the rest.

# %% mystnb={"image": {"alt": "Each detector's mean AUROC for OOD images and for the model's own mistakes."}}
board = Scoreboard()
for trial, name in product(networks, names):
    own, ids, bad = scores[trial, name]["test"], trial.test.ids.numpy(), wrong(trial)
    labels = {"network": networks[trial], "id": trial.id, "detector": name, "seed": trial.seed}
    labels["accuracy"] = trial.accuracy
    for ood, images in trial.ood.items():
        found = scores[trial, name][ood]
        board.add(own, found, np.r_[ids, images.ids], ood=ood, task="OOD images", **labels)
    if 2 <= bad.sum() <= len(bad) - 2:
        ids = np.r_[ids[~bad], ids[bad]]
        board.add(own[~bad], own[bad], ids, ood="mistakes", task="Own mistakes", **labels)
run.table("metrics", board.only(task="OOD images").metrics().drop(columns="task"))
plots.intervals(run.table("tasks", board.over("network", "id").summary(["task"])), series="task");

# %% [markdown]
# See whether the order of the detectors is the same for both tasks. The default classifiers make
# only a handful of mistakes, so do not trust it: `epochs = 1` gives more. Next is the share of wrong
# answers among `all` and among the `accepted`, and the share of the mistakes that are `caught`.

# %%
rows = []
for known, name in product(pairs, names):
    bad, flagged = np.stack([wrong(trial) for trial in trials[known]]), flags(known, name, "test")
    found = {"all": share(bad), "accepted": share(bad, ~flagged), "caught": share(flagged, bad)}
    rows += [{"id": known, "detector": name, "measure": key} | found[key] for key in found]
answers = run.table("answers", pd.DataFrame(rows), ["id", "detector", "measure"], SHARE)
answers.pivot_table("share", ["id", "detector"], "measure", sort=False)

# %% [markdown]
# An image that passes can still get a wrong answer. Now slide the threshold. *Coverage* is the share
# of inputs that we answer, and *risk* is the share of those answers that are wrong. Every answer to
# an OOD image is wrong. We weight the images so that OOD is the share `prior` of the input, split
# equally between the OOD sets. `risk_at` answers the lowest scores until it reaches each coverage.
# The *ideal* detector knows which answers are wrong, and that is its score.

# %% mystnb={"image": {"alt": "Risk against coverage for each detector, with a column for each ID set and a row for each share of OOD input."}}
def risks(trial, name, prior):
    bad, weights = [wrong(trial)], [np.full(len(trial.test), (1 - prior) / len(trial.test))]
    for images in trial.ood.values():
        bad.append(np.full(len(images), True))
        weights.append(np.full(len(images), prior / len(trial.ood) / len(images)))
    found = bad if name == "Ideal" else [scores[trial, name][part] for part in ["test", *trial.ood]]
    return safety.risk_at(COVERAGES, np.hstack(found), np.hstack(bad), np.hstack(weights))


COVERAGES, curves = np.arange(4, 21) / 20, []  # from 20% to 100%
for prior, known, name in product(sorted({0, ood_share, 0.5}), pairs, [*names, "Ideal"]):
    by_seed = np.stack([risks(trial, name, prior) for trial in trials[known]])
    curve = {"ood_share": prior, "id": known, "detector": name, "coverage": COVERAGES}
    curve |= {"risk": by_seed.mean(0), "seed_min": by_seed.min(0), "seed_max": by_seed.max(0)}
    curves.append(pd.DataFrame(curve))
safety_figures.risk_curves(run.table("risks", pd.concat(curves)))

# %% [markdown]
# Lower is better. Compare the top row with the bottom: the best detector can change with the prior.
#
# ### The guard
#
# `Guard` puts this together: it fits a detector, sets a conformal threshold, and words each decision.

# %%
data = first.data
options = {"detector": "fusion", "classes": data.train.classes}
guard = Guard.fit(first.model, data.train, data.calibration, false_alarm_rate, **options)
inputs = {first.id: data.test} | {ood: parts.test for ood, parts in first.ood_data.items()}
verdicts = {name: guard.check(images) for name, images in inputs.items()}
rows = [{"id": first.id, "images": name} | share([verdicts[name].flagged]) for name in inputs]
run.table("guard", pd.DataFrame(rows), ["id", "images"], SHARE)[["images", "share", "low", "high"]]

# %% [markdown]
# The first row is its false-alarm rate. Here is what it says as it accepts or flags an image.

# %%
tables = []
for name, images in list(inputs.items())[:3]:
    found = verdicts[name].assign(images=name, truth=[images.classes[c] for c in images.labels])
    tables.append(found.drop_duplicates("flagged").sort_values("flagged"))
examples = pd.concat(tables)[["images", "truth", "p_value", "flagged", "message"]]
for row in run.table("messages", examples).itertuples():
    print(fill(f"{row.images}, {row.truth}: {row.message}", 75, subsequent_indent="    "))

# %% [markdown]
# A false alarm reads just like a true one. A message reports evidence, and cannot know the truth.
#
# ### Verdicts
#
# One call sets these results beside the published claims. It is bookkeeping, and you may skip it.

# %%
safety.record_claims(run, drawn, suspects, board)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - A conformal threshold bounds the false-alarm rate: on average, or for one calibration set.
# - It needs calibration images that nothing was fitted on, and that are like the images to come.
# - It says nothing of one class, of missed OOD, or of the answers that it lets through.
# - When OOD is rare, most flags are false. A p-value is not a probability of being ID or OOD.
# - Finding OOD images and finding mistakes are different tasks.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/safety.ipynb). The claim to criticise is
# made up.
#
# ### 1. Predict: a looser threshold
#
# Set `false_alarm_rate` to 0.2. Write down what will happen to the share of OOD images caught, and
# to the precision. What precision could a perfect detector reach? Then rerun the lab.
#
# ### 2. Implement: a promise for each class
#
# To share the false alarms fairly between the model's answers, compare an image only with the
# calibration images that got the same prediction. Write that p-value.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def class_p_value(score, prediction, held_scores, held_predictions):
    """Return the conformal p-value of one score, among the held images with the same prediction.

    The last two arguments are arrays with an entry for each calibration image.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies import safety

with check():
    held = np.array([1.0, 2, 3, 4, 10, 20, 30]), np.array([0, 0, 0, 0, 1, 1, 1])
    assert class_p_value(99, 0, *held) > 0, "Count the image itself: a p-value is never 0."
    assert np.isclose(class_p_value(5, 0, *held), 1 / 5), "Use only the 4 images of class 0."
    assert np.isclose(class_p_value(5, 1, *held), 1), "In class 1, every held score is higher."
    assert np.isclose(class_p_value(3, 0, *held), 3 / 5), "A tie counts as at least as high."
    assert np.isclose(class_p_value(5, 2, *held), 1), "With no held image there is no evidence."
    hint = "The held images are in no order."
    agrees(class_p_value, safety.class_p_value, safety.draw_scores, hint)

# %% [markdown]
# ### 3. Criticise: 95% safe
#
# > Our guard is calibrated to a 5% error rate, with a mathematical guarantee. So 95% of the answers
# > that it accepts are right, and an image that it flags is OOD with probability 95%.
#
# Find three faults in this product sheet, and name the figure or table of this lab that shows each.
#
# ### 4. Implement: which CIFAR-10 class raises the false alarms?
#
# These are the book's published scores of MSP, for CIFAR-10 against CIFAR-100. The column `is_ood`
# says which rows are OOD. A threshold flags 5% of all the ID images, but not 5% of each class. Find
# each class's share.

# %% tags=["exercise"]
from oodlib.book.exercises import check, published_scores

cifar = published_scores("cures", id="cifar10", ood="cifar100", detector="msp")


def false_alarms(table, threshold):
    """Return a Series with each ID `label`'s share of scores above the threshold."""
    raise NotImplementedError


# %% tags=["check"]
with check():
    known = cifar.query("not is_ood")
    threshold = known.score.quantile(0.95)
    wanted = known.score.gt(threshold).groupby(known.label).mean()
    found = false_alarms(cifar, threshold)
    assert len(found) == len(wanted), "Leave the OOD rows out: their flags are not false alarms."
    assert (abs(found - wanted) < 1e-6).all(), "Divide by the size of each class."
