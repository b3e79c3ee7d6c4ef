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
# *conformal* threshold promises how often ID images will be refused. This lab checks that promise,
# and then measures what it leaves out.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
detectors = ["energy", "knn", "mahalanobis_pp"]  # beside fusion and MSP, which are always scored
false_alarm_rate = 0.05  # the share of ID images that may be flagged
confidence = 0.95  # of the promise that holds for one calibration set
calibration_images = [20, 60, 150]  # sizes to draw, up to half of the ID test images
draws = 100  # of each size, for each classifier and detector
ood_share = 0.01  # how much of the input is OOD, when OOD is rare
severity = 1  # of the corruptions, from 1 to 5
corrupted_images = 100  # of each kind
output_dir = None  # by default runs/notebook/safety

# %%
from collections import defaultdict
from dataclasses import replace
from itertools import product
from textwrap import fill

import numpy as np
import pandas as pd
from scipy.stats import beta, betabinom

from oodlib import Guard, plots
from oodlib.calibration import least_held_out, p_values, threshold_rank
from oodlib.data.corruptions import STRENGTHS, corrupt
from oodlib.detectors import create, label
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.metrics import Estimate
from oodlib.statistics import judge_mean, outcome, share
from oodlib.studies.safety.figures import (
    caught_and_precision,
    false_alarm_laws,
    flag_rates,
    risk_curves,
)
from oodlib.studies.safety.findings import mean_rates
from oodlib.studies.safety.risk_coverage import precision, risk_at

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("safety", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain, model)
detectors = [label(entry) for entry in detectors]  # {"knn": {"k": 5}} becomes "knn(k=5)"
plots.use_theme()
if not 0 < ood_share < 1 or draws < 2:
    raise ValueError("ood_share must be between 0 and 1, and draws must be 2 or more.")


# %% [markdown]
# ## Score everything once
#
# Fusion learns its scales from held-out images, so those images cannot set its threshold too. We
# give it the first half of the calibration images, and keep the rest, `held`, for thresholds.

