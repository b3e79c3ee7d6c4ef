# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: four toys that break detectors
#
# Why does the best detector change from one pair of data sets to the next? In two dimensions we can
# see the reason. In part one you watch a detector fail on a small problem, a *toy*. Part two turns a
# knob on four toys until the ranking flips, and then looks for the same geometry in real images.
#
# ## Parameters

# %% tags=["parameters"]
# Each toy's knob, from the easy end to the end where one family of detectors fails.
radii = [0.0, 1.5, 3.0, 4.5, 6.0, 9.0, 12.0]  # far: of the OOD ring
heights = [4.0, 3.0, 2.5, 2.0, 1.5, 1.0, 0.0]  # between: of the OOD cluster above the midpoint
angles = [0.0, 15.0, 30.0, 45.0, 60.0, 75.0, 90.0]  # ignored: of the OOD shift, in degrees
sizes = [200, 50, 20, 10, 6, 4, 3]  # few: training points
cloud_steps = 5  # the moving OOD cloud visits a grid with this many places a side
test_points = 400  # ID points, and as many OOD points
seeds = [0, 1, 2]  # each draws new training points, and trains a new image classifier
# The real pairs, as in the pairs lab.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
network = "tiny"  # tiny, small, resnet18 or resnet34
output_dir = None  # by default runs/notebook/toys

# Advanced
draws = 3  # training sets averaged for each seed in the last toy, where luck matters most
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
low_data_share = 0.1  # of the training images
low_data_epochs_factor = 2  # the low-data models train this many times as many epochs
tuning_images = 60  # from each OOD set, to measure a pair's geometry

# %%
import warnings

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import torch
from sklearn.linear_model import LogisticRegression

from oodlib import Activations, metrics, plots
from oodlib.detectors import DegenerateFitWarning, create
from oodlib.experiment import Run, Scoreboard, Setup
from oodlib.studies import toys as study
from oodlib.studies import toys_figures as figures

run = Run("toys", globals())
plots.use_theme()
warnings.simplefilter("ignore", DegenerateFitWarning)  # this lab makes such fits on purpose

# %% [markdown]
# ## Part one: far away and still confident
#
# A toy is two densities that we know exactly: one for in-distribution (ID) points, and one for
# out-of-distribution (OOD) points. In the first, three classes lie inside a ring.

# %% mystnb={"image": {"alt": "Three clusters of ID points inside a wide ring of OOD points."}}
ring = study.far(radius=12)
known, classes, unknown = ring.test_set(test_points)
_, ax = plt.subplots(figsize=(3.4, 3.4))
ax.scatter(known[:, 0], known[:, 1], s=5, c=classes, cmap="winter")
ax.scatter(unknown[:, 0], unknown[:, 1], s=9, c="tab:orange", marker="x", lw=0.6);

# %% [markdown]
# Anyone can tell the ring from the classes. Can a detector? The plane plays the part of a network's
# feature space, so a point *is* its features. The classifier is only the last layer: a linear *head*.

# %%
def fit_head(toy, seed, draw=0):
    rng = np.random.default_rng([1, seed, draw])
    points, labels = toy.id.sample(toy.train_points, rng, balanced=True)
    head = LogisticRegression(max_iter=1000).fit(points, labels)
    weight, bias = head.coef_, head.intercept_
    if len(weight) == 1:  # for two classes, scikit-learn keeps only the difference of the logits
        weight, bias = np.vstack([-weight, weight]) / 2, np.hstack([-bias, bias]) / 2
    logits = points @ weight.T + bias
    return Activations(features=points, logits=logits, labels=labels, weight=weight, bias=bias)


def forward(train, points):
    features = torch.from_numpy(points)
    return Activations(features=features, logits=features @ train.weight.T + train.bias)

# %% [markdown]
# Walk from the centre of one class straight out to the ring. *MSP* suspects a point whose largest
# softmax probability is low, and *energy* one whose logits are all low. Higher is more OOD.

