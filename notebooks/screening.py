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
# is AdaDetect, by Marandon, Lei, Mary and Roquain.
#
# ## Parameters

# %% tags=["parameters"]
# Each ID set, with its OOD sets. A path with a slash names a folder of your own images.
pairs = {"digits": ["letters", "photos"]}
designed_on = []  # ID sets to report apart; the real design used cifar10 and mnist
seeds = [0, 1, 2]  # one classifier is trained for each ID set and seed
network = "tiny"  # tiny, small, resnet18 or resnet34
model = None  # or a trained network of yours, in its place: see "The model parameter" in the manual
image_size = 16
epochs = 6  # one number, or one for each ID set
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to draw from, of each set; None for all
retrain = False  # True trains again even where a stored checkpoint matches
published_networks = {}  # each with its ID set in pairs, as in {"densenet_cifar10": "cifar10"}
detectors = ["msp", "energy", "knn", "mahalanobis_pp"]  # the ID-only rivals, beside fusion
false_discovery_rate = 0.1
null_images = 100  # held-out ID images to learn from; 60 or more
calibration_images = 150  # held-out ID images to mix into the pool
pool_inliers = [100, 40]  # ID images in a pool: the usual number, then others
pool_outliers = [30, 10]  # OOD images in a pool: the usual number, a small one, then others
draws = 2  # pools for each pair and seed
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
from itertools import product

import numpy as np
import pandas as pd
import torch
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from oodlib import Activations, drift, metrics, plots, screen, training
from oodlib.data.corruptions import STRENGTHS, corrupt
from oodlib.data.pools import mix
from oodlib.detectors import create, label
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.screening import discoveries, drift_of_scores, learn
from oodlib.statistics import judge_mean, outcome, share
from oodlib.studies.discrepancy.frozen_blocks import freeze
from oodlib.studies.discrepancy.mcd import MaximumDiscrepancy, TwoHeads
from oodlib.studies.screening import cost, figures
from oodlib.studies.screening.supply import Draw, Supply, take

seeds = seeds[:1] if model else seeds  # your network has no training seed to vary
run = Run("screening", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain, model)
FIXED = list(dict.fromkeys(["fusion", *map(label, detectors)]))
plots.use_theme()
if min(draws, clean_pools, shifted_pools, len(pool_outliers), *pool_outliers, *pool_inliers) < 2:
    raise ValueError("Each count of pools or images must be 2 or more. pool_outliers needs two.")
INLIERS, (USUAL, FEW, *_) = pool_inliers[0], pool_outliers

# %% [markdown]
# ## The images
#
# A *supply* holds one network's activations. Some of its held-out ID images are set aside as the
# *null* part: a sample that is known to hold no outlier. A published network has no training seed,
# so there a seed only draws other pools.

# %%
def supply_of(trial, name):
    run.used(trial)
    return Supply.of(trial, name, null_images, FIXED, trial.ood)


cases = [(supply_of(trial, setup.name), trial.seed) for trial in setup.trials(pairs, seeds)]
for name, known in published_networks.items():
    if known in pairs and not model:
        supply = supply_of(*replace(setup, model=name).trials({known: pairs[known]}, seeds), name)
        cases += [(supply, seed) for seed in seeds]

# %% [markdown]
# A *draw* takes more held-out ID images as the *calibration* part, and makes a pool of others and of
# some OOD images. Together, the calibration part and the pool are the *mixture*.

# %%
def draw(supply, ood, outliers, inliers, *seed):
    random = np.random.default_rng([outliers, inliers, *seed, *f"{supply.network} {ood}".encode()])
    known = take(supply.known, calibration_images + inliers, "more held-out ID images", random)
    unknown = take(supply.others[ood], outliers, f"images of {ood}", random)
    return Draw(known[:calibration_images], known[calibration_images:], unknown)

# %% [markdown]
# ## One pool
#
# A *method* scores the mixture's rows. A fixed detector looks at each alone. Screening starts from
# fusion's scores, and learns what tells the mixture from the null part. It is never told which rows
# calibrate, so it treats them exactly as it treats the pool's ID images.

# %%
def fixed(name, supply, mixture):
    return supply.scores[name][mixture]


def screening(supply, mixture):
    start, null = supply.scores["fusion"], supply.null
    return learn(supply.rows[null], supply.rows[mixture], start[null], start[mixture])

# %% [markdown]
# So the calibration scores give each pool image a valid p-value, whatever was learnt.
# `discoveries` then flags by Benjamini and Hochberg's rule.

