"""Renders a pipeline's report.html from its `PipelineReport`."""

from collections import defaultdict
from typing import NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from fpfactory.evaluation.report import ConfidenceInterval
from fpfactory.formats.html import escape_plot_label, render_html_page
from fpfactory.pipeline.report import EvaluationSummary, PipelineReport


class _AccuracyPoint(NamedTuple):
    identity_count: int
    rate: float | None
    interval: ConfidenceInterval | None


def _plot_rates(axes: Axes, points: list[_AccuracyPoint], label: str, colour: str) -> None:
    """Plot the points that have a rate as percentages, with a vertical bar for each confidence interval."""
    rows = sorted((count, rate, interval or (rate, rate)) for count, rate, interval in points if rate is not None)
    identity_counts = [count for count, _, _ in rows]
    percentages = [100 * rate for _, rate, _ in rows]
    lower_bounds = [100 * interval[0] for _, _, interval in rows]
    upper_bounds = [100 * interval[1] for _, _, interval in rows]
    axes.plot(identity_counts, percentages, marker="o", label=escape_plot_label(label), color=colour)
    axes.vlines(identity_counts, lower_bounds, upper_bounds, color=colour, alpha=0.35)


def _plot_accuracy(evaluations: list[EvaluationSummary]) -> Figure | None:
    """Plot TAR and EER against the number of training fingers, with one line for each training setup.

    Returns:
        The figure, or None if the pipeline trained none of the evaluated models.
    """
    tar_points = defaultdict(list)
    eer_points = defaultdict(list)
    for evaluation in evaluations:
        if training := evaluation.training:
            label = f"{'fine-tuned on ' if training.fine_tuned else ''}{training.data}, {training.steps:,} steps"
            metrics = evaluation.figures
            tar_points[label].append(
                _AccuracyPoint(training.identities, metrics.tar_at_far["0.01"], metrics.tar_at_far_interval["0.01"])
            )
            eer_points[label].append(_AccuracyPoint(training.identities, metrics.eer, metrics.eer_interval))
    if not tar_points:
        return None

    figure = Figure((10, 4.4), layout="constrained")
    tar_axes, eer_axes = figure.subplots(1, 2)
    for index, label in enumerate(tar_points):
        _plot_rates(tar_axes, tar_points[label], label, f"C{index}")
        _plot_rates(eer_axes, eer_points[label], label, f"C{index}")
    for axes, title in ((tar_axes, "TAR at FAR 1%, percent"), (eer_axes, "EER, percent")):
        axes.set(xscale="log", xlabel="Fingers trained on", ylabel=title)
        axes.grid(alpha=0.3)
    figure.legend(*eer_axes.get_legend_handles_labels(), loc="outside upper center", ncols=2, frameon=False)
    return figure


def render_pipeline_page(report: PipelineReport) -> bytes:
    """Render `report` as a self-contained HTML page, with one section for each evaluation dataset."""
    evaluations_by_dataset = defaultdict(list)
    for evaluation in report.evaluations.values():
        evaluations_by_dataset[evaluation.dataset].append(evaluation)
    sections = [
        (dataset, evaluations, _plot_accuracy(evaluations)) for dataset, evaluations in evaluations_by_dataset.items()
    ]
    return render_html_page("pipeline.html", report=report, sections=sections)
