# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: an unseen sum, or a wrong answer?
#
# With images we never quite know what a network should have learnt. With addition we do. This lab
# trains two networks on the same sums: one memorises them, and one finds the rule. Then it asks
# the image detectors, unchanged, what they make of sums that the networks have never seen.
#
# ## Parameters

# %% tags=["parameters"]
modulus = 23  # the answer to (a, b) is (a + b) % modulus
base = 6  # operands are written as digits in this base
limit = 33  # training operands are below this, and it is a little below base squared
train_share = 0.65  # the share of the pairs in range that the networks are trained on
seeds = [0]  # one memoriser and one generaliser are trained for each seed
width = 64  # units in each of the two hidden layers
initial_scale = 6.0  # the first weights are this many times larger than usual
steps = 600  # batches of 256 pairs
learning_rate = 0.01
weight_decay = 1.2  # the generaliser's; the memoriser has none
output_dir = None  # by default runs/notebook/addition

# %%
import inspect
from dataclasses import replace

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn.functional import cross_entropy, one_hot
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from oodlib import detectors, extract, plots
from oodlib._utils import cache
from oodlib.book import report
from oodlib.experiment.recording import Run
from oodlib.experiment.scoreboard import Scoreboard
from oodlib.metrics import Estimate
from oodlib.statistics import judge
from oodlib.studies.addition.figures import score_histograms, side_by_side, training_course
from oodlib.studies.addition.findings import mean_over_seeds

run = Run("addition", globals())
plots.use_theme()

# %% [markdown]
# ## The task
#
# If each number had an input unit of its own, a number outside the training range would only switch
# on weights that were never trained. So we write an operand as digits, with a unit for each digit
# in each place. Then a larger number can be a new combination of familiar digits. One more unit
# stands for a leading 1 in a third place, which training never uses.

# %%
if min(modulus, width, steps) < 2:
    raise ValueError(f"modulus, width and steps must be 2 or more, not {modulus, width, steps}.")
if not base * (base - 1) < limit < base**2:
    raise ValueError(
        f"limit must be from {base * (base - 1) + 1} to {base**2 - 1}, not {limit}: "
        "training must see every digit in both places, but not every two-digit number."
    )


# %% [markdown]
# `encode` turns a row of two operands into the network's input, and gives the right answer.

# %%
def encode(operands):
    units, tens, hundreds = operands % base, operands // base % base, operands // base**2
    digits = [one_hot(units, base), one_hot(tens, base), hundreds[..., None]]
    return torch.cat(digits, 2).flatten(1).float(), operands.sum(1) % modulus


# %% [markdown]
# In this lab a *pair* is two operands, and each pair has one use. The networks train on `fit` and
# `seen`, but the detectors are fitted on `fit` alone, so that they can score `seen` fairly.
# `validation` picks a checkpoint and calibrates the detectors. `unseen` is only scored. The split is
# the same for every seed.