# %%
def judge(drawn, scores):
    calibration, inliers, outliers = drawn.split(scores)
    return discoveries(calibration, np.r_[inliers, outliers], false_discovery_rate)

# %% [markdown]
# The side experiments use one network: the first that screening was not designed on.

# %% mystnb={"image": {"alt": "Histograms of one pool's scores, under fusion and after screening."}}
focus = next((one for one, _ in cases if one.trial.id not in designed_on), cases[0][0])
tables = []
for ood in focus.others:
    drawn = draw(focus, ood, USUAL, INLIERS, seeds[0], 0)
    for name, method in {"fusion": partial(fixed, "fusion"), "screening": screening}.items():
        found = pd.DataFrame(judge(drawn, method(focus, drawn.mixture))._asdict()).round(3)
        tables.append(found.assign(is_ood=found.index >= INLIERS, ood=ood, detector=name))
example = run.table("example", pd.concat(tables).drop(columns="p_value").assign(id=focus.trial.id))
figures.before_and_after(example[example.ood == example.ood.iloc[0]])

# %% [markdown]
# See how far the orange images move to the right. In your own code, `screen` does all of this in one
# call, and `drift` asks whether the pool as a whole is like the known images.

# %%
held = focus.rows[np.r_[focus.null, drawn.calibration]]
pool = focus.rows[np.r_[drawn.inliers, drawn.outliers]]
found = screen(focus.trial.train, held, pool, false_discovery_rate)
int(found.flagged.sum()), drift(focus.trial.train, held, pool)

# %% [markdown]
# ## Many pools
#
# The hardest rival is the ID-only detector that does best on each pair. Nobody could name it
# beforehand: we choose it in hindsight, on the very pools that judge it.

# %%
def pools(outliers, chosen=cases, inliers=INLIERS, count=draws):
    """Yield a supply, the labels of a pool, and its draw."""
    for (supply, seed), number in product(chosen, range(count)):
        designed = supply.trial.id in designed_on and supply.network == setup.name
        about = {"designed": designed, "network": supply.network, "id": supply.trial.id}
        for ood in supply.others:
            labels = about | {"ood": ood, "inliers": inliers, "outliers": outliers}
            drawn = draw(supply, ood, outliers, inliers, seed, number)
            yield supply, labels | {"seed": seed, "draw": number}, drawn

# %%
PAIR, rows = ["network", "id", "ood"], []
for supply, labels, drawn in pools(USUAL):
    for name, scores in supply.scores.items():
        auroc = metrics.auroc(scores[drawn.inliers], scores[drawn.outliers])
        rows.append(labels | {"detector": name, "auroc": auroc})
means = pd.DataFrame(rows).groupby([*PAIR, "detector"], sort=False, as_index=False).auroc.mean()
leaders = run.table("leaders", means.loc[means.groupby(PAIR, sort=False).auroc.idxmax()], PAIR)
leader = leaders.set_index(PAIR).detector

# %% [markdown]
# Each method's scores go on a scoreboard. Beside them we note the share of the OOD images that is
# `caught`, and the share of the flags that is `false`.

# %%
def enter(board, supply, labels, drawn, name, scores):
    flagged, (_, inliers, outliers) = judge(drawn, scores).flagged, drawn.split(scores)
    ids = supply.rows.ids[np.r_[drawn.inliers, drawn.outliers]]
    sees = {"fusion": "id", "best_in_hindsight": "target"}.get(name, "pool")
    board.add(inliers, outliers, ids, detector=name, sees=sees, **labels)
    false, true = np.split(flagged, [len(inliers)])
    counts = {"caught": true.mean(), "false": false.sum() / max(1, flagged.sum())}
    return labels | {"detector": name} | counts

# %%
def contest(board, chosen, **more):
    """Play the three usual methods, and any more, on these pools."""
    rows = []
    for supply, labels, drawn in chosen:
        best = partial(fixed, leader[supply.network, labels["id"], labels["ood"]])
        methods = {"fusion": partial(fixed, "fusion"), "best_in_hindsight": best}
        for name, method in (methods | more | {"screening": screening}).items():
            rows.append(enter(board, supply, labels, drawn, name, method(supply, drawn.mixture)))
    return pd.DataFrame(rows)

