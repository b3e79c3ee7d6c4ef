# ---
# jupyter:
#   kernelspec:
#     display_name: Python 3
#     language: python
#     name: python3
# ---

# %% [markdown]
# # Lab: every method in one table
#
# This lab trains nothing. It reads the runs of the other studies, and sets their methods against one
# yardstick. Part one shows how easily such a table misleads. Part two builds the real one: it decides
# which rows may be compared, and says what was left out.
#
# ## Parameters

# %% tags=["parameters"]
own_runs = []  # folders of your runs, to show beside ours, such as ["runs/standard/pairs"]
output_dir = None  # by default runs/notebook/leaderboard

# %%
import pandas as pd

from oodlib import plots
from oodlib.experiment import Run
from oodlib.results import Results
from oodlib.statistics import with_regret
from oodlib.studies import leaderboard as study
from oodlib.studies import leaderboard_figures as figures

run = Run("leaderboard", globals())
plots.use_theme()

# %% [markdown]
# ## Part one: a small leaderboard by hand
#
# The input is a table of AUROCs, where 50% is guessing and 100% is perfect. We take it from the
# published fusion run: its DenseNet for CIFAR-10, and four of its single [detectors](../book/manual/detectors.md).
# *MSP* and *energy* suspect an image with unsure logits, and *Mahalanobis* and *KNN* one whose
# features lie far from the training images'.

# %% mystnb={"image": {"alt": "Heat map of AUROC with a row for each pair and a column for each of four detectors."}}
summary = study.published_run("fusion")["summary"]
summary = summary[summary.network == "densenet_cifar10"]
summary = summary[summary.detector.isin(["msp", "energy", "mahalanobis", "knn"])]
plots.heat_map(summary)

# %% [markdown]
# Each row is a pair of an ID set and an OOD set, and a box marks its best detector. A leaderboard
# boils each column down to one number, most often the mean.

# %%
grid = summary.pivot_table("auroc", ["id", "ood"], "detector")
means = grid.mean().sort_values(ascending=False)
means.to_frame("mean AUROC")

# %% [markdown]
# That is fair, because every detector ran on every pair. But papers choose their own pairs. Suppose
# that the last detector had been reported only on the three pairs where it does best.

# %%
last = means.index[-1]
reported = grid.assign(**{last: grid[last].nlargest(3)})
reported.mean().sort_values(ascending=False).to_frame("mean AUROC")

# %% [markdown]
# See how far it has climbed, with no change to the detector. A mean says as much about the pairs as
# about the method. The cure is to set a method beside its rivals *on its own pairs*.

# %%
reported.dropna().mean().sort_values(ascending=False).to_frame("mean AUROC on those three")

# %% [markdown]
# The others do well there too, so those pairs are easy. Even this is kind to it, as it chose them.
#
# A mean also hides a method's bad days. Its *regret* on a pair is how far it falls behind the best
# detector there. That takes out how hard the pair is.

# %%
regret = grid.rsub(grid.max(axis=1), axis=0)
assert regret.equals(with_regret(summary, summary).pivot_table("regret", ["id", "ood"], "detector"))
pd.DataFrame({"mean regret": regret.mean(), "worst regret": regret.max()})

# %% [markdown]
# Compare the two columns. A detector can be close to the best on average, and far behind it once.
#
# To give another study's methods a regret, we join its rows to the best AUROC of each pair. A join
# drops the rows that find no partner, and says nothing. So we count them.

# %%
other = study.published_run("pairs")["metrics"]
other = other[other.network == "densenet_cifar10"]
joined = other.merge(grid.max(axis=1).reset_index(name="best"), on=["id", "ood"])
pd.Series({"before the join": len(other), "after it": len(joined)}, name="rows").to_frame()

# %% [markdown]
# The lost rows are on pairs that the fusion run never scored. Part two does all of this for every
# study, and gives a reason for each row that it leaves out.
#
# ## Part two: the study
#
# ### The runs
#
# These studies score methods on the book's usual pairs. We read their published runs, and then
# yours. A run goes by the name of its folder, and ours by "published".

