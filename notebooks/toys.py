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
# see the reason. This lab builds four small problems, each made to defeat some of the detectors,
# and turns a knob until the ranking flips. It moves an OOD cloud over the whole plane, and then
# looks for the same geometry in real images.
#
# ## Parameters

# %% tags=["parameters"]
# Each toy's knob, from the easy end to the end where one family fails.
radii = [0.0, 1.5, 3.0, 4.5, 6.0, 9.0, 12.0]  # far: of the OOD ring
heights = [4.0, 3.0, 2.5, 2.0, 1.5, 1.0, 0.0]  # between: of the OOD cluster above the midpoint
angles = [0.0, 15.0, 30.0, 45.0, 60.0, 75.0, 90.0]  # ignored: of the OOD shift, in degrees
sizes = [200, 50, 20, 10, 6, 4, 3]  # few: training points
draws = 3  # training sets averaged for each seed in the last toy, where luck matters most
cloud_steps = 5  # the moving OOD cloud visits a grid with this many places a side
test_points = 400  # ID points, and as many OOD points
seeds = [0, 1, 2]  # each draws new training points, and trains a new image classifier
# The real pairs, as in the pairs lab.
pairs = {"digits": ["letters", "photos"], "letters": ["symbols", "digits"]}
network = "tiny"  # tiny, small, resnet18 or resnet34
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
low_data_share = 0.1  # of the training images
low_data_epochs_factor = 2  # the low-data models train this many times as many epochs
tuning_images = 60  # from each OOD set, to measure a pair's geometry
output_dir = None  # by default runs/notebook/toys

# %%
import warnings
from functools import cache, partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.special import softmax
from sklearn.linear_model import LogisticRegression

from oodlib import Activations, metrics, plots
from oodlib.detectors import DegenerateFitWarning, create
from oodlib.detectors.gaussians import class_means
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.statistics import auroc_bounds
from oodlib.studies.toys import figures, findings, mixtures

run = Run("toys", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain)
plots.use_theme()

# %% [markdown]
# ## The toys
#
# A toy is two densities that we know exactly: one for in-distribution (ID) points and one for
# out-of-distribution (OOD) points. Each of the four has a knob, and so is a row of problems.

# %%
knobs = {"far": radii, "between": heights, "ignored": angles, "few": sizes}
if draws < 1 or min(cloud_steps, *map(len, knobs.values())) < 2:
    raise ValueError("The least allowed is 1 draw, 2 cloud_steps and 2 values for each knob.")
problems = {(name, knob): getattr(mixtures, name)(knob) for name in knobs for knob in knobs[name]}
hardest = {name: problems[name, values[-1]] for name, values in knobs.items()}

# %% [markdown]
# For each toy we name, in advance, the detector that should fail at the hard end of the knob and a
# rival that should not.

# %%
rows = [
    ("far", "msp", "mahalanobis", "Radius of the OOD ring", "linear"),
    ("between", "mahalanobis", "msp", "Height of the OOD cluster", "linear"),
    ("ignored", "msp", "mahalanobis", "Angle of the OOD shift (degrees)", "linear"),
    ("few", "mahalanobis", "pod", "Training points", "log"),
]
settings = pd.DataFrame(rows, columns=["id", "fails", "rival", "knob", "scale"])
settings[["easy", "hard"]] = [(values[0], values[-1]) for values in knobs.values()]
settings["reach"] = [toy.grid(2, margin=3).max() for toy in hardest.values()]
settings.drop(columns=["scale", "reach"])

# %% [markdown]
# ## A classifier and its detectors
#
# The plane plays the part of a network's feature space. So a point *is* its features, and the
# classifier is only the last layer: a linear head, fitted by logistic regression. `@cache` keeps
# each result, so that nothing is fitted twice.

# %%
@cache
def fit_toy(toy, seed, draw):
    rng = np.random.default_rng([1, seed, draw])
    points, labels = toy.id.sample(toy.train_points, rng, balanced=True)
    head = LogisticRegression(max_iter=1000).fit(points, labels)
    weight, bias = head.coef_, head.intercept_
    if len(weight) == 1:  # for two classes, scikit-learn keeps only the difference of the logits
        weight, bias = np.r_[-weight, weight] / 2, np.r_[-bias, bias] / 2
    logits = points @ weight.T + bias
    return Activations(features=points, logits=logits, labels=labels, weight=weight, bias=bias)

