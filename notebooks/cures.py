# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: do the cures work?
#
# Li et al. argue that a classifier answers the wrong question for out-of-distribution (OOD)
# detection, and that the usual cures do not change that. This lab trains and measures each cure:
# outlier exposure, an extra class, epistemic uncertainty and generative models. Then it tries what
# they propose instead, which is to estimate P(OOD | x) directly.
#
# ## Parameters

# %% tags=["parameters"]
id_set = "digits"  # a path with a slash names a folder of your own images
ood_sets = ["letters", "photos"]
seeds = [0, 1, 2]  # one classifier for each; together they are the ensemble
network = "tiny"  # tiny, small, resnet18 or resnet34
image_size = 16
epochs = 6
recipe = {"batch_size": 32, "learning_rate": 0.05, "shift": 1}
test_images = 300  # the most to score from each set; None for all
retrain = False  # True trains the classifiers again even where a stored checkpoint matches
fine_tuning = {"epochs": 1, "learning_rate": 0.02, "schedule": "cosine"}  # changes to the recipe
outlier_set = "symbols"  # its train split is the auxiliary outliers
severities = [3]  # of the corruptions, from 1 to 5
extra_set = "letters"  # it has the two extra classes, each given with the classes that resemble it
extra_classes = {"E": ["F", "H"], "K": ["R", "X"]}
laplace_images = [30, 1000]
ensemble_shares = [0.1, 1.0]  # of the training images
ensemble_epochs_factors = [2, 1]  # for each share, how many times as many epochs
generative_size = 8  # the flow and the diffusion model see this many pixels a side
flow_steps = [0, 30]
diffusion_steps = 30
output_dir = None  # by default runs/notebook/cures

# %%
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import torch
from scipy.special import expit
from scipy.stats import norm

from oodlib import Activations, plots, training
from oodlib.data import OODData, load, load_ood
from oodlib.data.corruptions import STRENGTHS, corrupt
from oodlib.data.outliers import auxiliary
from oodlib.detectors.gaussians import class_means, second_moment, squared_distances
from oodlib.experiment.discriminators import discriminator
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.experiment.trials import Setup
from oodlib.plots.trends import transfer, trends
from oodlib.statistics import judge_mean
from oodlib.studies import published
from oodlib.studies.cures import figures, generative
from oodlib.studies.cures.epistemic import LastLayerLaplace, disagreement, total_uncertainty
from oodlib.studies.cures.extra_class import ExtraClass, extra_class_odds, with_extra_class

run = Run("cures", globals())
setup = Setup(network, image_size, epochs, recipe, test_images, retrain)
plots.use_theme()
if len(extra_classes) != 2:
    raise ValueError(f"extra_classes needs exactly two classes, but has {list(extra_classes)}.")
if len(ensemble_shares) != len(ensemble_epochs_factors):
    raise ValueError("ensemble_epochs_factors needs one entry for each of ensemble_shares.")

# %% [markdown]
# ## The classifiers and their control
#
# A *trial* is one trained classifier with its data. We train one for each seed, and score it by MSP.

# %%
trials = list(setup.trials({id_set: ood_sets}, seeds))
data, ood_data = trials[0].data, trials[0].ood_data
board = Scoreboard()
for trial in trials:
    run.used(trial)
    # MSP learns nothing from its fit, so this function serves for every model below.
    msp = board.evaluate(trial, "msp").score

# %% [markdown]
# The first two cures train a classifier further. More training alone could change its scores, so
# the *control* is trained for just as long, with plain cross-entropy.

# %%
def fine_tuned(starts, objective):
    """Return the trials, each with its classifier trained further on the objective."""
    longer = setup.recipe_for(id_set, **fine_tuning)
    jobs = [training.Job(t.model, data.train, longer, objective, t.seed) for t in starts]
    models = setup.train(jobs)
    return [replace(trial, model=model) for trial, model in zip(starts, models, strict=True)]


controls = fine_tuned(trials, training.CrossEntropy())

# %% [markdown]
# ## Outlier exposure
#
# The classifier learns to give a uniform prediction on auxiliary outliers. These must hold no ID
# class, no ID image, and no image that we score.

