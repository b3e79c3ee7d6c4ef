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
# A detector should tell images like a classifier's training set, which are *in distribution* (ID),
# from all others, which are *out of distribution* (OOD). Tajwar et al. tried three detectors on many
# *pairs* of an ID set and an OOD set, and the winner changed with the pair. In part one you write
# those three. Part two repeats the comparison, and asks how much of the change is luck.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, wide, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16  # pixels a side
epochs = 6  # one number, or one for each ID set
test_images = 300  # the most to score from each set; None for all
# Beside MSP, ODIN and Mahalanobis. An entry may also be {"knn": {"k": 5}} or "my_module:Mine".
detectors = [
    "max_logit", "energy", "entropy", "gen", "react", "ash", "scale",
    "mahalanobis_pp", "relative_mahalanobis", "vim", "knn", "pod",
]  # fmt: skip
low_data_share = 0.1  # of the training images, for the low-data classifiers
temperatures = [1.0, 1000.0]  # to try when tuning ODIN
noises = [0.0, 0.0014, 0.02]  # sizes of nudge to try when tuning, on pixels from 0 to 1
output_dir = None  # by default runs/notebook/pairs

# Advanced
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
train_images = None  # the most to train and fit on, of each ID set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
resized = ["photos"]  # OOD sets to shrink both ways. In pairs, photos_resized has no antialiasing
low_data_epochs_factor = 2  # the low-data classifiers train this many times as many epochs
low_data_images = 0  # they keep at least this many images, whatever their share
tuning_images = 60  # from each set, for tuning
noise_images = None  # a nudge costs four passes, so tuned detectors score this many; None for all
pod_steps = 20  # at least this many steps of fine-tuning for POD
pod_with_full_data = True  # False fine-tunes only the low-data classifiers

# %%
import pandas as pd
import torch

from oodlib import metrics, plots
from oodlib.detectors import create, label
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.studies import pairs as study

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("pairs", globals())  # keeps the tables that we give it, for the chapter
plots.use_theme()

# %% [markdown]
# ## Part one: three detectors by hand
#
# We train a classifier for each ID set and seed. One classifier with its images is a *trial*. This
# part uses the first trial, and 100 test images from each side of its first pair.

# %% mystnb={"image": {"alt": "A row of ID test images above a row of OOD test images."}}
setup = Setup(
    network, image_size, epochs, recipe, test_images, retrain, model, train_images=train_images
)
trials = list(setup.trials(pairs, seeds))
first = trials[0]
ood_set = pairs[first.id][0]
known, unknown = first.test[:100], first.ood[ood_set][:100]
plots.images({f"ID: {first.id}": known, f"OOD: {ood_set}": unknown})

# %% [markdown]
# The classifier was trained on images like the top row, but it will name a class for the bottom row
# too. It turns each image into a vector of *features*, and those into one *logit* for each class.
# A detector reads these and gives the image a *score*. In this book, higher always means more OOD.
#
# ### MSP
#
# The softmax turns logits into probabilities. If even the *maximum softmax probability* (MSP) is
# low, the classifier is unsure. Its negative logarithm is the score.

# %%
def msp(logits):
    probabilities = logits.double().softmax(dim=1)
    return -probabilities.amax(dim=1).log()


detector = create("msp").fit(first.train)
assert torch.allclose(msp(unknown.logits), detector.score(unknown))

# %% [markdown]
# The `assert` passes, so the library's detector does just this. Do its scores tell the two sets
# apart? The *AUROC* is the chance that an OOD image scores higher than an ID image.

# %% mystnb={"image": {"alt": "Histograms of the MSP scores of ID and OOD images."}}
def show(name, id_scores, ood_scores):
    auroc = metrics.auroc(id_scores, ood_scores)
    scores = pd.DataFrame({"ID": pd.Series(id_scores), "OOD": pd.Series(ood_scores)})
    scores.plot.hist(bins=40, alpha=0.6, figsize=(6, 2), title=f"{name}: AUROC {auroc:.1%}")


show("MSP", msp(known.logits), msp(unknown.logits))

# %% [markdown]
# An AUROC of 50% is guessing, and 100% is perfect. Look for OOD images with a score near zero: the
# classifier is sure of a class that they do not have.
#
# ### ODIN
#
# ODIN is MSP with two changes. First, it divides the logits by a *temperature*. MSP hears little
# but the two largest logits, and a high temperature gives all the others a say.

