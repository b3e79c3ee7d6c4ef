"""What the ``irreducible`` lab calls: the oracle's images, the side analyses, and the claims."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pandas as pd
import torch

from oodlib import models, plots, training
from oodlib._utils import hardware
from oodlib.activations import Activations
from oodlib.data import IDData, ImageSet, OODData, auxiliary, load, load_ood
from oodlib.data.sources import locate
from oodlib.detectors import create
from oodlib.detectors.gaussians import Gaussians
from oodlib.experiment import Run, Scoreboard, Setup, Trial
from oodlib.experiment.backbones import NativeTrial
from oodlib.experiment.discriminators import capacity, oracle
from oodlib.statistics import judge_mean, outcome
from oodlib.studies import published
from oodlib.studies.irreducible_figures import model_name

OWN, BACKBONES, JOINT = "Our classifiers", "Backbones", "Trained on both sets"
SKIPPED = "With a model, the classifier of a few classes and the trained control are skipped."
#: Turns images into their features.
Reader = Callable[[ImageSet], Activations]
#: Each trial, with the labels of its results.
Cases = Mapping[Trial, Mapping[str, Any]]


@dataclass(frozen=True)
class Oracle:
    """An oracle scores ``test`` and fits on ``spare``. Each has an ID side, then an OOD side."""

    test: tuple[Activations, Activations]
    spare: tuple[Activations, Activations]

    @classmethod
    def on_tuning_images(cls, trial: Trial, ood: str) -> Self:
        """Fit on the calibration images, and on the OOD set's tuning part."""
        tuning = trial.activations(trial.ood_data[ood].tuning)
        return cls((trial.test, trial.ood[ood]), (trial.calibration, tuning))

    @classmethod
    def on_all_images(
        cls, run: Run, trial: Trial, ood: str, read: Reader, limit: int | None = None
    ) -> Self:
        """Fit on every image that is not scored, or on ``limit`` a side, as ``read`` sees them."""
        spare = []
        for parts in spare_images(trial.data, trial.ood_data[ood]):
            found = []
            # Each part is read on its own, so that the cache may hold it.
            for part in [joined(parts)[:limit]] if limit else parts:
                run.used_images("oracle's", part)
                found.append(Activations(features=read(part).features, ids=part.ids))
            spare.append(Activations.concatenate(found))
        return cls((read(trial.data.test), read(trial.ood_data[ood].test)), (spare[0], spare[1]))

    @property
    def capacity(self) -> int:
        """How many images of each side it can fit on."""
        return capacity(self.test, self.spare)

    def scores(self, kind: str, limit: int | None = None) -> tuple[torch.Tensor, torch.Tensor]:
        """Score both sides. ``kind`` is "linear" or "tuned", and ``limit`` the images a side."""
        return oracle(self.test, self.spare, kind, limit)

    def enter(
        self, board: Scoreboard, kinds: Sequence[str], limit: int | None = None, **labels: Any
    ) -> None:
        """Put each kind of oracle on a scoreboard."""
        ids = np.concatenate([side.ids for side in self.test])
        for kind in kinds:
            known, unknown = self.scores(kind, limit)
            board.add(known, unknown, ids, detector=f"{kind}_oracle", sees="target", **labels)


def describe(run: Run, cases: Cases) -> pd.DataFrame:
    """Record the trials as used, and return each model's size and accuracy over its seeds."""
    rows = []
    for trial, labels in cases.items():
        run.used(trial)
        row = {**labels, "id": trial.id, "near": next(iter(trial.ood_data))}
        row |= {"train_images": len(trial.train), "parameters": _count_parameters(trial)}
        rows.append(row | {"features": trial.train.features.shape[1], "accuracy": trial.accuracy})
    by_model = pd.DataFrame(rows).groupby(["family", "model", "id", "near"], sort=False)
    return by_model.mean().reset_index()


def joined(parts: Sequence[ImageSet]) -> ImageSet:
    """Put sets end to end, under the first one's name and classes."""
    fields = {k: torch.cat([getattr(p, k) for p in parts]) for k in ("images", "labels", "ids")}
    return replace(parts[0], **fields)  # type: ignore[arg-type]


