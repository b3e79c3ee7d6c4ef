"""Embeddings that were computed elsewhere: which columns are features, logits and labels."""

import hashlib
import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from oodlib.activations import Activations
from oodlib.data import columns

#: A column's name, a pattern such as ``"emb_*"``, or a list of those.
Names = str | Sequence[str] | None
_NUMBERED = re.compile(r"(.*?)(\d+)")
log = logging.getLogger(__name__)


def read_embeddings(
    path: str | Path,
    *,
    labels: str | Path | None = None,
    features: Names = None,
    logits: Names = None,
    ignore: Names = None,
    like: Activations | None = None,
) -> Activations:
    """Read a ``.npy``, ``.npz`` or ``.parquet`` file, or a text table, with a row for each input.

    Columns, or the arrays of an ``.npz``, are given by name, by a pattern such as ``"emb_*"``, or
    by a list of those. Columns with no names are numbered from 0, and one such column alone is one
    vector. The first full line of a text file is its header, unless it holds numbers other than
    0, 1, 2... A cell may hold a vector, as ``[0.1, 0.2]``. A column with no name, no fraction
    and no repeated value is left out as an index.

    Args:
        path: The file.
        labels: The column of the classes, or a file that holds only them. By default, the column
            ``label`` or ``labels``, if there is one.
        features: The features. By default they are all the other columns of numbers, and one
            that could be a label or an id is an error: it stands beside a vector or a run such as
            f0, f1..., or holds whole numbers among fractions.
        logits: The classifier's logits. By default, the columns whose names start with ``logit``.
            Names such as ``logit_cat`` say which class is which, if every label is among them.
            Otherwise the labels number them from 0, or name them in sorted order.
        ignore: Columns to leave out.
        like: What was read from another file. This one is read with the same options, must have
            the same features, and gets the same numbers for its classes, or -1 for another class.

    Returns:
        The rows in order, as float32. Their ``ids`` are digests of the features.
    """
    path = Path(path).expanduser()
    table = columns.read(path)
    roles = {"labels": labels, "features": features, "logits": logits, "ignore": ignore}
    given = {role: _listed(names) for role, names in roles.items() if names is not None}
    unnamed = list(table) == list(map(str, range(len(table))))
    earlier = {} if like is None else like.options
    bare = like is not None and unnamed and len(table) == like.features.shape[1]
    inherited = {} if bare else earlier.get("roles", {})

    def take(role: str, usual: str = "(?!)") -> columns.Columns:
        """Remove from the table the columns that have this role."""
        for pattern in given.get(role, ()):
            if not _matching(table, [pattern]):
                some = ", ".join(sorted(table, key=lambda name: _stem(name) is not None)[:8])
                raise ValueError(f"{path} has no column {pattern!r} for {role}. It has {some}...")
        names = _matching(table, given.get(role, inherited.get(role, ())))
        if not names and role not in given:
            names = [name for name in table if re.fullmatch(usual, name, re.IGNORECASE)]
        return {name: table.pop(name) for name in names}

    take("ignore")
    for name in _matching(table, inherited.get("ignore", ())):
        del table[name]
    if labels is not None and str(labels) not in table and columns.holds_embeddings(str(labels)):
        answers = columns.read(Path(given.pop("labels")[0]).expanduser(), one_column=True)
    else:
        answers = take("labels", "labels?")
    scores = _in_order(take("logits", "logit.*"), earlier.get("logit_columns"))
    chosen = take("features") or _only_features(path, table, unnamed, earlier.get("columns"))
    chosen = _in_order(chosen, earlier.get("columns"))
    matrix = _matrix(path, chosen)
    if matrix.shape[1] == 1 and (unnamed if like is None else like.features.shape[1] > 1):
        matrix = matrix.T  # one vector, saved as a column
    names = {"columns": _names(chosen), "logit_columns": _names(scores)}
    found = Activations(
        features=matrix,
        logits=_matrix(path, scores) if scores else None,
        ids=row_ids(matrix),
        options={**names, "roles": inherited | given},
    )
    if like is not None:
        check_alike(found, like, str(path))
    return _labelled(path, found, answers, like) if answers else found


def row_ids(features: Any) -> list[int]:
    """Digest each row as float32, so that a row has one id in any format."""
    rows = np.asarray(features, np.float32)
    digests = (hashlib.sha256((row + 0).tobytes()).digest() for row in rows)  # -0 + 0 is 0
    return [int.from_bytes(digest[:8], signed=True) for digest in digests]