# %%
def odin(logits, temperature=1000):
    return msp(logits.double() / temperature)


detector = create("odin", noise=0).fit(first.train)
assert torch.allclose(odin(unknown.logits), detector.score(unknown), rtol=0)

# %% [markdown]
# Second, it gives every pixel a small *nudge*, of the size `noise`, in the direction that lowers the
# score. The gradient gives that direction. The hope is that ID images gain more than OOD ones.

# %% mystnb={"image": {"alt": "Histograms of the ODIN scores of ID and OOD images."}}
def odin_with_nudge(classifier, images, noise=0.0014):
    device = next(classifier.parameters()).device
    pixels = (images / 255).to(device).requires_grad_()
    [gradient] = torch.autograd.grad(odin(classifier(pixels).cpu()).sum(), pixels)
    nudged = pixels - noise * gradient.sign()
    return odin(classifier(nudged).detach().cpu())


detector = create("odin").fit(first.train)
if not model:  # a network of yours may return more than its logits
    by_hand = odin_with_nudge(first.model, unknown.images)
    assert torch.allclose(by_hand, detector.score(unknown), rtol=0, atol=1e-5)
show("ODIN", detector.score(known), detector.score(unknown))

# %% [markdown]
# At this temperature all the scores are nearly equal. That does no harm: only their order counts.
#
# ### Mahalanobis
#
# The third detector ignores the logits, and asks how far the features lie from those of the
# training images. It fits a mean $m_c$ for each class, and one covariance $S$ around those means.

# %%
features, labels = first.train.features.double(), first.train.labels
means = torch.stack([features[labels == c].mean(dim=0) for c in range(labels.max() + 1)])
offsets = features - means[labels]
covariance = offsets.T @ offsets / len(offsets)

# %% [markdown]
# The score of the features $f$ is $\min_c (f - m_c)^\top S^{-1} (f - m_c)$: the squared distance to
# the nearest mean, where a step counts for more in a direction in which the classes vary little.

# %% mystnb={"image": {"alt": "Histograms of the Mahalanobis scores of ID and OOD images."}}
def mahalanobis(features):
    inverse = torch.linalg.pinv(covariance)
    away = features.double()[:, None] - means  # (images, classes, features)
    distances = (away @ inverse * away).sum(dim=2)
    return distances.amin(dim=1)


detector = create("mahalanobis").fit(first.train)
if torch.linalg.cond(covariance) < 1e8:  # with too few images, S has no true inverse
    assert torch.allclose(mahalanobis(unknown.features), detector.score(unknown))
show("Mahalanobis", mahalanobis(known.features), mahalanobis(unknown.features))

# %% [markdown]
# Which of the three has the best AUROC? That is one pair and one seed. Part two asks if it lasts.
#
# ## Part two: the study
#
# ### The classifiers
#
# Beside our own classifiers there may be published ones. We also train ours again on few images.
# Each trial gets two labels, which will mark its results.

# %%
classifiers = {trial: {"network": setup.name, "data": "full"} for trial in trials}
for name, trial in setup.published(published_networks, pairs, seeds[0]).items():
    classifiers[trial] = {"network": name, "data": "full"}
for trial in study.low_data_trials(run, setup):
    classifiers[trial] = {"network": setup.name, "data": "low"}
models = study.record_classifiers(run, classifiers)
models.drop(columns="seed").groupby(["network", "id", "data"], sort=False).mean()

# %% [markdown]
# A detector is only as good as the features that it reads. The paper's networks get nearly every
# training image right. If any `train_accuracy` of ours falls short, the claims are not tested.
#
# ### Every detector on every pair
#
# The paper's ODIN has no nudge by default. We add newer [detectors](../book/manual/detectors.md):
#
# | Detector | An image is suspect if |
# |---|---|
# | `max_logit`, `energy` | its largest logit, or a smooth maximum of its logits, is low |
# | `entropy`, `gen` | its probabilities are spread over many classes |
# | `react`, `ash`, `scale` | `energy` says so, once the features are clipped, pruned or rescaled |
# | `mahalanobis_pp` | Mahalanobis says so, on features that are scaled to length 1 |
# | `relative_mahalanobis` | it is far from every class, for its distance from all the data |
# | `vim` | its logits are low, or its features leave the training images' main directions |
# | `knn` | it is far from its 50th nearest training image |
# | `pod`, the paper's *pairwise OOD detection* | it is far, on average, from some images of each class |
#
# A *scoreboard* fits a detector on a trial's training images, and keeps its scores on each pair.
# With low data we run only the paper's four.

