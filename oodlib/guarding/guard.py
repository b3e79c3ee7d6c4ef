"""A verdict for each input, at a threshold with a promised false-alarm rate."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import nn

from oodlib import calibration, detectors, screening
from oodlib._utils import writing
from oodlib.activations import Activations
from oodlib.data import folders
from oodlib.detectors import Detector
from oodlib.detectors.kernel import KernelRidge
from oodlib.guarding import (
    APART_DETECTOR,
    DEFAULT_DETECTOR,
    embedding_adapter,
    evaluation,
    fitting,
    image_adapter,
    messages,
    pipeline,
    storage,
    tensor_adapter,
)
from oodlib.guarding.album import Album
from oodlib.guarding.batch_verdicts import Pool
from oodlib.guarding.known import Known, above_all
from oodlib.guarding.pages import Pages

#: The fields that are stored as they are.
_PLAIN = "detector", "false_alarm_rate", "confidence", "classes"


@dataclass(frozen=True, eq=False, repr=False)
class Guard:
    """A fitted detector and a threshold. Make one with :meth:`fit` or :meth:`load`.

    Attributes:
        detector: The fitted detector.
        false_alarm_rate: The share of ID inputs that may be flagged.
        confidence: The probability that the rate holds for this calibration set, if asked for.
        classes: A name for each of the model's logits. A model with no head has none.
    """

    detector: Detector
    false_alarm_rate: float
    confidence: float | None
    classes: list[str]
    adapter: pipeline.Adapter
    known: Known
    album: Album
    #: The checksum of the file that it was loaded from.
    origin: str | None = None

    def __repr__(self) -> str:
        noun = self.adapter.noun
        promise = messages.promise(self.false_alarm_rate, self.confidence, noun)
        return f"Guard({self.detector}, {len(self.known.scores)} calibration {noun}: {promise})"

    @property
    def model(self) -> nn.Module | None:
        """The classifier, or ``None`` for a guard that reads embeddings."""
        return self.adapter.model

    @classmethod
    def fit(
        cls,
        model: nn.Module | str | None,
        train_loader: Any,
        calibration_loader: Any = None,
        false_alarm_rate: float = 0.05,
        *,
        confidence: float | None = None,
        detector: Any = None,
        classes: Sequence[str] | None = None,
        blocks: Sequence[str] | None = None,
        features: str | None = None,
        output: str | None = None,
    ) -> "Guard":
        """Fit a detector on the training images, and its threshold on the calibration images.

        It then tries made-up inputs, and refuses a detector that finds them ordinary, or a model
        whose output depends on its batch or on chance.

        Args:
            model: Any torch classifier, or an encoder with no head. It is left as it was found.
                With ``None``, the loaders are embeddings: ``Activations``, arrays or files.
                With a name that :func:`oodlib.models.load` takes, ``train_loader`` is a folder of
                images, and this does what ``oodlib guard fit`` does.
            train_loader: Batches of the known classes, not augmented, as :func:`~oodlib.extract`
                takes them. Labels are numbers or text. The default detector needs none.
            calibration_loader: Batches of ID images that the model was not trained on, drawn and
                prepared as the images to check will be. They need no labels, and copies count once.
                Only an exact copy can be found, so turn augmentation off in both loaders.
                Embeddings need none: they are then divided as ``oodlib guard fit`` divides them.
            false_alarm_rate: The share of ID images that may be flagged, on average over
                calibration sets.
            confidence: Make the rate hold for this very calibration set, with this probability.
            detector: Anything that :func:`oodlib.detectors.create` takes. A copy is fitted. The
                default is kernel_ridge or, with a ``calibration_loader``, nearest_neighbour.
            classes: A name for each of the model's outputs, in their order. By default, the
                data set's ``classes``, a transformer's ``id2label``, or the sorted text labels.
            blocks: As in :func:`~oodlib.extract`.
            features: As in :func:`~oodlib.extract`.
            output: As in :func:`~oodlib.extract`.
        """
        if detector is None:
            detector = DEFAULT_DETECTOR if calibration_loader is None else APART_DETECTOR
        chosen = detector if isinstance(detector, Detector) else detectors.create(detector)
        plan = fitting.Plan(chosen, false_alarm_rate, confidence)
        layers = {"blocks": blocks, "features": features, "output": output}
        if isinstance(model, nn.Module):
            if calibration_loader is None:
                raise ValueError("A guard with a model needs a calibration_loader of new inputs.")
            loaders = train_loader, calibration_loader
            material = tensor_adapter.prepare(model, *loaders, plan, classes, **layers)
        elif any(value is not None for value in layers.values()):
            raise ValueError("blocks, features and output say how to read a module: give one.")
        elif model is None:
            material = embedding_adapter.prepare(train_loader, calibration_loader, classes)
        elif _is_folder(train_loader) and calibration_loader is None and classes is None:
            material = image_adapter.prepare(os.fspath(model), Path(train_loader), plan)
        else:
            raise TypeError(
                "Give a torch module and two loaders, a model's name and one folder of images, or "
                "None and embeddings."
            )
        return cls.of(pipeline.fit(material, plan), plan)

    @classmethod
    def of(cls, fit: pipeline.Fit, plan: fitting.Plan) -> "Guard":
        """Put together what the pipeline made."""
        confidence = None if plan.confidence is None else float(plan.confidence)
        parts = fit.classes, fit.adapter, fit.known, fit.album
        return cls(fit.detector, float(plan.rate), confidence, *parts)

    @cached_property
    def threshold(self) -> float:
        """The score above which an input is flagged."""
        return calibration.threshold(self.known.scores, self.false_alarm_rate, self.confidence)

    def check(self, images: Any) -> pd.DataFrame:
        """Judge one input, a batch, or all the batches of a loader.

        A batch is a tensor, an array or a dictionary, such as a tokenizer returns. A
        ``DataLoader`` is read whole and in its data set's order, whatever its ``shuffle`` and
        ``drop_last``. A guard with no model takes :class:`~oodlib.Activations`, an array of
        features or a file. One that was fitted on a folder also takes PIL images, encoded bytes,
        open files and paths, alone or in a list. Given a folder, it adds the column ``file``.
        A TIFF gets the verdict of its most unusual page, which the column ``page`` then numbers,
        with a p-value that allows for its number of pages.

        Threads may share a guard, and guards may share a model. An input that the detector was
        fitted on gets a very low score, so test a guard on other inputs.

        Returns:
            A row for each input, in order: the model's ``prediction``; the detector's ``score``;
            the ``p_value``, which is how often an ID input scores as high; whether it is
            ``flagged``; a ``message`` for a person; and the names of the ``nearest`` known inputs.
        """
        return self._by_input(images, self._check)

    def _by_input(self, images: Any, judge: Callable[[Any], pd.DataFrame]) -> pd.DataFrame:
        """Have ``judge`` give its verdict on each page, and return one for each input."""
        files = self._files_in(images)
        table = judge(pages := self._pages(files or images))
        table = pages.by_image(table) if isinstance(pages, Pages) else table
        if files:
            table.insert(0, "file", files)
        return table

    def _check(self, images: Any) -> pd.DataFrame:
        found, noun, known = self.adapter.read(images), self.adapter.noun, self.known.scores
        rate, off_scale = self.false_alarm_rate, self.known.off_scale(found)
        scores, reasons = messages.scored(self.detector, found, self.threshold, rate, noun)
        for row in (off_scale * (scores <= self.threshold)).nonzero()[:, 0].tolist():
            size = "larger" if off_scale[row] > 0 else "smaller"
            reasons[row] = f"Its features are far {size} than those of any known one."
        scores = above_all(scores, off_scale != 0, known)
        alone, flagged = calibration.p_values(scores, known), scores > self.threshold
        p_values, pages = alone.clone(), images.counts() if isinstance(images, Pages) else []
        for row, count in enumerate(pages):
            if count > 1 and not off_scale[row]:
                # Bonferroni's rule. Without a fitted tail, a long file could never be flagged.
                rare = math.exp(-calibration.surprise(scores[row, None], known))
                p_values[row] = alone[row].clamp(min=min(count * rare, 1))
                if flagged[row] and p_values[row] > rate:
                    flagged[row], reasons[row] = False, f"Among {count} pages, that can be chance."
        predictions, names = messages.predictions(found, self.classes)
        rows = zip(alone.tolist(), flagged.tolist(), reasons, names, strict=True)
        sentences = [messages.verdict(*row, len(known), noun) for row in rows]
        columns = {"score": scores, "p_value": p_values, "flagged": flagged}
        numbers = {name: column.numpy() for name, column in columns.items()}
        table = {"prediction": predictions, **numbers, "message": sentences}
        return messages.with_nearest(pd.DataFrame(table, copy=False), self.album.nearest(found))

    def screen(self, images: Any, false_discovery_rate: float = 0.1) -> pd.DataFrame:
        """Judge inputs together, learning from them what the OOD ones have in common.

        Args:
            images: As for :meth:`check`. Exact copies count once, with a warning.
            false_discovery_rate: The bound on the expected share of ID inputs among those flagged.

        Returns:
            The columns of :meth:`check`, and a ``group`` that numbers the flagged inputs that
            resemble each other, largest first. ``attrs["drift"]`` is what :meth:`drift` returns,
            and ``attrs["notes"]`` says what limits these verdicts.
        """
        return self._by_input(images, partial(self._screen, rate=false_discovery_rate, warn=True))

    def drift(self, images: Any) -> float:
        """Return one p-value for "these inputs are drawn as the calibration inputs were"."""
        pool = self._pool(images)
        for note in pool.notes:
            warnings.warn(note, stacklevel=2)
        return pool.drift()

    def _screen(self, images: Any, rate: float, warn: bool = False) -> pd.DataFrame:
        screening.least_known(1, 1, rate)  # refuses a bad rate before the long work
        pool = self._pool(images)
        table, (least, shortage) = pool.verdicts(rate, self.classes), pool.shortage(rate)
        table = messages.with_nearest(table, self.album.nearest(pool.found))
        notes = pool.notes + [shortage] * (least > 1) + pool.unlearnt()
        table.attrs = {"drift": pool.drift(), "notes": notes}
        # That nothing is flagged means little if a tenth of the pool could have hidden.
        blind = least > max(1, len(pool.scores) / 10) and not table.flagged.any()
        for note in pool.notes + [shortage] * blind if warn else ():
            warnings.warn(note, stacklevel=4)
        return table

    def _pool(self, images: Any) -> Pool:
        found = self.adapter.read(self._files_in(images) or images, identified=True)
        return Pool.of(found, self.detector, self.known, self.adapter.noun)

    def _files_in(self, given: Any) -> list[Path]:
        """Return a folder's images, if this is a folder and the guard reads images."""
        listed = isinstance(self.adapter, image_adapter.ImageAdapter) and _is_folder(given)
        return folders.image_files(Path(given)) if listed else []

    def _pages(self, given: Any, **options: Any) -> Any:
        if isinstance(self.adapter, image_adapter.ImageAdapter):
            return self.adapter.pages(given, **options)
        return given

    def evaluate(self, images: Any = None) -> pd.Series:
        """Say how much of what is new this guard catches.

        Args:
            images: OOD inputs, as for :meth:`check`. Without them, it estimates how much it would
                catch of another class like the known ones: it treats each of those in turn as new.

        Returns:
            With ``images``: the number of ``inputs``, the share that is ``caught`` and the
            ``auroc``, each with its 95% interval in ``_low`` and ``_high``. Without: the share
            caught of each of up to six classes, which is empty if there are too few to tell.
        """
        if images is not None:
            return evaluation.measure(self.known.scores, self.check(images))
        self.album.require()
        rows = self.known.rows if self.known.left_out else self.album.rows
        text = getattr(self.adapter.model, "oodlib_text_encoder", None)
        if text and self.classes:
            rows = replace(rows, text_encoder=replace(text, classes=self.classes))
        height = evaluation.heights(self.threshold, self.known.scores)
        plan = fitting.Plan(self.detector, self.false_alarm_rate, self.confidence)
        caught = evaluation.estimate(rows, plan, height)
        names = {number: self.classes[number] if self.classes else number for number in caught}
        return pd.Series(caught, dtype=float, name="caught").sort_index().rename(names)

    def audit(self) -> pd.DataFrame:
        """List the known inputs that are worth a look.

        Returns:
            A row for each ``finding``, which is ``"stray"``, ``"wrong label"`` or ``"near copy"``:
            the input's ``name``, the class or the input that it is ``like``, and a ``message``.
        """
        self.album.require()
        if isinstance(self.detector, KernelRidge) and self.known.left_out:
            return self.album.audit(self.detector, self.known.rows, self.classes)
        return self.album.audit(KernelRidge().fit(self.album.rows), self.album.rows, self.classes)

    def with_rate(self, false_alarm_rate: float) -> "Guard":
        """Return this guard with another threshold, and the same ``confidence``."""
        with messages.worded(self.adapter.noun):
            calibration.threshold_rank(len(self.known.scores), false_alarm_rate, self.confidence)
        return replace(self, false_alarm_rate=float(false_alarm_rate))

    def with_calibration(self, images: Any) -> "Guard":
        """Return this guard with more calibration inputs, in any form that :meth:`check` takes.

        They must be drawn as the others were, and not chosen by their verdicts. A copy counts once,
        with a warning, and a training input is an error. A guard that leaves each input out in turn
        also takes them as neighbours.
        """
        if not (known := self.known.rows):
            raise ValueError(f"{messages.NO_KNOWN}, so it could not tell a copy. Fit it again.")
        pages = self._pages(self._files_in(images) or images, thumbnails=[])
        named: dict[str, Any] = {"classes": self.classes} if self.model is None else {}
        found = self.adapter.read(pages, identified=True, **named)
        train, noun = self.known.training, self.adapter.noun
        with messages.worded(noun):
            fitting.check_unseen(found, torch.cat([self.detector.seen_, train.ids]))
        rows = fitting.distinct(found)
        new = found[rows := rows[~torch.isin(found.ids[rows], known.ids).numpy()]]
        if copies := len(found) - len(new):
            warnings.warn(
                f"Passed over {copies:,} of the {len(found):,} {noun}: they are copies of "
                "calibration inputs, or of each other.",
                stacklevel=2,
            )
        if not len(new):
            return self
        passed_over = sum(name.startswith("calibration input") for name, _ in self.album.copies)
        count = len(self.known.scores) + passed_over
        names, pictures = [f"calibration input {count + row}" for row in range(len(new))], None
        if isinstance(pages, Pages):
            files = pages.names()
            names = [files[row] or name for row, name in zip(rows, names, strict=True)]
            pictures = torch.from_numpy(np.array(pages.thumbnails)[rows])
        new = replace(new, labels=_classes_of(new, names, self.classes), classes=None)
        album = self.album.joined(Album.of(new, names, pictures))
        if not self.classes:  # with no head it has no names, by which to match the new labels
            album = replace(album, rows=replace(album.rows, labels=None))
        grown, detector = self.known.grown(new, self.detector, self.false_alarm_rate)
        return replace(self, detector=detector, known=grown, album=album)

    def save(self, path: str | Path, force: bool = False) -> None:
        """Write everything but the model's weights to one safetensors file.

        Without ``force``, it replaces only a file that ``save`` wrote, or this guard's own.
        """
        path = Path(path)
        own = path.is_file() and writing.checksum(path.read_bytes()) == self.origin
        writing.write(path, self.to_bytes(), "Guard.save", force or own)

    def to_bytes(self) -> bytes:
        """Return the contents of the guard's file."""
        state = {name: vars(self)[name] for name in _PLAIN}
        known = vars(self.known) | {"rows": self.known.rows.rows()}
        album = vars(self.album) | {"rows": self.album.rows.rows()}
        adapter = storage.adapter_state(self.adapter)
        return storage.to_bytes(state | {"adapter": adapter, "known": known, "album": album})

    @classmethod
    def load(cls, path: str | Path, model: nn.Module | str | None = None) -> "Guard":
        """Read a saved guard. Any model but the one that it was fitted on is refused.

        A guard that was fitted on a folder builds its own. If that has moved, give its new name.
        """
        state = storage.read(Path(path))
        for part in state["known"], state["album"]:
            part["rows"] = Activations().with_rows(part["rows"])
        return cls(
            **{name: state[name] for name in _PLAIN},
            adapter=storage.adapter_of(state["adapter"], model),
            known=Known(**state["known"]),
            album=Album(**state["album"]),
            origin=writing.checksum(Path(path).read_bytes()),
        )


def _classes_of(new: Activations, names: Sequence[str], classes: list[str]) -> torch.Tensor:
    """Take each input's class from its label or its folder's name, and else from the head."""
    given = [Path(name).parent.name for name in names] if new.labels is None else new.label_names()
    guessed = [0] * len(new) if new.logits is None else new.logits.argmax(1).tolist()
    pairs = zip(given, guessed, strict=True)
    return torch.tensor([classes.index(name) if name in classes else n for name, n in pairs])


def _is_folder(given: Any) -> bool:
    return isinstance(given, str | os.PathLike) and os.path.isdir(given)
