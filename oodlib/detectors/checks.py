"""What every detector must do. :func:`check_detector` runs all of these checks on any detector."""

import copy
import inspect
import re
import warnings
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import fields, replace
from functools import cache
from typing import Any

import torch
from torch import nn
from torch.testing import assert_close

from oodlib import detectors, metrics
from oodlib.activations import Activations
from oodlib.detectors.base import DegenerateFitWarning, Detector
from oodlib.extraction import extract

_OUTPUTS = ("features", "logits", "blocks", "block_energies")


def check_detector(detector: Any, examples: Sequence[Activations] | None = None) -> None:
    """Raise an ``AssertionError`` that lists each rule which ``detector`` breaks.

    Args:
        detector: Anything that :func:`~oodlib.detectors.create` takes. It is left as it was.
        examples: The activations of training, ID and OOD images, with ``ids``, and with a few
            hundred in the first. By default they come from a small made-up classifier.
    """
    failures = []
    with warnings.catch_warnings(action="ignore", category=DegenerateFitWarning):
        checks = Checks(detector, *(_made_up() if examples is None else examples))
        for name in Checks.names():
            try:
                getattr(checks, name)()
            except Exception as error:
                failures.append(f"{name}: {type(error).__name__}: {error}")
    if failures:
        raise AssertionError("\n\n".join([f"{detectors.label(detector)} fails:", *failures]))


