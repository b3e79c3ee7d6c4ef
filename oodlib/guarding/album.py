"""The known inputs by name: which are nearest to a new one, and which look wrong."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import torch

from oodlib.activations import Activations
from oodlib.detectors.kernel import KernelRidge
from oodlib.detectors.linalg import CACHED_ROWS, l2_normalise

#: How many of the nearest known inputs a verdict names.
NEAREST = 3
#: A label is doubted if another class fits better by this much, on a scale from 0 to 1.
LEAD = 0.3
STRAY, LABEL, COPY = "stray", "wrong label", "near copy"


@dataclass(frozen=True, eq=False)
class Album:
    """A row for each different known input. A guard of format 1 has none.

    Attributes:
        rows: Their ids, their features at length 1, and their labels if all have one.
        thumbnails: A small picture of each, if they were image files.
        copies: The name of each exact copy that was passed over, and of the input that was kept.
    """

    names: list[str] = field(default_factory=list)
    rows: Activations = field(default_factory=Activations)
    thumbnails: torch.Tensor | None = None
    copies: Sequence[Sequence[str]] = ()

    @classmethod
    def of(
        cls, found: Activations, names: Sequence[str], thumbnails: torch.Tensor | None = None
    ) -> "Album":
        """Keep the first of each input, which its id tells."""
        if found.features is None:
            return cls()
        firsts: dict[int, int] = {}
        places = [firsts.setdefault(each, row) for row, each in enumerate(found.ids.tolist())]
        copies = [(names[row], names[first]) for row, first in enumerate(places) if first != row]
        kept = torch.tensor(list(firsts.values()))
        features = l2_normalise(found.features).float()
        rows = Activations(features=features, labels=found.labels, ids=found.ids)[kept]
        pictures = None if thumbnails is None else thumbnails[kept]
        return cls([names[row] for row in kept], rows, pictures, copies)

    def require(self) -> None:
        """Refuse an empty album."""
        if not self.names:
            raise ValueError("This guard keeps no names or features of its inputs. Fit it again.")

    def joined(self, more: "Album") -> "Album":
        """Return this album with the inputs of another, which must be new to it."""
        if not self.names or not more.names:
            return self
        pictures = self.thumbnails
        if pictures is not None:
            blank = pictures.new_full((len(more.names), *pictures.shape[1:]), 255)
            pictures = torch.cat([pictures, blank if more.thumbnails is None else more.thumbnails])
        rows = Activations.concatenate([self.rows, more.rows])
        return Album(self.names + more.names, rows, pictures, self.copies)

    def nearest(self, found: Activations) -> list[list[str]]:
        """Name the known inputs whose features are most like each of these, the nearest first."""
        if not self.names:
            return [[] for _ in range(len(found))]
        count = min(NEAREST, len(self.names))
        cosines = (
            some.float() @ self.rows.features.T for some in found.features.split(CACHED_ROWS)
        )
        places = torch.cat([some.topk(count).indices for some in cosines])
        return [[self.names[place] for place in row] for row in places.tolist()]

    def audit(self, fitted: KernelRidge, rows: Activations, classes: Sequence[str]) -> pd.DataFrame:
        """List what a detector, which was fitted on these ``rows`` of the album, found in them."""
        by_id = dict(zip(self.rows.ids.tolist(), self.names, strict=True))
        names = [by_id[each] for each in rows.ids.tolist()]
        found: list[tuple[str, str, str | None, str]] = []
        strays = fitted.strays_.nonzero()[:, 0]
        for row in strays[fitted.held_out_[strays].argsort(descending=True)].tolist():
            found.append((names[row], STRAY, None, "It is far from the others."))
        for row in fitted.leads_.argsort(descending=True)[: (fitted.leads_ > LEAD).sum()].tolist():
            number = int(rows.labels.unique()[fitted.predicted_[row]])
            better = classes[number] if classes else str(number)
            found.append((names[row], LABEL, better, f"It fits the class {better} better."))
        for row, first in enumerate(fitted.groups_.tolist()):
            if first != row:
                found.append((names[row], COPY, names[first], f"It is much like {names[first]}."))
        found += [(name, COPY, kept, f"It is a copy of {kept}.") for name, kept in self.copies]
        return pd.DataFrame(found, columns=["name", "finding", "like", "message"], dtype=object)