# %%
def usable(images, scored):
    used = [data.train, data.calibration, data.test] + [ood.test for ood in scored.values()]
    images = auxiliary(images, unlike=[data.test], apart_from=used)
    run.used_images("auxiliary outliers", images)
    return images


outliers = usable(load(outlier_set, "train", image_size), ood_data)
exposed = fine_tuned(trials, training.OutlierExposure(outliers, ratio=0.5))

# %% [markdown]
# If the outliers come from a set that we also score, the method has seen its target there. We mark
# that pair, and leave it out of the means.

# %% mystnb={"image": {"alt": "AUROC on each OOD set of the control and of outlier exposure."}}
UNSEEN = f"ood != {outlier_set!r}"
for control, trial in zip(controls, exposed, strict=True):
    board.record(control, "Control", msp)
    for ood in ood_sets:
        sees = "target" if ood == outlier_set else "outliers"
        board.record(trial, "Outlier exposure", msp, [ood], sees=sees)
plots.intervals(board.summary(where="detector != 'msp'"), "ood", "detector")
exposure = run.table("exposure", board.compare([("Outlier exposure", "Control")], [], UNSEEN))
exposure

# %% [markdown]
# The table gives the mean gain over the control. The price may lie elsewhere. A noisy or blurred ID
# image still has a right answer, but it can look like an outlier. So we corrupt some test images.

# %%
clean = data.test[:1000]
versions = {"clean": [clean]}
for kind in STRENGTHS:
    versions[kind] = [corrupt(clean, kind, severity) for severity in severities]

# %% [markdown]
# For each seed and image, we note whether the class is right, as a mean over the severities.

# %%
def right_answers(group, images):
    """A row for each seed and a column for each image: true where the class is right."""
    return np.stack([t.activations(images).logits.argmax(1) == images.labels for t in group])


def answers(group):
    found = {}
    for kind, copies in versions.items():
        found[kind] = np.mean([right_answers(group, images) for images in copies], axis=0)
    return found | {"all corruptions": np.mean([found[kind] for kind in STRENGTHS], axis=0)}

# %% [markdown]
# Both models see the same images, so the change in accuracy gets a paired interval.

# %% mystnb={"image": {"alt": "The change in accuracy from outlier exposure, on clean images and under each corruption."}}
before, after = answers(controls), answers(exposed)
rows = []
for kind in before:
    row = {"images": kind, "control": before[kind].mean(), "exposed": after[kind].mean()}
    rows.append(row | judge_mean(after[kind] - before[kind]))
changes = pd.DataFrame(rows)
run.table("corrupted_accuracy", changes, keys=["images"], intervals={"difference": ("low", "high")})
ax = plots.intervals(changes, "images", value="difference")
ax.set_xlabel("Accuracy with outlier exposure, less the control's (points)");

# %% [markdown]
# A mark left of zero is a cost. Compare it with the clean row to see what the corruption adds.
#
# ## An extra class
#
# Now the classifier gets one more output, "none of these", trained on a single class of outliers.
# We do it twice, and test each model on the relatives of both classes. Neither has seen those. So
# each class, and each list of relatives, becomes an OOD set of its own.

# %%
others = load_ood(extra_set, data)
scored = {}
for name, relatives in extra_classes.items():
    for ood, labels in {name: [name], f"like {name}": relatives}.items():
        test = others.test.select(labels)[:test_images]
        scored[ood] = OODData(others.tuning.select(labels), test)
        run.used_images("OOD test", test)
scored |= ood_data

# %% [markdown]
# Give each classifier its extra output, and train it on each of the two classes.

# %%
pool = load(extra_set, "train", image_size)
widened = [replace(t, model=with_extra_class(t.model), ood_data=scored) for t in trials]
taught = {}
for name in extra_classes:
    taught[name] = fine_tuned(widened, ExtraClass(usable(pool.select([name]), scored)))

# %% [markdown]
# For the verdict, we note whether an OOD set holds the relatives of a model's own extra class, or
# those of the other.