# %%
train = fit_head(ring, seed=0)
walk = forward(train, np.array([[0.0, 3], [0, 6], [0, 9], [0, 12]]))
msp = -walk.logits.softmax(dim=1).amax(dim=1).log()
energy = -walk.logits.logsumexp(dim=1)
assert torch.allclose(msp, create("msp").fit(train).score(walk))
assert torch.allclose(energy, create("energy").fit(train).score(walk))
pd.DataFrame({"y": walk.features[:, 1], "msp": msp, "energy": energy})

# %% [markdown]
# Both scores *fall* on the way out. Linear logits grow with distance, so the classifier is surer of
# the ring than of its own data. *KNN* ignores the logits. Its score is the distance to the $k$-th
# nearest training point.

# %%
distances = torch.cdist(walk.features, train.features)  # (walk, training points)
knn = distances.sort(dim=1).values[:, 50 - 1]
assert torch.allclose(knn, create("knn", k=50, normalise=False).fit(train).score(walk))
knn

# %% [markdown]
# This one rises, as it should. We add three detectors from the pairs lab. *ODIN* is MSP at a high
# temperature. *Mahalanobis* measures to the nearest class's mean, in units of the classes' spread,
# and *POD* to some of that class's points. The ceiling is the *Bayes-optimal* detector, which knows
# both densities. With very few points, the library would shrink Mahalanobis's covariance. We turn
# that off, to see how the plain formula fails.

