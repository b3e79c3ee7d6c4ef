"""What the ``screening`` lab calls: pools drawn from stored scores, side analyses and claims."""

import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import product
from typing import Any, Self

import numpy as np
import pandas as pd
import torch
from scipy.stats import false_discovery_control
from torchvision.models import resnet18

from oodlib import detectors, models
from oodlib._utils import hardware
from oodlib._utils.timing import race
from oodlib.activations import Activations
from oodlib.data import STRENGTHS, corrupt
from oodlib.detectors.fusion import LEAST_CALIBRATION
from oodlib.experiment import Run, Scoreboard, Setup, Trial, tasks
from oodlib.experiment.claims import MARGIN, OURS, against
from oodlib.screening import discoveries, drift_of_scores, screen
from oodlib.statistics import judge_mean, outcome, share

_KEYS = ["designed", "network", "id", "ood", "outliers", "detector"]
_MATCHES = [("screening", "fusion"), ("screening", "best_in_hindsight")]


@dataclass(frozen=True, eq=False)
class Supply:
    """A trial's held-out ID images and its other sets, each scored once by every fixed detector.

    Attributes:
        given: The lab's parameters.
        trial: Where the images came from.
        labels: Its ``network``, its ``id`` set, and whether screening was ``designed`` on it.
        seed: Decides the pools.
        rows: The activations of all the images.
        null: The row numbers of the null part, which also standardises the detectors' scores.
        known: Those of the other ID images.
        others: Those of each OOD set, or other set of images.
        scores: Each detector's score of every row.
    """

    given: Mapping[str, Any]
    trial: Trial
    labels: dict[str, Any]
    seed: int
    rows: Activations
    null: np.ndarray
    known: np.ndarray
    others: dict[str, np.ndarray]
    scores: dict[str, np.ndarray]

    @classmethod
    def of(
        cls,
        given: Mapping[str, Any],
        trial: Trial,
        others: Mapping[str, Activations],
        **labels: Any,
    ) -> Self:
        """Set the null part aside at random, and fit fusion and the lab's ``detectors``."""
        sets = [trial.calibration, trial.test, *others.values()]
        rows = Activations.concatenate([replace(part, images=None) for part in sets])
        ends = np.cumsum([len(part) for part in sets])
        held, *places = np.split(np.arange(len(rows)), ends[1:-1])
        held = np.random.default_rng(trial.seed).permutation(held)
        null, known = np.split(held, [given["null_images"]])
        scores = {}
        for name in dict.fromkeys(["fusion", *map(detectors.label, given["detectors"])]):
            detector = detectors.create(name).fit(trial.train, rows[null])
            scores[name] = detector.score(replace(rows, ids=None)).numpy()  # the null part too
        named = dict(zip(others, places, strict=True))
        return cls(given, trial, labels, trial.seed, rows, null, known, named, scores)

    def draw(self, ood: str, outliers: int, inliers: int, number: int) -> "Pool":
        """Draw a calibration part and a pool. The same arguments give the same images."""
        name = f"{self.labels['network']} {ood}".encode()
        random = np.random.default_rng([outliers, inliers, self.seed, number, *name])
        count = self.given["calibration_images"]
        known = take(self.known, count + inliers, "more held-out ID images", random)
        unknown = take(self.others[ood], outliers, f"images of {ood}", random)
        labels = {"ood": ood, "inliers": inliers, "outliers": outliers}
        labels |= {"seed": self.seed, "draw": number}
        return Pool(self, self.labels | labels, known[:count], known[count:], unknown)