# %%
def relation(name, ood):
    return "own" if ood == f"like {name}" else "other" if ood.startswith("like ") else "none"

# %%
extra = Scoreboard()
for place, control in enumerate(controls):
    extra.record(replace(control, ood_data=scored), "Control", msp, relation="none")
    for name in extra_classes:
        trial, method = taught[name][place], f"Extra class: {name}"
        for ood in scored:
            sees = "target" if ood in (name, extra_set) else "outliers"
            labels = {"sees": sees, "relation": relation(name, ood)}
            extra.record(trial, method, extra_class_odds, [ood], **labels)

# %% mystnb={"image": {"alt": "AUROC of the control and of the two extra-class models on each group of OOD images."}}
matches = [(f"Extra class: {name}", "Control") for name in extra_classes]
plots.intervals(run.table("extra_class", extra.summary()), "ood", "detector")
run.table("extra_class_gains", extra.compare(matches));

# %% [markdown]
# Follow one extra-class model down the rows, from its own class to sets that are nothing like it.
#
# ## Epistemic uncertainty
#
# Many classifiers fit the training images about equally well, and they may disagree on an OOD
# image. Call them *members*. We score their logits by their total uncertainty and by their
# disagreement, beside the entropy of one network. We also keep the amount of disagreement. A
# scoreboard wants a function from a test set to its scores, and a dictionary's `get` is one.

# %%
def one_network(test):
    return total_uncertainty(test.logits[None])


def enter_members(trial, members, **labels):
    """`members` maps each of the trial's test sets to (members, images, classes) logits."""
    total = {test: total_uncertainty(logits) for test, logits in members.items()}
    apart = {test: disagreement(logits) for test, logits in members.items()}
    growth.record(trial, "One network", one_network, **labels)
    growth.record(trial, "Total uncertainty", total.get, **labels)
    growth.record(trial, "Disagreement", apart.get, **labels)
    on_ood = np.mean([apart[test].mean() for test in trial.ood.values()])
    amounts.append(labels | {"on_id": float(apart[trial.test].mean()), "on_ood": on_ood})

# %% [markdown]
# We get members in two ways. A last-layer Laplace approximation keeps the trained network, and
# draws heads from a Gaussian that narrows as it is fitted on more images. Its prior is the one that
# the weight decay stood for in training.

# %%
growth, amounts = Scoreboard(), []
prior_precision = setup.recipe_for(id_set).weight_decay * len(data.train)
counts = sorted({min(count, len(data.train)) for count in laplace_images})
for trial in trials:
    for count in counts:
        heads = LastLayerLaplace(trial.train[:count], 200, prior_precision, trial.seed)
        members = {test: heads.logits(test) for test in [trial.test, *trial.ood.values()]}
        enter_members(trial, members, method="Last-layer Laplace", images=count)

# %% [markdown]
# An ensemble trains whole networks, one for each seed. There is only one ensemble for each amount of
# data, so we enter it beside each of its members.

# %%
for share, factor in zip(ensemble_shares, ensemble_epochs_factors, strict=True):
    ensemble = list(setup.trials({id_set: ood_sets}, seeds, share, factor))
    on_id = torch.stack([member.test.logits for member in ensemble])
    on_ood = {ood: torch.stack([member.ood[ood].logits for member in ensemble]) for ood in ood_data}
    for trial in ensemble:
        run.used(trial)
        members = {trial.test: on_id} | {trial.ood[ood]: on_ood[ood] for ood in ood_data}
        enter_members(trial, members, method="Ensemble", images=len(trial.data.train))

# %% [markdown]
# What happens as the members get more data?

# %% mystnb={"image": {"alt": "Mean AUROC against the number of training images, for Laplace and for the ensemble."}}
BY = ["method", "images"]
trends(run.table("epistemic", growth.summary(BY)), "images", "method", "Training images")
run.table("epistemic_gains", growth.compare([("Total uncertainty", "One network")], BY))
doubts = run.table("disagreement", pd.DataFrame(amounts).groupby(BY, as_index=False).mean())
doubts

