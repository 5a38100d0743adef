"""Renders reports as self-contained HTML pages. Templates escape every value, and an undefined name is an error."""

import base64
import io
from typing import Any

import jinja2
from matplotlib.figure import Figure


def render_figure_png(figure: Figure) -> bytes:
    """Encode `figure` as PNG."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=120, bbox_inches="tight")
    return buffer.getvalue()


def escape_plot_label(text: str) -> str:
    """Escape `text` for a Matplotlib legend, where $ starts a formula and a leading _ hides the entry."""
    return " " + text.replace("$", r"\$")


def render_html_page(template_name: str, **values: Any) -> bytes:
    """Render a Jinja template of this package.

    Args:
        template_name: The template's file name.
        **values: The template's variables.

    Returns:
        The page in UTF-8.

    Raises:
        jinja2.UndefinedError: The template uses a variable or attribute that does not exist.
    """
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fpfactory", "formats/html"), autoescape=True, undefined=jinja2.StrictUndefined
    )
    environment.filters |= {
        "count": "{:,}".format,
        "percent": lambda value: "–" if value is None else f"{value:.1%}",
        "inline": lambda figure: f"data:image/png;base64,{base64.b64encode(render_figure_png(figure)).decode()}",
    }
    return environment.get_template(template_name).render(values).encode()
