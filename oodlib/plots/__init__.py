"""The figures that a lab and its chapter share. Each is drawn from a tidy table."""

from oodlib.plots.comparisons import errors, heat_map, intervals, runs_by_pair, win_matrix
from oodlib.plots.pictures import images
from oodlib.plots.theme import network_name, pair_names, set_name, style, title, use_theme
from oodlib.plots.trends import transfer, trends

__all__ = [
    "errors",
    "heat_map",
    "images",
    "intervals",
    "network_name",
    "pair_names",
    "runs_by_pair",
    "set_name",
    "style",
    "title",
    "transfer",
    "trends",
    "use_theme",
    "win_matrix",
]