# %%
board = Scoreboard()
flags = contest(board, [*pools(USUAL), *pools(FEW)])
KEYS = ["designed", *PAIR, "outliers", "detector"]
by_draw = board.metrics().merge(flags).drop(columns=["inliers", "draw", "auroc_low", "auroc_high"])
by_seed = by_draw.groupby([*KEYS, "seed", "sees"], sort=False, as_index=False).mean()
run.table("metrics", by_seed.round(4), [*KEYS, "seed"]);

# %% mystnb={"image": {"alt": "AUROC and the share of OOD images caught on each pair, by fusion, the best detector in hindsight and screening."}}
summary = board.summary(KEYS[:-1]).join(flags.groupby(KEYS)[["caught", "false"]].mean(), on=KEYS)
run.table("summary", summary.round(4), KEYS, {"auroc": ("low", "high")})
usual = summary[summary.outliers == USUAL]
figures.by_pair(usual, usual.network)

# %% [markdown]
# Look for pairs on which the green mark is left of the black one: there, learning has done harm.
# We keep those differences, and the means over the *held-out* pairs, on which nothing was tuned.

# %%
MATCHES = [("screening", "fusion"), ("screening", "best_in_hindsight")]
gains = run.table("gains", board.compare(MATCHES, KEYS[:-1]))
mean_gains = run.table("mean_gains", board.compare(MATCHES, ["designed", "outliers"]))
run.table("network_gains", board.compare(MATCHES, ["designed", "network", "id", "outliers"]))
mean_gains[["designed", "outliers", "b", "difference", "low", "high"]]

# %% [markdown]
# A mean of `caught` or `false` gets an interval over the pools and the seeds.

# %%
def averaged(table, by, column):
    rows = []
    for labels, part in table.groupby(by, sort=False):
        found = judge_mean([group[column] for _, group in part.groupby("seed")])
        ends = {end: np.clip(found[end], 0, 1) for end in ("low", "high")}
        rows.append(dict(zip(by, labels, strict=True)) | {column: found["difference"]} | ends)
    return pd.DataFrame(rows).assign(pools=table.groupby(by, sort=False).size().to_numpy())


def keep(name, table, by, column):
    return run.table(name, averaged(table, by, column), by, {column: ("low", "high")})

# %%
caught = keep("caught", flags, ["designed", "outliers", "detector"], "caught")
false = keep("false", flags, ["outliers", "detector"], "false")
false

# %% [markdown]
# `false` estimates the false discovery rate. It should not pass `false_discovery_rate`.
#
# ## Plain AdaDetect
#
# AdaDetect may use any classifier of the mixture against the null part. Its authors' example is a
# random forest. The rows go in by their images' digests, so their order gives nothing away.

# %%
def adadetect(classifier, supply, mixture):
    rows = np.r_[supply.null, mixture]
    rows = rows[supply.rows.ids[rows].argsort()]
    classifier.fit(supply.matrix(rows), np.isin(rows, mixture))
    return classifier.predict_proba(supply.matrix(mixture))[:, 1]


logistic = partial(adadetect, make_pipeline(StandardScaler(), LogisticRegression(C=0.01, tol=1e-3)))
forest = partial(adadetect, RandomForestClassifier(max_depth=10, random_state=0))

# %% [markdown]
# We also ask what screening can do with the features alone. It then starts from the distance to the
# nearest training image, and has no blocks to read.

# %%
def features_alone(supply, mixture):
    null, mixed = (Activations(features=supply.rows.features[r]) for r in (supply.null, mixture))
    nearest = create("nearest_neighbour").fit(Activations(features=supply.trial.train.features))
    return learn(null, mixed, nearest.score(null), nearest.score(mixed))

# %% [markdown]
# A forest is slow, so these rivals meet only the first pool of each pair.

# %%
rivals = Scoreboard()
firsts = list(pools(USUAL, [case for case in cases if case[1] == seeds[0]], count=1))
more = {"adadetect_logistic": logistic, "adadetect_forest": forest}
rival_flags = contest(rivals, firsts, **more, screening_features=features_alone)

# %% [markdown]
# ## MCD on the same pool
#
# MCD also learns from unlabelled images, but by fine-tuning the network. We hand it the whole
# mixture, so that its scores give valid p-values too.

# %%
def mcd(ood, supply, mixture):
    trial, ids = supply.trial, supply.rows.ids[mixture]
    data = replace(trial.data, train=trial.data.train[:fine_tuning_images])
    trial = freeze(replace(trial, data=data, ood_data={ood: trial.ood_data[ood]}), frozen_blocks)
    sets = trial.data.calibration, trial.data.test, trial.ood_data[ood].test
    pool = mix([images[torch.isin(images.ids, ids)] for images in sets], scored=sets, leak=True)
    start, loss = TwoHeads(trial.model, trial.seed), MaximumDiscrepancy(pool)
    [tuned] = training.train_all([training.Job(start, trial.data.train, PLAN, loss, trial.seed)])
    scores = tuned.discrepancy(replace(trial, model=tuned).activations(pool).features)
    return scores[torch.searchsorted(pool.ids, ids)].numpy()

