"""A notebook's parameters: their defaults, the profiles that change them, and their checks."""

import ast
import json
import re
from collections import ChainMap
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar

import yaml

from oodlib._utils import project
from oodlib._utils.names import check_name
from oodlib.experiment.validation import check_kind, is_choice, settings, typical_entry

#: The profile that is the notebooks' own defaults.
DEFAULT_PROFILE = "quick"
_TAG = "tag:yaml.org,2002:"
#: What an unquoted word may be, other than text. No library's schema will do: YAML 1.1 makes 90 of
#: ``1:30``, 1.2 makes ``[1, 0]`` of ``[1,000]``, and all-text loading leaves no type for an entry
#: that the default lacks.
_WORDS = {
    "null": "~|null|Null|NULL|None|",
    "bool": "(?i:true|false|yes|no|on|off)",
    "int": r"[-+]?(0|[1-9]\d*(_\d{3})*)",
    "float": r"[-+]?((0|[1-9]\d*)(\.\d*)?|\.\d+)([eE][-+]?\d+)?",
    "merge": "<<",
}


class _Loader(yaml.SafeLoader):
    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        None: [(_TAG + tag, re.compile(f"({words})$")) for tag, words in _WORDS.items()]
    }


def parse(text: str | bytes, source: str, example: Any = None) -> Any:
    """Read a YAML value. ``source`` names it in an error.

    Names are always text, and so is whatever is text in ``example``: a class may be called ``8``.
    """
    try:
        loader = _Loader(text)
        node = loader.get_single_node()
        return node and loader.construct_document(_keep_text(node, example))
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not valid YAML: {error}") from error


def parse_option(name: str, text: str, example: Any) -> Any:
    """Read a value from the command line. Text needs no quotes, whatever is in it."""
    if not text.strip():
        raise ValueError(f"The value of {name} is empty.")
    if _is_text(name, example) and not re.match(r"""['"[{]|(None|null)$""", text):
        return text
    value = parse(text, f"The value of {name}", _example(name, example))
    # YAML would cut a path at " #".
    return text if isinstance(value, str) and text[0] not in "'\"" else value


def parse_sweep(name: str, text: str, example: Any) -> list[Any]:
    """Read a list of what :func:`parse_option` would take."""
    values = parse(text, f"The sweep of {name}", [_example(name, example)])
    if not isinstance(values, list) or not values:
        raise ValueError(f'The sweep of {name} needs a list, as in "[a, b]", not {text!r}.')
    return values


