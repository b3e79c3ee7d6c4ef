"""A Sphinx extension that writes what the explorer page shows, from the runs that the book shows.

The data are scripts, one for each pair and one for each set's photographs, because a page that is
opened from a file can load nothing else.
"""

import json
import re
from itertools import islice
from pathlib import Path
from typing import Any

import pandas as pd
from sphinx.application import Sphinx

from oodlib import plots
from oodlib._utils.score_file import NAME
from oodlib.book import photos
from oodlib.book.provenance import shown
from oodlib.results import Results

_PAIR = ["network", "id", "ood"]
#: A pair is shown from the first of these studies that has it, by its entries with these labels.
_SOURCES: dict[str, dict[str, str]] = {"fusion": {}, "pairs": {"data": "full"}, "foundation": {}}
#: The OOD set of a pair whose ID set is half of a set's classes.
_OTHER_CLASSES = "other classes"
#: How many photographs of each set the site holds.
_PHOTOS = 240


def setup(app: Sphinx) -> dict[str, Any]:
    app.connect("build-finished", _write)
    return {"parallel_read_safe": True}


def _write(app: Sphinx, error: Exception | None) -> None:
    if error or "explorer" not in app.env.found_docs:
        return
    (folder := Path(app.outdir, "data", "explorer")).mkdir(parents=True, exist_ok=True)
    pairs: dict[tuple[Any, ...], dict[str, Any]] = {}
    albums: dict[str, dict[int, int]] = {}
    for study, labels in _SOURCES.items():
        if not (run := shown(study)) or NAME not in run.record["files"]:
            continue
        entries = pd.DataFrame(run.scored("metrics", seed=run.parameters["seeds"][0], **labels))
        for key, own in entries.groupby(_PAIR, sort=False) if "network" in entries else ():
            if key not in pairs:
                for name in (name for name in _sets(own) if name not in albums):
                    albums[name] = _album(folder / f"photos{len(albums)}.js", name)
                _script(folder / f"{len(pairs)}.js", scores := _pair(run, own, albums))
                names = _named(own).iloc[0][["network", "pair"]].to_dict()
                names |= {"study": study, "albums": [list(albums).index(n) for n in _sets(own)]}
                pairs[key] = names | {"detectors": list(scores["scores"])}
    index = {
        "pairs": list(pairs.values()),
        "cloud": _rows("toys", "cloud"),
        "dots": _rows("toys", "cloud_points"),
        "standings": _rows("leaderboard", "standings") + _rows("leaderboard", "pretrained"),
    }
    _script(folder / "index.js", index)


def _sets(entries: pd.DataFrame) -> tuple[str, str]:
    """Name the sets that a pair's ID and OOD images come from."""
    known, unknown = entries.iloc[0][["id", "ood"]]
    return known, known if unknown == _OTHER_CLASSES else unknown


def _album(path: Path, name: str) -> dict[int, int]:
    """Write a set's first photographs, or why there are none. Return each id's place among them."""
    source = name.removesuffix("_resized")
    chosen = dict(islice(photos.showable(source).items(), _PHOTOS))
    pixels = [photos.square(image, 32, grainy=name != source) for image, _ in chosen.values()]
    if chosen:
        note = photos.credit([source])
    elif source in photos.SETS:
        note = f"To see photographs here, run “oodlib download {source}” and rebuild."
    else:
        note = f"The book shows no images of {plots.set_name(source)}."
    _script(path, {"note": note, "images": [photos.address(one, exact=False) for one in pixels]})
    return {image_id: place for place, image_id in enumerate(chosen)}


def _pair(run: Results, entries: pd.DataFrame, albums: dict[str, dict[int, int]]) -> dict[str, Any]:
    """Return each image's class and photograph, the ID images first, and each detector's scores.

    A slow detector may have scored only some of the images, and is then left out.
    """
    tables = {
        plots.title(entry["detector"]): run.scores(**entry) for entry in entries.to_dict("records")
    }
    table, (id_set, ood_set) = max(tables.values(), key=len), entries.iloc[0][["id", "ood"]]
    scores = {name: one.score.tolist() for name, one in tables.items() if len(one) == len(table)}
    names = run.record["classes"].get(id_set, {})
    sides = [
        dict(enumerate(_readable(n)))
        for n in (names.get("id", []), names.get("ood", {}).get(ood_set, []))
    ]
    classes = [
        sides[is_ood].get(label, "all" if label < 0 else f"class {label}")
        for is_ood, label in zip(table.is_ood.tolist(), table.label, strict=True)
    ]
    sets = _sets(entries)
    places = [
        albums[sets[is_ood]].get(image_id, -1)
        for is_ood, image_id in zip(table.is_ood, table.image_id, strict=True)
    ]
    known = int((~table.is_ood).sum())
    return {"known": known, "classes": classes, "photos": places, "scores": scores}


def _readable(names: list[str]) -> list[str]:
    """Drop WordNet's numbers, unless two classes would then share a name."""
    short = [re.sub(r"^n\d{8} ", "", name).replace("_", " ") for name in names]
    return [one if short.count(one) == 1 else name for one, name in zip(short, names, strict=True)]


def _rows(study: str, table: str) -> list[dict[str, Any]]:
    if not (run := shown(study)) or table not in run.record["tables"]:
        return []
    rows = _named(run[table]).assign(key=run[table].get("detector"))  # its name in code
    return list(json.loads(rows.to_json(orient="records")))


def _named(table: pd.DataFrame) -> pd.DataFrame:
    """Give networks, pairs and detectors their usual names."""
    if "ood" in table:
        table = table.assign(pair=plots.pair_names(table))
    namers = {"network": plots.network_name, "detector": plots.title}
    return table.assign(
        **{key: table[key].map(name) for key, name in namers.items() if key in table}
    )


def _script(path: Path, value: Any) -> None:
    text = json.dumps(value, separators=(",", ":"))
    path.write_text(f"document.currentScript.deliver({text});\n", "utf-8")