def check_alike(found: Activations, like: Activations, name: str) -> None:
    """Refuse features of another width, and columns with other names or in another order."""
    if (width := found.features.shape[1]) != like.features.shape[1]:
        raise ValueError(f"{name} has {width} features, not {like.features.shape[1]}.")
    for kind, key in {"feature": "columns", "logit": "logit_columns"}.items():
        for a, b in zip(found.options.get(key) or (), like.options.get(key) or (), strict=False):
            if a != b:
                raise ValueError(
                    f"{name} has the {kind} {a!r} in the place of {b!r}. Give both the same "
                    "columns. If only their order differs, use read_embeddings(path, like=...)."
                )


def known_rows(found: Activations) -> Activations:
    """Keep each row once, in the order of the ids, which is a random one, and name the classes.

    The labels then number the logits or, where there are none, the classes that occur.
    """
    _, first, group = np.unique(found.ids, return_index=True, return_inverse=True)
    if copies := len(found) - len(first):
        log.warning("Passed over %d exact copies of other rows.", copies)
    if found.labels is None:
        return found[first]
    labels = found.labels.numpy()
    if len(twins := np.flatnonzero(labels != labels[first][group])):
        rows = f"{first[group[twins[0]]] + 1} and {twins[0] + 1}"
        raise ValueError(f"The rows {rows} have the same features, but different classes.")
    if labels.min() < 0:
        raise ValueError(
            f"Row {labels.argmin() + 1} has a negative label, which means no class. Number the "
            "known classes from 0, and keep other rows in a file of their own."
        )
    kept = np.arange(0 if found.logits is None else found.logits.shape[1])
    if found.logits is None:
        kept, labels = np.unique(labels, return_inverse=True)
    elif max(labels.max() + 1, len(found.classes or ())) > len(kept):
        raise ValueError(f"The labels must number the {len(kept)} logits from 0, or name them.")
    elif found.classes and len(found.classes) < len(kept):
        raise ValueError(
            f"There are {len(kept)} logits for {len(found.classes)} classes. Name each logit's "
            f"column for its class, as in logit_{found.classes[0]}, or give the labels as numbers."
        )
    names = tuple(found.classes[n] if found.classes else str(n) for n in kept)
    return replace(found, labels=labels, classes=names)[first]


def _listed(names: Any) -> list[str]:
    return [str(names)] if isinstance(names, str | Path | int) else list(map(str, names))


def _matching(table: columns.Columns, patterns: Sequence[str]) -> list[str]:
    each = ([p] if p in table else [n for n in table if fnmatchcase(n, p)] for p in patterns)
    return list(dict.fromkeys(name for names in each for name in names))


def _stem(name: str) -> str | None:
    return numbered[1] if (numbered := _NUMBERED.fullmatch(name)) else None


def _names(table: columns.Columns) -> list[str] | None:
    """Return ``None`` for one vector, or for numbered places: they do not say what a value is."""
    return None if len(table) == 1 or all(map(str.isdigit, table)) else list(table)


def _in_order(table: columns.Columns, earlier: list[str] | None) -> columns.Columns:
    """Put columns in the order that they had earlier, or a run such as f1, f10, f2 by number."""
    if earlier and set(earlier) == set(table):
        return {name: table[name] for name in earlier}
    if len(stems := set(map(_stem, table))) != 1 or (stem := stems.pop()) is None:
        return table
    return {name: table[name] for name in sorted(table, key=lambda name: int(name[len(stem) :]))}


def _only_features(
    path: Path, table: columns.Columns, unnamed: bool, earlier: list[str] | None
) -> columns.Columns:
    """Return the columns that have no other role, unless one may be a label or an id."""
    for name in [name for name in table if re.fullmatch(r"Unnamed: \d+", name)]:
        found = columns.numbers(table[name])
        fractions = found is not None and (found != np.trunc(found + 0.0)).any()
        if fractions and name in (earlier or table):  # a feature whose header is missing
            continue
        if not pd.Series(np.asarray(table[name])).duplicated().any():
            log.warning("Passed over a column of %s with no name, as an index.", path)
            del table[name]
    stem, count = Counter(map(_stem, table)).most_common(1)[0] if table else (None, 0)
    run = [name for name in table if _stem(name) == stem] if stem is not None and count > 1 else []
    for name in [name for name in table if unnamed or name not in run]:
        if name not in (earlier or ()) and columns.holds_words(table[name]):
            log.warning("Passed over the column %r of %s, which holds no features.", name, path)
            del table[name]
    if not table:
        raise ValueError(f"{path} has no column of features.")
    if earlier and set(earlier) == set(table):
        return table
    values = {name: columns.numbers(column) for name, column in table.items()}
    vectors = [name for name, found in values.items() if found is not None and found.ndim > 1]
    whole = [k for k, v in values.items() if v is not None and (v == np.trunc(v + 0.0)).all()]
    for place, (name, found) in enumerate(values.items()):
        # Named features can hold any numbers. Without names, a label or an id comes at an end.
        trusted = name in run and not (unnamed and place in (0, len(table) - 1))
        if name in vectors[:1] or trusted:
            continue
        if found is None:
            raise ValueError(f"The column {name!r} of {path} has {columns.fault(table[name])}.")
        if vectors or (run and name not in run):
            why = f"stands beside {vectors[0] if vectors else f'{run[0]} to {run[-1]}'}"
        elif name in whole and (found != found[0]).any() and _like_a_tag(name, found, whole, table):
            why = "holds only whole numbers"
        else:
            continue
        raise ValueError(
            f"Is the column {name!r} of {path} a label, an id or a feature? It {why}. Name it "
            "under the option labels or ignore, or name the features: '*' is every other column."
        )
    return table


