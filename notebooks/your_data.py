# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: every detector on your own images
#
# No table in a paper says which detector suits your images. This lab finds out. Give it a folder
# with a subfolder for each known class, and one or more folders of images that should be flagged:
#
# ```bash
# oodlib run your_data --profile standard -p id_set ./pets -p ood_sets "[./wildlife, ./blurred]"
# ```
#
# That profile takes a pretrained ResNet-18. The defaults below download nothing.
#
# ## Parameters

# %% tags=["parameters"]
id_set = "digits"  # a folder of class folders, such as "./pets", a set's name, or "known.csv"
ood_sets = ["letters", "photos"]  # likewise; they need no classes
backbone = "untrained_resnet"  # resnet18, dinov2_small, or any timm name; this one is random
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
backbone_size = 16  # images are loaded at this size; 224 suits most pretrained networks
false_alarm_rate = 0.05  # the share of known images that may be flagged
skipped_detectors = []  # ODIN alone costs three times all the rest, on large images
extra_detectors = None  # beside ours, as in ["my_module:Mine", {"knn": {"k": 5}}]

# Advanced
embedding_columns = None  # for files of embeddings, as in {"labels": "species", "ignore": ["id"]}
train_images = None  # the most to fit on; None for all
folder_sizes = [24, 160]  # images in each of the smaller folders that we draw
class_counts = [1, 4]  # classes in each
draws = 2  # folders of each kind
# If id_set is among these sets, guards are also tried on each, with half of its classes unknown.
domains = {"design": ["digits"], "test": ["letters"]}
domain_images = 260  # the most to read from each
domain_folder = 60  # known images in each folder that we draw
domain_draws = 2
guards = {  # each with its model, whether it sees the whole image, and its detector
    "Baseline": {"model": "untrained_resnet", "whole": False, "detector": "nearest_neighbour"},
    "Default": {"model": "untrained_resnet", "whole": True, "detector": "kernel_ridge"},
}
output_dir = None  # by default runs/notebook/your_data

# %%
from dataclasses import replace

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch

from oodlib import Activations, calibration, detectors, metrics, plots, statistics
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.studies import your_data, your_data_figures
from oodlib.studies.your_data import DEFAULT, GAINS, INTERVALS, over_draws, over_folders

run = Run("your_data", globals())
plots.use_theme()

# %% [markdown]
# ## Part one: a detector in a few lines
#
# A *trial* is a network with its data. The backbone stays frozen, and gets a new linear head for
# your classes. [Files of embeddings](../book/recipes/embeddings.md) need no backbone.

# %%
embedded = your_data.uses_embeddings(id_set, ood_sets, model, embedding_columns)
if embedded:
    trial = your_data.embedding_trial(id_set, ood_sets, embedding_columns, train_images)
    run.note(f"{id_set} holds embeddings, so no backbone is used, and an image here is a row.")
else:
    setup = Setup(
        image_size=backbone_size, backbone=backbone, model=model, train_images=train_images
    )
    [trial] = setup.trials({id_set: ood_sets})
calibration.threshold_rank(len(trial.calibration), false_alarm_rate)  # stops if there are too few
run.used(trial)
print(f"Accuracy on the known classes: {trial.accuracy:.1%}")

# %% [markdown]
# A poor accuracy is a warning: detectors that read the logits need a classifier that works. Now
# look at the images as they were loaded.

# %% mystnb={"image": {"alt": "A row of known images, and a row from each OOD set."}}
shown = {f"Known: {id_set}": trial.data.test}
for name, data in trial.ood_data.items():
    shown[f"OOD: {name}"] = data.test
if not embedded:
    plots.images(shown)

# %% [markdown]
# If colour or sharpness alone gives an OOD row away, every detector will look good on it.
#
# The backbone turns each image into a vector of *features*. The simplest detector scales them to
# length 1, and takes the distance to the nearest training image. A higher score is more OOD.

# %%
train = Activations(features=trial.train.features[:500])


def distance(images):
    known = torch.nn.functional.normalize(train.features.double())
    asked = torch.nn.functional.normalize(images.features.double())
    return torch.cdist(asked, known).amin(1)


known, unknown = trial.test[:300], trial.ood[ood_sets[0]][:300]
print(f"AUROC {metrics.auroc(distance(known), distance(unknown)):.1%}")