# %%
PUBLISHED = "published"
STUDIES = ["fusion", "pairs", "layers", "irreducible", "cures", "ranks", "screening"]
runs = [(PUBLISHED, study.published_run(name)) for name in STUDIES]
for folder in dict.fromkeys(map(str, own_runs)):
    if folder == PUBLISHED:
        raise ValueError(f"{PUBLISHED!r} names our runs. Write your folder as ./{PUBLISHED}.")
    runs.append((folder, Results(folder)))
rows = [[name, results.record["study"], results.record["finished"]] for name, results in runs]
run.table("sources", pd.DataFrame(rows, columns=["run", "study", "finished"]), ["run", "study"])

# %% [markdown]
# ### One yardstick
#
# The fusion study scores every single detector on every network and pair. It also says of each pair
# whether it is near, far or corrupted, and whether it is *saturated*: so easy that it cannot order
# the best detectors. A fusion run of yours is the yardstick only where ours has no figure.

# %%
PAIR = ["network", "id", "ood"]
fusions = {name: results for name, results in runs if results.record["study"] == "fusion"}
scored = pd.concat(study.by_pair(results).assign(run=name) for name, results in fusions.items())
yardstick = scored[scored.run == scored.groupby(PAIR).run.transform("first")]
singles = yardstick[yardstick.detector != "fusion"].sort_values("auroc", kind="stable")
best = singles.groupby(PAIR).tail(1).rename(columns={"detector": "leader", "auroc": "best"})
best = best.sort_index(kind="stable")[["run", *PAIR, "kind", "saturated", "leader", "best"]]
run.table("pairs", best, PAIR).leader.value_counts().to_frame().T

# %% [markdown]
# That counts the pairs on which each detector is the best single one. Regrets are measured from that best.
#
# ### The detectors that may be ranked
#
# Means can be ranked only if they are over the same pairs and networks. That holds within our fusion
# run, and for a fusion run of yours that differs from it only in its detectors.

# %%
ours = fusions[PUBLISHED].parameters
SETUP = {*ours, "train_images"} - {"detectors", "retrain"}
alike = [
    name
    for name, results in fusions.items()
    if all(results.parameters.get(key) == ours.get(key) for key in SETUP)
]

# %% [markdown]
# A fusion run with a `model` of yours can be ranked too, but only on that network. We take the
# rankings of both sorts, with each detector's cost in forward passes.

# %%
tables = []
for name, results in fusions.items():
    if "rankings" in results.record["tables"]:
        table = results["rankings"].merge(results["cost"], "left", on="detector").assign(run=name)
        named = study.networks(results, table)
        tables.append(table.assign(network=named)[(name in alike) | (named != table.network)])
standings = pd.concat(tables, ignore_index=True)


# %% [markdown]
# Each row of a ranking is a mean over some of the pairs. A pair counts towards its own kind and, if
# it is not corrupted, towards "near and far". A saturated one counts only "with saturated".


# %%
def pooled(table):
    """Repeat each row under every kind that it counts towards."""
    oods = table[table.kind != "corrupted"]
    own = table[~table.saturated & (table.kind != "near and far")]
    both = oods[~oods.saturated].assign(kind="near and far")
    return pd.concat([both, own, oods.assign(kind="with saturated")])


# %% [markdown]
# Your run measured regret against its own detectors, so we put in the regrets against the
# yardstick. It did not play our leader either, so we cannot say whether it is `tied` with that.

# %%
KEYS, AUROC = ["run", "network", "kind", "detector"], {"auroc": ("low", "high")}
regrets = pooled(scored.merge(best[[*PAIR, "best"]], on=PAIR))
regrets["regret"] = regrets.best - regrets.auroc
regrets = pd.concat([regrets, regrets.assign(network="all")]).groupby(KEYS).regret
regrets = regrets.agg(mean_regret="mean", worst_regret="max").round(4)
standings = standings.drop(columns=regrets.columns).join(regrets, on=KEYS)
standings["tied"] = standings.tied.mask(standings.run.isin(alike[1:]))
standings = standings.sort_values("auroc", ascending=False, kind="stable").round(4)
standings = run.table("standings", standings.set_index(KEYS).reset_index(), KEYS, AUROC)

# %% mystnb={"image": {"alt": "Each detector's mean AUROC on near, far and corrupted images, shaded by its gap to the leader."}}
overall = standings[(standings.run == PUBLISHED) & (standings.network == "all")]
order = list(overall.detector[overall.kind == "near and far"])
figures.behind_the_leader(overall.assign(column=overall.kind).sort_values("kind"), order)