# %%
four = {"msp": "msp", "odin_no_noise": "odin(noise=0)", "mahalanobis": "mahalanobis", "pod": "pod"}
chosen = {"low": four, "full": four | {label(entry): entry for entry in detectors}}
board = Scoreboard()
for trial, labels in classifiers.items():
    for name, entry in chosen[labels["data"]].items():
        board.evaluate(trial, name, create(entry), **labels)

# %% [markdown]
# Mahalanobis can nudge an image too. To *tune* it or ODIN, we try each setting on held-out ID and
# OOD images, and never on a test image.

# %%
def tune(trial, ood, candidates):
    known = trial.calibration[:tuning_images]
    unknown = trial.activations(trial.ood_data[ood].tuning[:tuning_images])
    aurocs = {}
    for candidate in candidates:
        id_scores = trial.sweep(candidate, known, noises)  # a row for each noise
        ood_scores = trial.sweep(candidate, unknown, noises)
        for row, noise in enumerate(noises):
            aurocs[create(candidate, noise=noise)] = metrics.auroc(id_scores[row], ood_scores[row])
    return max(aurocs, key=aurocs.get)

# %% [markdown]
# A tuned detector has seen the kind of OOD image that it will meet. `sees="target"` marks that.
# It is scored on that pair alone.

# %%
rows = []
for trial, labels in classifiers.items():
    odins = [create("odin", temperature=value).fit(trial.train) for value in temperatures]
    to_tune = {"odin_tuned": odins, "mahalanobis_tuned": [create("mahalanobis").fit(trial.train)]}
    for ood in trial.ood_data:
        one_pair = study.on_one_pair(trial, ood, noise_images)
        for name, candidates in to_tune.items():
            best = tune(trial, ood, candidates)
            board.evaluate(one_pair, name, best, sees="target", **labels)
            row = {"id": trial.id, "ood": ood, "detector": name, "seed": trial.seed, **labels}
            rows.append(row | {"temperature": vars(best).get("temperature"), "noise": best.noise})
settings = run.table("tuned_settings", pd.DataFrame(rows))
pd.crosstab(settings.detector, settings.noise)

# %% [markdown]
# The table counts how often each size of nudge was chosen. See whether one value suits every pair.
#
# POD enters once more, after the network is fine-tuned to tell whether two images share a class.
# Then we keep the results by seed, by pair, and as means over the pairs.

# %%
study.enter_fine_tuned_pod(run, setup, board, classifiers)
run.table("metrics", board.metrics())
run.table("summary", board.summary(by=["network", "id", "ood", "data"]))
means = run.table("means", board.summary(by=["network", "data"]))

# %% [markdown]
# ### Who wins where
#
# To be fair, we compare only the detectors that saw no OOD image, on our full-data classifiers.

# %% mystnb={"image": {"alt": "Heat map of AUROC with a row for each pair and a column for each detector."}}
ours = board.only(network=setup.name, data="full", sees="id")
plots.heat_map(ours.summary())

# %% [markdown]
# A box marks the best detector of each row. If one won everywhere, the boxes would form a column.
# But a box ignores how small a lead is. So we say that A *beats* B on a pair only if the 95%
# interval of their difference, over test images and seeds, excludes zero. Anything else is a tie.

# %% mystnb={"image": {"alt": "Matrix of the wins, ties and losses of each detector against each other one."}}
our_games = run.table("comparisons", ours.compare(by=["network", "id", "ood"]))
plots.win_matrix(our_games)

# %% [markdown]
# ### How much is luck?
#
# A cell with both wins and losses is a *reversal*: each of two detectors is ahead somewhere. We
# count the reversals three ways, from the most trusting to the most careful.

# %%
def reversals(games):
    ahead = set(zip(games.a, games.b, strict=True))
    return sum((b, a) in ahead for a, b in ahead) // 2