# %% [markdown]
# The AUROC is the chance that an OOD image scores above a known one. On features alone, the
# library's `nearest_neighbour` is this very distance.

# %%
library = detectors.create("nearest_neighbour").fit(train)
assert torch.allclose(distance(unknown), library.score(unknown), atol=1e-3)

# %% [markdown]
# To flag images we need a threshold. We set it on the *calibration* images, which are known ones
# that nothing was fitted on, so that about `false_alarm_rate` of them lie above it.

# %% mystnb={"image": {"alt": "Histograms of the distance for known and OOD test images, with the threshold."}}
threshold = calibration.threshold(distance(trial.calibration), false_alarm_rate)
for name, images in {"Known": known, "OOD": unknown}.items():
    flagged = (distance(images) > threshold).double().mean()
    plt.hist(distance(images).numpy(), 30, alpha=0.5, label=f"{name}: {flagged:.0%} flagged")
plt.axvline(threshold, color="grey", ls=":")
plt.xlabel("Distance to the nearest training image")
plt.legend();

# %% [markdown]
# Known images right of the line are false alarms, and OOD images left of it are missed. That is all
# that a guard does. Would another score part the two histograms better?
#
# ## Part two: every detector
#
# Each image has one use, so we first look at how many each part got.

# %%
rows = []
for name, data in [(id_set, trial.data), *trial.ood_data.items()]:
    for part, images in vars(data).items():
        rows.append({"set": name, "part": part, "images": len(images)})
run.table("parts", pd.DataFrame(rows), keys=["set", "part"])

# %% [markdown]
# The detectors are of four kinds, and the [manual](../book/manual/detectors.md) defines each one.
#
# - Some read the **logits**, and flag an image for which no class stands out: MSP, energy.
# - Some measure how far the **features** lie from the training images': KNN, Mahalanobis.
# - Some clip or prune the features, and then read the logits again: ReAct, ASH.
# - Some join several scores, or read every block: fusion, and `kernel_ridge`, the guard's default.
#   That adds to the distance of part one how badly an image fits the known classes, and how
#   isolated it is.
#
# Yours join ours. Each goes by a label that holds its settings, such as `knn(k=5)`.
# Those made for foundation models, such as `mcm`, join only if you name them in `extra_detectors`.

# %%
yours = [detectors.label(entry) for entry in extra_detectors or []]
skipped = [detectors.label(entry) for entry in skipped_detectors]
ours = your_data.usual_detectors()
names = [name for name in dict.fromkeys([*ours, *yours]) if name not in skipped]

# %% [markdown]
# We fit each one as `Guard.fit` does, on the training part, so that the calibration part is left to
# set its threshold. A detector that cannot be fitted, most often for want of images, says why.

# %%
fitted, held_out = {}, {}
refused = dict.fromkeys(skipped, "It is in skipped_detectors.")
for name in names:
    try:
        detector = your_data.fit_as_guard(name, trial.train)
        held_out[name] = trial.score(detector, trial.calibration)
        fitted[name] = detector
    except ValueError as error:
        refused[name] = str(error)
        if name in yours:
            run.note(f"{name} is left out. {error}")
run.table("left_out", pd.DataFrame(refused.items(), columns=["detector", "reason"]), ["detector"])

# %% [markdown]
# Others can be fitted, but warn that their scores may mean little. We keep those warnings.

# %%
rows = [(name, " ".join(each.warnings_)) for name, each in fitted.items() if each.warnings_]
run.table("warnings", pd.DataFrame(rows, columns=["detector", "warning"]), keys=["detector"])

# %% [markdown]
# Now each detector scores the test parts.

# %% mystnb={"image": {"alt": "Each detector's AUROC with its interval, with a mark for each OOD set."}}
def enter(name, detector):
    board.record(trial, name, lambda images: trial.score(detector, images), sees=detector.sees)


board = Scoreboard()
for name, detector in fitted.items():
    enter(name, detector)
run.table("metrics", board.metrics())
order = run.table("means", board.summary([]).sort_values("auroc", ascending=False)).detector
summary = board.summary().set_index("detector").loc[order].reset_index()
_ = plots.intervals(run.table("summary", summary), "detector", "ood")

