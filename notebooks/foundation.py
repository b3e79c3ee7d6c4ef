# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: do foundation models end the problem?
#
# A *foundation model* is trained once, on a great many images, and is then used for any task. CLIP
# learnt to match images with their captions, and DINOv2 learnt from images alone. In part one you
# detect out-of-distribution (OOD) images with CLIP, from nothing but the names of the known classes.
# Part two sets such models against the usual ones.
#
# ## Parameters

# %% tags=["parameters"]
# Each in-distribution (ID) set, with its OOD sets. A path with a slash names a folder of yours.
pairs = {"digits": ["letters", "photos"]}
domain_sets = ["letters"]  # half of the classes of each are ID, and the others are OOD
seeds = [0, 1]  # each draws a domain's known classes, and the few labelled images
# These two have random weights. Pretrained are resnet50, vit_base, dinov2_small, dinov2_base, clip.
backbones = ["untrained_vit", "untrained_clip"]
more_models = []  # any others that models.load takes: a timm name, a Hub id or a folder
detectors = [
    "msp", {"knn": {"k": 1}}, "mahalanobis_pp", "relative_mahalanobis_pp", "fusion", "kernel_ridge",
]  # fmt: skip
zero_shot_detectors = ["mcm", {"neglabel": {"words": 200}}]  # for models that read text
class_names = {"digits": {"0": "zero", "1": "one"}}  # better words for any set's classes
shots = [1, 4]  # labelled images of each class, to set against zero-shot detection
train_images = 200  # of each ID set in pairs
test_images = 100  # the most to score from each set, but for the domains
domain_images = 400  # of each domain, for all its parts together
output_dir = None  # by default runs/notebook/foundation

# Advanced
image_size = 16  # the pixels a side of the sets in pairs
backbone_size = 16  # and of the other sets. Each model resizes the images to its own size
wide_set = "letters"  # an ID set of many classes, such as imagenet_val; half of them are known
wide_training_set = "letters"  # more images of its classes, such as imagenet_sample
wide_ood_set = "photos"
oracle_sets = ["digits", "letters"]  # the two that the oracle tells apart
supervised_model = "untrained_vit"  # the three backbones that the predictions name
smaller_model = "untrained_vit"
larger_model = "untrained_clip"
network = "tiny"  # our own classifier, trained on the ID set alone
epochs = 6
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
retrain = False  # True trains again even where a stored checkpoint matches

# %%
import warnings
from functools import lru_cache, partial

import matplotlib.pyplot as plt
import pandas as pd
import torch

from oodlib import metrics, plots
from oodlib.detectors import DegenerateFitWarning, create, label
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.experiment.backbones import has_imagenet_head
from oodlib.experiment.tasks import OTHER_CLASSES, Task, of_domain, trials
from oodlib.studies import foundation as study
from oodlib.studies import foundation_figures as figures

run = Run("foundation", globals())
plots.use_theme()
models = [*backbones, *more_models]
if not models or len({network, *models}) <= len(models):
    raise ValueError(f"The study needs a model, and no name twice among {[network, *models]}.")
if len(oracle_sets) != 2:
    raise ValueError(f"oracle_sets needs two sets, but is {oracle_sets}.")

# %% [markdown]
# ## Part one: a detector made of words
#
# A *task* is an ID set with its OOD sets. These models are slow, so a task has few images.

# %% mystnb={"image": {"alt": "A row of ID test images, above a row for each OOD set."}}
def small_task(name, oods):
    return study.renamed(
        Task.of_pairs(name, oods, image_size, train_images, test_images), class_names
    )


small = [small_task(name, oods) for name, oods in pairs.items()]
task = small[0]
plots.images({f"ID: {task.id}": task.data.test} | {k: v.test for k, v in task.ood_data.items()})

# %% [markdown]
# CLIP has two halves. One turns an image into a vector of length 1, and the other does the same for
# a sentence. Training made the cosine between them high where the sentence describes the image. So
# we write a sentence, a *prompt*, for each known class. The default model has random weights, and
# so its cosines mean nothing: put `clip` in `backbones` to see real ones.