# %% [markdown]
# It trains, so it is skipped if you bring a `model`.

# %%
AS_PUBLISHED = {"schedule": "cosine", "weight_decay": 1e-4, "shift": 0, "flip": False}
PLAN, rows = training.Recipe(**AS_PUBLISHED | fine_tuning), []
for supply, labels, drawn in firsts:
    if supply is focus and labels["ood"] in mcd_oods and not supply.trial.about:
        scores = mcd(labels["ood"], supply, drawn.mixture)
        rows.append(enter(rivals, supply, labels, drawn, "mcd", scores))
rival_flags = pd.concat([rival_flags, pd.DataFrame(rows)])

# %%
FIRST = ["designed", *PAIR, "detector"]
table = rivals.summary(FIRST[:-1]).merge(rival_flags[[*FIRST, "caught", "false"]])
table = run.table("rivals", table.round(4), FIRST, {"auroc": ("low", "high")})
table.pivot_table("auroc", "detector", PAIR, sort=False)

# %% [markdown]
# ## How many OOD images does it take?
#
# We vary the number of OOD images, and with the number of ID images also their share.

# %% mystnb={"image": {"alt": "The share of OOD images caught against their number, for each method and size of pool."}}
sizes = product(pool_inliers, sorted(pool_outliers))
varied = [one for inliers, n in sizes for one in pools(n, [(focus, seeds[0])], inliers)]
swept = contest(Scoreboard(), varied, adadetect_logistic=logistic)
figures.power(keep("power", swept, ["inliers", "outliers", "detector"], "caught"))

# %% [markdown]
# Nothing can be flagged until enough images stand out together, so few OOD images among many ID
# ones are out of reach of any method.
#
# ## When there is nothing to find
#
# In a pool with no OOD image every flag is false, so the false discovery rate is the chance of any
# flag at all. We also *shift* the pool's ID images, by the mildest corruptions or by taking only half
# of the classes. They are then no longer drawn as the calibration images are.

# %%
trial = focus.trial
unseen = trial.data.test[~torch.isin(trial.data.test.ids, focus.rows.ids[focus.null])]
copies = {kind: trial.activations(corrupt(unseen, kind, 1)) for kind in STRENGTHS}
shifts = Supply.of(trial, focus.network, null_images, ["fusion"], copies)
lower = shifts.rows.labels[shifts.known].numpy() < len(trial.data.test.classes) / 2
sources = {"none": shifts.known, **shifts.others, "half of the classes": shifts.known[lower]}

# %% [markdown]
# A pool never holds a calibration image, or a corrupted copy of one.

# %%
def without_outliers(source, number):
    random, ids = np.random.default_rng(number), shifts.rows.ids.numpy()
    calibration = take(shifts.known, calibration_images, "more held-out ID images", random)
    left = source[~np.isin(ids[source], ids[calibration])]
    return Draw(calibration, random.permutation(left)[:INLIERS], left[:0])

# %%
rows = []
for shift, source in sources.items():
    for number in range(clean_pools if shift == "none" else shifted_pools):
        drawn = without_outliers(source, number)
        for name, method in {"fusion": partial(fixed, "fusion"), "screening": screening}.items():
            scores = method(shifts, drawn.mixture)
            flagged, p = judge(drawn, scores).flagged, drift_of_scores(*drawn.split(scores)[:2])
            rows.append((shift, name, flagged.any(), flagged.mean(), p <= 0.05))
alarms = pd.DataFrame(rows, columns=["shift", "detector", "any", "flagged", "drift"])

# %%
rows = []
for (shift, name), part in alarms.groupby(["shift", "detector"], sort=False):
    row = {"shift": shift, "detector": name} | share([part["any"]])
    rows.append(row | dict(part[["flagged", "drift"]].mean()))
table = pd.DataFrame(rows).drop(columns=["seed_min", "seed_max"])
clean = run.table("clean", table, ["shift", "detector"], {"share": ("low", "high")})
clean

