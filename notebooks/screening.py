# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: learning from today's batch
#
# A detector that sees ID images alone must guess what OOD will look like. But whoever runs one
# usually holds a *pool*: a batch of new, unlabelled images. This lab learns from the pool what its
# OOD images have in common, and still bounds the share of flags that are false. The construction
# is AdaDetect, by Marandon, Lei, Mary and Roquain. You write it, and then test it on many pools.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"]}
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
epochs = 6  # one number, or one for each ID set
detectors = ["msp", "energy", "knn", "mahalanobis_pp"]  # the ID-only rivals, beside fusion
false_discovery_rate = 0.1
null_images = 100  # held-out ID images to learn from; 60 or more
calibration_images = 150  # held-out ID images to mix into the pool
pool_inliers = [100, 40]  # ID images in a pool: the usual number, then others
pool_outliers = [30, 10]  # OOD images in a pool: the usual number, a small one, then others
draws = 2  # pools for each pair and seed

# Advanced
designed_on = []  # ID sets to report apart; the real design used cifar10 and mnist
image_size = 16
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to draw from, of each set; None for all
train_images = None  # the most to train and fit on, of each ID set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
added_last = []  # those of them to judge apart, as first scored after the design was fixed
domains = ["letters"]  # sets of which half of the classes are ID, and the others OOD
domain_models = ["untrained_resnet"]  # pretrained ones are resnet18 and dinov2_small
domain_size = 16  # pixels a side
domain_images = 700  # the most to read from each; it takes about 500
domain_draws = 2  # of the known classes
domain_shares = [0.1, 0.5]  # how much of a pool is OOD: the usual share, then others
clean_pools = 10  # pools with no OOD image
shifted_pools = 2  # pools for each way of shifting the ID images
mcd_oods = ["letters"]  # MCD takes minutes for each pool, so it meets only these OOD sets
frozen_blocks = 2  # this and the next two are MCD's, as in the discrepancy lab
fine_tuning_images = 384
fine_tuning = {"epochs": 2, "batch_size": 32, "learning_rate": 0.05}
timed_pools = [300]  # sizes of pool to time
output_dir = None  # by default runs/notebook/screening

# %%
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oodlib import Activations, drift, metrics, plots, screen, training
from oodlib.data import mix
from oodlib.detectors import create
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.screening import discoveries, learn
from oodlib.studies import screening as study
from oodlib.studies import screening_figures as figures

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("screening", globals())
setup = Setup(
    network, image_size, epochs, recipe, test_images, retrain, model, train_images=train_images
)
study.check_parameters(run)
plots.use_theme()

# %% [markdown]
# ## Part one: one pool by hand
#
# We take one trained classifier, and cut ID images that it has not trained on into three. The *null*
# part and the *calibration* part are known to be ID. The third goes into a pool, with OOD images.

# %% mystnb={"image": {"alt": "A row of known ID images above a row from the pool, in which ID and OOD images are mixed."}}
trials = list(setup.trials(pairs, seeds))
first, random = trials[0], np.random.default_rng(0)
ood_set, known_count = pairs[first.id][0], null_images + calibration_images
held_out = Activations.concatenate([first.calibration, first.test])
held_out = study.take(held_out, known_count + pool_inliers[0], "held-out ID images", random)
known, inliers = held_out[:known_count], held_out[known_count:]
null, calibration = known[:null_images], known[null_images:]

outliers = study.take(first.ood[ood_set], pool_outliers[0], f"images of {ood_set}", random)
order = random.permutation(len(inliers) + len(outliers))
pool, is_ood = Activations.concatenate([inliers, outliers])[order], order >= len(inliers)
plots.images({"Known": known, "The pool": pool}, count=12)

# %% [markdown]
# No method may read `is_ood`. We start with a fixed detector, *MSP*, which suspects an image if its
# largest softmax probability is low. An image's *p-value* is the share of the calibration images
# that score at least as high, with the image itself counted among them.

# %%
def p_values(calibration_scores, pool_scores):
    as_high = (calibration_scores[None, :] >= pool_scores[:, None]).sum(1)
    return (as_high + 1) / (len(calibration_scores) + 1)


msp = create("msp").fit(first.train)
calibration_scores, pool_scores = msp.score(calibration).numpy(), msp.score(pool).numpy()
by_library = discoveries(calibration_scores, pool_scores)
assert np.allclose(p_values(calibration_scores, pool_scores), by_library.p_value)

# %% [markdown]
# An ID image is as likely to take one place among the calibration images as another, so its p-value
# is spread evenly. `discoveries` flags the smallest by Benjamini and Hochberg's rule (exercise 2),
# so that on average at most `false_discovery_rate` of the flags are false.