@dataclass(frozen=True, eq=False)
class Pool:
    """Row numbers in a supply: of the calibration part, and of a pool's ID and OOD images."""

    supply: Supply
    labels: dict[str, Any]
    calibration: np.ndarray
    inliers: np.ndarray
    outliers: np.ndarray

    @property
    def mixture(self) -> np.ndarray:
        """All three, in that order."""
        return np.concatenate([self.calibration, self.inliers, self.outliers])

    def flags(self, scores: np.ndarray) -> np.ndarray:
        """From a score for each row of the mixture, flag the pool's images."""
        calibration, pool = np.split(scores, [len(self.calibration)])
        return discoveries(calibration, pool, self.supply.given["false_discovery_rate"]).flagged

    def enter(self, board: Scoreboard, name: str, scores: np.ndarray) -> dict[str, Any]:
        """Enter the mixture's scores. Return a row with the shares ``caught`` and ``false``."""
        start, count, flagged = len(self.calibration), len(self.inliers), self.flags(scores)
        sees = "id" if name in self.supply.scores else "pool"
        sees = "target" if name == "best_in_hindsight" else sees
        inliers, outliers = np.split(scores[start:], [count])
        ids = self.supply.rows.ids[self.mixture[start:]]
        board.add(inliers, outliers, ids, detector=name, sees=sees, **self.labels)
        caught, false = flagged[count:].mean(), flagged[:count].sum() / max(1, flagged.sum())
        return self.labels | {"detector": name, "caught": caught, "false": false}


Methods = Mapping[str, Callable[[Pool], np.ndarray]]


def take(rows: Any, count: int, what: str, random: np.random.Generator) -> Any:
    """Draw ``count`` different rows, of an array or of activations."""
    if count > len(rows):
        raise ValueError(
            f"A pool needs {count} {what}, but there are {len(rows)}. Ask for fewer, or raise "
            "test_images."
        )
    return rows[random.permutation(len(rows))[:count]]


def check_parameters(run: Run) -> None:
    """Refuse, before any training, the parameters that cannot work."""
    counts = [run.parameters[name] for name in ("draws", "clean_pools", "shifted_pools")]
    outliers = run.parameters["pool_outliers"]
    if min(*counts, len(outliers), *outliers, *run.parameters["pool_inliers"]) < 2:
        raise ValueError(
            "Each count of pools or images must be 2 or more. pool_outliers needs two."
        )


def supplies(run: Run, setup: Setup, trials: Sequence[Trial]) -> list[Supply]:
    """Return a supply for each trial, then for each published network and seed."""
    given, found = run.parameters, []
    for trial in trials:
        run.used(trial)
        labels = {"designed": trial.id in given["designed_on"], "network": setup.name}
        found.append(Supply.of(given, trial, trial.ood, **labels, id=trial.id))
    published = setup.published(given["published_networks"], given["pairs"], given["seeds"][0])
    for name, trial in published.items():
        run.used(trial)
        supply = Supply.of(given, trial, trial.ood, designed=False, network=name, id=trial.id)
        found += [replace(supply, seed=seed) for seed in given["seeds"]]
    return found


def domain_pools(run: Run) -> Iterator[Pool]:
    """Yield pools for each model, domain, draw of the known classes and share of OOD images."""
    given = run.parameters
    for domain in given["domains"]:
        size, count, seeds = given["domain_size"], given["domain_images"], given["domain_draws"]
        halves = tasks.of_domain(domain, size, count, range(seeds))
        for name in given["domain_models"]:
            for trial in tasks.trials(hardware.place(models.load(name)), halves):
                run.used(trial)
                yield from _small_pools(given, trial, name)