# %%
every = torch.cartesian_prod(torch.arange(base**2), torch.arange(base**2))
inside = every[every.amax(1) < limit]
inside = inside[torch.randperm(len(inside), generator=torch.Generator().manual_seed(0))]
taught, held_out = inside.tensor_split([int(train_share * len(inside))])
parts = {}
parts["seen"], parts["fit"] = taught.tensor_split([len(taught) // 4])
parts["validation"], parts["unseen"] = held_out.tensor_split([len(held_out) // 3])
if min(map(len, parts.values())) < 60:
    raise ValueError("Each part needs 60 pairs. Raise base, or bring train_share nearer to 0.6.")

# %% [markdown]
# There are two ways to leave the training range. An `out of range` pair has an operand of `limit`
# or more, and every one of its input units is trained. A `new digit` pair is an unseen pair with
# the leading 1 put before its first operand, as 23 becomes 123. That one unit is untrained.

# %%
parts["out of range"] = every[every.amax(1) >= limit]
parts["new digit"] = parts["unseen"] + torch.tensor([base**2, 0])
sizes = [
    {"part": part, "pairs": len(rows), "example": "{} + {}".format(*rows[0].tolist())}
    for part, rows in parts.items()
]
run.table("parts", pd.DataFrame(sizes))


# %% [markdown]
# The table gives the size of each part, and its first pair.
#
# ## Two networks
#
# The network has two hidden layers, and one class for each answer. Its first weights are large, so
# that it starts as a jagged function and can fit the training pairs without finding the rule.

# %%
def build(weights=None):
    model = nn.Sequential(
        nn.Linear(2 * (2 * base + 1), width), nn.ReLU(),
        nn.Linear(width, width), nn.ReLU(),
        nn.Linear(width, modulus),
    )  # fmt: skip
    first = initial_scale * parameters_to_vector(model.parameters()).detach()
    vector_to_parameters(first if weights is None else weights.clone(), model.parameters())
    return model


# %% [markdown]
# The training loop keeps the weights at checkpoints that are evenly spaced on a log scale. The
# learning rate is level for half of the steps, and then falls to zero.

# %%
def train(inputs, answers, decay, seed):
    torch.manual_seed(seed)
    model, kept = build(), {}
    optimiser = torch.optim.AdamW(
        model.parameters(), 0, (0.9, 0.98), weight_decay=decay, fused=True
    )
    for step in range(1, steps + 1):
        optimiser.param_groups[0]["lr"] = learning_rate * min(1, 2 * (1 - (step - 1) / steps))
        batch = torch.randint(len(inputs), (256,))
        optimiser.zero_grad()
        cross_entropy(model(inputs[batch]), answers[batch]).backward()
        optimiser.step()
        if step in CHECKPOINTS:
            kept[str(step)] = parameters_to_vector(model.parameters()).detach()
    return kept


# %% [markdown]
# The two networks of a seed start from the same weights and see the same batches. Only the weight
# decay differs.

# %%
CHECKPOINTS = sorted({round(step) for step in np.geomspace(max(1, steps / 100), steps, 16)})
DECAYS = {"memoriser": 0, "generaliser": weight_decay}
torch.set_flush_denormal(True)  # numbers that decay to almost nothing slow a processor down


# %% [markdown]
# The checkpoints are cached. The key holds the code too, so an edit to the loop trains them again.

# %%
def history(decay, seed):
    inputs, answers = encode(taught)
    key = cache.key(
        data=cache.digest({"inputs": inputs, "answers": answers}),
        code=[inspect.getsource(build), inspect.getsource(train)],
        settings=[modulus, width, initial_scale, CHECKPOINTS, learning_rate, decay, seed],
    )
    kept = cache.tensors("addition", key, lambda: train(inputs, answers, decay, seed))
    return {step: build(kept[str(step)]) for step in CHECKPOINTS}


histories = {(name, seed): history(DECAYS[name], seed) for name in DECAYS for seed in seeds}


# %% [markdown]
# `extract` takes any classifier. We name the two hidden layers as its blocks, and give each pair an
# id, so that a detector refuses to score a pair that it was fitted on.

# %%
def read(model):
    found = {}
    for part, operands in parts.items():
        activations = extract(model, [encode(operands)], blocks=["1", "3"], keep_images=True)
        found[part] = replace(activations, ids=operands[:, 0] * base**2 + operands[:, 1])
    return found


def right(activations):
    return activations.logits.argmax(1) == activations.labels


# %% [markdown]
# ## Six questions
#
# An unseen input and a wrong answer usually come together, so a detector may be reacting to either.
# To part them, hold one still. *Unseen but right* compares right answers only. *Wrong answer*
# compares unseen pairs only. Each question names the group to pass, then the group to flag.

# %%
QUESTIONS = {
    "unseen": ("seen", "unseen"),
    "unseen but right": ("seen and right", "unseen and right"),
    "wrong answer": ("unseen and right", "unseen and wrong"),
    "out of range": ("unseen", "out of range"),
    "new digit": ("unseen", "new digit"),
    "wrong out of range": ("out of range and right", "out of range and wrong"),
}
SCORED = ["seen", "unseen", "out of range", "new digit"]


# %% [markdown]
# `score` fits one detector, and sorts the scores of each part into those groups, with their ids.

# %%
def score(name, found):
    detector = detectors.create(name).fit(found["fit"], found["validation"])
    groups = {}
    for part in SCORED:
        scores, ids, good = detector.score(found[part]), found[part].ids, right(found[part])
        groups[part] = scores, ids
        groups[f"{part} and right"] = scores[good], ids[good]
        groups[f"{part} and wrong"] = scores[~good], ids[~good]
    return groups


# %% [markdown]
# A network with no wrong answers, or no right ones, cannot be asked some of these. We skip a
# question when a group has under ten pairs.

# %%
def ask(board, name, found, questions, **labels):
    groups = score(name, found)
    for question in questions:
        known, other = QUESTIONS[question]
        (passed, ids), (flagged, more) = groups[known], groups[other]
        if min(len(passed), len(flagged)) >= 10:
            sides = {"id": known, "ood": other, "question": question}
            board.add(passed, flagged, torch.cat([ids, more]), detector=name, **sides, **labels)


# %% [markdown]
# We show a mean only where every seed has an answer.

# %%
def summarise(board, by):
    counts = board.metrics().groupby([*by, "detector"]).size().rename("runs")
    table = board.summary(by).join(counts, on=[*by, "detector"])
    columns = [*by, "detector", "auroc", "low", "high", "seed_min", "seed_max"]
    return table.loc[table.runs == len(seeds), columns]


# %% [markdown]
# ## The course of training
#
# We follow energy, MSP and one distance through every checkpoint, fitting them anew at each. The
# distance is Mahalanobis++, the steadiest one on images.

# %%
ENERGY, DISTANCE, MSP = FOLLOWED = "energy", "mahalanobis_pp", "msp"
course, rows = Scoreboard(), []
for (model, seed), checkpoints in histories.items():
    for step, network in checkpoints.items():
        found, labels = read(network), {"model": model, "seed": seed, "step": step}
        shares = {part: right(found[part]).double().mean().item() for part in parts}
        rows += [labels | {"part": part, "accuracy": share} for part, share in shares.items()]
        for name in FOLLOWED:
            ask(course, name, found, list(QUESTIONS)[:3], **labels)

# %% mystnb={"image": {"alt": "Accuracy and three AUROCs against the training step, for the memoriser and the generaliser."}}
AUROC = {"auroc": ("low", "high")}
accuracy = run.table("accuracy", pd.DataFrame(rows))
followed = summarise(course, ["model", "question", "step"])
run.table("course", followed, ["model", "question", "step", "detector"], AUROC)
training_course(accuracy[accuracy.part.isin(SCORED)], followed)

# %% [markdown]
# In the top row, both networks should learn the seen pairs, and only the one with weight decay the
# unseen ones. The second row needs no answers to the unseen pairs. See whether it follows the gap
# between the two accuracies.
#
# ## Halfway
#
# A memoriser is mostly wrong on unseen pairs, and a generaliser mostly right. To have plenty of both,
# take the generaliser's checkpoint whose validation accuracy is nearest 50%.

# %%
chosen = {(model, seed): (model, steps) for model, seed in histories}
for seed in seeds:
    own = accuracy.query("model == 'generaliser' and part == 'validation' and seed == @seed")
    nearest = (own.accuracy - 0.5).abs().idxmin()
    chosen["halfway", seed] = "generaliser", own.step[nearest]

# %% [markdown]
# That makes three networks for each seed, each with the run and the step that it comes from. We
# read their activations, and look up their accuracy.

# %%
final, tables = {}, []
for (model, seed), (source, step) in chosen.items():
    final[model, seed] = read(histories[source, seed][step])
    own = accuracy.query("model == @source and seed == @seed and step == @step")
    tables.append(own.assign(model=model))
models = run.table("models", pd.concat(tables))
mean_over_seeds(models, "accuracy").pivot_table("accuracy", "model", "part", sort=False)

# %% [markdown]
# The three differ little on `seen`, and much on `unseen`. Here are the scores of the halfway
# network, on the first seed.

# %% mystnb={"image": {"alt": "Histograms of energy and Mahalanobis++ for seen pairs, unseen pairs answered rightly, and unseen pairs answered wrongly."}}
tables = []
for name in (ENERGY, DISTANCE):
    groups = score(name, final["halfway", seeds[0]])
    for group in ("seen", "unseen and right", "unseen and wrong"):
        scores, _ = groups[group]
        tables.append(
            pd.DataFrame({"detector": name, "group": group, "score": scores[:800].numpy()})
        )
score_histograms(run.table("scores", pd.concat(tables)))

# %% [markdown]
# A score that only knew right from wrong would put blue on top of grey. One that only knew seen
# from unseen would put blue on top of red.
#
# ## Every detector
#
# Now we put every question to each of these detectors, with its default settings.

# %%
DETECTORS = [
    "fusion", "msp", "max_logit", "energy", "entropy", "gen", "odin", "excel", "rankood_score",
    "react", "ash", "scale", "mahalanobis", "mahalanobis_pp", "relative_mahalanobis", "vim",
    "hybrid_add", "knn", "pod", "layer_energy", "layer_mahalanobis",
]  # fmt: skip
board = Scoreboard()
for (model, seed), found in final.items():
    for name in DETECTORS:
        ask(board, name, found, QUESTIONS, model=model, seed=seed)
by_seed = run.table("metrics", board.metrics().drop(columns="accuracy"))

# %%
summary = summarise(board, ["model", "question"])
run.table("summary", summary, ["model", "question", "detector"], AUROC)
shown = summary[summary.detector.isin(FOLLOWED)]
shown.pivot_table("auroc", "question", ["model", "detector"], sort=False)

# %% [markdown]
# Compare the row `new digit` with the accuracies above. Weight decay shrinks every weight that
# training does not use, so let us see what is left of the untrained unit's weights.

# %%
rows = []
for (model, seed), checkpoints in histories.items():
    lengths = checkpoints[steps][0].weight.detach().norm(dim=0)
    ratio = lengths[2 * base] / lengths[: 2 * base].mean()
    rows.append({"model": model, "seed": seed, "ratio": ratio.item()})
mean_over_seeds(run.table("unused_weights", pd.DataFrame(rows)), "ratio")

# %% [markdown]
# `ratio` is their length over that of a trained digit's weights. Near zero, the new digit never
# reaches the first hidden layer, and no detector that reads activations can know it was there.
#
# ## Beside the ranking on images
#
# The image figures are the published ones of the fusion study: each detector's mean AUROC over the
# image pairs with a trained classifier. Spearman's correlation compares two rankings. It is 1 if they
# agree, and near 0 if one says nothing of the other.

# %%
standings = report.load("fusion")["standings"]
images = standings.query("group == 'trained'")[summary.columns[2:]]


def agreement(rows, other=images):
    ours, theirs = (table.groupby("detector").auroc.mean() for table in (rows, other))
    return ours.corr(theirs, method="spearman")


# %% [markdown]
# We take it for each network and question, on the mean over seeds and on each seed alone.

# %%
rows = []
for model, question in summary[["model", "question"]].drop_duplicates().values:
    own = by_seed.query("model == @model and question == @question")
    each = pd.Series([agreement(entries) for _, entries in own.groupby("seed")])
    found = {"spearman": agreement(own), "seed_min": each.min(), "seed_max": each.max()}
    rows.append({"model": model, "question": question} | found)

# %% [markdown]
# For a yardstick, we add how well two halves of the image pairs agree with each other.

# %%
halves = [standings[standings.group == group] for group in ("design pairs", "other ID sets")]
rows.append({"model": "images", "question": "other images", "spearman": agreement(*halves)})
agreements = run.table("agreements", pd.DataFrame(rows))
agreements.pivot_table("spearman", "question", "model", sort=False)

# %% [markdown]
# See which questions come near that yardstick. Here are three of them in full.

# %% mystnb={"image": {"alt": "The AUROC of every detector on images and on three questions about addition, in the order of the ranking on images."}}
TASKS = ["generaliser: out of range", "halfway: unseen but right", "halfway: wrong answer"]
tasks = summary.assign(task=summary.model + ": " + summary.question)
beside = pd.concat([images.assign(task="images"), *(tasks[tasks.task == task] for task in TASKS)])
beside = beside.drop(columns=["model", "question"])
side_by_side(run.table("beside", beside, ["task", "detector"], AUROC))

# %% [markdown]
# The detectors stand in their order on images. Where that order carries over, a panel slopes as the
# first one does.
#
# ## Verdicts
#
# These four guesses are our own. Two of them need networks that deserve their names, so we check
# that on every seed. If a *condition* fails, the guess is not tested.

# %%
unseen = models.query("part == 'unseen'").groupby("model").accuracy
LEARNT = {
    "each memoriser gets most unseen pairs wrong": unseen.max()["memoriser"] < 0.5,
    "each generaliser gets most of them right": unseen.min()["generaliser"] > 0.5,
}
LEARNT

# %% [markdown]
# The first guess is that the gap between seen and unseen pairs gives a memoriser away.

# %%
CAVEAT = "One small network on one task, with one split of the pairs."
UNSEEN = f"question == 'unseen' and detector in {[ENERGY, DISTANCE]} and model == "
run.claim(
    "Energy and distance tell a network that memorises from one that generalises, without labels.",
    "",
    "Their mean AUROC for unseen against seen pairs: the memoriser's less the generaliser's",
    board.contrast({UNSEEN + "'memoriser'": 1, UNSEEN + "'generaliser'": -1}),
    CAVEAT + " It needs inputs that the network is known to have been trained on.",
    source="ours",
    conditions=LEARNT,
)


# %% [markdown]
# The next two say that the scores divide the work: energy notices a wrong answer, and distance an
# unseen input. A question that could not be asked on every seed is not tested.

# %%
def duel(question, a, b):
    rows = f"model == 'halfway' and question == '{question}'"
    if summary.query(rows).empty:
        return "On some seed, the halfway network has under ten pairs in a group."
    return board.compare([(a, b)], [], rows).iloc[0]


# %%
run.claim(
    "Energy is better than distance at telling a wrong sum from a right one.",
    "",
    "Energy's AUROC less that of Mahalanobis++, on unseen pairs, halfway to generalising",
    duel("wrong answer", ENERGY, DISTANCE),
    CAVEAT,
    source="ours",
)

# %%
run.claim(
    "Distance is better than energy at telling an unseen sum from a seen one.",
    "",
    "The AUROC of Mahalanobis++ less energy's, on right answers, halfway to generalising",
    duel("unseen but right", DISTANCE, ENERGY),
    CAVEAT,
    source="ours",
)

# %% [markdown]
# The last takes the question most like an image benchmark: a network that works, and inputs from
# outside its range. The ranking carries over if the correlation is above 0.5. We take it on each
# seed, and judge its mean by the spread over seeds alone.

# %%
own = by_seed.query("model == 'generaliser' and question == 'out of range'")
margins = np.array([agreement(entries) for _, entries in own.groupby("seed")]) - 0.5
run.claim(
    "The ranking of detectors on images carries over to operands out of range.",
    "",
    "Spearman's correlation of a generaliser's ranking with that on images, times 100, less 50",
    judge(Estimate.normal(margins.mean(), 0), margins),
    CAVEAT + " The interval takes the detectors, the pairs and the ranking on images as given.",
    source="ours",
    conditions=LEARNT | {"there are several seeds": len(seeds) > 1},
)

# %%
run.finish()
run.claims[["claim", "value", "low", "high", "verdict"]]

# %% [markdown]
# ## Summary
#
# - Two networks can agree on every training input and differ on most others.
# - "Unseen" and "wrong" are different questions. To measure one, hold the other still.
# - A score can tell seen from unseen inputs without labels, but that does not measure accuracy.
# - A detector can only see what reaches the activations.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/addition.md). The claim to criticise is
# made up.
#
# ### 1. Predict: a modulus that hides the new digit
#
# The new digit adds 36 to an operand. Set `modulus = 18`. Write down what you expect of the
# generaliser on `new digit` pairs: its accuracy, and the AUROC of energy. Then rerun the lab.
#
# ### 2. Implement: part novelty from error
#
# Write the function that asks two of the lab's questions. "Unseen but right" measures novelty, and
# "wrong answer" measures error. Take every seen input to be answered rightly.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import check
from oodlib.metrics import auroc  # noqa: F401


def novelty_and_error(seen, unseen, correct):
    """Return the AUROCs of two questions: "unseen but right", and "wrong answer".

    `seen` and `unseen` are arrays of scores, and `correct` says which unseen inputs were answered
    rightly. `auroc(a, b)` is the chance that a score from `b` is above one from `a`.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.book.exercises import agrees
from oodlib.studies.addition import reference

with check():
    correct = np.array([True, False, True, False])
    novelty, error = novelty_and_error(np.array([10, 30]), np.array([0, 5, 20, 40]), correct)
    assert novelty == 0.25, "For novelty, flag only the unseen inputs that are right."
    assert error == 0.75, "For error, use unseen inputs only, and flag the wrong ones."
    hint = "Compare every score of each group."
    agrees(novelty_and_error, reference.novelty_and_error, reference.draw, hint)

# %% [markdown]
# ### 3. Criticise: a certificate without labels
#
# > We ran energy on our training inputs and on a week of unlabelled user inputs. The AUROC was 50.
# > So the network has learnt the rule, and its answers to our users can be trusted.
#
# Find two cases in this lab where such an AUROC is near 50 and the answers are wrong. What can the
# test show?