# %% [markdown]
# A box marks the leader of a column, and any detector that it does not beat. See whether one
# detector has a box in every column.
#
# ### On foundation models
#
# The foundation study has other pairs and far fewer images, so it gets rankings of its own: one for
# each model and group of pairs. Regret is behind the best single detector on that same model.

# %%
tables = []
for name, results in [(PUBLISHED, study.published_run("foundation")), *runs]:
    if results.record["study"] == "foundation":
        tables.append(study.by_model(results).assign(run=name))
pretrained = run.table("pretrained", pd.concat(tables).set_index(KEYS).reset_index(), KEYS, AUROC)
pretrained.groupby(["run", "network", "kind"]).detector.first().unstack()

# %% [markdown]
# Each cell names the leader. Compare it with the leaders above.
#
# ### Every other method
#
# Each study keeps a table `metrics`, with a row for each network, pair, detector and seed. Some have
# more labels. `USUAL` gives a label's value in the study's usual setting. Any other label stops the
# lab in a run of ours. In one of yours, it makes another method of a detector.

# %%
USUAL = {"pairs": {"data": "full"}, "screening": {"outliers": 100}}
tables = []
for name, results in runs:
    source = results.record["study"]
    table = study.entries(results, USUAL.get(source, {}), strict=name == PUBLISHED)
    tables.append(table.assign(run=name, study=source))
entries = pd.concat(tables, ignore_index=True)
entries = entries.merge(best.drop(columns=["run", "leader"]), "left", on=PAIR)

# %% [markdown]
# Several studies score the same detector. One name must mean one method, so on the same images such
# a *copy* must have the figure that is ranked above.

# %%
SAME = [*PAIR, "detector", "seed", "n_id", "n_ood"]
yours = entries.run != PUBLISHED
originals = entries[~yours & (entries.study == "fusion")]
copies = entries[~yours & (entries.study != "fusion") & entries.usual]
copies = copies.merge(originals[[*SAME, "auroc"]], on=SAME, suffixes=("", "_ranked"))
copies["gap"] = (copies.auroc - copies.auroc_ranked).abs()
gaps = copies.groupby(["run", "study", "detector"]).gap.agg(rows="size", largest_gap="max")
gaps = gaps.round(4).reset_index()
run.table("copies", gaps, ["run", "study", "detector"]).nlargest(3, "largest_gap")

# %% [markdown]
# A gap well above zero would mean that two methods share a name.
#
# ### What is left out
#
# A row of ours needs a yardstick. One of yours is kept without, if it is about your `model` or a
# pair that we know. And if a run has several rows for one method, pair and seed, it varied something
# that we do not know of, so their mean would be meaningless.


# %%
def among(table, columns):
    """Say which entries agree with some row of the table on these columns."""
    return pd.MultiIndex.from_frame(entries[columns]).isin(table.set_index(columns).index)


METHOD = ["run", "study", "network", "detector", "variant", "sees"]
models = [name for name, results in runs if results.parameters.get("model")]
welcome = yours & (entries.run.isin(models) | among(best, ["id", "ood"]))
ranked = among(standings, ["run", "network", "detector"])

# %% [markdown]
# A plain join would drop such rows without a word. We give each the first reason that applies, and
# count them.

# %%
REASONS = {
    "not the study's usual setting": ~entries.usual,
    "its detector is ranked": ranked,
    "no fusion run has this network and pair": entries.best.isna() & ~welcome,
    "saturated pair": entries.saturated.eq(True) & ~yours,
    "several rows for one method, pair and seed": entries.duplicated(
        [*METHOD, "id", "ood", "seed", "usual"], keep=False
    ),
}
applies = pd.DataFrame(REASONS)
entries["reason"] = applies.idxmax(axis=1).where(applies.any(axis=1))

# %%
counts = entries.groupby(["run", "study", "reason"], sort=False).size().reset_index(name="rows")
for row in counts.itertuples():
    if row.run != PUBLISHED and row.reason != "its detector is ranked":
        run.note(f"Rows of {row.run} left out ({row.reason}): {row.rows}.")
run.table("left_out", counts, ["run", "study", "reason"])

# %% [markdown]
# If a run of yours is missing below, its reason is here. If one of ours were, or had repeated rows,
# the join would have gone wrong, so we stop.