def _like_a_tag(name: str, values: np.ndarray, whole: list[str], table: columns.Columns) -> bool:
    """Among features that are all whole numbers, only a name or a row count gives a tag away."""
    named = re.search(r"(?i)(\b|_)(id|idx|index|class|target|label|y|unnamed)(\b|_)", name)
    return len(whole) < len(table) or bool(named) or bool((np.diff(values + 0.0) == 1).all())


def _matrix(path: Path, table: columns.Columns) -> np.ndarray:
    parts = []
    for name, column in table.items():
        if (part := columns.numbers(column)) is not None:
            if part.ndim > 2:
                raise ValueError(f"{name!r} of {path} is {part.shape}, and not (rows, features).")
            with np.errstate(over="ignore"):
                parts.append(part.astype(np.float32))
        if part is None or not np.isfinite(parts[-1]).all():
            raise ValueError(f"The column {name!r} of {path} has {columns.fault(column)}.")
    return np.column_stack(parts)


def _labelled(
    path: Path, found: Activations, answers: columns.Columns, like: Activations | None
) -> Activations:
    """Add the labels. They are numbered as in ``like``, as the logits are named, or else sorted."""
    if len(answers) > 1:
        raise ValueError(f"The labels of {path} must be one column, not {list(answers)}.")
    (column,) = answers.values()
    if len(column) != len(found):
        hint = " A CSV file of labels needs a header." if len(column) == len(found) - 1 else ""
        raise ValueError(f"{path} has {len(found)} rows, but there are {len(column)} labels.{hint}")
    if (wide := columns.numbers(column)) is not None and wide.ndim > 1:
        return replace(found, labels=wide)
    text = pd.Series(map(_label_text, np.asarray(column).tolist()))
    counts = pd.to_numeric(text, errors="coerce")
    whole = (counts % 1 == 0) & ~text.str.match(r"0\d")  # "007" is a name
    logits = found.options["logit_columns"] or ()
    named = tuple(re.sub(r"(?i)^logits?[\W_]*", "", _label_text(name)) for name in logits)
    if like is not None:
        classes = like.classes
    elif (text == "").any():
        raise ValueError(f"Row {(text == '').argmax() + 1} of {path} has no label.")
    elif text.isin(named).all() and named != tuple(map(str, range(len(named)))):
        classes = named
    else:
        classes = None if whole.all() else tuple(sorted(text.unique()))
    if classes is None:
        return replace(found, labels=counts.where(whole, -1).to_numpy(np.int64))
    spellings = {_folded(name): name for name in classes}
    if like is None and classes != named and len(spellings) < len(classes):
        twin = next(name for name in classes if spellings[_folded(name)] != name)
        raise ValueError(
            f"Are the labels {twin!r} and {spellings[_folded(twin)]!r} of {path} one class? If so, "
            "spell them alike. If not, let them differ in more than case and spaces."
        )
    alike = {n: n if n in classes else spellings.get(_folded(n), n) for n in text.unique()}
    return replace(found, labels=pd.Index(classes).get_indexer(text.map(alike)), classes=classes)


def _folded(label: str) -> str:
    """Take the case and the spaces out of a label, unless it is one letter of an alphabet."""
    return re.sub(r"[\s_]|(?<=\w)-(?=\w)|\.$", "", label.casefold()) if len(label) > 1 else label


def _label_text(cell: Any) -> str:
    """Give a label one spelling: accents composed, no spaces around it, and 1 for 1.0."""
    if pd.isna(cell) is True:
        return ""
    text = cell.decode() if isinstance(cell, bytes) else str(cell)
    return re.sub(r"^(-?\d+)\.0+$", r"\1", unicodedata.normalize("NFC", text).strip())