# %% [markdown]
# The table is the mean disagreement, in nats. See whether it shrinks on OOD images as well as on ID
# ones, and whether the total uncertainty then meets the entropy of one network.
#
# ## Generative models
#
# A generative model flags the images that it finds unlikely. Does a better model detect better? Take
# ID data from N(0, 1), OOD data from N(2, 1) and the model N(μ, 1). The score is |x − μ|, and the
# AUROC has a closed form, because the sum and the difference of an ID and an OOD draw are
# independent.

# %% mystnb={"image": {"alt": "In the Gaussian example, the loss is lowest at a mean of zero, but the AUROC is not highest there."}}
mean = np.linspace(-3, 3, 61)
further, same_side = norm.cdf(2 / 2**0.5), norm.cdf((2 - 2 * mean) / 2**0.5)
example = {"mean": mean, "loss": (np.log(2 * np.pi) + 1 + mean**2) / 2}
example["auroc"] = further * same_side + (1 - further) * (1 - same_side)
figures.gaussian_example(run.table("gaussian_example", pd.DataFrame(example)))

# %% [markdown]
# The true model, μ = 0, is not the best detector. Next, a mixture of one Gaussian for each class,
# on the classifier's features. Its loss is minus the log-density, in nats for each feature.

# %%
def mixture_loss(means, priors, directions, variances, test):
    """The classes share one covariance, with these `variances` along these `directions`."""
    whitening = directions / variances.sqrt()
    distances = squared_distances(test.features.double() @ whitening, means @ whitening)
    volume = (2 * torch.pi * variances).log().sum() / 2
    return (volume - (priors.log() - distances / 2).logsumexp(1)) / len(variances)

# %% [markdown]
# A model's loss is its OOD score. Its mean on held-out ID images says how good a model it is.

# %%
density, fits = Scoreboard(), []


def enter_density(trial, model, setting, unit, loss):
    density.record(trial, model, loss, setting=setting)
    held_out = float(loss(trial.calibration).mean())
    fits.append({"detector": model, "setting": setting, "unit": unit, "loss": held_out})

# %% [markdown]
# We spoil the mixture on purpose, by blending its covariance with a multiple of the identity.
# `partial` fills in every argument but the test images.

# %%
BLENDS = [0.001, 0.03, 0.1, 0.3, 0.7, 1.0]  # not 0, where a dead feature would have no variance
for trial in trials:
    features, index = trial.train.features, trial.train.labels.unique(return_inverse=True)[1]
    means, priors = class_means(features, index), index.bincount() / len(index)
    variances, directions = torch.linalg.eigh(second_moment(features, means, index))
    for blend in BLENDS:
        blended = (1 - blend) * variances + blend * variances.mean()
        loss = partial(mixture_loss, means, priors, directions, blended)
        enter_density(trial, "Mixture", blend, "nats a feature", loss)

# %% [markdown]
# Last, two models of the pixels, which owe nothing to the classifier. The flow starts as one
# Gaussian, and gets better with training. The diffusion model's score is its denoising error.

# %%
def pixel_loss(model, test):
    return generative.losses(model, test.images)


for trial in trials:
    start = generative.Flow(data.train, generative_size, trial.seed)
    for steps in flow_steps:
        flow = generative.fit(start, data.train, steps, trial.seed)
        enter_density(trial, "Flow", steps, "bits a dimension", partial(pixel_loss, flow))
    start = generative.Diffusion(generative_size, trial.seed)
    model = generative.fit(start, data.train, diffusion_steps, trial.seed)
    enter_density(trial, "Diffusion", diffusion_steps, "squared error", partial(pixel_loss, model))

# %% [markdown]
# Put each model's AUROC beside its loss.

# %% mystnb={"image": {"alt": "AUROC on each OOD set against the loss on held-out ID images, for the mixture and the flow."}}
losses = pd.DataFrame(fits).groupby(["detector", "setting", "unit"], as_index=False).mean()
likelihood = density.summary(["ood", "setting"]).merge(losses)
keys = ["ood", "setting", "detector"]
run.table("likelihood", likelihood, keys=keys, intervals={"auroc": ("low", "high")})
figures.loss_against_auroc(likelihood.query("detector != 'Diffusion'"))
likelihood.query("detector == 'Diffusion'")[["detector", "ood", "auroc", "low", "high"]]