def read_file(path: Path, examples: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Read a YAML or JSON file of names and values. ``examples`` is as in :func:`parse`."""
    if path.suffix.lower() == ".json":  # YAML would refuse its tabs, and misread its emoji
        try:
            values = json.loads(path.read_bytes(), object_pairs_hook=_once_each, parse_constant=str)
        except ValueError as error:
            raise ValueError(f"{path} is not valid JSON: {error}") from error
    else:
        values = parse(path.read_bytes(), str(path), examples)
    if not isinstance(values, dict):
        raise ValueError(f"{path} must hold names and values, as in 'seeds: [0, 1]'.")
    return values


def _keep_text(node: yaml.Node, example: Any) -> yaml.Node:
    if isinstance(node, yaml.MappingNode):
        _once_each((str(key.value), None) for key, _ in node.value)
        for key, value in node.value:
            _keep_text(key, "")
            named = isinstance(example, dict) and str(key.value) in example
            entry = _example(key.value, example[key.value]) if named else typical_entry(example)
            _keep_text(value, entry)
    elif isinstance(node, yaml.SequenceNode):
        for item in node.value:
            _keep_text(item, typical_entry(example))
    elif isinstance(example, str) and node.tag in (_TAG + "bool", _TAG + "int", _TAG + "float"):
        node.tag = _TAG + "str"
    return node


def _example(name: str, default: Any) -> Any:
    """The default of ``model`` cannot show which entries are text, as its block 1.10 is."""
    texts = {"name": "", "weights": "", "features": "", "blocks": [""], "classes": [""]}
    return texts if name == "model" and default is None else default


def _is_text(name: str, example: Any) -> bool:
    return isinstance(example, str) or name == "output_dir"


def _once_each(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for name, value in pairs:
        if name in values:
            raise ValueError(f"{name!r} is given twice")
        values[name] = value
    return values


def studies() -> dict[str, Path]:
    """Return each study's notebook, by name. One that tags no cell ``parameters`` is scratch."""
    paths = sorted((project.root() / "notebooks").glob("[!.]*.ipynb"))
    return {path.stem: path for path in paths if b'"parameters"' in path.read_bytes()}


def notebook(study: str) -> Path:
    """Return a study's notebook."""
    check_name("study", study, found := studies())
    return found[study]


def describe(study: str) -> tuple[str, str]:
    """Return a notebook's title and the source of its parameters cell."""
    path = notebook(study)
    try:
        cells = json.loads(path.read_bytes())["cells"]
    except (ValueError, KeyError) as error:
        raise ValueError(f"{path} is not a whole notebook: {error}") from error
    tagged = [cell for cell in cells if "parameters" in cell["metadata"].get("tags", [])]
    if not tagged:
        raise ValueError(f"{path} has no cell tagged 'parameters'.")
    return "".join(cells[0]["source"]).partition("\n")[0].lstrip("# "), "".join(tagged[0]["source"])


def defaults(study: str) -> dict[str, Any]:
    """Return the values in a notebook's parameters cell."""
    source = describe(study)[1]
    try:
        lines = [line for line in ast.parse(source).body if isinstance(line, ast.Assign)]
        return {ast.unparse(line.targets[0]): ast.literal_eval(line.value) for line in lines}
    except (SyntaxError, ValueError) as error:
        raise ValueError(
            f"The parameters cell of {notebook(study)} must hold plain values, such as "
            f"seeds = [0, 1], and no calls or names: {error}"
        ) from error


def profiles(examples: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """Return each profile: its ``shared`` values, and those for each study."""
    path = project.root() / "notebooks" / "profiles.yml"
    return {DEFAULT_PROFILE: {}} | read_file(path, examples)


def to_repeat(
    study: str, profile: str, values: Mapping[str, Any]
) -> tuple[str, ChainMap[str, Any]]:
    """Return the profile and the changes that give a run's values again.

    A run in Jupyter has the default profile. A parameter that was added since follows the profile.
    """
    profile = profile if profile in profiles() else DEFAULT_PROFILE
    usual = defaults(study) | resolve(study, profile, {})
    changes = {name: value for name, value in values.items() if usual.get(name, value) != value}
    emptied: dict[str, Any] = {name: {} for name in changes if isinstance(changes[name], dict)}
    return profile, ChainMap(changes, emptied)


def resolve(study: str, profile: str, changes: Mapping[str, Any]) -> dict[str, Any]:
    """Return what a profile and the user's ``changes`` set, with every name and type checked.

    A profile's value replaces the notebook's. Among the changes, a mapping of settings changes only
    the entries that it names. The maps of a ``ChainMap`` apply in turn, from the last to the first.
    """
    usual = defaults(study)
    layers = changes.maps[::-1] if isinstance(changes, ChainMap) else [changes]
    values: dict[str, Any] = {}
    for place, layer in enumerate([_from_profile(study, profile, usual), *layers]):
        for name, value in layer.items():
            check_name(f"parameter of {study}", name, usual)
            old = values.get(name, usual[name]) if place else {}
            values[name] = _merge(name, old, value, usual[name])
    for name, value in values.items():
        if value is not None or name not in ("test_images", "output_dir"):
            check_kind(name, value, "" if _is_text(name, usual[name]) else usual[name])
    return values


def _merge(name: str, old: Any, new: Any, example: Any) -> Any:
    """``null`` drops an entry, and ``{}`` drops them all. A new ``default`` covers all the rest."""
    if name == "epochs" and isinstance(old, int):
        old = {"default": old}
    if not (isinstance(old, dict) and isinstance(new, dict) and new):
        return new
    known = settings(name, example)
    if is_choice(old) and not known:
        return new
    if known and not new.keys() >= example.keys():
        for key in new:
            check_name(f"entry of {name}", key, known | old)  # a misspelt one would change nothing
    merged = new if new.get("default") is not None else old | new
    droppable = {key for key, value in (old | known).items() if value is not None}
    return {k: v for k, v in merged.items() if v is not None or k not in droppable}


def _from_profile(study: str, profile: str, usual: dict[str, Any]) -> dict[str, Any]:
    """A misspelt name in a profile is refused: it would leave a quick value in a long run."""
    found = profiles({profile: {"shared": usual, study: usual}})
    check_name("profile", profile, found)
    sections, where = found[profile] or {}, f"profile {profile!r} in profiles.yml"
    check_kind(f"The {where}", sections, {})
    for name, section in sections.items():
        check_name(f"section of the {where}:", name, ["shared", *studies()])
        check_kind(f"The section {name!r} of the {where}", section or {}, {})
    shared = sections.get("shared") or {}
    if others := [name for name in shared if name not in usual]:
        known = set(usual)
        for other in studies():
            with suppress(ValueError):  # another study's fault must not stop this one
                known.update(defaults(other))
        for name in others:
            check_name(f"shared parameter of the {where}:", name, sorted(known))
    return {name: shared[name] for name in shared if name in usual} | (sections.get(study) or {})