def spare_images(data: IDData, ood: OODData) -> tuple[list[ImageSet], list[ImageSet]]:
    """Return the parts of the ID set and of the OOD set that are not scored, with no image twice.

    Each side begins with the rest of its test split, which no network was trained on, and ends with
    its train split, if it has one.
    """
    size, name = data.test.images.shape[-1], ood.test.name
    rest = load(data.test.name, "test", size).select(data.test.classes)
    known = [rest.without(data.test).without(data.calibration), data.calibration, data.train]
    unknown = [ood.tuning, load_ood(name, data).test.without(ood.test).without(rest)]
    if (file := locate(name, "test")) and file.with_name("train.parquet").is_file():
        taken = [*known, *unknown, data.test, ood.test]
        unknown.append(auxiliary(load(name, "train", size), unlike=[data.test], apart_from=taken))
    return [part for part in known if len(part)], [part for part in unknown if len(part)]


def with_ood_classes(train: ImageSet, unknown: ImageSet) -> ImageSet:
    """Swap up to half of the training images for the last ``unknown`` ones, in their own classes.

    The set keeps its length, so a training on it takes just as many steps.
    """
    count = min(len(train) // 2, len(unknown))
    added = unknown[len(unknown) - count :]
    kept = replace(train[: len(train) - count], classes=(*train.classes, *unknown.classes))
    return joined([kept, replace(added, labels=added.labels + len(train.classes))])


def other_features(run: Run, setup: Setup, trial: Trial, ood: str) -> dict[str, Reader]:
    """Return the pixels, our network trained on both sets and not at all, and the backbones."""
    networks = {}
    if not setup.model:
        unknown = joined(spare_images(trial.data, trial.ood_data[ood])[1])
        both = with_ood_classes(trial.data.train, unknown)
        run.used_images("train, with OOD classes", both)
        recipe, loss = setup.recipe_for(trial.id), training.CrossEntropy()
        job = training.Job(setup.network, both, recipe, loss, trial.seed)
        [networks[JOINT]] = setup.train([job])
        networks["Random network"] = models.create(setup.network, 2, trial.seed)
    for name in run.parameters["control_backbones"]:
        networks[name] = backbone_at(name, run.parameters["control_size"])
    readers: dict[str, Reader] = {"Pixels": _pixels}
    for name, network in networks.items():
        readers[name] = replace(trial, model=network.eval().to(hardware.device())).activations
    return readers


def _pixels(images: ImageSet) -> Activations:
    return Activations(features=images.images.flatten(1) / 255, ids=images.ids)


def backbone_at(name: str, size: int) -> models.Pretrained:
    """Load a backbone that reads whole images at ``size`` pixels a side. Fewer cost less."""
    model: Any = models.load(name)
    if hasattr(model.body, "set_input_size"):  # a transformer has a place for each patch
        patch = model.body.patch_embed.patch_size[0]
        if size < patch:
            raise ValueError(f"{name} needs images of {patch} px or more, not {size}.")
        size -= size % patch
        model.body.set_input_size(img_size=(size, size))
    model.preprocessing = replace(model.preprocessing, size=size, crop=1.0)
    return model.to(hardware.device())


def unknown_to_imagenet(images: ImageSet) -> ImageSet:
    """Drop each class that goes by one of the names of an ImageNet class."""
    from timm.data import ImageNetInfo

    lemmas = ImageNetInfo().label_descriptions(detailed=False)
    names = {name.strip().lower() for lemma in lemmas for name in lemma.split(",")}
    plain = {label: label.replace("_", " ").partition("/")[0].lower() for label in images.classes}
    return images.select(label for label, name in plain.items() if name not in names)


def wide_trial(backbone: str, id_set: str, ood_set: str, size: int) -> Trial:
    """Set a backbone's own classes against others. A fifth of each side is spare."""
    known = load(id_set, "ood", size)
    unknown = unknown_to_imagenet(load(ood_set, "ood", size)).without(known)
    spare, test = known.split(0.2)
    oods = {ood_set: OODData(*unknown[: len(known)].split(0.2))}
    return NativeTrial(id_set, 0, backbone_at(backbone, size), IDData(spare[:0], spare, test), oods)


def transfer(cases: Cases, pca: Mapping[tuple[Trial, str], Any]) -> Scoreboard:
    """Score every OOD set along each ``source`` set's directions. ``step`` is 0 on the source."""
    board = Scoreboard()
    for trial, labels in cases.items():
        oods, plain = list(trial.ood_data), create("mahalanobis").fit(trial.train)
        for place, source in enumerate(oods):
            for step, ood in enumerate(oods[place:] + oods[:place]):
                marks = {**labels, "source": source, "step": step}
                sees = "target" if ood == source else "outliers"
                board.record(trial, "oracle_pca", pca[trial, source], [ood], sees=sees, **marks)
                board.record(trial, "mahalanobis", plain.score, [ood], **marks)
    return board


def under_own_heads(cases: Mapping[Any, Any]) -> dict[Trial, dict[str, Any]]:
    """Return the backbones' trials under their ImageNet heads, where an OOD set is new to those."""
    natives = {}
    for trial, labels in cases.items():
        if labels["family"] == BACKBONES and trial.native and trial.native.ood_data:
            natives[trial.native] = labels | {"family": "Backbones, own head"}
    return natives


def confidences(cases: Cases) -> pd.DataFrame:
    """Return a histogram of the top probability on ID and on OOD images, for each family."""
    shares: dict[tuple[str, str], list[np.ndarray]] = {}
    for trial, labels in cases.items():
        for group, parts in {"ID": [trial.test], "OOD": [*trial.ood.values()]}.items():
            for part in parts:
                counts, _ = np.histogram(part.logits.softmax(1).amax(1).numpy(), 10, (0, 1))
                shares.setdefault((labels["family"], group), []).append(counts / len(part))
    tables = []
    for (family, group), found in shares.items():
        bins = {"confidence": np.arange(10) / 10, "share": np.mean(found, axis=0)}
        tables.append(pd.DataFrame({"group": group, **bins, "family": family}))
    return pd.concat(tables, ignore_index=True)


def each_ood_class(cases: Cases, detectors: Sequence[str]) -> Scoreboard:
    """Score each OOD class on its own, if it has ten images or more."""
    board = Scoreboard()
    for trial, labels in cases.items():
        for name in detectors:
            score = create(name).fit(trial.train).score
            known = score(trial.test)
            marks = {**labels, "id": trial.id, "seed": trial.seed, "detector": name}
            for ood, test in trial.ood.items():
                for number, label in enumerate(trial.ood_data[ood].test.classes):
                    if len(part := test[test.labels == number]) >= 10:
                        ids = np.concatenate([trial.test.ids, part.ids])
                        board.add(known, score(part), ids, ood=ood, label=label, **marks)
    return board


def meet_new_class(run: Run, setup: Setup, data: IDData) -> tuple[list[Trial], pd.DataFrame]:
    """Train on ``few_classes`` and test on ``new_class``. Return the trials, and their AUROCs.

    It also keeps the tables of where the new class lands, and of the first classifier's features.
    """
    given = run.parameters
    id_set, classes, new = given["id_set"], given["few_classes"], given["new_class"]
    if setup.model:
        run.note(SKIPPED)
        run.table("landing", pd.DataFrame({"label": classes, "share": np.nan}))
        return [], pd.DataFrame(columns=["detector", "auroc", "low", "high", "accuracy"])
    few = IDData(**{part: images.select(classes) for part, images in vars(data).items()})
    oods = {new: OODData(data.calibration.select([new]), data.test.select([new]))}
    recipe, loss = setup.recipe_for(id_set, epochs=given["few_epochs"]), training.CrossEntropy()
    jobs = [training.Job(setup.network, few.train, recipe, loss, seed) for seed in given["seeds"]]
    trials, board = [], Scoreboard()
    for job, classifier in zip(jobs, setup.train(jobs), strict=True):
        trials.append(trial := Trial(id_set, job.seed, classifier, few, oods))
        run.used(trial)
        board.evaluate(trial, "msp")
        board.evaluate(trial, "mahalanobis")
        labels = {"id": id_set, "ood": new, "seed": job.seed, "accuracy": trial.accuracy}
        Oracle.on_tuning_images(trial, new).enter(board, ["linear"], **labels)
    landed = torch.cat([trial.ood[new].logits.argmax(1) for trial in trials]).numpy()
    shares = np.bincount(landed, minlength=len(classes)) / len(landed)
    run.table("landing", pd.DataFrame({"label": classes, "share": shares}))
    run.table("plane", _in_plane(trials[0]))
    return trials, board.summary()


def _in_plane(trial: Trial) -> pd.DataFrame:
    """Place the whitened features in the plane that the class means span."""
    fit = Gaussians.fit(trial.train.features, trial.train.labels)
    plane = torch.linalg.svd(fit.means, full_matrices=False).Vh[:2].T
    known = {c: trial.test[trial.test.labels == n] for n, c in enumerate(trial.data.test.classes)}
    tables = []
    for name, test in (known | trial.ood).items():
        x, y = (fit.whiten(test.features[:150]) @ plane).numpy().T
        tables.append(pd.DataFrame({"x": x, "y": y, "label": name, "new": name not in known}))
    return pd.concat(tables)


def record_claims(
    run: Run,
    bounds: pd.DataFrame,
    wide: Mapping[str, Trial],
    leads: pd.DataFrame,
    board: Scoreboard,
    moved: Scoreboard,
    narrow: Sequence[Trial],
) -> None:
    """Judge the claims on the floor, on other features, on oracle PCA and on the new class."""
    _claim_floors(run, bounds, wide)
    rivals = {JOINT: "The same network, trained on the OOD classes too,"}
    rivals |= {k: f"The backbone {model_name(k)}" for k in run.parameters["control_backbones"]}
    for name, words in rivals.items():
        run.claim(
            f"{words} gives the oracle better features than the classifier does.",
            "",
            "AUROC of the tuned oracle on its features, less that on the classifier's",
            leads[leads.a == name].iloc[0] if name in set(leads.a) else SKIPPED,
            "The control is one network, so the interval covers only the classifier's seeds.",
            source="ours",
        )
    _claim_pca(run, board, moved)
    _claim_hidden(run, narrow)


def _claim_floors(run: Run, bounds: pd.DataFrame, wide: Mapping[str, Trial]) -> None:
    """An error under the floor refutes it. One above supports it only if its curve is flat."""
    given, floor = run.parameters, published("wrong_questions")["oracle_error"]

    def claim(text: str, theirs: str, rows: pd.DataFrame, caveat: str, also: Any = ()) -> None:
        found: Any = "wide_backbones is empty."
        measure, flat = "Lowest error of an oracle", {}
        if len(rows):
            best = rows.loc[rows.error.idxmin()]
            found = {"difference": best.error, "low": best.low, "high": best.high}
            found["outcome"] = outcome([best.low - floor / 100, best.high - floor / 100])
            case = f"{model_name(best.model)}, {plots.pair_names(rows)[best.name]}"
            measure += f", against {floor} ({case})"
            settled = best.falls < 0.01 or found["outcome"] == "loss"
            flat = {f"the learning curve is flat, or has gone under {floor}": settled}
        met, size = flat | dict(also), floor / 100
        run.claim(text, theirs, measure, found, caveat, source="li2025", size=size, conditions=met)

    pair = bounds[(bounds["id"] == given["id_set"]) & (bounds.ood == given["ood_sets"][0])]
    linear = pair[pair.detector == "linear_oracle"]  # the controls have no linear curve
    claim(
        f"On a classifier's features, a linear oracle's error is over {floor}% on near OOD images.",
        f"Li et al.: over {floor}% on ImageNet against ImageNet-OOD.",
        linear,
        "Our pair is not theirs, and our networks are far smaller.",
    )
    for name in linear.model:
        shown = "our network" if name == given["network"] else model_name(name)
        claim(
            f"An error of over {floor}% is irreducible: no detector can remove it ({shown}).",
            "Li et al. read the linear oracle's error as one that no detector on the features "
            "removes.",
            pair[pair.model == name],
            "Our figure is an upper bound. A flat curve is evidence for a floor, and no proof.",
        )
    sizes = [_count_parameters(trial) for trial in wide.values()]
    claim(
        f"The oracle's error stays over {floor}% even for the largest pretrained models.",
        f"Li et al.: over {floor}% on ImageNet against ImageNet-OOD, up to DINOv2's ViT-G.",
        bounds[(bounds["id"] == given["wide_set"]) & bounds.model.isin(list(wide))],
        f"Our OOD set is not theirs, and our backbones read images of {given['wide_size']} px.",
        {"a backbone has a billion parameters": max(sizes, default=0) > 1e9},
    )


def _count_parameters(trial: Trial) -> int:
    return sum(weights.numel() for weights in trial.model.parameters())


def _claim_pca(run: Run, board: Scoreboard, moved: Scoreboard) -> None:
    theirs = published("wrong_questions")["pca_gain"]
    gains = board.compare([("oracle_pca", "mahalanobis")], ["family"]).set_index("family")
    room = 100 * (1 - board.only(family=OWN, detector="mahalanobis").metrics().auroc.mean())
    run.claim(
        "Dropping irrelevant features, with help from OOD images, improves Mahalanobis.",
        f"Li et al.: oracle PCA gains over {theirs} points of AUROC.",
        "Mean AUROC of oracle PCA less Mahalanobis, on our classifiers",
        gains.loc[OWN],
        f"Their figure is for ViTs. On our backbones it is {100 * gains.difference[BACKBONES]:.1f}."
        " We choose the components on tuning images only.",
        source="li2025",
        size=theirs / 100,
        conditions={f"Mahalanobis has {theirs} points to gain": room > theirs},
    )
    if others := len(run.parameters["ood_sets"]) - 1:
        at_step = f"family == '{OWN}' and detector == 'oracle_pca' and step == "
        weights = {f"{at_step}{step}": -1 / others if step else 1 for step in range(others + 1)}
        run.claim(
            "The relevant features of one OOD set serve less well on another.",
            "Li et al.: the components do not transfer between OOD sets.",
            "Mean AUROC of oracle PCA with a set's own components, less that with another set's",
            moved.contrast(weights),
            "The verdict is for our own classifiers.",
            source="li2025",
            conditions={"a set's own components help": gains.outcome[OWN] == "win"},
        )


def _claim_hidden(run: Run, narrow: Sequence[Trial]) -> None:
    """An image is hidden if it passes the threshold, and lands where most tuning images do."""
    given, new = run.parameters, run.parameters["new_class"]
    found: Any = SKIPPED
    measure, conditions = "Share of the new class that is hidden", {}
    if narrow:
        answers = [trial.activations(trial.ood_data[new].tuning).logits for trial in narrow]
        twin = int(torch.cat(answers).argmax(1).mode().values)
        rows = []
        for trial in narrow:
            distance = create("mahalanobis").fit(trial.train).score
            passed = distance(trial.ood[new]) <= distance(trial.calibration).quantile(0.95)
            rows.append(passed & (trial.ood[new].logits.argmax(1) == twin))
        hidden = np.array(rows, float)
        found = judge_mean(hidden) | {"outcome": judge_mean(hidden - 0.5)["outcome"]}
        label = given["few_classes"][twin]
        measure = f"Share of '{new}' labelled '{label}' and accepted, against 50"
        accuracy = np.mean([trial.accuracy for trial in narrow])
        conditions = {"the classifier's accuracy is over 80%": accuracy > 0.8}
    run.claim(
        "Most images of a new class are taken for a similar known class, and pass Mahalanobis.",
        "Li et al.: with airplanes, cats and trucks as ID, dogs land on cats; Mahalanobis fails.",
        measure,
        found,
        f"Our network is the {given['network']} one, trained for {given['few_epochs']} epochs. "
        "Theirs is a ResNet-18.",
        source="li2025",
        conditions=conditions,
    )


def mean_difference(features: np.ndarray, is_ood: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
    """A simple oracle: project on the sum of the OOD rows, less that of the ID rows."""
    return lambda rows: rows @ ((2 * is_ood - 1) @ features)


def draw_folds(random: np.random.Generator) -> tuple[Any, ...]:
    """Return arguments for :func:`cross_fitted`."""
    count, folds = random.integers(5, 10), int(random.integers(2, 5))
    return random.normal(size=(count, 2)), random.integers(2, size=count), mean_difference, folds


def cross_fitted(features: np.ndarray, is_ood: np.ndarray, fit: Any, folds: int) -> np.ndarray:
    """The exercise's reference: score each row with an oracle that was fitted outside its fold."""
    fold = np.arange(len(features)) % folds
    oracles = [fit(features[fold != k], is_ood[fold != k]) for k in range(folds)]
    return np.array([oracles[k](row[None])[0] for k, row in zip(fold, features, strict=True)])