# %% [markdown]
# The best mean is at the top. Where two lines overlap, your images are too few to trust the order.
#
# ### What a threshold would do
#
# An AUROC sums up every threshold, but in use you have one. We set it on the calibration part, and
# count what it flags in each test part. The intervals are Wilson's.

# %%
rows = []
for name in order:
    threshold = calibration.threshold(held_out[name], false_alarm_rate)
    for source, images in {id_set: trial.test, **trial.ood}.items():
        found = statistics.share(trial.score(fitted[name], images)[None] > threshold)
        rows.append((name, source, found["share"], found["low"], found["high"]))
rates = pd.DataFrame(rows, columns=["detector", "set", "flagged", "low", "high"])
run.table("flag_rates", rates, keys=["detector", "set"], intervals={"flagged": ("low", "high")})
100 * rates.pivot_table("flagged", "detector", "set", sort=False).round(3)

# %% [markdown]
# The first column is false alarms, in per cent, and should lie near the rate that you asked for.
# The others are the OOD images caught.
#
# ### How few images are enough?
#
# From the training and calibration images we draw smaller folders. `try_guard` fits each detector
# on one, by the functions of `oodlib guard fit`, with a new head and a new threshold. We keep only
# the activations, so ODIN, which needs the images, sits this out.

# %%
pool = Activations.concatenate([trial.train, trial.calibration])
pool, test = replace(pool, images=None), replace(trial.test, images=None)
oods = {name: replace(images, images=None) for name, images in trial.ood.items()}
rows = []
for kind, folder in your_data.draw_folders(pool, folder_sizes, class_counts, draws):
    for name in names:
        for row in your_data.try_guard(name, folder, test, oods, false_alarm_rate):
            rows.append(kind | row)
tried = pd.DataFrame(rows, columns=your_data.COLUMNS)

# %% [markdown]
# We average over the folders of each kind. A detector counts only where it could be fitted on all.

# %% mystnb={"image": {"alt": "AUROC, OOD images caught and false alarms, by the size of the folder and its number of classes."}}
keys = ["size", "classes", "detector"]
folders = over_folders(tried, keys)
folders = run.table("folders", folders[folders.folders == draws], keys, INTERVALS)
your_data_figures.by_folder_size(folders, [DEFAULT, "fusion", "mahalanobis_pp"], false_alarm_rate)

# %% [markdown]
# A line starts where its detector can first be fitted. Next we put the guard's default beside the
# rival that caught the most. That rival is picked after the test, which favours it.

# %%
keys, is_default = ["size", "classes"], folders.detector == DEFAULT
best = folders[~is_default].sort_values("caught").drop_duplicates(keys, keep="last")
best = best[[*keys, "detector", "caught"]].rename(columns={"detector": "rival"})
against = folders[is_default].merge(best, "left", keys, suffixes=("", "_by_rival"))
against["lead"] = against.caught - against.caught_by_rival
run.table("folder_rivals", against, keys, INTERVALS)[[*keys, "caught", "rival", "lead"]]

# %% [markdown]
# The promise is about the mean over folders, so we pool those of each size to test it.

# %%
default = tried[tried.detector == DEFAULT]
run.table("folder_oods", over_folders(default, [*keys, "ood"]), [*keys, "ood"], INTERVALS)
by_size = run.table("folder_sizes", over_folders(default, ["size"]), ["size"], INTERVALS)
by_size[["size", "folders", "false_alarms", *INTERVALS["false_alarms"]]]

# %% [markdown]
# Each row should lie near the rate that you asked for, or below it. The intervals leave out the
# luck of the test images, which all the folders share.
#
# ### New kinds of the same thing
#
# Those OOD sets came from elsewhere. A guard more often meets a new kind of what it knows: another
# fruit, another disease of the leaf. So in each *domain* we take half of the classes as known, and
# the others as new. Every guard gets the same folders. We designed the default on some domains,
# and kept the others to test it.

# %%
roles = {name: role for role, sets in domains.items() for name in sets}
rows = []
for domain in roles if id_set in roles else []:
    for guard, how in guards.items():
        found = your_data.as_a_guard_reads(run, domain, domain_images, how["model"], how["whole"])
        for draw in range(domain_draws):
            folder, same, new = your_data.half_known(found, domain_folder, draw)
            labels = {"role": roles[domain], "domain": domain, "guard": guard, "draw": draw}
            detector, oods = how["detector"], {"new": new}
            for row in your_data.try_guard(detector, folder, same, oods, false_alarm_rate):
                rows.append(labels | row)