# %% mystnb={"image": {"alt": "A histogram of the p-values that MSP gives the pool's ID and OOD images."}}
def show(name, found):
    caught, false = found.flagged[is_ood].sum(), found.flagged[~is_ood].sum()
    title = f"{name}: {caught} of {is_ood.sum()} caught, false flags: {false}"
    p = pd.DataFrame({"ID": found.p_value, "OOD": found.p_value}).where(np.c_[~is_ood, is_ood])
    ax = p.plot.hist(bins=np.linspace(0, 1, 41), stacked=True, figsize=(6, 2), title=title)
    ax.set_xlabel("p-value")


show("MSP", discoveries(calibration_scores, pool_scores, false_discovery_rate))

# %% [markdown]
# OOD images lean to the left, but few or none are far enough out to be flagged. So learn a better
# score: take the images that MSP suspects most, and train a classifier to tell them from the null.

# %%
def logistic():
    return make_pipeline(StandardScaler(), LogisticRegression(C=0.01, tol=1e-3))


def learn_scores(images):
    """Score these images by how much they resemble their own suspects."""
    start = msp.score(images)
    suspects = images[start >= start.quantile(0.85)]
    is_suspect = [False] * len(null) + [True] * len(suspects)
    classifier = logistic().fit(torch.cat([null.features, suspects.features]).numpy(), is_suspect)
    return classifier.decision_function(images.features.numpy())

# %% [markdown]
# There is a trap. If it learns from the pool alone, it raises the scores of the pool's ID suspects,
# and no calibration image gets that help. AdaDetect's cure is to hide the calibration images in the
# pool. Whatever learns from that *mixture* treats them just as it treats the pool's ID images.

# %% mystnb={"image": {"alt": "A histogram of the p-values that the learnt score gives the pool's ID and OOD images."}}
learnt = learn_scores(Activations.concatenate([calibration, pool]))
calibration_scores, pool_scores = np.split(learnt, [len(calibration)])
show("Learnt", discoveries(calibration_scores, pool_scores, false_discovery_rate))

# %% [markdown]
# The OOD images move left, and the ID p-values stay evenly spread. The library's `screen` builds on
# this idea. It starts from *fusion*, a blend of several fixed detectors, repeats the search for
# suspects, and scores each image by a search that never saw it.

# %% mystnb={"image": {"alt": "A histogram of the p-values that screening gives the pool's ID and OOD images."}}
found = screen(first.train, known, pool, false_discovery_rate)
show("Screening", found)

# %% [markdown]
# Here are the images that it suspects most. `drift` asks instead whether the pool as a whole is like
# the known images, and a small p-value says that it is not.

# %% mystnb={"image": {"alt": "The pool's most suspect images above its least suspect ones."}}
ranked = found.score.argsort()
plots.images({"Most suspect": pool[ranked[::-1].copy()], "Least suspect": pool[ranked]}, count=12)
drift(first.train, known, pool)

# %% [markdown]
# ## Part two: many pools
#
# A *supply* holds one network's activations, its null part, and each fixed detector's scores. We
# draw pools from it, as row numbers. A *method* takes a pool, and scores the rows of its mixture.

# %%
def pools(supplies, outliers, inliers=pool_inliers[0], count=draws):
    for supply in supplies:
        for number in range(count):
            for ood in supply.others:
                yield supply.draw(ood, outliers, inliers, number)


def fusion(pool):
    return pool.supply.scores["fusion"][pool.mixture]


def screening(pool):
    rows, null, start = pool.supply.rows, pool.supply.null, pool.supply.scores["fusion"]
    return learn(rows[null], rows[pool.mixture], start[null], start[pool.mixture])


supplies = study.supplies(run, setup, trials)
focus = next((one for one in supplies if one.trial.id not in designed_on), supplies[0])
usual, few = pool_outliers[:2]
two_methods = {"fusion": fusion, "screening": screening}
study.example(run, list(pools([focus], usual, count=1)), two_methods);

# %% [markdown]
# The hardest rival is the fixed detector that does best on each pair, chosen in hindsight. Beside
# fusion and MSP, `energy` suspects low logits, `knn` features far from the nearest training images,
# and `mahalanobis_pp` features that point away from every class.

# %%
pair, rows = ["network", "id", "ood"], []
for pool in pools(supplies, usual):
    for name, scores in pool.supply.scores.items():
        auroc = metrics.auroc(scores[pool.inliers], scores[pool.outliers])
        rows.append(pool.labels | {"detector": name, "auroc": auroc})
means = pd.DataFrame(rows).groupby([*pair, "detector"], sort=False, as_index=False).auroc.mean()
leaders = means.loc[means.groupby(pair, sort=False).auroc.idxmax()].set_index(pair).detector


def best_in_hindsight(pool):
    name = leaders[tuple(pool.labels[key] for key in pair)]
    return pool.supply.scores[name][pool.mixture]

