# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: where does OOD begin?
#
# A benchmark sorts images into two boxes, ID and OOD. This lab slides from one to the other in
# small steps, and each way of doing so is a *slide*. At each step it asks two things: is the
# classifier still right, and is the image flagged?
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets from near to far. The first is the one that is blended in.
pairs = {"letters": ["symbols", "digits"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to take from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
detectors = ["knn", "layer_mahalanobis"]  # beside MSP and fusion, which the verdicts need
false_alarm_rate = 0.05
# The steps of each slide, from mild to strong.
strengths = {
    "noise": [0.02, 0.1, 0.4],  # standard deviation, on pixels from 0 to 1
    "blur": [1.0, 2.0, 4.0],  # standard deviation, in 32nds of the image's side
    "contrast": [0.75, 0.4, 0.1],  # the share that is kept
    "rotation": [15, 45, 180],  # degrees
    "blend": [0.2, 0.5, 1.0],  # the share of the OOD image
}
# Groups of a pair's OOD classes, from near to far. They are model-labelled, from the names alone.
relatives = {"letters vs symbols": {"look-alikes": ["#", "%", "&"]}}
output_dir = None  # by default runs/notebook/boundary

# %%
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from oodlib import plots
from oodlib._utils.names import check_name
from oodlib.calibration import threshold
from oodlib.data.corruptions import blend, damage, rotate
from oodlib.detectors import create, label
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.statistics import judge_mean
from oodlib.studies.boundary.figures import mistake_plane, slide_curves
from oodlib.studies.boundary.findings import wrong_answers_passed

run = Run("boundary", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain)
detectors = [label(entry) for entry in detectors]  # {"knn": {"k": 5}} becomes "knn(k=5)"
plots.use_theme()

# %% [markdown]
# ## One threshold, set once
#
# Each detector gets a conformal threshold, which then stays fixed. Fusion uses up the calibration
# images when it is fitted, so the threshold needs others. We cut the ID test images in two. One half
# sets the thresholds, and no flag is counted on it. The other half goes down the slides.

# %%
SLID, HELD_OUT = slice(0, None, 2), slice(1, None, 2)
NAMES = list(dict.fromkeys(["msp", *detectors, "fusion"]))
trials = {known: list(setup.trials({known: oods}, seeds)) for known, oods in pairs.items()}
fitted, cuts = {}, {}
for known in pairs:
    for trial in trials[known]:
        run.used(trial)
        for name in NAMES:
            fitted[trial, name] = create(name).fit(trial.train, trial.calibration)
            held_out = trial.score(fitted[trial, name], trial.test[HELD_OUT])
            cuts[trial, name] = threshold(held_out, false_alarm_rate)


# %% [markdown]
# For any images we record two facts, on every seed: whether the answer is right, and whether each
# detector flags it. Each is an array with a row for a seed and a column for an image.

# %%
def observe(known, images):
    seen = {trial: trial.activations(images) for trial in trials[known]}
    facts = {"right": np.stack([x.logits.argmax(1) == x.labels for x in seen.values()])}
    for name in NAMES:
        flags = [
            trial.score(fitted[trial, name], x) > cuts[trial, name] for trial, x in seen.items()
        ]
        facts[name] = np.stack(flags)
    return facts


# %% [markdown]
# ## Five slides and two controls
#
# Rotation also smears the corners and blurs the image. Its control turns the image there and back,
# which leaves it upright with those artefacts. Blending also lowers the contrast. Its control
# restores the contrast.

# %%
def change(images, slide, strength, others):
    if slide == "rotation":
        return rotate(images, strength)
    if slide == "rotation and back":
        return rotate(rotate(images, strength), -strength)
    if slide in ("blend", "blend with contrast"):
        return blend(images, others, strength, keep_contrast=slide == "blend with contrast")
    return damage(images, slide, strength)


# %% [markdown]
# A control takes the steps of the slide that it checks.

# %%
MAIN = ["noise", "blur", "contrast", "rotation", "blend"]
CONTROLS = {"rotation and back": "rotation", "blend with contrast": "blend"}
for slide in strengths:
    check_name("slide", slide, MAIN)
SLIDES = {slide: strengths.get(CONTROLS.get(slide, slide), []) for slide in [*MAIN, *CONTROLS]}


# %% [markdown]
# `shifted` takes some of an ID set's test images down every slide, starting from the clean ones.

# %%
def shifted(known, rows):
    first = trials[known][0]
    clean, others = first.data.test[rows], first.ood_data[pairs[known][0]].test
    yield "clean", "clean", clean
    for slide, steps in SLIDES.items():
        for strength in steps:
            yield slide, f"{strength:g}", change(clean, slide, strength, others)


# %% [markdown]
# Look at the images before the numbers. Here is one, at every step.

# %% mystnb={"image": {"alt": "One image at each step of each slide and control."}}
examples = pd.DataFrame(shifted(next(iter(pairs)), slice(1)), columns=["slide", "step", "images"])
_, axes = plt.subplots(2, 4, figsize=(7.4, 1.9))
for ax in axes.flat:
    ax.axis("off")
for ax, (slide, rows) in zip(axes.flat, examples.groupby("slide", sort=False), strict=False):
    ax.imshow(torch.cat([x.images[0] for x in rows.images], 2).permute(1, 2, 0))
    ax.set_title(slide)


# %% [markdown]
# Where would you say that it stops being ID? There is no agreed answer.
#
# ## Unknown classes, from near to far
#
# The last slide changes the class. Its order must not come from a detector's scores, or the flag
# rate would rise by construction. So we state it: the groups in `relatives`, then the rest of that
# set, then the next set in `pairs`.

# %%
def unknown(known):
    for ood, parts in trials[known][0].ood_data.items():
        rest, groups = parts.test, relatives.get(f"{known} vs {ood}", {})
        for group, classes in groups.items():
            images = rest.select(classes)
            rest = rest.without(images)
            yield f"{ood}: {group}", images
        yield f"{ood}: the rest" if groups else ood, rest


# %% [markdown]
# Now we observe every step. The classifier has no output for an unknown class, so every answer
# there is wrong.

# %%
UNKNOWN = "unknown classes"
groups = {known: {step: x for step, x in unknown(known) if len(x) > 1} for known in pairs}
observed = {}
for known in pairs:
    for slide, step, images in shifted(known, SLID):
        observed[known, slide, step] = observe(known, images)
    for step, images in groups[known].items():
        never = np.zeros((len(seeds), len(images)), bool)
        observed[known, UNKNOWN, step] = observe(known, images) | {"right": never}


# %% [markdown]
# ## The rule
#
# We fixed this rule before seeing any result. A step is *harmless* if it costs under 5 points of
# accuracy, and *harmful* if it costs over 10. Each must hold for the whole 95% interval, as for
# any win in this book.

# %%
def above(values, level):
    return judge_mean(values - level)["outcome"] == "win"


def harm(known, slide, step):
    if slide in ("clean", UNKNOWN):
        return "none" if slide == "clean" else "harmful"
    lost = 1.0 * observed[known, "clean", "clean"]["right"] - observed[known, slide, step]["right"]
    return "harmless" if above(-lost, -0.05) else "harmful" if above(lost, 0.10) else "between"


# %%
harms = {key: harm(*key) for key in observed}
pd.Series(harms).value_counts().to_frame("steps")


# %% [markdown]
# Those "between" are neither.
#
# A detector makes two kinds of mistake on an image. It flags a right answer, or it passes a wrong
# one. We mark the images that count towards each measure.

# %%
def measures(facts, name):
    right, flagged = facts["right"], facts[name]
    return {
        "accuracy": right,
        "flagged": flagged,
        "right but flagged": right & flagged,
        "wrong and passed": ~right & ~flagged,
        "wrong and flagged": ~right & flagged,
    }


# %% [markdown]
# A harmless step is *flagged* if most of its right answers are flagged. A harmful step is *missed*
# if most of its wrong answers pass.

# %%
def failure(harm, right, flagged):
    if harm == "harmless" and above(right * (flagged - 0.5), 0):
        return "flagged"
    return "missed" if harm == "harmful" and above(~right * (0.5 - flagged), 0) else "neither"


# %% [markdown]
# One table holds every share, with its interval and its range over seeds.

# %%
def share(values):
    found = judge_mean(values)
    bounds = {"low": max(found["low"], 0), "high": min(found["high"], 1)}
    spread = {key: found[key] for key in ("seed_min", "seed_max")}
    return {"value": found["difference"], **bounds, **spread, "images": values.shape[1]}


# %%
STORED = ["accuracy", "flagged", "right but flagged", "wrong and passed"]
rows = []
for (known, slide, step), facts in observed.items():
    labels = {"id": known, "slide": slide, "step": step, "harm": harms[known, slide, step]}
    for name in NAMES:
        row = labels | {"detector": name}
        row["failure"] = failure(labels["harm"], facts["right"], facts[name])
        marked = measures(facts, name)
        rows += [row | {"measure": measure} | share(marked[measure]) for measure in STORED]

# %%
VALUE = {"value": ("low", "high")}
rates = pd.DataFrame(rows)
run.table("rates", rates, ["id", "slide", "step", "detector", "measure"], VALUE).head()

# %% [markdown]
# ## Accuracy and flag rate together
#
# If flags tracked harm, each thin line would rise just where the grey one falls.

# %% mystnb={"image": {"alt": "Accuracy and each detector's flag rate, against the strength of noise, blur and loss of contrast."}}
slide_curves(rates, ["noise", "blur", "contrast"])

# %% [markdown]
# Harmless steps are shaded blue, and harmful ones orange. Look for a high flag rate on blue, and for
# a low one on orange. Next is rotation, beside its control.

# %% mystnb={"image": {"alt": "Accuracy and flag rates against the angle, for rotated images and for images rotated there and back."}}
slide_curves(rates, ["rotation", "rotation and back"])

# %% [markdown]
# Any rise in the right panel is due to artefacts, as those images are upright. Right angles have
# none. Next is blending. A blend keeps the ID image's label, so accuracy ends at chance.

# %% mystnb={"image": {"alt": "Accuracy and flag rates against the share of the OOD image, for plain blends and blends with their contrast restored."}}
slide_curves(rates, ["blend", "blend with contrast"])

# %% [markdown]
# What differs between the two panels is due to contrast. Last come the unknown classes.

# %% mystnb={"image": {"alt": "Flag rates for groups of unknown classes, from near to far. Accuracy is zero for all of them."}}
slide_curves(rates, [UNKNOWN])

# %% [markdown]
# Every one of these steps is as harmful as can be, so an ideal line would jump straight to 100. The
# AUROC of each group shows whether another threshold could help.

# %%
board = Scoreboard()
for (trial, name), detector in fitted.items():
    clean = trial.score(detector, trial.test[SLID])
    for step, images in groups[trial.id].items():
        found = trial.score(detector, trial.activations(images))
        ids = torch.cat([trial.test[SLID].ids, images.ids])
        labels = {"id": trial.id, "ood": step, "detector": name, "seed": trial.seed}
        board.add(clean, found, ids, accuracy=trial.accuracy, **labels)

# %%
run.table("metrics", board.metrics())
run.table("summary", board.summary()).pivot_table("auroc", ["id", "ood"], "detector", sort=False)

# %% [markdown]
# An AUROC near 0.5 means that none could.
#
# ## Flagged but harmless, harmful but missed
#
# The rule now names the failures. The controls are left out from here on.

# %%
main = rates[~rates.slide.isin(CONTROLS)]
failed = main.query("measure == 'flagged' and failure != 'neither'")
named = (failed.slide + " " + failed.step).str.removeprefix(UNKNOWN).rename("steps")
named.groupby([failed["id"], failed.failure, failed.detector]).agg(", ".join).to_frame()

# %% [markdown]
# A flag rate cannot tell whether the flags fell on the wrong answers. So we also place each step by
# its two mistakes, counted image by image.

# %% mystnb={"image": {"alt": "For each detector and ID set, the share of images that are right but flagged against the share that are wrong and passed."}}
mistake_plane(main[main.slide != UNKNOWN])


# %% [markdown]
# The ideal is the bottom left corner. To sum up, we pool steps of one kind.

# %%
def is_right_angle(known, slide, step):
    return slide == "rotation" and float(step) % 360 in (90, 180, 270)


copies = [(known, slide, step) for known, slide, step in observed if slide in strengths]
POOLS = {
    "clean": [(known, "clean", "clean") for known in pairs],
    "harmless": [key for key in copies if harms[key] == "harmless"],
    "harmful": [key for key in copies if harms[key] == "harmful"],
    "right angles": [key for key in copies if is_right_angle(*key)],
    "nearest classes": [(known, UNKNOWN, step) for known in pairs for step in [*groups[known]][:1]],
}


# %% [markdown]
# An image appears at many steps but is one draw, so we average over its steps first.

# %%
def steps_in(pool, known):
    return [key for key in POOLS[pool] if key[0] == known]


def pooled(steps, name, measure):
    """Return a row for each seed and a column for each image."""
    return np.mean([measures(observed[key], name)[measure] for key in steps], 0)


# %%
rows = []
for known, pool, name, measure in product(pairs, POOLS, NAMES, STORED):
    if steps := steps_in(pool, known):
        row = {"id": known, "pool": pool, "steps": len(steps), "detector": name, "measure": measure}
        rows.append(row | share(pooled(steps, name, measure)))
pools = run.table("pools", pd.DataFrame(rows), ["id", "pool", "detector", "measure"], VALUE)
mistakes = pools[pools.measure.isin(["right but flagged", "wrong and passed"])]
mistakes.pivot_table("value", ["id", "pool", "measure"], "detector", sort=False)

# %% [markdown]
# Read along the harmless and the harmful rows. Does any detector do best on both mistakes?
#
# Those are shares of all the images. A user would also ask what share of the wrong answers pass.

# %%
wrong_answers_passed(pools).pivot_table("share", ["id", "pool"], "detector")


# %% [markdown]
# Above 0.5, the detector misses most of them.
#
# ## Verdicts
#
# We fixed four expectations with the rule. Each is a difference of two shares, over the images of
# all the ID sets. A pool with no step in it gives no evidence, so its claim is not tested.

# %%
def difference(pool, a, b):
    """Judge the share `a` less the share `b`. Each is a detector and a measure."""
    sets = [steps for known in pairs if (steps := steps_in(pool, known))]
    if not sets:
        return f"This run has no step in the pool {pool!r}."
    return judge_mean(np.hstack([pooled(steps, *a) - pooled(steps, *b) for steps in sets]))


# %% [markdown]
# The first two set fusion against MSP, on each of the two mistakes.

# %%
STEPS = "The size of the gap depends on the steps that we chose, and on the ID set."
run.claim(
    "Under harmless shifts, fusion flags more right answers than MSP does.",
    "",
    "The share of images that are right but flagged, fusion's less MSP's",
    difference("harmless", ("fusion", "right but flagged"), ("msp", "right but flagged")),
    STEPS,
    source="ours",
)

# %%
run.claim(
    "Under harmful shifts, fusion passes fewer wrong answers than MSP does.",
    "",
    "The share of images that are wrong and passed, MSP's less fusion's",
    difference("harmful", ("msp", "wrong and passed"), ("fusion", "wrong and passed")),
    STEPS,
    source="ours",
)

# %% [markdown]
# The other two name shifts under which fusion passes more wrong answers than it flags.

# %%
PASSED, CAUGHT = ("fusion", "wrong and passed"), ("fusion", "wrong and flagged")
run.claim(
    "When images are turned by right angles, fusion passes most of the wrong answers.",
    "",
    "The share of images that are wrong and passed, less the share wrong and flagged",
    difference("right angles", PASSED, CAUGHT),
    "A turned image keeps its label, although an upside-down 6 is a fair 9.",
    source="ours",
)

# %%
run.claim(
    "Fusion passes most images of the nearest unknown classes.",
    "",
    "The share of those images that pass, less the share flagged",
    difference("nearest classes", PASSED, CAUGHT),
    "The groups are model-labelled. An ID set with more such images has more weight.",
    source="ours",
)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - OOD has no natural edge. A threshold draws one, and each detector draws it somewhere else.
# - Unusual is not the same as harmful, so plot accuracy beside the flag rate.
# - Count both mistakes image by image: right but flagged, and wrong and passed.
# - A synthetic shift brings artefacts. A control shows how much of the alarm they cause.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/boundary.md). The claim to criticise is
# made up.
#
# ### 1. Predict: a looser threshold
#
# Set `false_alarm_rate` to 0.2. Write down what will happen to the accuracy, to each of the two
# mistakes, and to the lists of flagged and missed steps. Then rerun the lab. Is there a rate that
# lowers both mistakes?
#
# ### 2. Implement: the two mistakes
#
# Write the function that counts both mistakes from scores. An image is flagged only if its score is
# above the threshold.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def two_mistakes(scores, right, cut):
    """Return the shares of all images that are (right but flagged, wrong and passed).

    ``scores`` and the booleans ``right`` are arrays with an entry for each image.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.boundary import reference

with check():
    answers = np.array([True, True, True, True, True, False, False, False])
    found = two_mistakes(np.array([1, 2, 3, 4, 9, 1, 2, 8]), answers, 5)
    assert np.allclose(found, [1 / 8, 2 / 8]), "High scores are flagged. Divide by all 8 images."
    found = two_mistakes(np.full(8, 5), answers, 5)
    assert np.allclose(found, [0, 3 / 8]), "A score equal to the threshold passes."
    hint = "Both are shares of all the images."
    agrees(two_mistakes, reference.two_mistakes, reference.draw, hint)

# %% [markdown]
# ### 3. Criticise: the flag rate as an accuracy meter
#
# > We have no labels for the images that our classifier meets in use. But in our tests with noise,
# > the flag rate rose whenever accuracy fell. So we watch the flag rate. While it stays low the
# > classifier is fine, and when it rises we know that accuracy has dropped.
#
# Take both halves of the last sentence apart, with a step from this lab for each. What should this
# team do?