class Checks:
    """Each method whose name starts with ``check_`` raises an error if its rule is broken."""

    def __init__(
        self, detector: Any, train: Activations, id: Activations, ood: Activations
    ) -> None:
        self.detector, self.train, self.id, self.ood = detector, train, id, ood
        self.fitted = self._new().fit(train)

    @classmethod
    def names(cls) -> list[str]:
        """Return the name of every check."""
        return [name for name in vars(cls) if name.startswith("check_")]

    def _new(self) -> Detector:
        return detectors.create(self.detector)

    def check_the_settings_are_fields(self) -> None:
        own = vars(type(self.fitted))
        declared = [name for name in inspect.get_annotations(type(self.fitted)) if name in own]
        settings = [name for name in declared if name not in vars(Detector)]
        assert not settings or "__dataclass_fields__" in own, f"{settings} need @dataclass"

    def check_one_float64_score_an_image(self) -> None:
        scores = self.fitted.score(self.id)
        assert scores.shape == (len(self.id),), f"{len(self.id)} images give {scores.shape}"
        assert scores.dtype == torch.float64, f"the scores are {scores.dtype}"

    def check_higher_is_more_ood(self) -> None:
        auroc = metrics.auroc(self.fitted.score(self.id), self.fitted.score(self.ood))
        assert auroc > 0.7, (
            f"its AUROC on plain outliers is {auroc:.2f}. Is the sign right? If it is made for "
            "outliers of another kind, pass some as examples."
        )

    def check_a_score_does_not_depend_on_its_batch(self) -> None:
        alone = torch.cat([self.fitted.score(row) for row in self.ood[:12].chunks(1)])
        assert_close(alone, self.fitted.score(self.ood[:12]), rtol=1e-6, atol=1e-7)

    def check_a_second_fit_forgets_the_first(self) -> None:
        other = _changed(self.train[: len(self.train) // 2], lambda t: 2 * t)
        ids = torch.cat([self.id.ids, self.train.ids])[: len(other)]
        detector = self._new().fit(replace(other, ids=ids))
        assert detector.fit(self.train) is detector, "fit must return the detector"
        assert_close(detector.score(self.id), self.fitted.score(self.id))

    def check_every_precision(self) -> None:
        expected = self.fitted.score(self.ood)
        spread = torch.cat([self.fitted.score(self.id), expected]).std()
        for kind, share in (("float16", 0.1), ("float32", 1e-3), ("float64", 1e-3)):
            train, test = (_cast(part, kind) for part in (self.train, self.ood))
            error = (self._new().fit(train).score(test) - expected).abs().mean()
            assert error <= share * spread, f"in {kind}, the scores are off by {error:.3g}"

    def check_inputs_are_left_unchanged_and_are_not_kept(self) -> None:
        train, test = (_cast(part, "float64") for part in (self.train, self.id))
        before = copy.deepcopy([train.rows(), test.rows()])
        detector = self._new().fit(train)
        scores = detector.score(test)
        assert_close([train.rows(), test.rows()], before, rtol=0, atol=0)
        _changed(train, torch.Tensor.zero_)
        assert_close(detector.score(test), scores)

    def check_scoring_before_fit_is_refused(self) -> None:
        with _raises(RuntimeError, "not fitted"):
            self._new().score(self.id)

    def check_a_setting_changed_after_fit_is_refused(self) -> None:
        for setting in fields(self.fitted):
            detector = copy.copy(self.fitted)
            setattr(detector, setting.name, 8 if getattr(detector, setting.name) == 7 else 7)
            with _raises(RuntimeError, setting.name):
                detector.score(self.id)

    def check_nan_and_infinity_are_refused(self) -> None:
        for value in (torch.nan, torch.inf):
            with _raises(ValueError, "NaN or infinite .* row 3"):
                self._new().fit(_filled(self.train, 3, value))
            with _raises(ValueError, "NaN or infinite .* row 3"):
                self.fitted.score(_filled(self.id, 3, value))

    def check_empty_input_is_refused(self) -> None:
        with _raises(ValueError, "empty"):
            self._new().fit(self.train[:0])
        with _raises(ValueError, "empty"):
            self.fitted.score(self.id[:0])

    def check_a_missing_field_is_named(self) -> None:
        assert self.fitted.needs, "needs must name the fields that scoring reads"
        with _raises(ValueError, f"needs {self.fitted.needs[0]}"):
            self.fitted.score(Activations(labels=self.id.labels))
        with _raises(ValueError, "needs"):
            self._new().fit(Activations(ids=self.train.ids))
        with _raises(TypeError, "takes Activations"):
            self.fitted.score(self.id.logits)

    def check_the_wrong_width_is_refused(self) -> None:
        if self.fitted.widths_:
            with _raises(ValueError, "width"):
                self.fitted.score(_changed(self.id, lambda t: t[:, :-1] if t.ndim == 2 else t))

    def check_calibrating_on_a_training_image_is_refused(self) -> None:
        held = Activations.concatenate([self.id, self.train[5:7]])
        for train in (self.train, replace(self.train, ids=None)):
            with _raises(ValueError, "2 of these calibration images"):
                self._new().fit(train, held)

    def check_a_fitted_image_is_scored_only_without_ids(self) -> None:
        with _raises(ValueError, "fitted on 2 of these images"):
            self.fitted.score(Activations.concatenate([self.id, self.train[:2]]))
        train = replace(self.train, ids=None)
        scores = self._new().fit(train, self.id).score(train[:8])
        assert scores.isfinite().all(), f"training images get the scores {scores}"


@contextmanager
def _raises(kind: type[Exception], pattern: str) -> Iterator[None]:
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), f"{error!r} does not say {pattern!r}"
    else:
        raise AssertionError(f"it raised no {kind.__name__} that says {pattern!r}")


def _changed(activations: Activations, change: Callable[[torch.Tensor], Any]) -> Activations:
    rows = activations.rows().items()
    return activations.with_rows(
        {k: change(v) if k.partition("/")[0] in _OUTPUTS else v for k, v in rows}
    )


def _cast(activations: Activations, kind: str) -> Activations:
    return _changed(activations, lambda t: t.numpy().astype(kind))


def _filled(activations: Activations, row: int, value: float) -> Activations:
    return _changed(activations, lambda t: t.index_fill(0, torch.tensor(row), value))


@cache
def _made_up() -> list[Activations]:
    """Each ID image is grey, and bright in its class's row of pixels.

    An OOD image is black with a few dim specks: far from every class, and from their mean too.
    """
    rng, classes = torch.Generator().manual_seed(0), 8
    labels = torch.arange(900) % classes
    rows = torch.eye(classes).repeat_interleave(6, 1)
    pixels = 0.3 * torch.rand(900, 48, generator=rng)
    pixels[800:] *= torch.rand(100, 48, generator=rng) < 0.3
    pixels[:800] += 0.2 + 0.6 * rows[labels[:800]]
    labels[:800:25] = labels[1:801:25]  # a real classifier makes some mistakes
    head = nn.utils.skip_init(nn.Linear, 48, classes)
    likeness = torch.eye(classes) + 0.3 * torch.rand(classes, classes, generator=rng)
    head.load_state_dict({"weight": 2 * likeness @ rows, "bias": torch.full([classes], 4.0)})
    model = nn.Sequential(OrderedDict(flat=nn.Flatten(), block=nn.ReLU(), head=head))
    batches = [(pixels.view(-1, 3, 4, 4), labels)]
    found = extract(model, batches, blocks=["block"], keep_images=True)
    found = replace(found, ids=torch.arange(900))
    return [found[:700], found[700:800], found[800:]]