by_seed = [ours.only(seed=seed).compare() for seed in seeds]
counts = {
    "Ahead on one seed": sum(reversals(one[one.difference > 0]) for one in by_seed) / len(seeds),
    "Ahead on the mean of the seeds": reversals(our_games[our_games.difference > 0]),
    "Beats, by the rule": reversals(our_games[our_games.outcome == "win"]),
}
table = pd.DataFrame(counts.items(), columns=["evidence", "reversals"])
count = our_games.a.nunique()
run.table("reversals", table.assign(duos=count * (count - 1) // 2))

# %% [markdown]
# Those that vanish down the table cannot be told from luck. We can also split the variance of the
# gaps between detectors. A `seed_share` near 0 means that the pair decides, and near 1 the seed.

# %%
run.table("seed_noise", study.seed_noise(ours))

# %% [markdown]
# ### Three closer looks
#
# **Little data.** The paper expects Mahalanobis to suffer most when training images are few. Look
# for a detector whose two marks are unusually far apart.

# %% mystnb={"image": {"alt": "The paper's four detectors' mean AUROC over the pairs, with the full and with the low training data."}}
by_data = means[(means.network == setup.name) & means.detector.isin(four)]
plots.intervals(by_data, "detector", "data").set_xlabel("Mean AUROC over the pairs (%)");

# %% [markdown]
# **Resizing.** Shrinking an image without averaging its pixels turns fine detail into grain. We
# shrink the same images both ways. A `difference` above zero means that a detector finds the grain.

# %%
study.compare_resizing(run, setup, classifiers)

# %% [markdown]
# **Inside Mahalanobis.** Its distance is a sum of two parts: along the few directions in which the
# class means differ, and along all the others. We score each alone, and the features' shortness.

# %% mystnb={"image": {"alt": "AUROC on each pair of Mahalanobis, its two parts and feature length."}}
parts = study.take_mahalanobis_apart(run, classifiers)
plots.intervals(parts[parts.network == setup.name], "pair", "detector");

# %% [markdown]
# See whether the whole distance follows its better part, or is drowned by the other.
#
# ### Verdicts
#
# The paper counts the pairs on which `a` is ahead of `b`, however small the lead. We count so on
# each network, and take the mean. The `published` counts are of 16 pairs.

# %%
ahead = study.record_counts(run, board)
ahead[ahead.a.isin(four) & ahead.b.isin(four)]

# %% [markdown]
# One call sets these results beside the published claims. It is bookkeeping, and you may skip it.

# %%
study.record_claims(run, board, models, ahead)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - MSP and ODIN suspect an image that the classifier is unsure of. Mahalanobis suspects one whose
#   features are far from every class.
# - A comparison of detectors is a statement about a pair, a network and a seed.
# - A lead counts only if it survives both the sampling of test images and a new training seed.
# - Tuning on OOD images changes what a detector has seen, so tuned detectors are listed apart.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/pairs.ipynb). The claim to criticise
# is made up.
#
# ### 1. Predict: ten test images
#
# The table in "How much is luck?" counts reversals by sign, in its first two rows. Note those
# counts, and the number of wins, `(our_games.outcome == "win").sum()`. Now set `test_images = 10`.
# The classifiers stay as they are. Which will fall a long way, and which will stay large? Write
# down your answer and your reason, then run the lab again.
#
# ### 2. Implement: the rule for a win
#
# Every win, tie and loss in this book comes from one rule. Write it. Over $n$ seeds whose leads
# have the standard deviation $s$, the seeds' margin is $t s / \sqrt{n}$, where $t$ is
# `scipy.stats.t.ppf(0.985, n - 1)`: a little over the usual 0.975, as AUROCs are skewed. The two
# margins add in squares.

# %% tags=["exercise"]
from oodlib.book.exercises import agrees, check


def decide(leads, image_margin):
    """Return "win", "loss" or "tie" for detector A against detector B.

    `leads` lists A's AUROC less B's on each of two seeds or more. `image_margin` is half the width
    of their mean's paired interval over the test images.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import pairs as study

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
    agrees(decide, study.decide, study.draw_leads, hint)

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
#
# ### 4. Implement: the POD score
#
# POD needs no covariance. For each class, it takes the mean of the squared distances from an image's
# features to those of the class's training images. The score is the smallest of these means.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def pod_score(train, labels, test):
    """Score each row of `test`. It and `train` are (images, features) arrays."""
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import pairs as study

with check():
    classes, line = np.array([0, 0, 1, 1]), np.array([[-1.0], [1], [7], [13]])
    found = pod_score(line, classes, np.array([[0.0], [10]]))
    assert np.allclose(found, [1, 9]), "Square the distance to each image, then take the mean."
    hint = "Sum the squares over the features. Classes differ in size."
    agrees(pod_score, study.pod_score, study.draw_features, hint)
