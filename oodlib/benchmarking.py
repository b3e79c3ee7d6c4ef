"""Rank any detectors on any activations, in one call."""

import warnings
from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from oodlib._utils.tables import declaring, group_of
from oodlib.activations import Activations
from oodlib.data.embeddings import check_alike
from oodlib.detectors import Detector, sharing
from oodlib.detectors.base import numbered_alike
from oodlib.detectors.copies import near_copies, shared_images
from oodlib.detectors.tuning import candidates, choose
from oodlib.score_table import SEES, ScoreTable, image_labels

#: Well-known detectors of logits, of features and of both. None needs another forward pass.
USUAL = (
    *("msp", "energy", "gen", "react", "vim", "fusion"),
    *("mahalanobis", "mahalanobis_pp", "relative_mahalanobis", "knn", "nearest_neighbour"),
)


@sharing()
def benchmark(
    train: Activations,
    test: Activations,
    oods: Mapping[str, Activations],
    detectors: Sequence[Any] | None = None,
    calibration: Activations | None = None,
    *,
    groups: Mapping[str, Sequence[str]] | None = None,
    tuning: tuple[Activations, Activations | Mapping[str, Activations]] | None = None,
) -> pd.DataFrame:
    """Fit each detector on ``train``, and rank them by how well they tell ``test`` from OOD sets.

    A detector that refuses these activations, as for want of logits, is left out and named.

    Args:
        train: Activations of the ID images that the detectors learn from.
        test: Those of other ID images.
        oods: Those of each OOD set, by name.
        detectors: Anything that :func:`oodlib.detectors.create` takes. An instance is copied, and
            is not fitted itself. By default, eleven well-known detectors. A list of values, as
            in ``{"knn": {"k": [1, 10, 50]}}``, is searched on ``tuning``. A tuple, a setting of an
            instance, and a list for a setting whose type is a list are each one value.
        calibration: Those of held-out ID images, for the detectors that standardise their scores.
        groups: The names of the OOD sets in each group, as in ``{"near": ["cifar100"]}``.
            :func:`paper_table` gives each group a mean.
        tuning: Activations of ID and of OOD images that are in neither ``train`` nor a test set.
            The settings with the best AUROC on these serve for every OOD set. Give the OOD ones by
            name, as in ``oods``, to say where they come from: a tuned row then ``sees`` the
            ``"target"`` on the set of that name, and ``"outliers"`` on the others. With no name
            they could be of any set, so it sees the ``"target"`` on all.

    Returns:
        A row for each OOD set and detector, best first, with the columns of ``metrics.csv``.
        ``rank`` is the place on that OOD set. ``difference`` is the AUROC less the best one's, with
        DeLong's paired 95% interval in ``difference_low`` and ``difference_high``: where that holds
        zero, these images do not tell the two apart. A search is one row, such as
        ``"knn(k=tuned)"``, and ``chosen`` names the detector that won it. ``attrs["left_out"]``
        maps each detector that was left out to the reason.
    """
    tuning_id, tuning_oods = _tuning_sets(tuning)
    _check_sets(train, test, oods, calibration, tuning_id, tuning_oods)
    group = group_of(groups or {}, oods)
    rows = _rows(USUAL if detectors is None else detectors, tuning is not None)
    board, left_out, chosen = ScoreTable(), {}, {}
    accuracy = numbered_alike(test, train).accuracy
    known_ids, *unknown_ids = _ids([test, *oods.values()])
    for name in list(rows):
        rivals = rows.pop(name)  # so that only one fit is in memory
        if lacking := _lacking(next(iter(rivals.values())), train, [test, *oods.values()]):
            left_out[name] = f"needs {' and '.join(lacking)}"
            continue
        try:
            if tuning_id is not None and name not in rivals:
                chosen[name] = choose(
                    rivals, train, calibration, tuning_id, [*tuning_oods.values()]
                )
            detector = rivals[chosen.get(name, name)].fit(train, calibration)
            known, *unknowns = map(detector.score, [test, *oods.values()])
        except ValueError as error:
            left_out[name] = str(error).rstrip(".")
            continue
        for ood, unknown, ids in zip(oods, unknowns, unknown_ids, strict=True):
            images = np.r_[known_ids, ids], image_labels(test, oods[ood])
            labels: dict[str, Any] = {"id": "id", "ood": ood, "detector": name, "seed": 0}
            tuned_on = "target" if tuning_oods.keys() & {ood, None} else "outliers"
            sees = max(detector.sees, tuned_on if name in chosen else "id", key=SEES.index)
            board.add(known, unknown, *images, **labels, sees=sees, accuracy=accuracy)
    reasons = "; ".join(
        f"{', '.join(name for name in left_out if left_out[name] == reason)} ({reason})"
        for reason in dict.fromkeys(left_out.values())
    )
    if not board:
        raise ValueError(f"No detector can run on these activations: {reasons}.")
    if left_out and detectors is None:
        print(f"Left out: {reasons}.")
    elif left_out:
        warnings.warn(f"Left out: {reasons}.", stacklevel=3)
    table = _ranked(board)
    if groups:
        table["group"] = table["ood"].map(group)
    if tuning is not None:
        table["chosen"] = table["detector"].map(chosen)
    table.attrs["left_out"] = left_out
    return table


