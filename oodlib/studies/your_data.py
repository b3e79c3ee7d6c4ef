"""What the ``your_data`` lab calls: a trial on embeddings, and guards on folders that we draw."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from oodlib import calibration, detectors, metrics, models
from oodlib._utils import hardware
from oodlib._utils.names import check_name
from oodlib.activations import Activations
from oodlib.data import IDData, ImageSet, OODData, bundled, parquet, sources
from oodlib.data.columns import holds_embeddings
from oodlib.data.embeddings import known_rows, read_embeddings
from oodlib.data.images import hold_out_test, image_id, without_near_copies
from oodlib.data.splits import TUNING_SHARE, require_filled
from oodlib.detectors import DegenerateFitWarning, Detector
from oodlib.detectors.probes import fit_probe
from oodlib.experiment import Run, Trial
from oodlib.experiment.backbones import CALIBRATION_SHARE
from oodlib.experiment.protocol import limit_training
from oodlib.guarding import DEFAULT_DETECTOR
from oodlib.guarding.fitting import Head, Plan, divide, fit_and_calibrate, hold_out, with_head
from oodlib.guarding.image_adapter import uncrop
from oodlib.guarding.pages import Pages
from oodlib.statistics import student_margin

DEFAULT = DEFAULT_DETECTOR
FIGURES = ("auroc", "caught", "false_alarms")
COLUMNS = ["size", "classes", "draw", "detector", "ood", "warned", *FIGURES]
INTERVALS = {name: (f"{name}_low", f"{name}_high") for name in FIGURES}
GAINS = INTERVALS | {
    name: (f"{name}_low", f"{name}_high") for name in ("auroc_gain", "caught_gain")
}


@dataclass(frozen=True, eq=False, repr=False)
class EmbeddingTrial(Trial):
    """Its sets hold, in the place of each image, ``width`` features and then any logits."""

    width: int
    head: Head | None

    def activations(self, images: ImageSet) -> Activations:
        features, logits = images.images.tensor_split([self.width], 1)
        found = Activations(features=features.contiguous(), labels=images.labels, ids=images.ids)
        return with_head(found, *self.head) if self.head else replace(found, logits=logits)


def uses_embeddings(id_set: str, ood_sets: Sequence[str], model: Any, columns: Any) -> bool:
    """Tell whether the sets are files of embeddings, and refuse a mixture."""
    embedded = holds_embeddings(id_set)
    if others := [name for name in ood_sets if holds_embeddings(name) != embedded]:
        raise ValueError(f"{id_set!r} and {others[0]!r} must both be embeddings, or both images.")
    if (model if embedded else columns) is not None:
        name, kind = ("model", "embeddings") if embedded else ("embedding_columns", "images")
        raise ValueError(f"{name} does not apply to {id_set!r}, which holds {kind}.")
    return embedded


def embedding_trial(
    id_set: str,
    ood_sets: Sequence[str],
    columns: Mapping[str, Any] | None = None,
    train_images: int | None = None,
) -> EmbeddingTrial:
    """Split the files as folders are split. Without logits, fit a head on the training part.

    ``columns`` holds options of :func:`~oodlib.read_embeddings`.
    """
    if not isinstance(columns, Mapping | None):
        raise ValueError(f"embedding_columns must be like {{labels: species}}, not {columns!r}.")
    for role in columns or {}:
        check_name("entry of embedding_columns", role, ["labels", "features", "logits", "ignore"])
    first = read_embeddings(id_set, **columns or {})
    known = known_rows(first)
    if known.labels is None or len(known.labels.unique()) < 2:
        raise ValueError(
            f"As ID data, {id_set!r} needs labels of two classes or more. Name their column or "
            "their file in embedding_columns, as in {labels: species}."
        )
    count = 0 if known.logits is None else known.logits.shape[1]
    whole = _as_set(id_set, known, count)
    rest, test = hold_out_test(*without_near_copies([whole]))
    calibration, train = rest.split(CALIBRATION_SHARE)
    require_filled(id_set, data := IDData(train, calibration, test))
    data = limit_training(data, train_images)
    oods = {}
    for name in ood_sets:
        found = known_rows(replace(read_embeddings(name, like=first), labels=None, classes=None))
        oods[name] = OODData(*_as_set(name, found, count).without(whole).split(TUNING_SHARE))
        require_filled(name, oods[name])
    if missing := sorted(set(whole.labels.tolist()) - set(train.labels.tolist())):
        raise ValueError(f"{id_set!r} has no training row of {train.classes[missing[0]]!r}.")
    head = None
    if not count:
        weight, bias = fit_probe(data.train.images, data.train.labels)
        head = weight.float(), bias.float()
    return EmbeddingTrial(id_set, 0, nn.Identity(), data, oods, known.features.shape[1], head)


def _as_set(name: str, found: Activations, logits: int) -> ImageSet:
    if logits and (found.logits is None or found.logits.shape[1] != logits):
        raise ValueError(
            f"{name!r} lacks the {logits} logits of the ID set. Give them too, or leave them out "
            "with embedding_columns: {ignore: 'logit*'}."
        )
    rows = torch.cat([found.features, found.logits], 1) if logits else found.features
    labels = torch.zeros_like(found.ids) if found.labels is None else found.labels
    return ImageSet(name, rows, labels, found.ids, found.classes or (name,))


def usual_detectors() -> list[str]:
    """Name every detector but those for foundation models."""
    return [name for name in detectors.names() if name not in detectors.FOR_FOUNDATION_MODELS]


def fit_as_guard(name: str, train: Activations) -> Detector:
    """Fit a detector on training images alone, so that others are left to set its threshold."""
    detector = detectors.create(name)
    with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
        return detector.fit(*hold_out(detector, train))


def draw_folders(
    pool: Activations, sizes: Sequence[int], class_counts: Sequence[int], draws: int
) -> Iterator[tuple[dict[str, int], Activations]]:
    """Yield what each folder is, and its images: some classes, evenly filled, in random order.

    A folder that the pool's smallest classes could not fill is passed over.
    """
    labels = pool.labels.numpy()
    counts = np.sort(np.bincount(labels))
    for size, classes, draw in product(sizes, class_counts, range(draws)):
        if classes <= min(size, len(counts)) and size <= counts[:classes].sum():
            rng = np.random.default_rng([size, classes, draw])
            chosen = rng.choice(len(counts), classes, replace=False)
            rows = rng.permutation(np.flatnonzero(np.isin(labels, chosen)))
            places = pd.Series(rows).groupby(labels[rows]).cumcount().to_numpy()
            rows = rng.permutation(rows[places.argsort(kind="stable")[:size]])
            yield {"size": size, "classes": classes, "draw": draw}, pool[rows]


def try_guard(
    name: str, folder: Activations, test: Activations, oods: Mapping[str, Activations], rate: float
) -> list[dict[str, object]]:
    """Return a row for each OOD set, or none if ``guard fit`` would refuse this folder.

    Of ``test``, only the folder's classes are used.
    """
    classes, numbers = folder.labels.unique(return_inverse=True)
    folder = folder.with_rows(folder.rows() | {"labels": numbers})
    plan = Plan(detectors.create(name), rate, None)
    try:
        with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
            train, held, _ = divide(folder, plan, list(map(str, classes.tolist())))
            fitted, held_out = fit_and_calibrate(plan, train, held)
        parts = [test[torch.isin(test.labels, classes)], *oods.values()]
        known, *unknown = (fitted.score(with_head(p, held.weight, held.bias)) for p in parts)
    except ValueError:
        return []
    threshold = calibration.threshold(held_out, rate)
    return [
        {
            "detector": name,
            "ood": ood,
            "warned": bool(fitted.warnings_),
            "auroc": metrics.auroc(known, scores),
            "caught": float((scores > threshold).double().mean()),
            "false_alarms": float((known > threshold).double().mean()),
        }
        for ood, scores in zip(oods, unknown, strict=True)
    ]


def as_a_guard_reads(
    run: Run, domain: str, count: int, model_name: str, whole: bool
) -> Activations:
    """Run a model over at most ``count`` images of a set, as many of each class, as a guard does.

    It sees each ``whole``, or else its centre.
    """
    path = sources.locate(domain, "ood")
    labelled, classes = (
        (parquet.read(path), parquet.class_names(path)) if path else bundled.SETS[domain]()
    )
    table = pd.DataFrame([(image_id(image), image, label) for image, label in labelled])
    table = table.drop_duplicates(0).sort_values(0).groupby(2).head(count // len(classes))
    model = hardware.place(models.load(model_name))
    if whole:
        uncrop(model)
    pages = Pages(iter(table[1]), model.preprocessing.side, whole)
    pixels = torch.cat([(255 * batch).round().byte() for batch in pages])
    ids, labels = torch.tensor(table[0].tolist()), torch.tensor(table[2].tolist())
    images = ImageSet(domain, pixels, labels, ids, classes)
    run.used_images("domain", images)
    found = Trial(domain, 0, model, IDData(images, images, images), {}).activations(images)
    return Activations(features=found.features, blocks=found.blocks, labels=labels, ids=ids)


def half_known(found: Activations, size: int, draw: int) -> tuple[Activations, ...]:
    """Draw half of the classes, and return a folder of them, their other images, and the rest."""
    rng, labels = np.random.default_rng(draw), found.labels.numpy()
    classes = np.unique(labels)
    known = np.isin(labels, rng.choice(classes, (len(classes) + 1) // 2, replace=False))
    rows = rng.permutation(np.flatnonzero(known))
    return found[rows[:size]], found[rows[size:]], found[~known]


def over_draws(rows: pd.DataFrame, by: Sequence[str], baseline: str) -> pd.DataFrame:
    """Average each guard's figures, and its gains on the ``baseline`` guard with the same folder.

    The intervals are Student's, over the draws. Any domains that are not in ``by`` count equally.
    """
    theirs = rows[rows.guard == baseline]
    paired = rows.merge(theirs, on=["role", "domain", "draw"], suffixes=("", "_before"))
    for name in ("auroc", "caught"):
        paired[f"{name}_gain"] = paired[name] - paired[f"{name}_before"]
    each = paired.groupby([*by, "guard", "draw"], sort=False)[list(GAINS)].mean()
    groups = each.groupby([*by, "guard"], sort=False)
    table, margins = groups.mean(), groups.sem().mul(student_margin(1, groups.size()), axis=0)
    bounds = (table - margins).add_suffix("_low"), (table + margins).add_suffix("_high")
    return pd.concat([table, *bounds], axis=1).reset_index()


def over_folders(rows: pd.DataFrame, by: Sequence[str]) -> pd.DataFrame:
    """Average each group's folders, with Student's 95% interval. A folder's OOD sets count once."""
    each = rows.groupby(list(dict.fromkeys([*by, "size", "classes", "draw"])), sort=False)
    groups = each[[*FIGURES, "warned"]].mean().groupby(list(by), sort=False)
    table = pd.DataFrame({"folders": groups.size(), "warned": groups["warned"].mean()})
    for name in FIGURES:
        mean = groups[name].mean()
        margin = student_margin(groups[name].sem(), table.folders)
        low, high = (mean - margin).clip(0, 1), (mean + margin).clip(0, 1)
        table = table.assign(**{name: mean, f"{name}_low": low, f"{name}_high": high})
    return table.reset_index()


def calibration_rows(sources: list[str], share: float) -> np.ndarray:
    """The exercise's reference: the rows of the first sources that together hold the share."""
    _, numbers, counts = np.unique(sources, return_inverse=True, return_counts=True)
    return np.flatnonzero(numbers <= np.searchsorted(counts.cumsum(), share * len(sources)))


def draw_sources(random: np.random.Generator) -> tuple[list[str], float]:
    """Return the sources of 16 rows, and a share in eighths, which has no rounding error."""
    return random.choice(list("abcde"), 16).tolist(), int(random.integers(1, 7)) / 8