# %%
kept = entries[entries.reason.isna()]
lost = set(STUDIES[1:]) - set(kept.study[kept.run == PUBLISHED])
lost |= set(counts.study[(counts.run == PUBLISHED) & counts.reason.str.startswith("several")])
if lost:
    raise ValueError(f"The published runs of {sorted(lost)} do not join. See:\n{counts}")
run.table("metrics", kept[[*METHOD, "id", "ood", "seed", "auroc"]], [*METHOD, "id", "ood", "seed"])

# %% [markdown]
# ### Each method beside MSP
#
# The other methods ran on different pairs, so beside each we put the AUROCs of MSP and fusion on
# its own pairs. MSP's comes from the same run if that has one, since it may score fewer images.

# %%
RUN = ["run", "study", *PAIR]
own_msp = entries[entries.usual & (entries.detector == "msp")]
own_msp = own_msp.groupby(RUN).auroc.mean().rename("own_msp")
rivals = yardstick.pivot_table("auroc", PAIR, "detector").reindex(columns=["msp", "fusion"])
kept = kept.assign(kind=kept.kind.fillna("near and far"), saturated=False)
by_pair = kept.groupby([*METHOD, "id", "ood", "kind", "saturated"], sort=False, as_index=False)
means = by_pair[[*study.FIGURES, "best"]].mean().join(own_msp, on=RUN).join(rivals, on=PAIR)
means = means.assign(msp=means.own_msp.fillna(means.msp), regret=means.best - means.auroc)

# %% [markdown]
# A mean is given only if every one of the method's pairs has the figure.

# %%
means = pooled(means)
by_method = means[means.kind != "with saturated"].groupby([*METHOD, "kind"], sort=False)
methods = by_method[[*study.FIGURES, "msp", "fusion"]].mean(skipna=False)
methods["gain"] = methods.auroc - methods.msp
methods["worst_regret"] = by_method.regret.max(skipna=False)
methods = methods.assign(pairs=by_method.size()).round(4).reset_index()
run.table("methods", methods, [*METHOD, "kind"])
run.finish()
shown = methods[methods.kind == "near and far"]
shown = shown[(shown.network == "small") | (shown.run != PUBLISHED)]
shown[[*METHOD, "pairs", "auroc", "msp", "fusion", "worst_regret", "accuracy"]]

# %% [markdown]
# Read `auroc` against `msp` along a row, and never down the column. `sees` says whether the method
# saw OOD images beforehand.
#
# ## Summary
#
# - Means can be ranked only if they are over the same pairs and networks.
# - Elsewhere, compare each method with a baseline on its own pairs.
# - Regret needs one yardstick for every study.
# - A join can lose rows. Count them, and say why.
#
# ## Exercises
#
# Try each one before you read the [solutions](../book/solutions/leaderboard.ipynb). The claim to
# criticise is made up.
#
# ### 1. Predict: a run on other pairs
#
# Run the pairs lab with its defaults, and put the folder of its results in `own_runs`. Write down
# where you expect its rows to appear, and whether any published figure will change. What if you add
# a run of the fusion lab too?
#
# ### 2. Implement: a fair gain
#
# A method ran on only some of the pairs. Write the function that says how far it is ahead of MSP.

# %% tags=["exercise"]
import numpy as np

from oodlib.book.exercises import agrees, check


def gain(own, msp):
    """Return a method's mean lead over MSP.

    Both are arrays with an AUROC for each pair. `own` is NaN where the method did not run.
    """
    raise NotImplementedError


# %% tags=["check"]
from oodlib.studies import leaderboard as study

with check():
    baseline = np.array([60.0, 90, 75])
    assert np.isclose(gain(np.array([70.0, 95, 75]), baseline), 5), "Take its mean less MSP's."
    found = gain(np.array([np.nan, 88, np.nan]), baseline)
    assert np.isclose(found, -2), "Average MSP only over the pairs that the method ran on."
    agrees(gain, study.gain, study.draw_aurocs)

# %% [markdown]
# ### 3. Criticise: top of the table
#
# > We sorted the table of other methods by mean AUROC. Ours is at the top, and its worst regret is
# > below zero, so it is the best detector to deploy.
#
# Name three columns of `methods` that you would read before agreeing, and say what each could show.