# %%
clip = study.on_device("clip" if "clip" in backbones else "untrained_clip")
first = next(trials(clip, small))
known, unknown = first.test, next(iter(first.ood.values()))
prompts = first.text_encoder.prompts("a photo of a {}")
cosines = known.features @ prompts.T
pd.DataFrame(cosines[:4], columns=first.data.train.classes).iloc[:, :8]

# %% [markdown]
# Each row is an image, and its largest cosine is CLIP's answer. That is *zero-shot* classification:
# no image of this task was learnt from. An OOD image should match no prompt much better than the
# rest. *Maximum concept matching* (MCM) measures that with a softmax over the cosines.

# %%
def mcm(images):
    cosines = images.features.double() @ prompts.double().T
    return -cosines.softmax(dim=1).amax(dim=1).log()


assert torch.allclose(mcm(unknown), create("mcm").fit(first.train).score(unknown), atol=1e-6)
print(f"MCM's AUROC is {metrics.auroc(mcm(known), mcm(unknown)):.1%}")

# %% [markdown]
# MCM can only say "none of these fits". *NegLabel* gives the image something else to be. From a
# dictionary it keeps the words that are least like any known class. Here the dictionary is tiny.

# %%
words = ["anvil", "bridge", "cloud", "face", "letter", "mushroom", "staircase", "violin"]
candidates = first.text_encoder.prompts("a photo of a {}", words)
likeness = (candidates @ prompts.T).amax(dim=1)
negatives = candidates[likeness.argsort()[:4]]
pd.Series(likeness, words, name="cosine with the closest known class").sort_values().to_frame()

# %% [markdown]
# The first four are the *negative words*. The score is the share of the softmax that they take. The
# cosines are multiplied by 100, as they were in CLIP's training.

# %%
def neglabel(images):
    cosines = images.features.double() @ torch.cat([prompts, negatives]).double().T
    return (100 * cosines).softmax(dim=1)[:, len(prompts) :].sum(dim=1)


settings = {
    "prompt": "a photo of a {}",
    "words": words,
    "share": 0.5,
    "percentile": 100,
    "groups": 1,
}
library = create("neglabel", **settings).fit(first.train)
assert torch.allclose(neglabel(unknown), library.score(unknown), atol=1e-6)
print(f"NegLabel's AUROC is {metrics.auroc(neglabel(known), neglabel(unknown)):.1%}")

# %% [markdown]
# An image can stand for a class as well as a sentence can, and that needs no text encoder. The
# simplest such detector is the distance to the nearest labelled image: *KNN* with $k = 1$.

# %%
def nearest(images, labelled):
    return torch.cdist(images.features.double(), labelled.features.double()).amin(dim=1)


one_each = study.few_of_each_class(first.train, 1, seed=0)
library = create("knn", k=1).fit(one_each)
assert torch.allclose(nearest(unknown, one_each), library.score(unknown).double(), atol=1e-3)

# %% [markdown]
# With one image of each class, that is *one-shot* detection. See whether the two histograms part.

# %% mystnb={"image": {"alt": "Histograms of the distance to the nearest labelled image, for ID and for OOD images."}}
distances = [nearest(side, one_each).numpy() for side in (known, unknown)]
plt.hist(distances, bins=20, label=["ID", "OOD"])
plt.xlabel("Distance to the nearest labelled image")
plt.legend();

# %% [markdown]
# ## Part two: the study
#
# ### The tasks
#
# Beside the small images come two kinds of task whose OOD images are other classes of the same set.
# The *wide* one has hundreds of classes in the published run. The *domains* are unlike photographs
# from the web.

# %%
wide = study.wide_task(wide_set, wide_training_set, wide_ood_set, backbone_size, test_images)
domains = []
for name in domain_sets:
    domains += of_domain(name, backbone_size, domain_images, seeds)
tasks = [*small, *(study.renamed(task, class_names) for task in [wide, *domains])]
groups = [study.SMALL] * len(small) + [study.NEAR] + [study.DOMAINS] * len(domains)
oracle_tasks = [small_task(name, []) for name in oracle_sets]

