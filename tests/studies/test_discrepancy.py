import matplotlib.pyplot as plt
import pandas as pd
import pytest

from oodlib.studies import discrepancy_figures as figures


def test_the_ladder_puts_each_auroc_on_its_own_rung_and_pair():
    entries = [("none", "msp", 0.8), ("id_only", "mcd", 0.6), ("leak", "mcd", 0.9)]
    summary = pd.DataFrame(
        {"id": "known", "ood": ood, "rung": rung, "detector": detector}
        | dict.fromkeys(["auroc", "low", "high", "seed_min", "seed_max"], auroc + place / 100)
        for place, ood in enumerate("abc")
        for rung, detector, auroc in entries
    )
    figures.ladder(summary[(summary.ood != "c") | (summary.rung != "leak")])
    figure = plt.gcf()
    plt.close(figure)
    assert [ax.get_title() for ax in figure.axes] == [f"known vs {ood}" for ood in "abc"]
    names = [label.get_text() for label in figure.axes[0].get_yticklabels()]
    (marks,) = (line for line in figure.axes[1].lines if line.get_label() == "MCD")
    found = {names[round(y)]: x for x, y in marks.get_xydata()}
    assert found == pytest.approx({"The test images": 91, "ID images only": 61})