# %% [markdown]
# A *gain* is over the first guard, on the same folder.

# %%
if rows:
    trials, first = pd.DataFrame(rows), next(iter(guards))
    by_domain = over_draws(trials, ["role", "domain"], first)
    run.table("domains", by_domain, ["role", "domain", "guard"], GAINS)
    by_role = over_draws(pd.concat([trials, trials.assign(role="all")]), ["role"], first)
    run.table("domain_means", by_role, ["role", "guard"], GAINS)
    print(100 * by_role.set_index(["role", "guard"])[list(GAINS)].round(3))

# %% [markdown]
# ### Is it worth choosing?
#
# Back to the whole set. The top row was picked by looking at the test images, so its figure
# flatters it. A fair choice looks only at the tuning part of each OOD set, against the calibration
# part.

# %%
tuning = [trial.activations(data.tuning) for data in trial.ood_data.values()]
rows = []
for name, detector in fitted.items():
    aurocs = [metrics.auroc(held_out[name], trial.score(detector, part)) for part in tuning]
    rows.append({"detector": name, "auroc": np.mean(aurocs)})
choice = run.table("tuning", pd.DataFrame(rows), keys=["detector"]).set_index("detector").auroc
choice.nlargest(3)

# %% [markdown]
# The best rival of the default now meets it on the test parts, which had no say in the choice.
# The call `run.claim` only words the result for the chapter, and you may skip it.

# %%
rival = choice.drop(DEFAULT).idxmax()
run.claim(
    "With a few OOD examples, one can choose a better detector than the guard's default.",
    "",
    f"The mean AUROC of the best rival on the tuning parts, {plots.title(rival)}, "
    "less that of the default",
    board.compare([(rival, DEFAULT)], []).iloc[0],
    "One backbone and one ID set. The answer for your images may differ.",
    source="ours",
    margin=0.01,  # a lead of under one point would not be worth the choice
)
run.finish()
run.claims[["measure", "value", "low", "high", "verdict"]]

# %% [markdown]
# If the rival wins, give its name to `oodlib guard fit --detector`. If not, keep the default.
#
# ## Summary
#
# - One forward pass serves nearly every detector, so comparing them all costs little.
# - The threshold comes from known images alone. OOD examples only show what it catches.
# - A small folder cannot spare images for the threshold. The default leaves each out in turn.
# - Choose on one part of your OOD examples, and judge on another.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/your_data.ipynb). The claim to
# criticise is made up.
#
# ### 1. Predict: a stricter rate
#
# Set `false_alarm_rate` to 0.01, and then to 0.001. Before you run the lab, write down what will
# happen to the AUROCs, and to each column of the table of flag rates.
#
# ### 2. Implement: split by source
#
# Frames of one video, or scans of one patient, are near copies. If some are training images and
# others calibrate, the threshold comes out too low. Write a split that keeps each source whole.

# %% tags=["exercise"]
from oodlib.book.exercises import check


def calibration_rows(sources, share):
    """Return the rows to calibrate on, in ascending order.

    Take whole sources, in alphabetical order, until they hold at least `share` of all the rows.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies import your_data

with check():
    videos = ["b", "a", "c", "b", "c", "c", "d", "c"]
    assert calibration_rows(videos, 0.25) == [0, 1, 3], "Keep every row of a source together."
    assert calibration_rows(videos, 0.125) == [1], "Stop as soon as the share is reached."
    assert calibration_rows(videos, 0.75) == [0, 1, 2, 3, 4, 5, 7], "Count rows, not sources."
    hint = "Take the sources in alphabetical order."
    agrees(calibration_rows, your_data.calibration_rows, your_data.draw_sources, hint)

# %% [markdown]
# ### 3. Criticise: a perfect score
#
# A team trains on photographs from its own microscope, and takes pictures from the web as OOD. It
# reports: "Every detector scores above 99, so the model is safe against unknown kinds of cell."
# What has the team measured, and what should its OOD folder hold?
