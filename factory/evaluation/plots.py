"""An evaluation's plots, as PNG files."""

from statistics import NormalDist

import numpy as np
from matplotlib.figure import Figure

from fpfactory.evaluation.rates import RocCurve
from fpfactory.formats.html import render_figure_png

_RATE_TICKS = (0.0001, 0.001, 0.01, 0.05, 0.2, 0.5, 0.8)
_HISTOGRAM_BIN_COUNT = 60


def _compute_probits(rates: np.ndarray | tuple[float, ...]) -> list[float]:
    return [NormalDist().inv_cdf(rate) for rate in np.clip(rates, 1e-6, 1 - 1e-6)]


def plot_det_curve(scores: np.ndarray, genuine_mask: np.ndarray) -> bytes:
    """Plot the false reject rate against the false accept rate, on probit axes."""
    curve = RocCurve(scores, genuine_mask)
    figure = Figure((5, 5))
    axes = figure.subplots()
    axes.plot(_compute_probits(curve.false_accept_rates), _compute_probits(1 - curve.true_accept_rates))
    ticks = _compute_probits(_RATE_TICKS)
    labels = [f"{rate * 100:g}%" for rate in _RATE_TICKS]
    axes.set(xticks=ticks, xticklabels=labels, yticks=ticks, yticklabels=labels, title="DET curve")
    axes.set(xlim=(ticks[0], ticks[-1]), ylim=(ticks[0], ticks[-1]), xlabel="False accepts", ylabel="False rejects")
    axes.grid(alpha=0.3)
    return render_figure_png(figure)


def plot_score_histograms(scores: np.ndarray, genuine_mask: np.ndarray) -> bytes:
    """Plot the densities of the impostor and the genuine scores."""
    figure = Figure((6, 4))
    axes = figure.subplots()
    bin_edges = np.histogram_bin_edges(scores, _HISTOGRAM_BIN_COUNT).tolist()
    for label, mask in (("Impostor", ~genuine_mask), ("Genuine", genuine_mask)):
        axes.hist(scores[mask], bin_edges, density=True, alpha=0.6, label=f"{label} ({mask.sum():,} pairs)")
    axes.set(xlabel="Score", ylabel="Density")
    axes.legend()
    return render_figure_png(figure)