# %% [markdown]
# A contest puts each method's scores on a scoreboard. It also notes the share of the OOD images that
# is `caught`, and the share of the flags that is `false`. We draw the results of one network.

# %% mystnb={"image": {"alt": "AUROC and the share of OOD images caught on each pair, by fusion, the best detector in hindsight and screening."}}
def contest(board, pools, **more):
    methods = dict(fusion=fusion, best_in_hindsight=best_in_hindsight, **more, screening=screening)
    return [pool.enter(board, name, methods[name](pool)) for pool in pools for name in methods]


board = Scoreboard()
flags = pd.DataFrame(contest(board, [*pools(supplies, usual), *pools(supplies, few)]))
summary = study.summarise(run, board, flags)
figures.by_pair(summary.merge(pd.DataFrame([focus.labels | {"outliers": usual}])))
flags.pivot_table("false", "outliers", "detector")

# %% [markdown]
# Where the green mark is left of the black one, learning has done harm. The table estimates the
# false discovery rate, which should not pass `false_discovery_rate`.
#
# ### Other ways to learn
#
# Plain AdaDetect picks no suspects: it trains any classifier on the whole mixture against the null
# part. We try yours, and its authors' random forest, on the features and the outputs of every block.
# The rows go in by their ids, so their order gives nothing away.

# %%
def adadetect(classifier, pool):
    rows = pool.supply.rows
    both = np.r_[pool.supply.null, pool.mixture]
    both = both[rows.ids[both].argsort()]
    matrix = torch.cat([rows.features, *rows.blocks.values()], 1).numpy()
    classifier.fit(matrix[both], np.isin(both, pool.mixture))
    return classifier.predict_proba(matrix[pool.mixture])[:, 1]


def features_alone(pool):
    """Screen with no logits or blocks, starting from the distance to the nearest training image."""
    supply = pool.supply
    rows = Activations(features=supply.rows.features)
    nearest = create("nearest_neighbour").fit(Activations(features=supply.trial.train.features))
    null, mixture = rows[supply.null], rows[pool.mixture]
    return learn(null, mixture, nearest.score(null), nearest.score(mixture))

# %% [markdown]
# [MCD](discrepancy.ipynb) learns by fine-tuning the network, so it is skipped if you bring a `model`.
# We hand it the whole mixture, so that its scores give valid p-values too.

# %%
def mcd(pool):
    trial, ids = pool.supply.trial, pool.supply.rows.ids[pool.mixture]
    upper, maps = training.freeze(trial.model, frozen_blocks)
    sets = [trial.data.calibration, trial.data.test, trial.ood_data[pool.labels["ood"]].test]
    mixed = mix([maps(part)[torch.isin(part.ids, ids)] for part in sets], scored=sets, leak=True)
    as_published = {"schedule": "cosine", "weight_decay": 1e-4, "shift": 0, "flip": False}
    schedule = training.Recipe(**as_published | fine_tuning)
    start, loss = training.TwoHeads(upper, trial.seed), training.MaximumDiscrepancy(mixed)
    labelled = maps(trial.data.train[:fine_tuning_images])
    [tuned] = training.train_all([training.Job(start, labelled, schedule, loss, trial.seed)])
    scores = tuned.discrepancy(replace(trial, model=tuned).activations(mixed).features)
    return scores[torch.searchsorted(mixed.ids, ids)].numpy()

# %% [markdown]
# These rivals are slow, so they meet only the first pool of each pair.

# %%
more = {"adadetect_logistic": partial(adadetect, logistic())}
more["adadetect_forest"] = partial(adadetect, RandomForestClassifier(max_depth=10, random_state=0))
firsts = list(pools([one for one in supplies if one.seed == seeds[0]], usual, count=1))
rivals = Scoreboard()
rows = contest(rivals, firsts, **more, screening_features=features_alone)
for pool in firsts:
    if pool.supply is focus and pool.labels["ood"] in mcd_oods and not focus.trial.about:
        rows.append(pool.enter(rivals, "mcd", mcd(pool)))

keys = ["designed", *pair, "detector"]
table = rivals.summary(keys[:-1]).merge(pd.DataFrame(rows)[[*keys, "caught", "false"]])
run.table("rivals", table.round(4), keys, {"auroc": ("low", "high")})
table.pivot_table("auroc", "detector", pair, sort=False)

# %% [markdown]
# ### With few known images
#
# A user of the guard has a few hundred images of one *domain*, such as fruit, and a pretrained
# network. We take half of a domain's classes as known. Their held-out images go in equal numbers to
# the null part, the calibration part and the pool. The rival is the guard's own `kernel_ridge`.

# %%
def kernel_ridge(pool):
    return pool.supply.scores["kernel_ridge"][pool.mixture]


