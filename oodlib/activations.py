"""What a detector sees of a set of images: the tensors of one forward pass."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from oodlib._utils.wordnet import in_words

#: The fields that have a row for each image.
ROWS = ("features", "logits", "labels", "ids", "images")
PER_BLOCK = ("blocks", "block_energies")
#: The usual caption for a class.
PROMPT = "a photo of a {}"
#: Rows that working out a head reads at a time.
_HEAD_CHUNK = 4096
_DIMENSIONS = {"features": 2, "logits": 2, "ids": 1, "weight": 2, "bias": 1}
_ADVICE = {
    "blocks": "Name the layers: extract(model, loader, blocks=[...]).",
    "block_energies": "Name the layers: extract(model, loader, blocks=[...]).",
    "features": "Pass features=..., or name their layer: extract(model, loader, features=...).",
    "logits": "A model with no head gives features only: choose a detector of features, such as "
    "'knn'. If it does return logits, say so: extract(model, loader, output='logits').",
    "labels": "Give each input one class. Negative labels, fractions and multi-hot rows are none.",
    "images": "Use extract(model, loader, keep_images=True).",
    "text_encoder": "It is for CLIP: extract them with models.load('clip', classes=[...]).",
    "model": "Use extract(model, loader, keep_images=True).",
}


def _tensor(name: str, values: Any, dimensions: int | None) -> torch.Tensor:
    tensor = values if isinstance(values, torch.Tensor) else torch.from_numpy(np.array(values))
    if dimensions and tensor.ndim != dimensions:
        advice = " Average a map over its positions first." if tensor.ndim > dimensions > 1 else ""
        raise ValueError(
            f"{name} must be {dimensions}-dimensional, not {tuple(tensor.shape)}.{advice}"
        )
    return tensor.detach().cpu()


def two_classes(values: torch.Tensor, axis: int = 1) -> torch.Tensor:
    """Make two logits, ``-z/2`` and ``z/2``, of one. Neither class is then the special one."""
    return torch.cat([-values / 2, values / 2], axis)


def are_probabilities(values: torch.Tensor, room: float = 1e-5) -> bool:
    """Whether every row is a distribution over two classes or more."""
    if values.is_meta or not values.is_floating_point() or values.shape[1] < 2 or not len(values):
        return False
    room = max(room, 4 * torch.finfo(values.dtype).eps)
    return bool(values.min() >= 0) and bool((values.sum(1) - 1).abs().max() <= room)


def check_logits(logits: torch.Tensor, user: str, needs_level: bool) -> None:
    """Refuse probabilities and, where the level of a row's logits counts, their logarithms."""
    rows, room = logits[:: len(logits) // 256 + 1].double(), 0.02  # a file may keep few digits
    if are_probabilities(rows, room) and rows.frac().any():
        raise ValueError(
            f"{user} got probabilities as logits. Pass the logits from before the softmax or, for "
            "'msp', 'entropy' and 'gen', the logarithm of the probabilities."
        )
    if needs_level and are_probabilities(rows.exp(), room):
        raise ValueError(
            f"{user} reads how large the logits are, which log-probabilities do not tell. Pass the "
            "logits from before the softmax, or use 'msp', 'entropy' or 'gen'."
        )


def _labels(values: Any) -> tuple[torch.Tensor | None, tuple[str, ...] | None]:
    """Return one number an image, if there is one, and the classes' names if they were text."""
    if not isinstance(values, torch.Tensor):
        values = np.array(np.asarray(values).tolist())  # a column of objects gets its true type
        if values.dtype.kind in "OSU":
            if values.dtype.kind == "O" or "nan" in values:
                raise ValueError("Some labels are missing. Give every input one.")
            names, numbers = np.unique(values.astype(str), return_inverse=True)
            numbered = _labels(numbers.reshape(values.shape))[0]
            return numbered, None if numbered is None else tuple(names.tolist())
    labels = _tensor("labels", values, None)
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    elif labels.ndim == 2 and are_probabilities(labels.float()):  # one-hot, or smoothed
        labels = labels.argmax(1)
    if labels.ndim != 1:
        return None, None
    if labels.is_floating_point() and labels.isnan().any():
        raise ValueError("Some labels are missing. Give every input one.")
    whole = not labels.is_floating_point() or labels.equal(labels.round())
    return labels.long() if whole else None, None


@dataclass(frozen=True, eq=False)
class TextEncoder:
    """The half of a model such as CLIP that reads text, with the names of the known classes.

    Attributes:
        embed: From a list of sentences to a row for each, in the space of the images' features.
        classes: The names. In a prompt, ``"n01443537"`` and ``"sea_lion"`` are put in plain words.
    """

    embed: Callable[[list[str]], Any]
    classes: Sequence[str] = ()

    def __post_init__(self) -> None:
        names = vars(self)["classes"] = tuple(given := self.classes)
        words = all(isinstance(name, str) and name.strip() for name in names)
        if isinstance(given, str) or not words or len(set(names)) < len(names):
            raise ValueError(f"classes must be a list of different names, not {given!r}.")

    def prompts(self, prompt: str = PROMPT, names: Sequence[str] | None = None) -> torch.Tensor:
        """Return a row of length 1 for ``prompt`` with each name in it: by default, each class."""
        names = self.classes if names is None else names
        rows = self.embed([prompt.replace("{}", in_words(name)) for name in names])
        return nn.functional.normalize(_tensor("The text's embeddings", rows, 2).float())


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Activations:
    """Tensors or arrays with one row an image. Each field is optional.

    Index it with a slice, a mask or row numbers to get some of the rows.

    Attributes:
        features: ``(n, D)``, what the classifier's linear head reads.
        logits: ``(n, C)``, what the head returns. One logit ``z`` becomes ``-z/2`` and ``z/2``.
        labels: ``(n,)`` true classes: numbers, text or one-hot rows. They are kept as numbers.
            Labels that give no one class, such as multi-hot rows or fractions, become ``None``.
        classes: If the labels were text, their names in sorted order, which numbers them.
        blocks: For each block's name, in order of depth, its output pooled to ``(n, channels)``.
        block_energies: For each block, ``(n,)``: minus the logsumexp of its unpooled output.
        weight: ``(C, D)``, the head's weight.
        bias: ``(C,)``, the head's bias.
        ids: ``(n,)`` digests of the images. With them, a detector refuses to score an image
            that it was fitted on.
        images: The inputs, for the detectors that perturb them and run ``model`` again.
        model: The classifier.
        text_encoder: If the features are CLIP's, its :class:`~oodlib.activations.TextEncoder`.
        options: The options of ``extract`` with which to read ``model`` again, or how
            ``read_embeddings`` read the file.
    """

    features: Any = None
    logits: Any = None
    labels: Any = None
    blocks: Mapping[str, Any] = field(default_factory=dict)
    block_energies: Mapping[str, Any] = field(default_factory=dict)
    weight: Any = None
    bias: Any = None
    ids: Any = None
    images: Any = None
    model: nn.Module | None = None
    text_encoder: Any = None
    classes: tuple[str, ...] | None = None
    options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        state = vars(self)
        if self.labels is not None:
            state["labels"], names = _labels(self.labels)
            state["classes"] = names or self.classes
        for name in (*ROWS, "weight", "bias"):
            if state[name] is not None:
                state[name] = _tensor(name, state[name], _DIMENSIONS.get(name))
        for name, axis in {"logits": 1, "weight": 0, "bias": 0}.items():
            if state[name] is not None and state[name].shape[axis] == 1:
                state[name] = two_classes(state[name], axis)
        for name, dimensions in zip(PER_BLOCK, (2, 1), strict=True):
            state[name] = {k: _tensor(f"{name}/{k}", v, dimensions) for k, v in state[name].items()}
        lengths = {name: tensor.shape[0] for name, tensor in self.rows().items()}
        if len(set(lengths.values())) > 1:
            raise ValueError(f"Every field needs one row an input, but the rows are {lengths}.")

    def __len__(self) -> int:
        first = self.features if self.features is not None else next(iter(self.rows().values()), ())
        return len(first)

    def __repr__(self) -> str:
        return f"Activations({len(self)} images: {', '.join(self.rows())})"

    def __getitem__(self, rows: slice | torch.Tensor | np.ndarray) -> "Activations":
        return self.with_rows({name: tensor[rows] for name, tensor in self.rows().items()})

    @property
    def accuracy(self) -> float:
        """The share of labelled images whose largest logit is their label.

        It is NaN without logits or labels, and if the labels were text, which names no logit.
        """
        if self.logits is None or self.labels is None or self.classes:
            return math.nan
        return float((self.logits.argmax(1) == self.labels)[self.labels >= 0].double().mean())

    def rows(self) -> dict[str, torch.Tensor]:
        """Return every per-image tensor, under flat names such as ``"blocks/layer1.0"``."""
        flat = {name: tensor for name in ROWS if (tensor := getattr(self, name)) is not None}
        for name in PER_BLOCK:
            flat |= {f"{name}/{block}": tensor for block, tensor in getattr(self, name).items()}
        return flat

    def with_rows(self, flat: Mapping[str, torch.Tensor]) -> "Activations":
        """Return a copy whose per-image tensors are ``flat``, named as :meth:`rows` names them."""
        fields: dict[str, Any] = dict.fromkeys(ROWS) | {name: {} for name in PER_BLOCK}
        for name, tensor in flat.items():
            kind, _, block = name.partition("/")
            if block:
                fields[kind][block] = tensor
            else:
                fields[kind] = tensor
        return replace(self, **fields)

    def chunks(self, size: int) -> Iterator["Activations"]:
        """Yield the rows, ``size`` at a time, without copying them."""
        count = len(self)
        return (self if count <= size else self[i : i + size] for i in range(0, count, size))

    @staticmethod
    def concatenate(parts: Sequence["Activations"]) -> "Activations":
        """Join the rows of activations that came from one model."""
        rows = [part.rows() for part in parts]
        whole = parts[0].with_rows({name: torch.cat([r[name] for r in rows]) for name in rows[0]})
        if len({part.classes for part in parts}) == 1:
            return whole
        if not all(part.classes for part in parts):
            raise ValueError("Some of these labels are text and others are numbers.")
        classes = sorted({name for part in parts for name in part.classes or ()})
        numbers = {name: number for number, name in enumerate(classes)}
        labels = [numbers.get(name, -1) for part in parts for name in part.label_names()]
        return replace(whole, labels=labels, classes=tuple(classes))

    def label_names(self) -> list[str]:
        """Return each row's class as text. It is empty for a negative label: no class."""
        name = self.classes.__getitem__ if self.classes else str
        return [name(number) if number >= 0 else "" for number in self.labels.tolist()]

    def require(self, names: Sequence[str], user: str) -> dict[str, int]:
        """Check that these fields are there and finite, and return the width of each matrix."""
        for name in names:
            value = getattr(self, name)
            if value is None or (name in PER_BLOCK and not value):
                advice = _ADVICE.get(name, f"Pass {name}=... to Activations.")
                raise ValueError(f"{user} needs {name}, which these activations lack. {advice}")
        if not len(self):
            raise ValueError(f"{user} got empty activations: there are no inputs.")
        used = {k: v for k, v in self.rows().items() if k.partition("/")[0] in names}
        for name, tensor in used.items():
            if not tensor.numel():
                raise ValueError(f"{user} got empty {name}: their width is 0.")
            if not all(map(math.isfinite, tensor.aminmax())):
                row = int((~tensor.isfinite()).nonzero()[0, 0])
                raise ValueError(f"{user} got NaN or infinite {name}, first in row {row}.")
        return {name: tensor.shape[1] for name, tensor in used.items() if tensor.ndim == 2}

    def head(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Return the linear head's weight and bias, in float64.

        Where they were not given, they are the linear map from ``features`` to ``logits``.
        """
        if self.weight is not None:
            bias = torch.zeros(len(self.weight)) if self.bias is None else self.bias
            if self.weight.shape != (len(bias), self.features.shape[1]):
                raise ValueError(
                    f"weight must be (classes, feature width) = "
                    f"{len(bias), self.features.shape[1]}, not {tuple(self.weight.shape)}."
                )
            return self.weight.double().clone(), bias.double().clone()
        self.require(["features", "logits"], "A head with no weight given")
        count, width = self.features.shape
        inputs = torch.empty(0, width + 1, dtype=torch.float64)
        logits = torch.empty(0, self.logits.shape[1], dtype=torch.float64)
        lost = 0.0
        # A rotation turns each chunk, with the rows before it, into at most width + 1 rows that
        # have the same least-squares solution. What it drops is error that no head can explain.
        for chunk in self.chunks(_HEAD_CHUNK):
            more = nn.functional.pad(chunk.features.double(), (0, 1), value=1)
            rotation, inputs = torch.linalg.qr(torch.cat([inputs, more]))
            whole = torch.cat([logits, chunk.logits.double()])
            logits = rotation.T @ whole
            lost += float(whole.square().sum() - logits.square().sum())
        cutoff = count * torch.finfo(torch.float64).eps
        solution = torch.linalg.lstsq(inputs, logits, rcond=cutoff, driver="gelsd").solution
        unexplained = lost + (inputs @ solution - logits).square().sum()
        if count <= width + 1 or unexplained > 0.02**2 * (lost + logits.square().sum()):
            raise ValueError(
                "The head cannot be worked out: there are too few inputs, or the logits are not "
                "linear in the features. Pass weight=... and bias=... to Activations."
            )
        return solution[:-1].T, solution[-1]