# %% [markdown]
# Further left is a better model of the ID data. If that made a better detector, every line would
# rise to the left. An AUROC below 50 means that the OOD images are the likelier ones.
#
# ## Estimating P(OOD | x) directly
#
# Bayes' rule needs a model $q$ of the outliers and their share $\pi$. With $p$ for the ID density,
# the log-odds of OOD are $\log q(x)/p(x) + \log \pi/(1-\pi)$. We state $q$ by giving samples of it,
# take $\pi = 1/2$, and estimate the log-ratio by logistic regression on every block's activations.

# %%
def every_block(found):
    return Activations(features=torch.cat(list(found.blocks.values()), 1), ids=found.ids)


def log_odds(trial, samples):
    """Map each of the trial's test sets to its images' log-odds of being OOD."""
    count = min(len(trial.calibration), len(samples), 1000)
    known, unknown = trial.calibration[:count], trial.activations(samples[:count])
    regression = discriminator(every_block(known), every_block(unknown))
    return {test: regression(every_block(test)) for test in [trial.test, *trial.ood.values()]}

# %% [markdown]
# Each OOD set's tuning part is the *right* outlier model for that set, and a *wrong* one for the
# others. The auxiliary outliers are the model that one could state without knowing the target.

# %%
AUXILIARY = "auxiliary outliers"
sources = {name: parts.tuning for name, parts in ood_data.items()} | {AUXILIARY: outliers}
odds = {(trial, name): log_odds(trial, sources[name]) for trial in trials for name in sources}

# %% [markdown]
# Score every OOD set under every outlier model. Only the auxiliary one joins the other cures on the
# main scoreboard.

# %% mystnb={"image": {"alt": "Matrix of AUROC with a row for each outlier model and a column for each OOD set."}}
direct = Scoreboard()
for (trial, source), found in odds.items():
    for ood in ood_sets:
        sees = "target" if ood == sources[source].name else "outliers"
        direct.record(trial, "Direct", found.get, [ood], sees=sees, source=source)
        if source == AUXILIARY:
            board.record(trial, "Direct", found.get, [ood], sees=sees)
transfer(run.table("direct", direct.summary(["source", "ood"])));

# %% [markdown]
# The boxed cells have the right model. A probability promises more than a ranking, though: of the
# images given 10%, one in ten should be OOD. We check that on an even mix of ID and OOD images, so
# each side's weights add up to 1.

# %%
parts = []
for trial in trials:
    for source, ood in product(ood_data, ood_sets):
        model = "Right outlier model" if source == ood else "Wrong outlier model"
        for is_ood, test in enumerate([trial.test, trial.ood[ood]]):
            part = {"p": expit(odds[trial, source][test]), "is_ood": is_ood}
            part |= {"weight": 1 / len(test), "model": model, "seed": trial.seed}
            parts.append(pd.DataFrame(part))
predictions = pd.concat(parts)

# %% [markdown]
# Sort the images into five bins of probability. In each, compare the mean probability with the
# share of images that are OOD.

# %% mystnb={"image": {"alt": "The share of images that are OOD against the predicted probability, for right and wrong outlier models."}}
predictions["bin"] = (5 * predictions.p).astype(int).clip(upper=4)
predictions["predicted"] = predictions.weight * predictions.p
predictions["observed"] = predictions.weight * predictions.is_ood
sums = predictions.groupby(["model", "bin", "seed"]).sum()
shares = sums[["predicted", "observed"]].div(sums.weight, axis=0).groupby(["model", "bin"])
bins = shares.mean().assign(seed_min=shares["observed"].min(), seed_max=shares["observed"].max())
figures.reliability(run.table("reliability", bins.reset_index()), "model");

# %% [markdown]
# Look at the left end. A point above the diagonal there means OOD images that were confidently
# passed as ID.
#
# ## Verdicts
#
# Keep the main scoreboard, and look up the paper's figures.