def _small_pools(given: Mapping[str, Any], trial: Trial, network: str) -> Iterator[Pool]:
    third = max(LEAST_CALIBRATION, (len(trial.calibration) + len(trial.test)) // 3)
    own = {**given, "null_images": third, "calibration_images": third}
    own["detectors"] = ["kernel_ridge"]
    # Fusion is frozen, so it keeps a k that is too large for such small classes.
    with warnings.catch_warnings(action="ignore", category=detectors.DegenerateFitWarning):
        supply = Supply.of(own, trial, trial.ood, network=network, id=trial.id)
    inliers = min(third, len(supply.known) - third)
    if inliers < 20:
        raise ValueError(f"{trial.id} has too few images to screen. Raise domain_images.")
    for part, number in product(given["domain_shares"], range(given["draws"])):
        outliers = max(2, round(inliers * part / (1 - part)))
        pool = supply.draw(tasks.OTHER_CLASSES, outliers, inliers, number)
        yield replace(pool, labels=pool.labels | {"share": part})


def example(run: Run, pools: Sequence[Pool], methods: Methods) -> pd.DataFrame:
    """Keep every score and flag of these pools."""
    tables = []
    for pool in pools:
        for name, method in methods.items():
            scores = method(pool)
            table = pd.DataFrame({"score": scores[len(pool.calibration) :].round(3)})
            table = table.assign(
                flagged=pool.flags(scores),
                is_ood=table.index >= len(pool.inliers),
                image_id=pool.supply.rows.ids[pool.mixture[len(pool.calibration) :]].numpy(),
            )
            tables.append(table.assign(ood=pool.labels["ood"], detector=name, id=pool.labels["id"]))
    return run.table("example", pd.concat(tables))


def summarise(run: Run, board: Scoreboard, flags: pd.DataFrame) -> pd.DataFrame:
    """Average each method's pools, by seed and then by pair."""
    draws = (
        board.metrics().merge(flags).drop(columns=["inliers", "draw", "auroc_low", "auroc_high"])
    )
    by_seed = draws.groupby([*_KEYS, "seed", "sees"], sort=False, as_index=False).mean()
    run.table("metrics", by_seed.round(4), [*_KEYS, "seed"])
    shares = flags.groupby(_KEYS)[["caught", "false"]].mean()
    summary = board.summary(_KEYS[:-1]).join(shares, on=_KEYS)
    return run.table("summary", summary.round(4), _KEYS, {"auroc": ("low", "high")})


def summarise_domains(run: Run, board: Scoreboard, flags: pd.DataFrame) -> pd.DataFrame | None:
    """Average each method's pools in each domain, and return the means over the domains."""
    if flags.empty:
        return None
    flags = flags.rename(columns={"id": "domain"})
    keys = ["network", "domain", "share", "detector"]
    means = flags.groupby(keys)[["inliers", "outliers", "caught", "false"]].mean()
    table = board.summary(["network", "id", "share"]).rename(columns={"id": "domain"})
    table = table.join(means, on=keys)
    run.table("domains", table.round(4), keys, {"auroc": ("low", "high")})
    matches = [("screening", "fusion"), ("screening", "kernel_ridge")]
    run.table("domain_gains", board.over("network", "id").compare(matches, ["share"]))
    return table.groupby(["share", "detector"])[["auroc", "caught", "false"]].mean()


def mean(run: Run, name: str, flags: pd.DataFrame, by: list[str], column: str) -> pd.DataFrame:
    """Keep a table of the means of ``column``, with an interval over the pools and the seeds."""
    rows = []
    for labels, part in flags.groupby(by, sort=False):
        found = judge_mean([group[column] for _, group in part.groupby("seed")])
        row = dict(zip(by, labels, strict=True)) | {column: found["difference"]}
        row |= {end: np.clip(found[end], 0, 1) for end in ("low", "high")}
        rows.append(row | {"pools": len(part)})
    return run.table(name, pd.DataFrame(rows), by, {column: ("low", "high")})


def without_outliers(run: Run, focus: Supply, methods: Methods) -> pd.DataFrame:
    """Count the alarms on pools of ID images: as they are, corrupted, or of half the classes."""
    given, trial = run.parameters, focus.trial
    unseen = trial.data.test[~torch.isin(trial.data.test.ids, focus.rows.ids[focus.null])]
    copies = {kind: trial.activations(corrupt(unseen, kind, 1)) for kind in STRENGTHS}
    supply = Supply.of(given | {"detectors": []}, trial, copies)
    known, ids, rows = supply.known, supply.rows.ids.numpy(), []
    lower = supply.rows.labels[known].numpy() < len(trial.data.test.classes) / 2
    sources = {"none": known, **supply.others, "half of the classes": known[lower]}
    for shift, source in sources.items():
        pools = []
        for number in range(given["clean_pools" if shift == "none" else "shifted_pools"]):
            random = np.random.default_rng(number)
            held = take(known, given["calibration_images"], "more held-out ID images", random)
            # A pool holds no calibration image, and no corrupted copy of one.
            left = random.permutation(source[~np.isin(ids[source], ids[held])])
            pools.append(Pool(supply, {}, held, left[: given["pool_inliers"][0]], left[:0]))
        for name, method in methods.items():
            alarms = pd.DataFrame(_alarms(pool, method(pool)) for pool in pools)
            row = {"shift": shift, "detector": name} | share([alarms.pop("any")])
            rows.append(row | dict(alarms.mean()))
    table = pd.DataFrame(rows).drop(columns=["seed_min", "seed_max"])
    return run.table("clean", table, ["shift", "detector"], {"share": ("low", "high")})


def _alarms(pool: Pool, scores: np.ndarray) -> dict[str, Any]:
    flagged, p = pool.flags(scores), drift_of_scores(*np.split(scores, [len(pool.calibration)]))
    return {"any": flagged.any(), "flagged": flagged.mean(), "drift": p <= 0.05}


def cost(sizes: Sequence[int]) -> pd.DataFrame:
    """Return a row for each size of ``pool``, with processor ``seconds`` and ``memory_gb``.

    There are as many training images as in the smallest pool, and half as many known ones. The
    memory includes the pool's activations. ``forward_seconds`` is scaled up from one batch.
    """
    generator, network = torch.Generator().manual_seed(0), resnet18().eval().requires_grad_(False)
    images = torch.rand(16, 3, 224, 224, generator=generator)
    forward = race({"forward": partial(network, images)}, 2, "cpu")[0].low.item() / len(images)
    rows = []
    for size in sizes:
        sets = [_random(count, generator) for count in (min(sizes), min(sizes) // 2, size)]
        times, _ = race({"screen": partial(screen, sets[0], sets[1], sets[2])}, 1, "cpu")
        given = sum(matrix.nbytes for part in sets for matrix in part.rows().values()) / 1e9
        rows.append((size, times.seconds.item(), forward * size, times.memory_gb.item() + given))
    return pd.DataFrame(rows, columns=["pool", "seconds", "forward_seconds", "memory_gb"])


def _random(count: int, generator: torch.Generator) -> Activations:
    """Activations as wide as those of a ResNet-18 with ten classes."""
    widths = 512, 10, 64, 64, 128, 128, 256, 256, 512, 512
    features, logits, *blocks = (torch.rand(count, w, generator=generator) for w in widths)
    named = {str(depth): block for depth, block in enumerate(blocks)}
    return Activations(features=features, logits=logits, blocks=named)


def _record_gains(run: Run, board: Scoreboard, judged: Scoreboard) -> None:
    """Keep screening's leads on each pair, network and OOD set, and their means over networks."""
    run.table("gains", board.compare(_MATCHES, _KEYS[:-1]))
    run.table("network_gains", board.compare(_MATCHES, ["designed", "network", "id", "outliers"]))
    judged = judged.over("network", "id")
    by_set = run.table("set_gains", judged.compare(_MATCHES, ["ood", "outliers"]))
    usual = by_set[by_set.outliers == run.parameters["pool_outliers"][0]]
    ranked = usual[usual.b == "best_in_hindsight"].sort_values("difference").ood.tolist()
    groups = {"all sets": judged, "without the best set": judged.only(ood=ranked[:-1])}
    tables = [
        part.compare(_MATCHES, ["outliers"]).assign(sets=name)
        for name, part in groups.items()
        if len(part)
    ]
    keys = ["sets", "outliers", "a", "b"]
    run.table("mean_gains", pd.concat(tables), keys, {"difference": ("low", "high")})


def record_claims(run: Run, board: Scoreboard, flags: pd.DataFrame, domains: Scoreboard) -> None:
    """Judge the targets, each set before its pools were scored, on the held-out pairs if any."""
    given, designed = run.parameters, bool(flags.designed.all())
    (usual, few, *_), rate = given["pool_outliers"], given["false_discovery_rate"]
    judged = board.only(designed=designed)
    _record_gains(run, board, judged)
    caveat = (
        "The held-out pairs share data sets with the design pairs, and this is the second design "
        "that some of them have judged. A pool's OOD images are one set's."
    )

    def claim_lead(claim: str, measure: str, part: Scoreboard, rival: str, caveat: str) -> None:
        found = part.compare([("screening", rival)], []).iloc[0] if len(part) else "None was run."
        run.claim(claim, "", measure, found, caveat, source=OURS, margin=MARGIN)

    networks = judged.only(outliers=usual).over("network", "id")
    lead = f"Its mean lead in AUROC over networks, with {usual} OOD images among "
    lead += f"{given['pool_inliers'][0]} ID ones"
    claim_lead(
        "Screening beats the best ID-only detector of each pair, chosen in hindsight.",
        lead,
        networks,
        "best_in_hindsight",
        caveat,
    )
    claim_lead(
        "It keeps that lead on networks that it met only after its design was fixed.",
        lead,
        networks.only(network=given["added_last"]),
        "best_in_hindsight",
        "These networks share an author and a recipe, and their images had been used before.",
    )
    part = given["domain_shares"][0]
    claim_lead(
        "In a new domain, with a few hundred known images, screening beats the guard's default.",
        f"Its mean lead in AUROC over domains and models, with {part:.0%} of a small pool OOD",
        domains.only(share=part).over("network", "id") if len(domains) else domains,
        "kernel_ridge",
        "Such a pool holds only about ten OOD images.",
    )
    # A worst case has no interval of its own, so this goes by the means of the pairs.
    worst = judged.compare(_MATCHES[:1], _KEYS[:-1]).difference.min()
    run.claim(
        "On no pair does screening fall more than 2 points behind fusion.",
        "",
        f"Its least gain over fusion on any pair, with {usual} OOD images or with {few}",
        {"difference": worst, "low": None, "high": None, "outcome": outcome([worst + 0.02])},
        caveat + " Each pair's figure is a mean over pools, and a single pool can lose more.",
        source=OURS,
    )

    ours = f"outliers == {usual} and detector == 'screening'"
    caught = mean(run, "caught", flags, ["designed", "outliers", "detector"], "caught")
    row = caught[caught.designed == designed].query(ours).iloc[0]
    run.claim(
        "Screening catches 65% of the OOD images.",
        "",
        f"The share caught at a false discovery rate of {rate:.0%}",
        against(row.caught, row.low, row.high, 0.65),
        caveat,
        source=OURS,
    )
    row = mean(run, "false", flags, ["outliers", "detector"], "false").query(ours).iloc[0]
    busy = flags.query(ours).caught.gt(0).mean() > 0.5  # to flag nothing keeps any bound
    run.claim(
        "A score that is learnt from the pool keeps the false discovery rate within its bound.",
        "A theorem of Marandon et al., for any learner.",
        f"The mean share of false flags in {row.pools} pools, against {100 * rate:g}",
        against(row.false, row.low, row.high, rate, sign=-1),
        "The learner is ours. The pools are drawn from the same few thousand images.",
        source="marandon2024",
        conditions={"most pools have flags": busy, "there are 100 pools or more": row.pools >= 100},
    )


def benjamini_hochberg(p_values: np.ndarray, rate: float) -> np.ndarray:
    """Return which p-values are flagged."""
    return false_discovery_control(p_values) <= rate


def draw_p_values(random: np.random.Generator) -> tuple[np.ndarray, float]:
    """Return p-values of which several are small, and a rate."""
    return random.uniform(size=random.integers(5, 12)) ** 3, round(random.uniform(0.05, 0.3), 2)