# %% [markdown]
# Each model reads each image once, and gets a linear head for each task. A model with ImageNet's
# head was trained on the labels of the wide set's other classes, so we leave that pair out for it.

# %%
cases, for_oracle, sizes = [], {}, []
for name in models:
    model = study.on_device(name)
    *own, one, other = trials(model, [*tasks, *oracle_tasks])
    for_oracle[name] = one, other
    sizes.append(study.describe(name, model, one))
    for trial, group in zip(own, groups, strict=True):
        for ood in trial.ood_data:
            kind = study.FAR if group == study.NEAR and ood != OTHER_CLASSES else group
            if kind != study.NEAR or not has_imagenet_head(model):
                cases.append((trial, ood, {"network": name, "group": kind}))
for trial in {trial.id: trial for trial in reversed(own)}.values():  # each set's first draw
    run.used(trial)

# %% [markdown]
# For comparison, our own classifier has seen the ID set and nothing else. It gets a new head too,
# and its detectors are fitted on the same few images.

# %%
setup, ours = Setup(network, image_size, epochs, recipe, retrain=retrain), []
for task in small:
    [trained] = setup.trials({task.id: []}, seeds[:1])
    run.used(trained)
    [trial] = trials(trained.model, [task])
    ours += [(trial, ood, {"network": network, "group": study.SMALL}) for ood in trial.ood_data]
[trained] = setup.trials({oracle_sets[0]: []}, seeds[:1])
for_oracle = {network: tuple(trials(trained.model, oracle_tasks))} | for_oracle
sizes.insert(0, study.describe(network, trained.model, for_oracle[network][0]))
run.table("models", pd.DataFrame(sizes), ["network"])

# %% [markdown]
# ### The features or the detector?
#
# *MSP* is the head's confidence. *Mahalanobis++* is a distance to the class means, and its
# *relative* form takes away the distance to the mean of all images. *Fusion* joins several scores,
# and *kernel ridge* is the guard's default. Fusion would warn at every fit that these classes are
# small for its KNN, so we say it once here. Fits are large, and only the last few are kept.

# %%
@lru_cache(len(detectors + zero_shot_detectors))
def fitted(name, trial):
    with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
        return create(name).fit(trial.train, trial.calibration)


# %% mystnb={"image": {"alt": "The mean AUROC of each detector on each model, in a panel for each group of pairs."}}
board = Scoreboard()
for trial, ood, labels in ours + cases:
    for name in map(label, detectors + (zero_shot_detectors if trial.text_encoder else [])):
        board.record(trial, name, fitted(name, trial).score, [ood], **labels)
means = run.table("means", board.summary(["group", "network"]))
figures.models_by_group(means)

# %% [markdown]
# Marks that lie apart within a row show that the detector matters. Rows that lie apart show that
# the features do. The table gives both ranges, over the pretrained models.

# %%
run.table("spreads", study.spreads(means[means.network != network]), ["group"])

# %% [markdown]
# Which detector should you take on a model that we did not try? For that, the interval of a lead
# must cover the choice of models.

# %%
common = board.only(network=models, detector=list(map(label, detectors))).over("network")
if len(detectors) > 1:
    run.table("leads", common.compare(by=["group"]))
run.table("detectors", common.summary(["group"])).pivot_table("auroc", "detector", "group")

# %% [markdown]
# ### Does the order still flip?
#
# For each model, we find the detector that comes closest to winning on every small pair. Here it is,
# as `b`, with its worst defeat.

# %%
pretrained = board.only(group=study.SMALL, network=models)
defeats = run.table("flips", study.flips(pretrained), ["network"], {"difference": ("low", "high")})
defeats

# %% [markdown]
# ### What does an oracle still miss?
#
# An *oracle* is a classifier of ID against OOD, which is shown examples of both. Its error says how
# much evidence the features lack, at most.

