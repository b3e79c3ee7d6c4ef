import re
from pathlib import Path

import pytest

from oodlib import studies

MODULES = sorted(Path(studies.__file__).parent.glob("[!_]*.py"))


@pytest.mark.parametrize("module", MODULES, ids=lambda path: path.stem)
def test_no_study_imports_another(module):
    imports = re.findall(r"(?m)^\s*(?:from|import) (oodlib\.studies.*)", module.read_text("utf-8"))
    words = {word for line in imports for word in re.findall(r"\w+", line.partition(" import ")[0])}
    words |= {w for line in imports if "studies import" in line for w in re.findall(r"\w+", line)}
    study = module.stem.removesuffix("_figures")
    assert words & {other.stem for other in MODULES} <= {study, f"{study}_figures"}