# %%
run.table("metrics", board.metrics())
run.table("summary", board.summary())
run.table("means", board.summary([], UNSEEN))
run.table("duels", board.compare([("Outlier exposure", "Control"), ("Direct", "msp")]))
theirs, laplace = published("cures"), published("cures_laplace")

# %% [markdown]
# First the two cures that train on outliers. `size` is the published figure: a win of under half of
# it is only *weaker*. A cure that did not take says nothing about its price, so each claim also has
# a *condition*. If that fails, the claim is not tested.

# %%
run.claim(
    "Outlier exposure lowers the accuracy on corrupted images.",
    f"Li et al.: it falls by over {theirs['accuracy_lost']}% on corrupted CIFAR.",
    "Accuracy of the control less that with outlier exposure, over all corruptions",
    judge_mean(before["all corruptions"] - after["all corruptions"]),
    f"We fine-tune briefly, on {len(outliers):,} outliers, and the corruptions are our own. "
    "A longer training may cost more. We read the paper's figure as points of accuracy.",
    source="li2025",
    size=theirs["accuracy_lost"] / 100,
    conditions={
        "outlier exposure beats the control at detection": exposure.outcome.item() == "win"
    },
)

# %%
own = extra.summary(where=f"ood in {list(extra_classes)} and sees == 'target'")
run.claim(
    "An extra class helps most on OOD images that resemble its examples.",
    "Li et al.: a class of cups, or of skyscrapers, works only for OOD images like it.",
    "Mean AUROC on the relatives of a model's own extra class, less that on the other's",
    extra.compare([("own", "other")], [], label="relation").iloc[0],
    "We fine-tune a trained classifier, and the lists of relatives are our choice.",
    source="li2025",
    conditions={"each model finds its own class with an AUROC above 90": (own.low > 0.9).all()},
)

# %% [markdown]
# For Laplace, the fewest images play against the most.

# %%
fewest, most = counts[0], counts[-1]
TOTAL = "method == 'Last-layer Laplace' and detector == 'Total uncertainty'"
doubt = doubts.query("method == 'Last-layer Laplace'").set_index("images").on_ood
narrows = doubt[most] < doubt[fewest] / 2
run.claim(
    "Last-layer Laplace detects worse as it is given more data.",
    f"Li et al.: AUROC {laplace['with_fewest']} with {laplace['fewest']:,} images and "
    f"{laplace['with_most']} with {laplace['most']:,}, against {laplace['without']} without it.",
    f"Mean AUROC with {fewest:,} images less that with {most:,}",
    growth.compare([(fewest, most)], [], TOTAL, label="images").iloc[0],
    "The network stays fixed. Our prior is the weight decay's, and a wider one may give more.",
    source="li2025",
    size=(laplace["with_fewest"] - laplace["with_most"]) / 100,
    conditions={"more images at least halve the heads' disagreement on OOD images": narrows},
)

# %% [markdown]
# The likelihood claim is tested on the mixture, as in the paper. Held-out ID images pick the best
# and the worst fit, with no look at any OOD image.

# %%
ranked = losses.query("detector == 'Mixture'").sort_values("loss").setting.tolist()
best, worst = ranked[0], ranked[-1]
run.claim(
    "A model with a better likelihood can be a worse detector.",
    "Li et al.: shown for a Gaussian mixture whose covariance is moved towards the identity.",
    "Mean AUROC of the mixture that fits ID features worst, less that of the one that fits best",
    density.compare([(worst, best)], [], "detector == 'Mixture'", label="setting").iloc[0],
    "The features are our own classifier's, and the mean hides differences between OOD sets.",
    source="li2025",
)

# %% [markdown]
# The paper gives no estimator, so the last claim is our own prediction. It is judged with the one
# outlier model that needs no knowledge of the target.