def _rows(specs: Any, tuning: bool) -> dict[str, dict[str, Detector]]:
    """Return the candidates for each row of the table."""
    if isinstance(specs, str | Mapping | Detector | type):
        specs = [specs]
    rows: dict[str, dict[str, Detector]] = {}
    for name, rivals in (candidates(spec, tuning) for spec in specs):
        if name in rows:
            raise ValueError(f"The detector {name} is listed twice.")
        rows[name] = rivals
    if not rows:
        raise ValueError("The list of detectors is empty.")
    return rows


def _tuning_sets(tuning: Any) -> tuple[Activations | None, dict[str | None, Activations]]:
    """Return the ID set and the OOD sets by name. One that was given no name is under ``None``."""
    match tuning:
        case None:
            return None, {}
        case [Activations() as known, Activations() as unknown]:
            return known, {None: unknown}
        case [Activations() as known, Mapping() as unknowns] if unknowns:
            return known, dict(unknowns)
    raise TypeError("tuning must be Activations of ID and of OOD images: tuning=(id_val, ood_val).")


def _check_sets(
    train: Activations,
    test: Activations,
    oods: Mapping[str, Activations],
    calibration: Activations | None,
    tuning_id: Activations | None,
    tuning_oods: dict[str | None, Activations],
) -> None:
    """Refuse here what is wrong with the input, so that it is never a reason to leave one out."""
    if not isinstance(oods, Mapping) or not oods:
        raise ValueError('Give each OOD set a name, as in benchmark(train, test, {"far": ood}).')
    fitted = {"train": train} | ({} if calibration is None else {"calibration": calibration})
    scored = {"test": test} | {f"the OOD set {name!r}": ood for name, ood in oods.items()}
    tuned = {} if tuning_id is None else {"the ID tuning set": tuning_id}
    for key, found in tuning_oods.items():
        tuned["the OOD tuning set" + ("" if key is None else f" {key!r}")] = found
    sets = fitted | tuned | scored
    widths: dict[str, int] = {}
    for name, found in sets.items():
        if not isinstance(found, Activations):
            raise TypeError(
                f"{name} must be Activations, not {type(found).__name__}. "
                "Wrap arrays in Activations(features=...), or read a file with read_embeddings."
            )
        if len(found) < 2:
            raise ValueError(f"{name} has {len(found)} images, but needs at least two.")
        fields = [field for field in ("features", "logits", "blocks") if _has(found, field)]
        for field, width in found.require(fields, f"benchmark, in {name},").items():
            if widths.setdefault(field, width) != width:
                raise ValueError(f"The {field} of {name} are {width} wide, not {widths[field]}.")
        if found.features is not None and train.features is not None:
            check_alike(found, train, name)
    apart = [*product(fitted | tuned, scored), *product(["train"], fitted | tuned)]
    for source, name in apart:
        if name != source and (again := shared_images(sets[source], sets[name])):
            raise ValueError(
                f"{again} images of {name} are also in {source}. That overlap flatters a "
                "detector: keep each image in one set."
            )
    for source, name in [("train", "test"), *product(tuned, scored)]:
        seen, new = sets[source].features, sets[name].features
        if seen is not None and new is not None and (copies := near_copies(seen, new)):
            raise ValueError(
                f"{len(copies)} rows of {name}, such as row {copies[0]}, have the features of a "
                f"row of {source}, but for rounding. That overlap flatters a detector: keep each "
                "input in one set, however it is padded or batched."
            )


def _has(activations: Activations, field: str) -> bool:
    value = getattr(activations, field)
    return bool(value) if isinstance(value, Mapping) else value is not None


def _lacking(detector: Detector, train: Activations, scored: list[Activations]) -> list[str]:
    unscored = [f for f in detector.needs if not all(_has(found, f) for found in (train, *scored))]
    unfitted = [field for field in detector.fit_needs if not _has(train, field)]
    return list(dict.fromkeys(unscored + unfitted))


def _ids(sets: list[Activations]) -> list[np.ndarray]:
    """Return each set's ids or, unless all have them, row numbers that go on from set to set."""
    if all(found.ids is not None for found in sets):
        return [found.ids.numpy() for found in sets]
    ends = np.cumsum([len(found) for found in sets])
    return np.split(np.arange(ends[-1]), ends[:-1])


def _ranked(board: ScoreTable) -> pd.DataFrame:
    parts = []
    for ood, rows in board.metrics().groupby("ood", sort=False):
        rows = rows.sort_values("auroc", ascending=False, kind="stable")
        duels = board.compare([(name, rows["detector"].iloc[0]) for name in rows["detector"]])
        duels = duels[duels["ood"] == ood].set_axis(rows.index)
        rows["rank"] = rows["auroc"].rank(method="min", ascending=False).astype(int)
        rows["difference"] = duels["difference"]
        rows["difference_low"], rows["difference_high"] = duels["low"], duels["high"]
        parts.append(rows)
    intervals = {name: (f"{name}_low", f"{name}_high") for name in ("auroc", "difference")}
    table = pd.concat(parts, ignore_index=True)
    return declaring(table, ["id", "ood", "detector", "seed"], **intervals)
