"""A chapter's foot and a study's card, from runs that are not the published ones."""

import shlex
import shutil

import pytest
from click.testing import CliRunner

from oodlib import cli
from oodlib._utils import project
from oodlib.book import cards, citations, provenance, report
from oodlib.results import Results, write_record
from oodlib.workflow import execution, parameters

TEXT = {"question": "Is a < b?", "answer": "<b>Yes</b>", "claim": "Outlier exposure lowers"}


@pytest.fixture
def own(tmp_path):
    """Make a user's run of cures, with these entries of the published record changed."""

    def make(**entries):
        folder = shutil.copytree(project.published() / "cures", tmp_path / "r", dirs_exist_ok=True)
        write_record(folder, Results(folder).record | entries)
        return Results(folder)

    return make


@pytest.mark.parametrize("profile", ["standard", "quick", None, "since_removed"])
def test_the_command_gives_the_runs_parameters_again(own, profile, monkeypatch):
    values = report.load("cures").parameters | {
        "id_set": "./my pets; $(echo)",
        "seeds": [7],
        "epochs": {"default": 2},
        "fine_tuning": {"epochs": 3},
        "extra_classes": {"rose": ["8", "no"]},
    }
    asked = []

    def run(*call):
        asked.append(parameters.resolve(*call[:3]))
        return report.load("cures").folder

    monkeypatch.setattr(execution, "run", run)
    _, *words = shlex.split(provenance.command(own(profile=profile, parameters=values)))
    assert CliRunner().invoke(cli.main, words, catch_exceptions=False).exit_code == 0
    assert values.items() <= (parameters.defaults("cures") | asked[0]).items()


def test_an_older_run_that_lacks_a_table_is_passed_over_everywhere(own, monkeypatch):
    monkeypatch.setenv("OODLIB_RESULTS", str((run := own(protocol=2)).folder))
    assert provenance.shown("cures").folder == run.folder
    fewer = {name: rows for name, rows in run.record["tables"].items() if name != "laplace"}
    assert own(tables=fewer).folder == provenance.shown("cures").folder
    own(tables=fewer, protocol=2)
    assert report.is_published(shown := provenance.shown("cures"))
    assert "from an earlier oodlib" in provenance.foot(shown)
    assert "are yours" not in provenance.foot(shown)


def test_a_published_run_needs_only_its_profile():
    assert provenance.command(report.load("cures")) == "oodlib run cures --profile standard"


def test_the_cost_counts_the_cache_or_says_that_it_cannot(own):
    assert "about 15 minutes" in provenance.cost(own(cpu_seconds=300, cached_cpu_seconds=600))
    assert "about 30 seconds" in provenance.cost(own(cpu_seconds=30, cached_cpu_seconds=0))
    unknown = provenance.cost(own(cpu_seconds=300, cached_cpu_seconds=None))
    assert "took 5 minutes" in unknown and "more from an empty cache" in unknown


def test_a_users_words_stay_text_at_the_foot(own):
    values = report.load("cures").parameters | {"id_set": "<i>"}
    assert "<i>" not in provenance.foot(own(parameters=values, processor="<i>", notes=["<i>"]))


def test_a_card_gives_its_claims_source_and_figures_and_keeps_words_as_text():
    run = report.load("cures")
    row = run["claims"].query("claim.str.startswith('Outlier exposure')").iloc[0]
    found = cards.claimed(run, TEXT["claim"])
    assert "Li et al. (2025)" in found["Source"] and found["They found"] == row.published
    assert report.interval(row, "value") in found["We found"]
    shown = cards.card(TEXT | {"badge": "<No>"}, run, "chapters/cures.html")
    assert all(words in shown for words in ["a &lt; b", "&lt;b&gt;Yes", "&lt;No&gt;"])
    assert "your own run" not in shown


@pytest.mark.parametrize("words", ["fits none", "a"])
def test_a_card_must_pick_one_claim_but_a_users_run_may_word_it_otherwise(own, words):
    with pytest.raises(ValueError, match="must fit one"):
        cards.claimed(report.load("cures"), words)
    assert not cards.claimed(own(), words)
    assert "your own run" in cards.card(TEXT, own(), "")


def test_a_source_is_named_by_its_authors_or_else_by_its_key():
    assert "Müller and Hein (2025)" in citations.link("mueller2025")
    assert citations.link("<mine>") == "&lt;mine&gt;"