# %%
run.claim(
    "Estimating P(OOD | x) directly does better than the classifier's confidence.",
    "Li et al. propose it, and give no method or figure.",
    "Mean AUROC with the auxiliary outliers as the outlier model, less that of MSP",
    board.compare([("Direct", "msp")], [], UNSEEN).iloc[0],
    "The estimator is ours. It sees auxiliary outliers and every block, and MSP sees neither.",
    source="ours",
)

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - A cure that trains further needs a control that trains for just as long.
# - Outlier exposure, an extra class and the direct estimate all rest on a guess about the outliers.
#   Test them on outliers that break the guess.
# - Epistemic uncertainty measures what more ID data would teach, which is not the same as being OOD.
# - Likelihood says how well a model fits ID data, and nothing about where the OOD data lies.

# %% [markdown]
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/cures.md). The claim to criticise is
# made up.

# %% [markdown]
# ### 1. Predict: another guess about the outliers
#
# The auxiliary outliers are printed symbols. Find their row in the matrix of the direct estimate,
# and note its AUROC on letters and on photos. Now set `outlier_set = "photos"`. What will each of
# the two cells become? And which OOD set will the last verdict then rest on? Write it down, then
# run the lab again.

# %% [markdown]
# ### 2. Implement: disagreement
#
# An unsure prediction can mean that every member is unsure, or that each is sure of something
# else. Only the second is epistemic. Measure it: take the entropy of the members' mean
# prediction, less the mean of their own entropies.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check


def epistemic_part(probabilities):
    """Return each image's disagreement in nats, from a (members, images, classes) array.

    A probability may be exactly 0, and 0 log 0 counts as 0: see `scipy.special.entr`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.cures import reference

with check():
    found = epistemic_part(np.array([[[0.5, 0.5]], [[0.5, 0.5]]]))
    assert np.allclose(found, [0]), "These members are unsure, but they agree."
    found = epistemic_part(np.array([[[1.0, 0]], [[0, 1]]]))
    assert np.allclose(found, [np.log(2)]), "Two sure members that differ give log 2. Mind 0 log 0."
    found = epistemic_part(np.array([[[0.5, 0.5, 0]], [[0, 0.5, 0.5]]]))
    assert np.allclose(found, [np.log(2) / 2]), "Average the probabilities, not the votes."
    # Three members and two images. They all differ on the first, and all agree on the second.
    found = epistemic_part(np.eye(3)[[[0, 0], [1, 0], [2, 0]]])
    assert np.shape(found) == (2,), "Return one number for each image."
    assert np.allclose(found, [np.log(3), 0]), "Average over members, and sum over classes."
    hint = "Take the mean of the members' entropies."
    agrees(epistemic_part, reference.epistemic_part, reference.draw, hint)

# %% [markdown]
# ### 3. Criticise: a cure at no cost
#
# > We fine-tuned a CIFAR-10 classifier for ten epochs with outlier exposure, on Tiny ImageNet's
# > training images. Against the classifier that we started from, its AUROC on Tiny ImageNet's
# > test images rose by eight points, and its accuracy on CIFAR-10's test images did not fall. No
# > test image was trained on. So the network has learnt what it does not know, at no cost.
#
# Take every figure as true. Find three gaps between them and the conclusion, and the part of this
# lab that closes each.


# %% [markdown]
# ### 4. Implement: what a threshold catches on CIFAR-10
#
# These are the book's published scores of MSP, for CIFAR-10 against CIFAR-100. They come with the
# package. The column `is_ood` says which rows are OOD.
#
# MSP flags the images whose score is above a threshold. Set it at the quantile of the ID scores that
# leaves `rate` of them above it. What share of the CIFAR-100 images does it catch?

# %% tags=["exercise"]
from oodlib.book.exercises import check, published_scores

cifar = published_scores("cures", id="cifar10", ood="cifar100", detector="msp")


def caught(table, rate):
    """Return the share of the OOD rows whose `score` is above the threshold."""
    raise NotImplementedError


# %% tags=["check"]
with check():
    for rate in (0.05, 0.2):
        threshold = cifar.query("not is_ood").score.quantile(1 - rate)
        wanted = cifar.query("is_ood").score.gt(threshold).mean()
        assert abs(caught(cifar, rate) - wanted) < 0.005, "Take the quantile of the ID rows alone."