in_domains, rows = Scoreboard(), []
for pool in study.domain_pools(run):
    for name, method in (two_methods | {"kernel_ridge": kernel_ridge}).items():
        rows.append(pool.enter(in_domains, name, method(pool)))
study.summarise_domains(run, in_domains, pd.DataFrame(rows))

# %% [markdown]
# Screening can learn only from the OOD images in the pool, so compare the two values of `share`.
#
# ### How many OOD images does it take?
#
# From here on we use one network again: the first that screening was not designed on.

# %% mystnb={"image": {"alt": "The share of OOD images caught against their number, for each method and size of pool."}}
varied = []
for inliers in pool_inliers:
    for outliers in sorted(pool_outliers):
        varied += pools([focus], outliers, inliers)
swept = pd.DataFrame(contest(Scoreboard(), varied, adadetect_logistic=more["adadetect_logistic"]))
figures.power(study.mean(run, "power", swept, ["inliers", "outliers", "detector"], "caught"))

# %% [markdown]
# Nothing can be flagged until enough images stand out together, so few OOD images among many ID
# ones are out of reach of any method.
#
# ### When there is nothing to find
#
# In a pool with no OOD image every flag is false. We also *shift* such a pool, by the mildest
# corruptions or by taking half of the classes, so that it is not drawn as the calibration part is.

# %%
study.without_outliers(run, focus, two_methods)

# %% [markdown]
# `share` counts the pools with any flag, `flagged` the images, and `drift` the pools whose drift
# p-value is at most 0.05. The promise covers only the rows with no shift.
#
# ### Cost and verdicts
#
# We time `screen` on random activations as wide as a ResNet-18's, beside that network's forward pass.

# %%
run.table("cost", study.cost(timed_pools), ["pool"])

# %% [markdown]
# One call sets the results against our targets. It is bookkeeping, which you may skip.

# %%
study.record_claims(run, board, flags, in_domains)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - An unlabelled pool shows what its OOD images have in common, if they have anything.
# - Hide known images in the pool, and they give valid p-values whatever is learnt.
# - Score each image with a learner that has not seen it, or noise will look like a crowd.
# - The bound needs the pool's ID images to be drawn as the known ones are.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/screening.ipynb). The claim to criticise
# is made up.
#
# ### 1. Predict: few calibration images
#
# Set `calibration_images = 30`. The usual pool has 130 images, of which 30 are OOD. What is the
# smallest possible p-value? How many images must reach it before any is flagged? Write down what will
# happen to the AUROC and to `caught`, then run the lab again.
#
# ### 2. Implement: Benjamini and Hochberg's rule
#
# Sort the $m$ p-values. Find the largest $k$ at which the $k$-th smallest is at most
# $\text{rate} \cdot k / m$, and flag the $k$ smallest.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def benjamini_hochberg(p_values, rate):
    """Return an array that says, for each p-value in the given order, whether it is flagged."""
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import screening as study

with check():
    found = benjamini_hochberg(np.array([0.9, 0.01, 0.5, 0.04]), 0.1)
    assert list(found) == [False, True, False, True], "Answer in the order that you were given."
    found = benjamini_hochberg(np.array([0.07, 0.07, 0.07, 0.9]), 0.1)
    assert list(found) == [True, True, True, False], "Take the largest k, not the first to fail."
    agrees(benjamini_hochberg, study.benjamini_hochberg, study.draw_p_values)

# %% [markdown]
# ### 3. Criticise: ninety percent sure
#
# > We screened one night's camera images at a false discovery rate of 10%, against known images that
# > were taken by day. It flagged 400. So at least 360 of them show animals that the classifier has
# > never seen.
#
# Give two reasons why that does not follow. Which one would remain if the known images had been
# taken by night too?
#
# ### 4. Implement: false discoveries on CIFAR-10
#
# The book's published scores come with the package. Here MSP has flagged the highest-scoring tenth of
# a mixture of CIFAR-10 and CIFAR-100 images. How many of its flags are false?

# %% tags=["exercise"]
from oodlib.book.exercises import check, published_scores

cifar = published_scores("cures", id="cifar10", ood="cifar100", detector="msp")


def false_share(table, threshold):
    """Return the share of ID images among the rows whose `score` is above the threshold.

    The column `is_ood` says which rows are OOD. With no flags, the share is 0.
    """
    raise NotImplementedError


# %% tags=["check"]
with check():
    top = cifar.nlargest(len(cifar) // 10, "score")
    found = false_share(cifar, cifar.score.drop(top.index).max())
    assert abs(found - (~top.is_ood).mean()) < 1e-3, "Divide by the flags, not by the ID images."
    assert false_share(cifar, cifar.score.max()) == 0, "With no flags, none is false."
