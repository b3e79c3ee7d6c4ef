"""The notebooks and their text twins."""

import ast
import pkgutil
import re
from inspect import ismodule
from pathlib import Path

import jupytext
import pytest

from oodlib.workflow import parameters


def cells(path):
    return [
        (c.cell_type, c.source, c.metadata.get("tags") or [], c.metadata.get("mystnb"))
        for c in jupytext.read(path).cells
    ]


@pytest.mark.parametrize("notebook", parameters.studies().values(), ids=lambda path: path.stem)
def test_a_notebook_and_its_text_are_in_step(notebook):
    assert cells(notebook) == cells(notebook.with_suffix(".py")), "Run `make sync`."


LABS = pytest.mark.parametrize("lab", parameters.studies().values(), ids=lambda path: path.stem)
API = Path(__file__).parents[2] / "book" / "manual" / "api.md"


def documented():
    """Return every object that the API reference shows, and the modules that it names them in."""
    names, current = set(), ""
    for kind, name in re.findall(
        r"\.\. (auto\w+|currentmodule):: ([\w.]+)", API.read_text("utf-8")
    ):
        if kind == "currentmodule":
            current = name
        elif kind == "automodule":
            module = pkgutil.resolve_name(name)
            public = getattr(module, "__all__", [n for n in vars(module) if n[0] != "_"])
            names |= {name, *(f"{name}.{member}" for member in public)}
        else:
            name = name if "." in name else f"{current}.{name}"
            names |= {name, name.rpartition(".")[0]}
    return names


@LABS
def test_a_lab_uses_only_the_documented_library_and_its_own_study(lab):
    tree, imported = ast.parse(lab.with_suffix(".py").read_text("utf-8")), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("oodlib"):
            imported |= {a.asname or a.name: f"{node.module}.{a.name}" for a in node.names}
    used = set(imported.values())
    for node in ast.walk(tree):
        owner = imported.get(getattr(getattr(node, "value", None), "id", None))
        if isinstance(node, ast.Attribute) and owner and ismodule(pkgutil.resolve_name(owner)):
            used.add(f"{owner}.{node.attr}")
    own = re.compile(rf"oodlib\.studies\.{lab.stem}(_figures)?\b")
    known = [pkgutil.resolve_name(name) for name in documented()]
    others = [name for name in sorted(used) if not own.match(name)]
    assert [n for n in others if not any(pkgutil.resolve_name(n) is k for k in known)] == []


@LABS
def test_a_lab_teaches_first_and_shows_few_parameters(lab):
    text = lab.with_suffix(".py").read_text("utf-8")
    assert "assert " in text[text.index("## Part one") : text.index("## Part two")]
    [source] = [source for _, source, tags, _ in cells(lab) if "parameters" in tags]
    assert len(ast.parse(source.partition("# Advanced")[0]).body) <= 15