# %% [markdown]
# MSP, ODIN and Energy read the logits. Mahalanobis, KNN and POD read the two features. KNN must
# not scale them to length 1, as that would leave only an angle.
#
# A detector warns when its fit is degenerate. This lab makes such fits on purpose, so we turn that
# warning off.

# %%
warnings.simplefilter("ignore", DegenerateFitWarning)

# %%
@cache
def fit_detectors(train):
    detectors = {
        "msp": create("msp"),
        "odin_no_noise": create("odin", noise=0),
        "energy": create("energy"),
        "mahalanobis": create("mahalanobis"),
        "knn": create("knn", k=min(50, max(1, len(train) // 10)), normalise=False),
        "pod": create("pod"),
    }
    return {name: detector.fit(train) for name, detector in detectors.items()}

# %% [markdown]
# To score new points, we pass them through the head. The last score is the ceiling: the
# Bayes-optimal detector, which knows both densities.

# %%
def forward(train, points):
    features = torch.from_numpy(points)
    return Activations(features=features, logits=features @ train.weight.T + train.bias)


def scores(toy, train, points):
    test = forward(train, points)
    found = {name: detector.score(test).numpy() for name, detector in fit_detectors(train).items()}
    return found | {"bayes": toy.bayes(points)}

# %% [markdown]
# ## Turning the knobs
#
# As with real images, every seed is scored on the same test points, which nothing was fitted on.

# %%
def test_set(toy):
    """Return the ID points, their classes, and the OOD points."""
    rng = np.random.default_rng(2)
    known, classes = toy.id.sample(test_points, rng)
    unknown, _ = toy.ood.sample(test_points, rng)
    return known, classes, unknown

# %% [markdown]
# Each detector goes on a scoreboard, with the classifier's accuracy. The Bayes-optimal one has seen
# its target.

# %%
def enter(board, toy, train, **labels):
    known, classes, unknown = test_set(toy)
    labels["accuracy"] = np.mean(forward(train, known).logits.argmax(1).numpy() == classes)
    for name, found in scores(toy, train, np.r_[known, unknown]).items():
        sees = "target" if name == "bayes" else "id"
        board.add(*np.split(found, 2), range(len(found)), detector=name, sees=sees, **labels)

# %%
board = Scoreboard()
for (name, knob), toy in problems.items():
    labels = {"id": name, "ood": f"{name} at {knob:g}", "knob": knob}
    for seed, draw in product(seeds, range(draws if name == "few" else 1)):
        enter(board, toy, fit_toy(toy, seed, draw), seed=seed, draw=draw, **labels)

# %% [markdown]
# Keep each seed's mean over its draws, and the mean over the seeds.

# %%
by_draw = board.metrics().drop(columns=["draw", "auroc_low", "auroc_high"])
keys = ["id", "ood", "knob", "detector", "seed"]
run.table("metrics", by_draw.groupby([*keys, "sees"], sort=False).mean().reset_index(), keys=keys)
summary = run.table("summary", board.summary(["id", "ood", "knob"]))

# %% [markdown]
# ## What theory predicts
#
# With endless training data, MSP would use the true class probabilities, and Mahalanobis the true
# centres and covariance. These are the ideal forms of the detectors that should fail.

# %%
def ideal_msp(toy, points):
    """The probability of all classes but the likeliest."""
    return np.sort(softmax(toy.id.log_components(points), axis=1))[:, :-1].sum(1)


def ideal_mahalanobis(toy, points):
    return -toy.id.log_components(points).max(1)


IDEAL = {"far": ideal_msp, "between": ideal_mahalanobis, "ignored": ideal_msp}

# %% [markdown]
# We can integrate an ideal score over the two densities, with no fitting and no sampling. The last
# toy gets an upper bound instead: the Bayes-optimal AUROC, or a lower one with three points. Then
# Mahalanobis sees a single direction, along which nothing beats $\frac{2}{\pi} \arctan k$ against a
# halo $k$ times as wide as its class.

# %%
def theory(name, toy):
    if name in IDEAL:
        return toy.auroc(partial(IDEAL[name], toy))
    if toy.train_points == 3:
        return 2 / np.pi * np.arctan(toy.ood.spread[0] / toy.id.spread[0])
    return toy.auroc(toy.bayes)


rows = [(name, knob, theory(name, toy)) for (name, knob), toy in problems.items()]
predictions = pd.DataFrame(rows, columns=["id", "knob", "auroc"])

# %% [markdown]
# For the pictures we keep the first seed at the hard end of each knob. A *field* is every score on
# a grid. Scores have different units, so each becomes the percentage of ID test points that score
# lower.

# %%
def field(toy, train):
    grid, (known, _, _) = toy.grid(41, margin=3), test_set(toy)
    id_scores = scores(toy, train, known)
    table = pd.DataFrame(grid.round(2), columns=["x", "y"])
    for name, found in scores(toy, train, grid).items():
        table[name] = 100 * np.searchsorted(np.sort(id_scores[name]), found) // test_points
    return table

# %% [markdown]
# We also keep the head, and some training and OOD points. An OOD point has the label −1.

# %%
def head(toy, train):
    return pd.DataFrame(np.c_[train.weight, train.bias], columns=["x", "y", "bias"])


def dots(toy, train):
    _, _, unknown = test_set(toy)
    known, unknown = train[:240], unknown[:120]
    table = pd.DataFrame(np.r_[known.features, unknown].round(2), columns=["x", "y"])
    return table.assign(label=known.labels.tolist() + [-1] * len(unknown))

# %%
drawn = {"settings": settings, "summary": summary, "predictions": predictions}
for table, make in {"fields": field, "points": dots, "heads": head}.items():
    parts = [make(toy, fit_toy(toy, seeds[0], 0)).assign(id=name) for name, toy in hardest.items()]
    drawn[table] = pd.concat(parts)
for name, table in drawn.items():
    run.table(name, table)

# %% [markdown]
# ## Far away and still confident
#
# Linear logits grow with distance, so the classifier is *surer* about a distant ring than about
# its own data.

# %% mystnb={"image": {"alt": "Three classes inside a ring of OOD points, and AUROC against the ring's radius."}}
figures.setting(drawn, "far")

# %% mystnb={"image": {"alt": "Seven score fields for the ring. Those of the logit detectors accept most of the ring."}}
figures.score_fields(drawn, "far")

# %% [markdown]
# In the sweep, the two solid lines cross and the hollow circles follow the one that falls. In the
# fields, dark means "looks ID", and the black line is the threshold that accepts 95% of ID
# points. Only the palest area is flagged. Each title gives the AUROC.
#
# ## Between the classes
#
# Now the OOD points sit where two classes overlap. They are near both centres and have many
# neighbours.

# %% mystnb={"image": {"alt": "An OOD cluster between two classes, and AUROC against the cluster's height."}}
figures.setting(drawn, "between")

# %% mystnb={"image": {"alt": "Seven score fields for the cluster. Those of the distance detectors accept it."}}
figures.score_fields(drawn, "between")

# %% [markdown]
# The families have swapped places. With two classes, MSP, ODIN and Energy rank points alike, so
# their fields are the same.
#
# ## A direction that the classifier throws away
#
# The classes differ only in $x$, so the head has no use for $y$. We move the OOD points by a fixed
# distance, and turn the direction of the move from $x$ to $y$.

# %% mystnb={"image": {"alt": "Two classes with an OOD copy above each, and AUROC against the angle of the shift."}}
figures.setting(drawn, "ignored")

# %% mystnb={"image": {"alt": "Seven score fields for the shifted copies. Those of the logit detectors are stripes."}}
figures.score_fields(drawn, "ignored")

# %% [markdown]
# The logit fields are stripes: moving along one changes nothing.
#
# ## Too few points for a covariance
#
# Here the OOD data stay put, and the training set shrinks.

# %% mystnb={"image": {"alt": "Three training points among scattered OOD points, and AUROC against training size."}}
figures.setting(drawn, "few")

# %% mystnb={"image": {"alt": "Seven score fields from three training points. That of Mahalanobis is made of stripes."}}
figures.score_fields(drawn, "few")

# %% [markdown]
# Now Mahalanobis has the stripes. Three points in two classes vary in only one direction, and it
# drops the other.
#
# ## Did the theory hold, and did the rankings flip?
#
# At the hard end, theory agrees with the measurement if it lies within the interval. The last toy's
# bound only has to lie above the lower end. A 95% interval misses one time in twenty, so an
# occasional `False` is to be expected.

# %%
hard_ends = settings[["id", "hard", "fails"]].set_axis(["id", "knob", "detector"], axis=1)
checks = hard_ends.merge(summary).merge(predictions.rename(columns={"auroc": "theory"}))
above, below = checks.theory >= checks.low, checks.theory <= checks.high
checks["agrees"] = above & (below | (checks.id == "few"))
checks[["id", "detector", "theory", "auroc", "low", "high", "agrees"]]

# %% [markdown]
# A gap can come from the fit or from the test points. To tell which, give the ideal score the same
# test points. If it lands beside the measurement, the luck of the sample is to blame.

# %%
sampled = {}
for name, ideal in IDEAL.items():
    known, _, unknown = test_set(hardest[name])
    sampled[name] = metrics.auroc(ideal(hardest[name], known), ideal(hardest[name], unknown))
checks["ideal_on_test_points"] = checks.id.map(sampled)
run.table("checks", checks, keys=["id"], intervals={"auroc": ("low", "high")})
checks[["id", "theory", "ideal_on_test_points", "auroc"]].dropna()

# %% [markdown]
# A ranking *flips* if the named detector beats its rival at the easy end and loses at the hard
# end. To beat it, the paired interval must exclude zero.

# %%
duels = pd.concat(
    board.compare([(row.fails, row.rival)], ["id", "knob"], f"id == '{row.id}'")
    for row in settings.itertuples()
)
outcomes = run.table("duels", duels).groupby("id", as_index=False).outcome.agg(" ".join)
findings.turning_points(duels).merge(outcomes)

# %% [markdown]
# Read each row's outcomes from the easy end to the hard end: wins should turn into losses. The two
# numbers say where on the knob they do.
#
# ## Moving the OOD cloud
#
# So far we chose where the OOD points lie. Now we fit three classes once, and try a small OOD cloud
# everywhere. At each place we need every detector's scores, with a row for each seed.

# %%
home = mixtures.cloud(0, 0)


def cloud_scores(x, y):
    toy = mixtures.cloud(x, y)
    known, _, unknown = test_set(toy)
    found = [scores(toy, fit_toy(home, seed, 0), np.r_[known, unknown]) for seed in seeds]
    return {name: np.stack([one[name] for one in found]) for name in found[0]}

# %% [markdown]
# We keep the AUROC with its interval, and the share of the cloud that is *caught* by the threshold
# that accepts 95% of the ID points.

# %%
def cloud_result(by_seed):
    known, unknown = np.split(by_seed, 2, axis=1)
    aurocs, influences = zip(*map(metrics.auroc_influence, known, unknown), strict=True)
    low, high = auroc_bounds(np.mean(aurocs), np.mean(influences, axis=0), aurocs)
    caught = np.mean(unknown > np.quantile(known, 0.95, axis=1, keepdims=True))
    return {"auroc": np.mean(aurocs), "low": low, "high": high, "caught": caught}

# %%
rows = []
for x, y in product(np.linspace(-5, 5, cloud_steps), repeat=2):
    for name, by_seed in cloud_scores(x, y).items():
        rows.append({"x": x, "y": y, "detector": name} | cloud_result(by_seed))
moved = pd.DataFrame(rows).round(4)
drawn["cloud"] = run.table("cloud", moved, ["x", "y", "detector"], {"auroc": ("low", "high")})
drawn["cloud_points"] = run.table("cloud_points", dots(home, fit_toy(home, seeds[0], 0)))

# %% mystnb={"image": {"alt": "Two maps of the plane, coloured by the AUROC of MSP and of Mahalanobis with the OOD cloud at each place."}}
figures.cloud_maps(drawn)

# %% [markdown]
# Red is worse than guessing, and the two maps are red in different places. Raise `cloud_steps` for
# a finer map, or move the cloud by hand in the book's explorer.
#
# ## Do real pairs look like this?
#
# We need measurements that work in any number of dimensions. The head's weights split the feature
# space into the directions that it reads and those that it ignores.

# %%
def read_and_ignored(train):
    weight, _ = train.head()
    count = min(len(weight) - 1, weight.shape[1])  # softmax sees only differences of logits
    directions = torch.linalg.svd(weight - weight.mean(0)).Vh.T
    return directions[:, :count], directions[:, count:]

# %% [markdown]
# `inward` is high for a point near the centre of the training data, in the directions read. `aside`
# is high for a point far from its predicted class, in the directions ignored. `chance` gives every
# point the same score.

# %%
def probes(train, test):
    read, ignored = read_and_ignored(train)
    features = train.features.double()
    centre, means = features.mean(0), class_means(features, train.labels)
    return {
        "inward": -((test.features - centre) @ read).norm(dim=1),
        "aside": ((test.features - means[test.logits.argmax(1)]) @ ignored).norm(dim=1),
        "chance": torch.zeros(len(test)),
    }

# %% [markdown]
# The AUROC of each probe says how far the OOD points lie in that way.

# %%
def measure(board, train, known, unknown, ids, **labels):
    on_id, on_ood = probes(train, known), probes(train, unknown)
    for name in on_id:
        board.add(on_id[name], on_ood[name], ids, detector=name, **labels)

# %% [markdown]
# First the three toys that are about geometry, each at its hard end.

# %%
shapes = Scoreboard()
for name, seed in product(["far", "between", "ignored"], seeds):
    train, (known, _, unknown) = fit_toy(hardest[name], seed, 0), test_set(hardest[name])
    known, unknown, ids = forward(train, known), forward(train, unknown), range(2 * test_points)
    measure(shapes, train, known, unknown, ids, kind="toy", id=name, ood=name, seed=seed)

# %% [markdown]
# Now the image classifiers. A *trial* is one of them with its data. We train each on all the
# training images, and on a small share of them.

# %%
fulls = list(setup.trials(pairs, seeds))
lows = list(setup.trials(pairs, seeds, low_data_share, low_data_epochs_factor))
rows = []
for size, group in {"full": fulls, "low": lows}.items():
    for trial in group:
        run.used(trial)
        fitted = float((trial.train.logits.argmax(1) == trial.train.labels).double().mean())
        rows.append((trial.id, size, trial.seed, fitted, trial.accuracy))
models = pd.DataFrame(rows, columns=["id", "data", "seed", "train_accuracy", "accuracy"])
run.table("models", models).groupby(["id", "data"])[["train_accuracy", "accuracy"]].mean()

# %% [markdown]
# A real pair's geometry is measured on held-out ID images and the OOD set's *tuning* part. The
# detectors are scored on the test images, so the geometry makes a prediction that can be wrong.

# %% mystnb={"image": {"alt": "Toys and real pairs, placed by how far inward and how far aside their OOD data lie."}}
for trial in fulls:
    for ood, data in trial.ood_data.items():
        known, unknown = trial.calibration, trial.activations(data.tuning[:tuning_images])
        labels = {"kind": "real", "id": trial.id, "ood": ood, "seed": trial.seed}
        measure(shapes, trial.train, known, unknown, np.r_[known.ids, unknown.ids], **labels)
geometry = shapes.summary(["kind", "id", "ood"], "detector != 'chance'")
figures.geometry_map(run.table("geometry", geometry))

# %% [markdown]
# A pair left of the vertical line is like the far toy. To its right, a pair under the dashed
# diagonal is like the between toy, and one above it is like the ignored toy.
#
# For the last toy we fit Mahalanobis and POD four ways. Less data harms both the network and the
# covariance, so to tell these apart we also keep the full-data network and starve only the detector.

# %%
def fits(full, low):
    """For each way, the trial to score and the training images to fit on."""
    labels = full.train.labels.numpy()
    in_turn = pd.Series(labels).groupby(labels).cumcount().to_numpy().argsort(kind="stable")
    half_rank = len(set(labels)) + full.train.features.shape[1] // 2  # as with 3 points in the toy
    return {
        "all images": (full, full.train),
        "few images": (full, full.train[torch.isin(full.train.ids, low.train.ids)]),
        "few images, low-data network": (low, low.train),
        "singular covariance": (full, full.train[in_turn[:half_rank]]),
    }

# %% [markdown]
# We also count the images that each fit has for each feature, once the class means are paid for.

# %%
real, rows = Scoreboard(), []
for full, low in zip(fulls, lows, strict=True):
    real.evaluate(full, "msp", fit="all images")
    for fit, (trial, train) in fits(full, low).items():
        for name in ("mahalanobis", "pod"):
            real.record(trial, name, create(name).fit(train).score, fit=fit)
        spare = (len(train) - len(train.labels.unique())) / train.features.shape[1]
        rows.append({"id": full.id, "fit": fit, "images": len(train), "per_feature": spare})
run.table("fit_sizes", pd.DataFrame(rows).drop_duplicates())

# %% [markdown]
# Below one image a feature, the covariance is singular. What does each fit cost?

# %% mystnb={"image": {"alt": "Mean AUROC of Mahalanobis and POD on the real pairs, under four ways of fitting them."}}
run.table("real", real.summary(["id", "ood", "fit"]))
run.table("fit_costs", real.compare(by=["detector"], where="detector != 'msp'", label="fit"))
matches = [("mahalanobis", "msp"), ("mahalanobis", "pod")]
run.table("real_duels", real.compare(matches, ["id", "ood", "fit"]))
starved = run.table("starved", real.summary(["fit"], "detector != 'msp'"))
plots.intervals(starved, "fit", "detector").set_xlabel("Mean AUROC over the pairs (%)");

# %% [markdown]
# The step from the first row to the second is the cost of fitting the detector on few images. The
# step from the second to the third is the effect of the weaker network, which need not be a loss.
#
# A pair *fits* a toy if it shows both the toy's cause and its effect, each by the rule for "beats".

# %%
def beats(scoreboard, a, b, where, label="detector"):
    """Return the set of pairs on which a beats b."""
    won = scoreboard.compare([(a, b)], where=where, label=label).query("outcome == 'win'")
    return set(zip(won.id, won.ood, strict=True))

# %%
REAL, ALL, FEW = "kind == 'real'", "fit == 'all images'", "fit == 'few images'"
causes = {
    "far": beats(shapes, "chance", "inward", REAL),
    "between": beats(shapes, "inward", "chance", REAL) & beats(shapes, "inward", "aside", REAL),
    "ignored": beats(shapes, "aside", "chance", REAL) & beats(shapes, "aside", "inward", REAL),
    "few": beats(real, "all images", "few images", "detector == 'mahalanobis'", label="fit"),
}
effects = {row.id: beats(real, row.rival, row.fails, ALL) for row in settings.itertuples()}
effects["few"] = beats(real, "mahalanobis", "pod", ALL) & beats(real, "pod", "mahalanobis", FEW)

# %% [markdown]
# Check every real pair against every toy.

# %%
real_pairs = [(known, ood) for known, oods in pairs.items() for ood in oods]
rows = []
for name, pair in product(knobs, real_pairs):
    cause, effect = pair in causes[name], pair in effects[name]
    rows.append((name, *pair, cause, effect, cause and effect))
ties = pd.DataFrame(rows, columns=["toy", "id", "ood", "cause", "effect", "fits"])
findings.fit_counts(run.table("ties", ties))

# %% [markdown]
# The table counts pairs. A toy with a zero in the last column fits none of them.
#
# ## Verdicts
#
# The paper's claim is reproduced if each of its three detectors is beaten at the hard end of some
# toy. We find each detector's largest loss, and report the smallest of the three. A loss says
# nothing about a detector where nobody could do well, so that is the claim's *condition*.

# %%
TRIO = {"msp": "MSP", "odin_no_noise": "ODIN", "mahalanobis": "Mahalanobis"}
games = board.compare(by=["id", "knob"], where=f"detector in {list(TRIO)}")
games = games.merge(hard_ends[["id", "knob"]])
games["won"] = games.outcome == "win"
worst_of_each = games.sort_values(["won", "difference"]).groupby("b").tail(1)
defeat = worst_of_each.iloc[0].copy()
one_wins_all = games.groupby("a").won.all().any()
defeat["outcome"] = "win" if defeat.won else "loss" if one_wins_all else "tie"

# %%
ceilings = summary.query("detector == 'bayes'").merge(hard_ends[["id", "knob"]])
run.claim(
    "On toy data, each of MSP, ODIN and Mahalanobis loses somewhere.",
    "Tajwar et al.: on toy data, the winner depends on the structure of the ID and OOD sets.",
    f"AUROC of {TRIO[defeat.a]} less {TRIO[defeat.b]} on the toy '{defeat.id}'; "
    "the smallest of the three detectors' largest losses",
    defeat,
    "The toys are our own, and were built to do this. They show what can happen, not how often.",
    source="tajwar2021",
    conditions={"the best possible AUROC is above 90 on every toy": (ceilings.low > 0.9).all()},
)

# %% [markdown]
# The rest are our own predictions, that the toys carry over to images. We take the real pairs that
# show a toy's cause, and ask whether its rival wins on their test images. With no such pair, we
# cannot tell.

# %%
def lead_on(chosen, a, b):
    if not chosen:
        return "No pair of this run shows the toy's cause."
    among = " or ".join(f"(id == {known!r} and ood == {ood!r})" for known, ood in chosen)
    return real.compare([(a, b)], by=[], where=f"{ALL} and ({among})").iloc[0]

# %%
PLACES = {"between": "between the classes", "ignored": "in directions that the head ignores"}
for row in settings[settings.id.isin(PLACES)].itertuples():
    rival, fails = plots.title(row.rival), plots.title(row.fails)
    run.claim(
        f"As in the toy, {rival} beats {fails} where real OOD images lie {PLACES[row.id]}.",
        "",
        f"Mean AUROC of {rival} less {fails}, on the pairs that do ({len(causes[row.id])})",
        lead_on(causes[row.id], row.rival, row.fails),
        f"Our network is the {network} one. A ResNet-34 may place the pairs elsewhere.",
        source="ours",
    )

# %% [markdown]
# The last toy says two things: little data hurts Mahalanobis, and its own fit is to blame. We test
# the second only if the first holds. Then the step from all images to few should cost more than the
# further step to the low-data network. A *contrast* is a weighted sum of mean AUROCs.

# %%
on_all, on_few, on_low = (
    f"detector == 'mahalanobis' and fit == '{fit}'"
    for fit in ["all images", "few images", "few images, low-data network"]
)
figure = "Mean AUROC that it loses with the low-data network and images"
found = real.contrast({on_all: 1, on_low: -1})
if found["outcome"] == "win":
    figure = "AUROC lost by fitting it on few images, less that lost by also training on them"
    found = real.contrast({on_all: 1, on_few: -2, on_low: 1})

# %% [markdown]
# A network that has not finished learning differs from the full one in more than its data, so the
# low-data networks must fit their training images.

# %%
learnt = (models.query("data == 'low'").train_accuracy >= 0.9).all()
run.claim(
    "As in the toy, little data hurts Mahalanobis on real images, mainly through its own fit.",
    "",
    figure,
    found,
    f"Our network is the {network} one. Wider features need more images for a covariance.",
    source="ours",
    conditions={"each low-data network gets 90% of its training images right": learnt},
)

# %%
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

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/toys.md). The claim to criticise is
# made up.

# %% [markdown]
# ### 1. Predict: keep turning
#
# In the third toy, the OOD copies move towards the decision boundary at 0 degrees, and along it
# at 90. Set `angles = [0.0, 45.0, 90.0, 135.0, 180.0]`, so that in the end they move straight
# away from it. Sketch the AUROC of MSP, of Mahalanobis and of the Bayes-optimal detector against
# the angle. Which other toy does the new hard end resemble? Then run the lab again.

# %% [markdown]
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
from oodlib.studies.toys import reference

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
    agrees(bayes_score, reference.bayes_score, reference.draw, "Every class counts, however many.")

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