# %%
def all_scores(toy, train, points):
    detectors = {
        "msp": create("msp"),
        "odin_no_noise": create("odin", noise=0),
        "energy": create("energy"),
        "mahalanobis": create("mahalanobis", shrink=False),
        "knn": create("knn", k=min(50, max(1, len(train) // 10)), normalise=False),
        "pod": create("pod"),
    }
    test = forward(train, points)
    scores = {name: detector.fit(train).score(test).numpy() for name, detector in detectors.items()}
    return scores | {"bayes": toy.bayes(points)}


on_id, on_ood = all_scores(ring, train, known), all_scores(ring, train, unknown)
pd.Series({name: metrics.auroc(on_id[name], on_ood[name]) for name in on_id}, name="auroc")

# %% [markdown]
# An AUROC of 0.5 is guessing. The three that read logits do worse than that, and the distances are
# perfect. Is a distance then always the safer choice?
#
# ## Part two: the study
#
# ### Four toys, each with a knob
#
# For each toy we name, in advance, the detector that should fail at the hard end of the knob, and a
# rival that should not.

# %%
knobs = {"far": radii, "between": heights, "ignored": angles, "few": sizes}
if draws < 1 or min(cloud_steps, *map(len, knobs.values())) < 2:
    raise ValueError("The least allowed is 1 draw, 2 cloud_steps and 2 values for each knob.")
hardest = {name: study.TOYS[name](values[-1]) for name, values in knobs.items()}
settings = run.table("settings", study.settings(knobs))
settings[["id", "knob", "easy", "hard", "fails", "rival"]]

# %% [markdown]
# Every detector goes on a scoreboard, at each setting of each knob. Each seed draws new training
# points, and all are scored on the same test points.

# %%
def enter(toy, train, **labels):
    known, classes, unknown = toy.test_set(test_points)
    accuracy = np.mean(forward(train, known).logits.argmax(dim=1).numpy() == classes)
    ids = range(2 * test_points)
    for name, scores in all_scores(toy, train, np.vstack([known, unknown])).items():
        on_id, on_ood = np.split(scores, 2)
        sees = "target" if name == "bayes" else "id"
        board.add(on_id, on_ood, ids, detector=name, sees=sees, accuracy=accuracy, **labels)


board = Scoreboard()
for name, values in knobs.items():
    for knob in values:
        toy, ood = study.TOYS[name](knob), f"{name} at {knob:g}"
        for seed in seeds:
            for draw in range(draws if name == "few" else 1):
                train = fit_head(toy, seed, draw)
                enter(toy, train, id=name, ood=ood, seed=seed, draw=draw, knob=knob)

# %% [markdown]
# We keep each seed's mean over its draws, and the mean over the seeds. For the figures we add what
# theory predicts with endless training data, and each score on a grid at the hard end of each knob.

# %%
by_draw = board.metrics().drop(columns=["draw", "auroc_low", "auroc_high"])
keys = ["id", "ood", "knob", "detector", "seed"]
run.table("metrics", by_draw.groupby([*keys, "sees"], sort=False).mean().reset_index(), keys=keys)
summary = run.table("summary", board.summary(by=["id", "ood", "knob"]))
predictions = run.table("predictions", study.predictions(knobs))
heads = {name: fit_head(toy, seeds[0]) for name, toy in hardest.items()}
drawn = study.record_pictures(run, hardest, heads, all_scores, test_points)
drawn |= {"settings": settings, "summary": summary, "predictions": predictions}

# %% [markdown]
# **Far away.** This is the toy of part one. Its knob is the radius of the ring.

# %% mystnb={"image": {"alt": "Three classes inside a ring of OOD points, AUROC against the ring's radius, and two detectors' scores over the plane. MSP accepts most of the ring."}}
figures.setting(drawn, "far")
figures.duel(drawn, "far")

# %% [markdown]
# Along the knob, the two detectors' lines cross, and the circles of theory follow the one that falls.
# Below, a detector does well if the crosses lie on darker ground than the classes do.
#
# **Between the classes.** Now the OOD points sit where two classes overlap, near both centres.

# %% mystnb={"image": {"alt": "An OOD cluster between two classes, AUROC against the cluster's height, and two detectors' scores over the plane. Mahalanobis accepts the cluster."}}
figures.setting(drawn, "between")
figures.duel(drawn, "between")

# %% [markdown]
# The families have swapped places. With two classes, MSP, ODIN and energy rank points alike.
#
# **An ignored direction.** The classes differ only in $x$, so the head has no use for $y$. We move
# the OOD points by a fixed distance, and turn the direction of the move from $x$ to $y$.

# %% mystnb={"image": {"alt": "Two classes with an OOD copy above each, AUROC against the angle of the shift, and two detectors' scores over the plane. MSP's are stripes."}}
figures.setting(drawn, "ignored")
figures.duel(drawn, "ignored")

# %% [markdown]
# MSP's scores are stripes: moving along one changes nothing.
#
# **Too few points.** Here the OOD data stay put, and the training set shrinks.

# %% mystnb={"image": {"alt": "Three training points among scattered OOD points, AUROC against training size, and two detectors' scores over the plane. Those of Mahalanobis are stripes."}}
figures.setting(drawn, "few")
figures.duel(drawn, "few")

# %% [markdown]
# Now Mahalanobis has the stripes. Three points in two classes vary in only one direction, and it
# drops the other.
#
# ### Did the rankings flip?
#
# A ranking *flips* if the named detector beats its rival at the easy end, and loses at the hard end.
# To beat it, the 95% interval of their difference must exclude zero.

# %%
duels = []
for row in settings.itertuples():
    duels.append(board.only(id=row.id).compare([(row.fails, row.rival)], by=["id", "knob"]))
run.table("duels", pd.concat(duels)).groupby("id").outcome.agg(" ".join)

# %% [markdown]
# Along each row, wins should turn into losses. Next, does theory lie in our interval at the hard
# end? Where not, see if the ideal score misses it too on our test points: then they are to blame.

# %%
checks = study.check_theory(run, drawn, test_points)
checks[["id", "detector", "theory", "low", "high", "agrees", "ideal_on_test_points"]]

# %% [markdown]
# ### Moving the OOD cloud
#
# So far we chose where the OOD points lie. Now we fit three classes once for each seed, and try a
# small OOD cloud at every place of a grid.

# %% mystnb={"image": {"alt": "Two maps of the plane, coloured by the AUROC of MSP and of Mahalanobis with the OOD cloud at each place."}}
fits = [fit_head(study.cloud(0, 0), seed) for seed in seeds]
figures.cloud_maps(study.record_cloud(run, fits, all_scores, cloud_steps, test_points))

# %% [markdown]
# Red is worse than guessing, and the two maps are red in different places. Raise `cloud_steps` for
# a finer map, or move the cloud by hand in the book's explorer.
#
# ### Do real pairs look like this?
#
# We train image classifiers on all the training images, and again on a small share of them.

# %%
setup = Setup(network, image_size, epochs, recipe, test_images, retrain)
fulls = list(setup.trials(pairs, seeds))
lows = list(setup.trials(pairs, seeds, low_data_share, low_data_epochs_factor))
rows = []
for data, trials in {"full": fulls, "low": lows}.items():
    for trial in trials:
        run.used(trial)
        right = trial.train.logits.argmax(dim=1) == trial.train.labels
        rows.append([trial.id, data, trial.seed, float(right.double().mean()), trial.accuracy])
models = pd.DataFrame(rows, columns=["id", "data", "seed", "train_accuracy", "accuracy"])
run.table("models", models).groupby(["id", "data"])[["train_accuracy", "accuracy"]].mean()

# %% [markdown]
# Their features cannot be drawn, so we need measurements that work in any number of dimensions. A
# head reads some directions, and ignores the rest. The *gauge* `inward` is high for a point near the
# centre of the training data, in the directions read. The gauge `aside` is high for a point far from
# its predicted class, in the directions ignored. A gauge's AUROC says how far OOD data lie that way.

# %%
shapes = Scoreboard()
for name in ["far", "between", "ignored"]:
    known, _, unknown = hardest[name].test_set(test_points)
    for seed in seeds:
        train = fit_head(hardest[name], seed)
        labels = {"kind": "toy", "id": name, "ood": name, "seed": seed}
        study.enter_gauges(shapes, train, forward(train, known), forward(train, unknown), **labels)

# %% [markdown]
# A real pair is measured on held-out images. So it predicts what the test images will show.

# %% mystnb={"image": {"alt": "The AUROC of the inward and the aside gauge, for three toys and each real pair."}}
for trial in fulls:
    for ood, parts in trial.ood_data.items():
        unknown = trial.activations(parts.tuning[:tuning_images])
        labels = {"kind": "real", "id": trial.id, "ood": ood, "seed": trial.seed}
        study.enter_gauges(shapes, trial.train, trial.calibration, unknown, **labels)
geometry = shapes.only(detector=["inward", "aside"]).summary(by=["kind", "id", "ood"])
plots.intervals(run.table("geometry", geometry), "pair", "detector");

# %% [markdown]
# A pair with `inward` under 50 is like the far toy. Otherwise it is like the between toy if `inward`
# is the higher gauge, and like the ignored toy if `aside` is.
#
# For the last toy, we fit Mahalanobis and POD on fewer images. Little data harms both the network
# and the covariance. To tell those apart, we also keep the full network and starve only the detector.

# %%
def ways_to_fit(full, low):
    """Return, for each way, the trial to score and the training images to fit on."""
    few = torch.isin(full.train.ids, low.train.ids)
    return {
        "all images": (full, full.train),
        "few images": (full, full.train[few]),
        "few images, low-data network": (low, low.train),
        "singular covariance": (full, study.too_few_for_a_covariance(full.train)),
    }


real, rows = Scoreboard(), []
for full, low in zip(fulls, lows, strict=True):
    real.evaluate(full, "msp", fit="all images")
    for way, (trial, train) in ways_to_fit(full, low).items():
        plain = create("mahalanobis", shrink=False)
        real.record(trial, "mahalanobis", plain.fit(train).score, fit=way)
        real.record(trial, "pod", create("pod").fit(train).score, fit=way)
        spare = (len(train) - len(train.labels.unique())) / train.features.shape[1]
        rows.append({"id": full.id, "fit": way, "images": len(train), "per_feature": spare})
run.table("fit_sizes", pd.DataFrame(rows).drop_duplicates())

# %% [markdown]
# Below one image a feature, the covariance is singular. What does each fit cost?

# %% mystnb={"image": {"alt": "Mean AUROC of Mahalanobis and POD on the real pairs, under four ways of fitting them."}}
run.table("real", real.summary(by=["id", "ood", "fit"]))
matches = [("mahalanobis", "msp"), ("mahalanobis", "pod")]
run.table("real_duels", real.compare(matches, by=["id", "ood", "fit"]))
starved = real.only(detector=["mahalanobis", "pod"])
run.table("fit_costs", starved.compare(by=["detector"], label="fit"))
by_way = run.table("starved", starved.summary(by=["fit"]))
plots.intervals(by_way, "fit", "detector").set_xlabel("Mean AUROC over the pairs (%)");

# %% [markdown]
# The step from the first row to the second is the cost of fitting the detector on few images. The
# step from the second to the third is the effect of the weaker network, which need not be a loss.
#
# A real pair *fits* a toy if it shows both the toy's cause and its effect. We count those that do.

# %%
ties = run.table("ties", study.match_toys(settings, shapes, real))
ties.groupby("toy", sort=False)[["cause", "effect", "fits"]].sum()

# %% [markdown]
# A toy with a zero in the last column fits none of the pairs.
#
# ### Verdicts
#
# This call is bookkeeping, which you may skip. It judges the paper's claim that each of its
# detectors loses on some toy, and our own predictions that the toys carry over to images.

# %%
study.record_claims(run, settings, board, real, ties, models)
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - A detector is a guess about where OOD data will lie. Logit detectors guess "near a decision
#   boundary", and distance detectors guess "far from the training data".
# - Each guess can be made wrong while the Bayes-optimal detector still does well.
# - A better model of the ID data, such as a full covariance, is worse until there are enough
#   points to fit it.
# - A toy shows that a failure is possible. Only a measurement shows that it happens on real images.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/toys.ipynb). The claim to criticise
# is made up.
#
# ### 1. Predict: keep turning
#
# In the third toy, the OOD copies move towards the decision boundary at 0 degrees, and along it
# at 90. Set `angles = [0.0, 45.0, 90.0, 135.0, 180.0]`, so that in the end they move straight
# away from it. Sketch the AUROC of MSP, of Mahalanobis and of the Bayes-optimal detector against
# the angle. Which other toy does the new hard end resemble? Then run the lab again.
#
# ### 2. Implement: the ceiling
#
# The Bayes-optimal score is $\log q(x) - \log p(x)$, where $q$ is the OOD density and $p$ the ID
# density. Write it for a toy on a line. It must still work far from all the data.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def bayes_score(x, id_centres, ood_centre, ood_spread):
    """Return the Bayes-optimal score of the number `x`.

    The ID classes are equally likely Gaussians at `id_centres`, with a standard deviation of 1.
    The OOD density is one Gaussian at `ood_centre`, with a standard deviation of `ood_spread`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import toys as study

with check():
    one, two = np.array([0.0]), np.array([-1.0, 1.0])
    assert np.isclose(bayes_score(2, one, 2, 1), 2), "Take log q less log p: higher is more OOD."
    assert np.isclose(bayes_score(0, one, 0, 0.5), np.log(2)), "A narrower density is taller."
    assert np.isclose(bayes_score(2, one, 0, 2), 1.5 - np.log(2)), "The spread is not a variance."
    # With classes at -1 and 1, and OOD data from N(0, 1), the score is 1/2 - log cosh x.
    assert np.isclose(bayes_score(0, two, 0, 1), 0.5), "p is the mean of the classes' densities."
    expected = 0.5 - np.log(np.cosh(1))
    assert np.isclose(bayes_score(1, two, 0, 1), expected), "The further class counts too."
    expected = 0.5 - 100 + np.log(2)
    assert np.isclose(bayes_score(100, two, 0, 1), expected), "Stay in logs: see np.logaddexp."
    agrees(bayes_score, study.bayes_score, study.draw, "Every class counts, however many.")

# %% [markdown]
# ### 3. Criticise: all we need is a better density
#
# > Mahalanobis and KNN fail on the second toy only because they are crude estimates of the ID
# > density. With enough data we could learn that density exactly. Flagging the points where it is
# > low would then be the best possible detector, whatever the OOD data.
#
# That toy is `hardest["between"]`. Its exact ID density is `hardest["between"].id.log_density`, and
# `hardest["between"].auroc` takes any function from points to scores. Use them to test the claim.
# What must be true of the OOD data for the claim to hold?