# %%
def cut(trial):
    count, least = len(trial.calibration), least_held_out(false_alarm_rate)
    if count - (for_fusion := max(LEAST_CALIBRATION, count // 2)) < least:
        raise ValueError(
            f"{trial.id} has {count} calibration images. Fusion takes {for_fusion}, and this "
            f"false_alarm_rate needs {least} more. Add images, or raise the rate."
        )
    return for_fusion


# %% [markdown]
# Two more kinds of image are for later: corrupted test images, and training images. A detector
# refuses to score what it was fitted on, so we ask for that leak by removing the ids.

# %%
def image_sets(trial):
    held = trial.calibration[cut(trial) :]
    sets = {"held": held, "leak": replace(trial.train[: len(held)], ids=None), "test": trial.test}
    for kind in STRENGTHS:
        images = corrupt(trial.data.test[:corrupted_images], kind, severity)
        run.used_images("corrupted test", images)
        sets[kind] = trial.activations(images)
    return sets | trial.ood


# %% [markdown]
# Each ID set has a classifier for each seed, and each classifier reads all of those sets.

# %%
trials = {known: list(setup.trials({known: oods}, seeds)) for known, oods in pairs.items()}
sets = {}
for known in pairs:
    for trial in trials[known]:
        sets[trial] = image_sets(trial)
        run.used(trial)

# %% [markdown]
# The rest of the lab needs only the scores. `scores[known, name, part]` has a row for each seed,
# of one detector's scores on one set of images.

# %%
names = list(dict.fromkeys(["fusion", "msp", *detectors]))
scores = defaultdict(list)
for known, name in product(pairs, names):
    for trial in trials[known]:
        detector = create(name).fit(trial.train, trial.calibration[: cut(trial)])
        for part, images in sets[trial].items():
            scores[known, name, part].append(trial.score(detector, images).numpy())

# %% [markdown]
# ## Two promises
#
# The threshold is the $k$-th highest of $n$ calibration scores. One choice of $k$ keeps the
# false-alarm rate *on average* over calibration sets. A smaller $k$ keeps it *for this set*, with the
# probability `confidence`. A size that is too small for a promise is left out.

# %%
AVERAGE, THIS_SET = "On average", "For this set"
tested = min(len(group[0].test) for group in trials.values()) // 2
ranks = {}
for promise, sure in {AVERAGE: None, THIS_SET: confidence}.items():
    for n in calibration_images:
        if least_held_out(false_alarm_rate, sure) <= n <= tested:
            ranks[promise, n] = threshold_rank(n, false_alarm_rate, sure)

# %%
if not ranks:
    least = least_held_out(false_alarm_rate)
    raise ValueError(f"calibration_images needs a size from {least} to {tested}.")
pd.Series(ranks, name="k").rename_axis(["promise", "n"]).to_frame().T

# %% [markdown]
# For the same $n$, the second promise has the smaller $k$, and so the higher threshold.
#
# One draw shuffles the scores of the ID test images. The first $n$ set a threshold, and `tested`
# others measure its false alarms. We also note how much OOD that threshold catches.

# %%
rng = np.random.default_rng(0)


def draw(known, name, row, n, k):
    shuffled = rng.permuted(np.tile(scores[known, name, "test"][row], (draws, 1)), axis=1)
    thresholds = np.sort(shuffled[:, :n])[:, [-k]]
    caught = [(scores[known, name, ood][row] > thresholds).mean(1) for ood in pairs[known]]
    alarms = (shuffled[:, -tested:] > thresholds).sum(1)
    return pd.DataFrame({"detector": name, "alarms": alarms, "caught": np.mean(caught, axis=0)})


# %% [markdown]
# We make the draws for every promise, size, classifier and detector, and count how many gave each
# number of false alarms.

# %% mystnb={"image": {"alt": "Histograms of the measured false-alarm rate for each promise and calibration size, under the curves that theory predicts."}}
tables = []
for (promise, n), k in ranks.items():
    for known, name, row in product(pairs, names, range(len(seeds))):
        found = draw(known, name, row, n, k)
        tables.append(found.assign(promise=promise, images=n, rank=k, tested=tested))
drawn = pd.concat(tables)

DESIGN = ["promise", "images", "rank", "tested"]
counts = drawn.groupby([*DESIGN, "alarms"], sort=False).size().reset_index(name="draws")
false_alarm_laws(run.table("false_alarms", counts), false_alarm_rate)

# %% [markdown]
# Whatever the detector, the true rate follows the law $\text{Beta}(k, n + 1 - k)$. The measured rate
# is a count among a few test images, so it follows a wider law, the beta-binomial. The histograms
# should match that one.
#
# How often is a rate over the promised one? First we count it in the draws.

# %%
drawn["rate"] = drawn.alarms / tested
drawn["over"] = drawn.rate > false_alarm_rate
promises = drawn.groupby(DESIGN, sort=False)[["rate", "over"]].mean()
promises["caught"] = drawn.query("detector == 'fusion'").groupby(DESIGN).caught.mean()
promises = promises.reset_index()

# %% [markdown]
# Then we ask the two laws.

# %%
law = promises["rank"], promises.images + 1 - promises["rank"]
allowed = (np.arange(1, tested + 1) / tested <= false_alarm_rate).sum()
promises["law_rate"] = beta.mean(*law)
promises["law_over"] = betabinom.sf(allowed, tested, *law)
promises["true_over"] = beta.sf(false_alarm_rate, *law)
run.table("promises", promises).drop(columns=["rank", "tested", "law_rate"])


# %% [markdown]
# `over` should match `law_over`. Only `true_over` is bound by the confidence. `caught` is fusion's,
# and shows the price of the stricter promise.
#
# ## False alarms that are not covered
#
# Shuffling makes calibration and test images alike by construction. From here on we do as a user
# would: set one threshold on `held`, and flag every image whose p-value is at most the rate.

# %%
def p_of(known, name, part, against="held"):
    both = zip(scores[known, name, part], scores[known, name, against], strict=True)
    return np.stack([p_values(found, held).numpy() for found, held in both])


def flags(known, name, part, against="held"):
    return p_of(known, name, part, against) <= false_alarm_rate


# %% [markdown]
# `wrong` marks the classifiers' own mistakes. Like `flags`, it has a row for each seed.

# %%
def wrong(known, part="test"):
    found = [sets[trial][part] for trial in trials[known]]
    return np.stack([x.logits.argmax(1) != x.labels for x in found])


# %% [markdown]
# The promise is an average over all ID images, so we look at groups of them. The worst of many
# classes would look bad by chance alone. So we take as our *suspect* the class that is flagged most
# in `held`, and measure it on the test images.

# %%
def suspect(known, name):
    held, test = (sets[trials[known][0]][part].labels.numpy() for part in ("held", "test"))
    by_class = pd.Series(flags(known, name, "held").mean(0)).groupby(held).mean()
    return by_class[by_class.index.isin(test)].idxmax()


# %% [markdown]
# Brightness gives two more groups, which no label names.

# %%
def groups(known, name):
    test = trials[known][0].data.test
    light = test.images.float().mean((1, 2, 3)).numpy()
    return {
        "All test images": True,
        "Suspect class": test.labels.numpy() == suspect(known, name),
        "Darkest tenth": light <= np.quantile(light, 0.1),
        "Brightest tenth": light >= np.quantile(light, 0.9),
    }


# %% [markdown]
# Then we break the promise's one condition in two ways: the images drift, or the threshold is set on
# training images.

# %%
def false_alarms(known, name):
    for case, among in groups(known, name).items():
        yield {"case": case} | share(flags(known, name, "test"), among)
    for kind in STRENGTHS:
        yield {"case": f"Drift: {kind}"} | share(flags(known, name, kind))
    yield {"case": "Set on training images"} | share(flags(known, name, "test", against="leak"))


# %% mystnb={"image": {"alt": "The false-alarm rate of fusion and MSP on all test images, on groups of them, under drift, and with a threshold set on training images."}}
SHARE = {"share": ("low", "high")}
rows = []
for known, name in product(pairs, names):
    rows += [{"id": known, "detector": name} | row for row in false_alarms(known, name)]
rates = run.table("rates", pd.DataFrame(rows), ["id", "detector", "case"], SHARE)
flag_rates(rates.query("detector in ['fusion', 'msp']"), false_alarm_rate)

# %% [markdown]
# Only the top row is promised to lie near the dotted line. Here is each row's mean over all the ID
# sets and detectors.

# %%
mean_rates(rates)

# %% [markdown]
# Compare the last row with the first. To read the others, we need the name of fusion's suspect
# class, and the model's accuracy under each drift.

# %%
held_count = {known: len(sets[trials[known][0]]["held"]) for known in pairs}
rows = []
for known in pairs:
    classes = trials[known][0].data.test.classes
    row = {"id": known, "held": held_count[known], "suspect": classes[suspect(known, "fusion")]}
    row["accuracy"] = 1 - wrong(known)[:, :corrupted_images].mean()
    rows.append(row | {kind: 1 - wrong(known, kind).mean() for kind in STRENGTHS})
run.table("models", pd.DataFrame(rows))

# %% [markdown]
# A drift that leaves the accuracy as it was can still raise the flags.
#
# ## Misses, and flags when OOD is rare
#
# No OOD image had a part in the threshold, so nothing is promised about them. And when they are rare,
# even a few false alarms outnumber them. Bayes' rule gives the *precision*: the share of flags that
# are OOD. If OOD is a share $\pi$ of the input, we catch a share $c$ of it, and the false-alarm rate
# is $\alpha$, it is $\pi c / (\pi c + (1 - \pi) \alpha)$. Here it is for a perfect detector.

# %%
print(f"{precision(1, false_alarm_rate, ood_share):.1%}")


# %% [markdown]
# No detector does better at exactly that rate. For a real one we measure $c$ and $\alpha$, and join
# the worst ends of their two intervals.

# %%
def with_interval(caught, alarms):
    by_seed = precision(caught.mean(1), alarms.mean(1), ood_share)
    caught, alarms = share(caught), share(alarms)
    return {
        "share": precision(caught["share"], alarms["share"], ood_share),
        "low": precision(caught["low"], alarms["high"], ood_share),
        "high": precision(caught["high"], alarms["low"], ood_share),
        "seed_min": by_seed.min(),
        "seed_max": by_seed.max(),
    }


# %% [markdown]
# We also try a rate five times stricter, if there are enough held images for it.

# %% mystnb={"image": {"alt": "For each pair, the share of OOD images that fusion flags, and the share of its flags that are OOD when OOD is rare."}}
rows = []
for rate, known in product([false_alarm_rate, false_alarm_rate / 5], pairs):
    if held_count[known] >= least_held_out(rate):
        for ood in pairs[known]:
            caught, alarms = (p_of(known, "fusion", part) <= rate for part in (ood, "test"))
            labels = {"id": known, "ood": ood, "rate": rate}
            rows.append(labels | {"measure": "caught"} | share(caught))
            rows.append(labels | {"measure": "precision"} | with_interval(caught, alarms))
catches = run.table("catches", pd.DataFrame(rows), ["id", "ood", "rate", "measure"], SHARE)
caught_and_precision(catches, ood_share)


# %% [markdown]
# Even where nearly all OOD is caught, most flags can be false.
#
# Is a p-value the probability that an image is ID? Take the images that are only just flagged, with a
# p-value between half the rate and the rate, and ask how many of them are OOD.

# %%
def just_flagged(known, part):
    p = p_of(known, "fusion", part)
    return ((false_alarm_rate / 2 < p) & (p <= false_alarm_rate)).mean()


# %%
rows = []
for prior, known in product(sorted({ood_share, 0.5}), pairs):
    for ood in pairs[known]:
        found = precision(just_flagged(known, ood), just_flagged(known, "test"), prior)
        rows.append({"id": known, "ood": ood, "ood_share": prior, "share": found})
same_p = run.table("same_p", pd.DataFrame(rows))
same_p.pivot_table("share", ["id", "ood"], "ood_share", sort=False)


# %% [markdown]
# The p-values are the same throughout the table. The answer depends on which OOD images come, and on
# how often.
#
# ## Catching the model's own mistakes
#
# We refuse in order to avoid wrong answers, and ID images get wrong answers too. So we give each
# detector a second task: among the ID test images, score the misclassified ones above the rest. A
# classifier needs two answers of each kind to take part.

# %%
def enter(board, trial, name, row):
    own, ids = scores[trial.id, name, "test"][row], trial.test.ids.numpy()
    labels = {"id": trial.id, "detector": name, "seed": trial.seed, "accuracy": trial.accuracy}
    for ood, images in trial.ood.items():
        found = scores[trial.id, name, ood][row]
        board.add(own, found, np.r_[ids, images.ids], ood=ood, task="OOD images", **labels)
    bad = wrong(trial.id)[row]
    if 2 <= bad.sum() <= len(bad) - 2:
        ids = np.r_[ids[~bad], ids[bad]]
        board.add(own[~bad], own[bad], ids, ood="mistakes", task="Own mistakes", **labels)


# %% mystnb={"image": {"alt": "Each detector's mean AUROC for OOD images and for the model's own mistakes."}}
board = Scoreboard()
for known, name in product(pairs, names):
    for row, trial in enumerate(trials[known]):
        enter(board, trial, name, row)
run.table("metrics", board.metrics().query("task == 'OOD images'").drop(columns="task"))
run.table("tasks_by_id", board.summary(["task", "id"]))
tasks = run.table("tasks", board.summary(["task"]))
_ = plots.intervals(tasks, series="task")

# %% [markdown]
# See whether the order of the detectors is the same for both tasks. The default classifiers make
# only a handful of mistakes, so do not trust that order: `epochs = 1` gives more of them.
#
# At our threshold, here is the share of wrong answers before and after refusing, and the share of
# the mistakes that are flagged.

# %%
rows = []
for known, name in product(pairs, names):
    bad, flagged = wrong(known), flags(known, name, "test")
    found = {"all": share(bad), "accepted": share(bad, ~flagged), "caught": share(flagged, bad)}
    rows += [{"id": known, "detector": name, "measure": k} | v for k, v in found.items()]
answers = run.table("answers", pd.DataFrame(rows), ["id", "detector", "measure"], SHARE)
answers.query("detector in ['fusion', 'msp']").pivot_table("share", ["id", "detector"], "measure")

# %% [markdown]
# Compare `accepted` with `all`: an image that passes can still get a wrong answer.
#
# ## Risk against coverage
#
# Now slide the threshold. *Coverage* is the share of inputs that we answer, and *risk* is the share
# of those answers that are wrong. Every answer to an OOD image is wrong. We weight the images so that
# OOD is a given share of the input, split equally between the OOD sets.

# %%
def stream(known, row, prior):
    """Return whether each image's answer is wrong, and its weight. ID images come first."""
    sizes = [len(scores[known, "fusion", part][row]) for part in ["test", *pairs[known]]]
    mix = np.array([1 - prior, *[prior / len(pairs[known])] * len(pairs[known])])
    bad = np.r_[wrong(known)[row], np.ones(sum(sizes[1:]), bool)]
    return bad, np.repeat(mix / sizes, sizes)


# %% [markdown]
# The lowest scores are answered first. The *ideal* score is whether the answer is wrong.

# %%
COVERAGES = np.arange(4, 21) / 20


def risks(known, name, row, prior):
    bad, weights = stream(known, row, prior)
    if name == "Ideal":
        return risk_at(COVERAGES, bad, bad, weights)
    found = [scores[known, name, part][row] for part in ["test", *pairs[known]]]
    return risk_at(COVERAGES, np.concatenate(found), bad, weights)


# %% mystnb={"image": {"alt": "Risk against coverage for each detector, with a column for each ID set and a row for each share of OOD input."}}
curves = []
for prior, known, name in product(sorted({0, ood_share, 0.5}), pairs, [*names, "Ideal"]):
    found = np.stack([risks(known, name, row, prior) for row in range(len(seeds))])
    curve = {"risk": found.mean(0), "seed_min": found.min(0), "seed_max": found.max(0)}
    labels = {"ood_share": prior, "id": known, "detector": name, "coverage": COVERAGES}
    curves.append(pd.DataFrame(labels | curve))
risk_curves(run.table("risks", pd.concat(curves)))

# %% [markdown]
# Lower is better, and the ideal refuses the wrong answers first. Compare the top row with the bottom
# one: the best detector can change with the share of OOD.
#
# ## The guard
#
# `Guard` puts this together for one model: it fits a detector, sets a conformal threshold, and words
# each decision. We ask it for fusion. It takes fusion's scales from training images, so all the
# calibration images go to the threshold. We fit one on the first classifier.

# %%
first = next(iter(trials.values()))[0]
data = first.data
guard = Guard.fit(
    first.model,
    data.train,
    data.calibration,
    false_alarm_rate,
    detector="fusion",
    classes=data.train.classes,
)

# %% [markdown]
# It checks the test images of the ID set, and of each OOD set.

# %%
inputs = {first.id: data.test} | {ood: parts.test for ood, parts in first.ood_data.items()}
verdicts = {name: guard.check(images) for name, images in inputs.items()}
rows = [{"id": first.id, "images": name} | share([v.flagged]) for name, v in verdicts.items()]
run.table("guard", pd.DataFrame(rows), ["id", "images"], SHARE)[["images", "share", "low", "high"]]

# %% [markdown]
# The first row is its false-alarm rate. Here is what it says of the first image that it accepts and
# the first that it flags, in the ID set and in the first two OOD sets.

# %%
tables = []
for name, images in list(inputs.items())[:3]:
    truth = [images.classes[number] for number in images.labels]
    found = verdicts[name].assign(images=name, truth=truth)
    tables.append(found.drop_duplicates("flagged").sort_values("flagged"))
columns = ["images", "truth", "p_value", "flagged", "message"]
examples = run.table("messages", pd.concat(tables)[columns])
for row in examples.itertuples():
    print(fill(f"{row.images}, {row.truth}: {row.message}", 75, subsequent_indent="    "))


# %% [markdown]
# A false alarm reads just like a true one. A message reports evidence, and cannot know the truth.
#
# ## Verdicts
#
# The two promises are upper bounds, and the draws are independent. So a promise is kept if the
# interval over the draws lies below its bound, and broken if it lies above.

# %%
def below(values, bound):
    mean = Estimate.normal(values.mean(), values.sem())
    found = outcome([bound - mean.low, bound - mean.high])
    return {"difference": mean.value, "low": mean.low, "high": mean.high, "outcome": found}


# %%
SHUFFLED = "Shuffling makes the images exchangeable, so this tests our code and not the data."
if len(average := drawn[drawn.promise == AVERAGE]):
    run.claim(
        "A conformal threshold keeps the promised false-alarm rate, on average.",
        "Bates et al.: a theorem, for exchangeable images.",
        f"The mean false-alarm rate, where {100 * false_alarm_rate:g} was promised",
        below(average.rate, false_alarm_rate),
        SHUFFLED,
        source="bates2023",
    )

# %% [markdown]
# We cannot see a threshold's true rate. So for the second promise we count the draws whose measured
# rate is over, and allow one point more than the law predicts.

# %%
if len(strict := drawn[drawn.promise == THIS_SET].merge(promises[[*DESIGN, "law_over"]])):
    run.claim(
        "The stricter threshold is over the promised rate no more often than its law predicts.",
        "Vovk: a theorem, for independent images from one distribution.",
        "The share of draws that are over, less the predicted share (one point is allowed)",
        below(strict.over - strict.law_over, 0.01),
        SHUFFLED,
        source="vovk2012",
    )

# %% [markdown]
# The other two claims follow the book's usual rule for a win. One is about the suspect classes.

# %%
suspects = []
for known in pairs:
    among = groups(known, "fusion")["Suspect class"]
    suspects.append(flags(known, "fusion", "test")[:, among])
run.claim(
    "The promise does not hold class by class.",
    "",
    "Fusion's false-alarm rate on each ID set's suspect class, less the promised rate",
    judge_mean(np.hstack(suspects) - false_alarm_rate),
    "The suspect is picked on calibration images, and measured on test images. The interval "
    "takes each threshold as given.",
    source="ours",
)

# %% [markdown]
# The last sets MSP against the best OOD detector, on the model's own mistakes.

# %%
rivals = tasks.query("task == 'OOD images' and detector != 'msp'")
best = rivals.set_index("detector").auroc.idxmax()
if "Own mistakes" in set(tasks.task):
    run.claim(
        "Plain MSP catches the model's own mistakes better than the best OOD detector does.",
        "Jaeger et al.: a softmax baseline is the best failure detector overall.",
        f"MSP's mean AUROC for mistakes less that of {plots.title(best)}",
        board.compare([("msp", best)], [], "task == 'Own mistakes'").iloc[0],
        "They compare other methods, and count failures under shift too. We count clean ID images.",
        source="jaeger2023",
    )

# %%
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
# Try each one before you read the [solutions](../book/solutions/safety.md). The claim to criticise is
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
from oodlib.studies.safety import reference

with check():
    held = np.array([1.0, 2, 3, 4, 10, 20, 30]), np.array([0, 0, 0, 0, 1, 1, 1])
    assert class_p_value(99, 0, *held) > 0, "Count the image itself: a p-value is never 0."
    assert np.isclose(class_p_value(5, 0, *held), 1 / 5), "Use only the 4 images of class 0."
    assert np.isclose(class_p_value(5, 1, *held), 1), "In class 1, every held score is higher."
    assert np.isclose(class_p_value(3, 0, *held), 3 / 5), "A tie counts as at least as high."
    assert np.isclose(class_p_value(5, 2, *held), 1), "With no held image there is no evidence."
    hint = "The held images are in no order."
    agrees(class_p_value, reference.class_p_value, reference.draw, hint)

# %% [markdown]
# ### 3. Criticise: 95% safe
#
# > Our guard is calibrated to a 5% error rate, with a mathematical guarantee. So 95% of the answers
# > that it accepts are right, and an image that it flags is OOD with probability 95%.
#
# Find three faults in this product sheet, and name the figure or table of this lab that shows each.


# %% [markdown]
# ### 4. Implement: which CIFAR-10 class raises the false alarms?
#
# These are the book's published scores of MSP, for CIFAR-10 against CIFAR-100. They come with the
# package. The column `is_ood` says which rows are OOD.
#
# A threshold flags 5% of all the ID images, but not 5% of each class. Find each class's share.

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
