"""Renders an audit's report.html, using only the values in its report.json."""

import numpy as np
from matplotlib.figure import Figure

from fpfactory.audit.report import AuditReport, IdentityReport, LeakageReport, RealismReport
from fpfactory.formats.html import escape_plot_label, render_html_page

_REALISM_METRIC_TITLES = {
    "nfiq2": "NFIQ2",
    "minutiae": "Minutiae",
    "ridge_period_mm": "Ridge period, mm",
    "foreground_mm2": "Foreground, mm²",
    "nbis_genuine": "NBIS, genuine",
    "nbis_impostor": "NBIS, impostor",
    "cosine_genuine": "Cosine, genuine",
    "cosine_impostor": "Cosine, impostor",
}
_MAX_LISTED_LEAK_COUNT = 100


def _plot_realism(groups: list[tuple[str, RealismReport]], real_group: RealismReport | None) -> Figure:
    figure = Figure((11, 5.5), layout="constrained")
    for axes, (key, title) in zip(figure.subplots(2, 4, sharey=True).flat, _REALISM_METRIC_TITLES.items(), strict=True):
        for name, group in groups:
            percentiles = group.measures[key].percentiles
            style = {"color": "black", "linestyle": "--"} if group is real_group else {}
            axes.plot(percentiles, np.arange(len(percentiles)), label=escape_plot_label(name), **style)
        axes.set(xlabel=title)
        axes.grid(alpha=0.3)
    figure.supylabel("Percent at or below")
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=4, frameon=False)
    return figure


def _plot_evidence(leakage: LeakageReport) -> Figure:
    percentiles = leakage.best_evidence.percentiles
    figure = Figure((7, 2.8))
    axes = figure.subplots()
    axes.plot(percentiles, np.arange(len(percentiles)), label="Each finger's best match")
    axes.axvline(leakage.threshold, color="firebrick", label="Threshold")
    axes.set(xlabel="Evidence", ylabel="Percent at or below")
    axes.legend(loc="lower right")
    return figure


def _plot_duplicate_rate(identity: IdentityReport) -> Figure:
    finger_counts, rates = np.array(identity.duplicate_rate).T
    figure = Figure((7, 2.8))
    axes = figure.subplots()
    axes.plot(finger_counts, rates * 100, marker="o", clip_on=False)
    axes.set(xscale="log", xlabel="Fingers", ylabel="Duplicates, percent", ylim=(0, max(1, rates.max() * 110)))
    return figure


def render_audit_page(report: AuditReport) -> bytes:
    """Render `report` as a self-contained HTML page."""
    groups = report.list_realism_groups()
    return render_html_page(
        "audit.html",
        report=report,
        groups=groups,
        metric_titles=_REALISM_METRIC_TITLES,
        max_listed_leak_count=_MAX_LISTED_LEAK_COUNT,
        evidence_plot=_plot_evidence(report.leakage),
        duplicate_rate_plot=_plot_duplicate_rate(report.identity),
        realism_plot=_plot_realism(groups, report.real),
    )