# %% [markdown]
# `share` counts the pools with any flag, `flagged` the images, and `drift` the pools whose drift
# p-value is at most 0.05. The promise covers only the rows with no shift.
#
# ## Cost
#
# We time `screen` on random activations as wide as a ResNet-18's, beside that network's forward pass.

# %%
run.table("cost", cost.measure(timed_pools), ["pool"])

# %% [markdown]
# ## Verdicts
#
# We set the targets before designing anything, and judge them on the held-out pairs.

# %%
HELD = "designed == designed" if summary.designed.all() else "not designed"
CAVEAT = (
    "The held-out pairs share data sets with the design pairs, and this is the second design that "
    "they have judged. A pool's OOD images are one set's."
)
run.claim(
    "Screening beats the best ID-only detector of each pair, chosen in hindsight.",
    "",
    f"Its lead in mean AUROC, with {USUAL} OOD images among {INLIERS} ID ones",
    mean_gains.query(f"{HELD} and outliers == {USUAL} and b == 'best_in_hindsight'").iloc[0],
    CAVEAT,
    source="ours",
)

# %% [markdown]
# A worst case has no interval of its own. This verdict goes by the means of the pairs.

# %%
worst = gains.query(f"{HELD} and b == 'fusion'").difference.min()
run.claim(
    "On no pair does screening fall more than 2 points behind fusion.",
    "",
    f"Its least gain over fusion on any pair, with {USUAL} OOD images or with {FEW}",
    {"difference": worst, "low": None, "high": None, "outcome": outcome([worst + 0.02])},
    CAVEAT + " Each pair's figure is a mean over pools, and a single pool can lose more.",
    source="ours",
)

# %%
def against(row, column, bound, sign):
    found = {"difference": row[column], "low": row.low, "high": row.high}
    return found | {"outcome": outcome([sign * (row.low - bound), sign * (row.high - bound)])}


row = caught.query(f"{HELD} and outliers == {USUAL} and detector == 'screening'").iloc[0]
run.claim(
    "Screening catches 65% of the OOD images.",
    "",
    f"The share caught at a false discovery rate of {false_discovery_rate:.0%}",
    against(row, "caught", 0.65, +1),
    CAVEAT,
    source="ours",
)

# %% [markdown]
# The bound itself is AdaDetect's theorem. A method that flags nothing would keep it for free.

# %%
row = false.query(f"outliers == {USUAL} and detector == 'screening'").iloc[0]
busy = flags.query(f"outliers == {USUAL} and detector == 'screening'").caught.gt(0).mean() > 0.5
run.claim(
    "A score that is learnt from the pool keeps the false discovery rate within its bound.",
    "A theorem of Marandon et al., for any learner.",
    f"The mean share of false flags in {row.pools} pools, against {100 * false_discovery_rate:g}",
    against(row, "false", false_discovery_rate, -1),
    "The learner is ours. The pools are drawn from the same few thousand images.",
    source="marandon2024",
    conditions={"most pools have flags": busy, "there are 100 pools or more": row.pools >= 100},
)

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - An unlabelled pool shows what its OOD images have in common, if they have anything.
# - Hide known images in the pool, and they give valid p-values whatever is learnt.
# - Score each image with a learner that has not seen it, or noise will look like a crowd.
# - The bound needs the pool's ID images to be drawn as the known ones are.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/screening.md). The claim to criticise
# is made up.

# %% [markdown]
# ### 1. Predict: few calibration images
#
# Set `calibration_images = 30`. The usual pool has 130 images, of which 30 are OOD. What is the
# smallest possible p-value? How many images must reach it before any is flagged? Write down what will
# happen to the AUROC and to `caught`, then run the lab again.

# %% [markdown]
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
from oodlib.studies.screening import reference

with check():
    found = benjamini_hochberg(np.array([0.9, 0.01, 0.5, 0.04]), 0.1)
    assert list(found) == [False, True, False, True], "Answer in the order that you were given."
    found = benjamini_hochberg(np.array([0.07, 0.07, 0.07, 0.9]), 0.1)
    assert list(found) == [True, True, True, False], "Take the largest k, not the first to fail."
    agrees(benjamini_hochberg, reference.benjamini_hochberg, reference.draw)

# %% [markdown]
# ### 3. Criticise: ninety percent sure
#
# > We screened one night's camera images at a false discovery rate of 10%, against known images that
# > were taken by day. It flagged 400. So at least 360 of them show animals that the classifier has
# > never seen.
#
# Give two reasons why that does not follow. Which one would remain if the known images had been
# taken by night too?

# %% [markdown]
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
