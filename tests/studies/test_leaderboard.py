"""The leaderboard's notebook, run in this process on the published runs and on a user's."""

import matplotlib.pyplot as plt
import nbformat
import pandas as pd
import pytest

from oodlib._utils import project
from oodlib.experiment.recording import Run
from oodlib.results import Results
from oodlib.workflow import parameters

FUSION = Results(project.published() / "fusion")


def store(folder, study, settings, digest=None, **tables):
    run = Run(study, {"output_dir": str(folder)})
    run.parameters = settings
    run._model = digest and {"name": "my:Net", "digest": digest}
    for name, table in tables.items():
        run.table(name, table)
    run.finish()
    return str(folder)


def entries(*rows):
    table = pd.DataFrame(rows, columns=["id", "ood", "detector", "auroc"])
    return table.assign(seed=0, sees="id", fpr95_id_positive=0.5, accuracy=0.9)


@pytest.fixture(scope="module")
def own(tmp_path_factory):
    folder = tmp_path_factory.mktemp("own")
    # A rerun of fusion whose one detector scores just as KNN does, and so is its own best.
    tables = {
        name: FUSION[name].query("detector == 'knn'").assign(detector="mine")
        for name in ("metrics", "summary", "corrupted", "rankings", "cost")
    }
    # With a model of the user's, the run has that network and the backbones.
    beside = {
        name: table if name == "cost" else table.query("network in ['small', 'resnet18']")
        for name, table in tables.items()
    }
    other = entries(
        ("cifar10", "cifar100", "msp", 0.6),
        ("cifar10", "cifar100", "mine", 0.7),
        ("cifar10", "mnist", "knn", 0.8),
        ("cifar10", "cifar100", "knn", 0.8),
        ("cifar10", "mnist", "twice", 0.1),
        ("cifar10", "mnist", "twice", 0.9),
        ("cats", "foxes", "mine", 0.9),
        ("digits", "letters", "small", 0.5),
    )
    quick = entries(("digits", "letters", "msp", 0.75), ("cifar10", "cifar100", "msp", 1.0))
    yours = FUSION.parameters | {"model": {"factory": "my:Net"}}
    shorter, named = FUSION.parameters | {"epochs": 1}, {"model": yours["model"]}
    one = entries(("cifar10", "cifar100", "mine", 0.5))
    return {
        "model": store(folder / "d", "fusion", yours, "aaaa", **beside),
        "same model": store(folder / "e", "new_study", named, "aaaa", metrics=one),
        "other model": store(folder / "f", "new_study", named, "bbbb", metrics=one),
        "alike": store(folder / "a", "fusion", FUSION.parameters | {"detectors": []}, **tables),
        "unlike": store(folder / "b", "fusion", shorter, metrics=quick, summary=quick),
        "other": store(folder / "c", "new_study", {"network": "small"}, metrics=other),
    }


@pytest.fixture(scope="module")
def board(own, tmp_path_factory):
    folder, namespace = tmp_path_factory.mktemp("board"), {}
    with plt.rc_context():
        for cell in nbformat.read(parameters.studies()["leaderboard"], as_version=4).cells:
            if cell.cell_type == "code":
                exec(cell.source, namespace)
            if "parameters" in cell.metadata.get("tags", []):
                namespace |= {"own_runs": list(own.values()), "output_dir": str(folder)}
    plt.close("all")
    return Results(folder)


def test_the_published_leaderboard_is_that_of_the_published_runs_whatever_is_added(board):
    published = Results(project.published() / "leaderboard")
    for name in published.record["tables"]:
        ours = board[name].query("run == 'published'").reset_index(drop=True)
        stale = f"{name}, which `oodlib run leaderboard --profile standard` and `publish` renew,"
        pd.testing.assert_frame_equal(ours, published[name], check_dtype=False, obj=stale)


def test_one_name_means_one_method_on_one_classifier(board):
    gaps = board["copies"].groupby(["study", "detector"]).largest_gap.max()
    assert gaps.max() < 0.001


def test_every_row_of_every_run_is_used_or_reported(board, own):
    for run, study, _ in board["sources"].to_numpy():
        source = Results(project.published() / study if run == "published" else run)
        used, left = (
            table[(table.run == run) & (table.study == study)]
            for table in (board["metrics"], board["left_out"])
        )
        assert len(used) + left.rows.sum() == len(source["metrics"])
    left = board["left_out"][board["left_out"].run == own["other"]]
    assert left[["reason", "rows"]].to_numpy().tolist() == [
        ["several rows for one method, pair and seed", 2],
        ["no fusion run has this network and pair", 1],
    ]


def test_only_a_run_like_ours_is_ranked_and_its_regret_is_against_our_best(board, own):
    overall = "network == 'all' and kind == 'near and far'"
    standings = board["standings"].query(overall).set_index("detector")
    assert set(standings.run) == {"published", own["alike"]}
    expected = FUSION["rankings"].query(f"{overall} and detector == 'knn'").iloc[0]
    for column in ("auroc", "low", "mean_regret", "worst_regret"):
        assert standings[column]["mine"] == pytest.approx(expected[column], abs=1e-5)


def published_aurocs(ood):
    rows = FUSION["summary"].query("network == 'small' and id == 'cifar10' and ood == @ood")
    return rows.set_index("detector").auroc


def test_any_other_run_is_set_beside_its_own_msp(board, own):
    methods = board["methods"].query("kind == 'near and far'")
    methods = methods[methods.run == own["other"]].set_index("detector")
    best = published_aurocs("cifar100").drop("fusion").max()
    assert methods.worst_regret["mine"] == pytest.approx(best - 0.7, abs=1e-5)
    assert methods.msp["mine"] == 0.6
    assert methods.pairs["knn"] == 2  # of which the run has MSP on one, and ours gives the other
    assert methods.msp["knn"] == pytest.approx((0.6 + published_aurocs("mnist").msp) / 2, abs=1e-5)
    assert methods.worst_regret["small"] == 0.25  # behind the user's own fusion run


def test_a_users_network_is_named_and_measured_only_against_itself(board, own):
    standings = board["standings"][board["standings"].run == own["model"]]
    assert set(standings.network) == {"my:Net aaaa"} and set(standings.worst_regret) == {0}
    methods = board["methods"].query("kind == 'near and far'").set_index("run")
    assert methods.network[own["model"]] == "resnet18"  # its backbones are ours
    same, other = methods.loc[own["same model"]], methods.loc[own["other model"]]
    assert same.worst_regret == pytest.approx(published_aurocs("cifar100").knn - 0.5, abs=1e-5)
    assert (other.network, other.auroc) == ("my:Net bbbb", 0.5) and pd.isna(other.worst_regret)
    note = f"Rows of {own['other']} left out (no fusion run has this network and pair): 1."
    assert note in board.record["notes"]