# %% mystnb={"image": {"alt": "Bars of the oracle's error on each model."}}
oracles = Scoreboard()
for name, (one, other) in for_oracle.items():
    study.enter_oracle(oracles, one, other, network=name)
oracle = run.table("oracle", oracles.summary(["network", "id", "ood"]))
plots.errors(oracle, oracle.network.map(plots.network_name));

# %% [markdown]
# ### Words against labelled images
#
# We give the nearest neighbour more and more images of each class, while the task has that many.
# Each seed draws them anew. It runs on CLIP's features, and on those of the `larger_model`.

# %%
few = Scoreboard()
for trial, ood, labels in cases:
    name, group = labels["network"], labels["group"]
    if group == study.FAR or not (trial.text_encoder or name == larger_model):
        continue
    counts = [count for count in shots if count <= study.most_shots(tasks, trial.id)]
    for seed in [trial.seed] if group == study.DOMAINS else seeds:
        enter = partial(few.record, trial, oods=[ood], seed=seed, **labels)
        for count in counts:
            knn = create("knn", k=1).fit(study.few_of_each_class(trial.train, count, seed))
            enter("knn(k=1)", knn.score, method=f"{name}, {count}", shots=count)
        for zero in map(label, zero_shot_detectors if trial.text_encoder else []):
            enter(zero, fitted(zero, trial).score, method=zero, shots=0)

# %% [markdown]
# Where a curve rises above both dashed lines, images have overtaken words.

# %% mystnb={"image": {"alt": "AUROC against the number of labelled images of each class, in a panel for each ID set."}}
if len(few):
    figures.shots(run.table("shots", few.summary(["group", "id", "network", "shots"])))
if zero_shot_detectors and any(trial.text_encoder for trial, _, _ in cases):
    run.table("shot_leads", study.against_zero_shot(few, ["group", "id"]))
    run.table("accuracies", study.accuracies(cases), ["network", "id"])

# %% [markdown]
# ### Verdicts
#
# One call judges the predictions. It is bookkeeping, and you may skip it.

# %%
run.table("metrics", board.metrics())
run.table("by_id", board.summary(["group", "id", "network"]))
run.table("summary", board.summary(["group", "network", "id", "ood"]))
study.record_claims(run, board, oracles, few, defeats)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - CLIP can detect OOD images from the names of the known classes, with no image of them.
# - Words work only where the model knows what they look like. A labelled image needs no name.
# - To tell the features' part from the detector's, change one while you hold the other.
# - A model that has seen the web may have seen your test images, and surely ones like them. So test
#   it also on images of another kind.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/foundation.ipynb). The claim to
# criticise is made up.
#
# ### 1. Predict: names that mean nothing
#
# With `clip` in `backbones`, suppose that `class_names` calls the classes "class 1", "class 2" and
# so on. Which of the detectors will change, and which way? What if you keep the true names, but
# give each to the wrong class?
#
# ### 2. Implement: the mass on negative words
#
# Write NegLabel's score for one group of negative words.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def negative_mass(known, negative, temperature):
    """Return, for each image, the share of its softmax that falls on the negative words.

    `known` and `negative` have a row of cosines for each image. The softmax is over both together,
    after they are divided by `temperature`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import foundation as study

with check():
    found = negative_mass(np.full((2, 1), 0.2), np.full((2, 3), 0.2), 0.01)
    assert np.allclose(found, [0.75, 0.75]), "Equal cosines share the softmax equally."
    found = negative_mass(np.array([[0.2]]), np.array([[0.3]]), 0.0001)
    assert np.allclose(found, 1), "Subtract each row's largest value before you take exponentials."
    agrees(negative_mass, study.negative_mass, study.draw_cosines)

# %% [markdown]
# ### 3. Criticise: a solved problem
#
# > On a foundation model, the nearest neighbour has an AUROC of 99 with CIFAR-10 as ID, against
# > digits, faces and scenes. The model was never trained on CIFAR's labels, so these images are new
# > to it. OOD detection is solved.
#
# In what sense are the OOD images not new to the model? Which pair would you ask for, and why?
