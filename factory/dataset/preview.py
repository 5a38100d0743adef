"""preview.png: a row for each of the first fingers, then the first finger with its ground truth overlaid."""

import io
import math

import numpy as np
from PIL import Image, ImageDraw

from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.sample import Sample
from fpfactory.formats import png
from fpfactory.models.common.minutiae import Minutiae

PREVIEW_KEY = "preview.png"
_MAX_FINGERS = 4
_MAX_IMPRESSIONS = 6
_ENDING_COLOUR = "#e41a1c"
_BIFURCATION_COLOUR = "#0060ff"
_CORE_COLOUR = "#00a000"
_DELTA_COLOUR = "#ff8c00"
_BACKGROUND_TINT = (1.0, 0.9, 0.7)
_MARKER_RADIUS_PX = 4  # at 500 dpi


def draw_ground_truth(sample: Sample, dpi: int) -> png.Uint8Image:
    """Overlay the ground truth of `sample` on its image.

    Args:
        sample: a sample that has ground truth.
        dpi: its resolution, which scales the markers.

    Returns:
        RGB [H, W, 3], tinted outside the mask. Endings are red, bifurcations blue, cores green and deltas orange.
    """
    truth = sample.members["truth.json"]
    radius = _MARKER_RADIUS_PX * dpi / 500
    tint = np.where(sample.members["mask.png"][..., None], 1, _BACKGROUND_TINT)
    image = Image.fromarray(((sample.image[..., None] * 0.6 + 100) * tint).astype(np.uint8))
    draw = ImageDraw.Draw(image)
    minutiae = Minutiae.from_records(truth["minutiae"])
    for (x, y), degrees, is_ending in zip(
        minutiae.positions.tolist(), minutiae.angles.tolist(), minutiae.is_ending.tolist(), strict=True
    ):
        angle = math.radians(degrees)
        colour = _ENDING_COLOUR if is_ending else _BIFURCATION_COLOUR
        draw.circle((x, y), radius, outline=colour, width=2)
        draw.line([(x, y), (x + 3.5 * radius * math.cos(angle), y - 3.5 * radius * math.sin(angle))], colour, 2)
    for name, side_count, colour in (("cores", 4, _CORE_COLOUR), ("deltas", 3, _DELTA_COLOUR)):
        for point in truth[name]:
            draw.regular_polygon((point["x"], point["y"], 3 * radius), side_count, outline=colour, width=3)
    return np.array(image)


def render_preview(dataset: Dataset) -> bytes:
    """Return the preview.png of `dataset`. It has the overlay row only if the samples have ground truth."""
    manifest = dataset.manifest
    finger_count = min(_MAX_FINGERS, manifest.identities)
    fingers = [dataset.finger(identity)[:_MAX_IMPRESSIONS] for identity in range(finger_count)]
    grid = png.tile_images(np.array([[sample.image for sample in finger] for finger in fingers]))
    if "truth.json" not in fingers[0][0].contents:
        return png.encode_png(grid, manifest.dpi)
    overlay_row = np.concatenate([draw_ground_truth(sample, manifest.dpi) for sample in fingers[0]], axis=1)
    pixels = np.concatenate([np.repeat(grid[..., None], 3, axis=2), overlay_row])
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "PNG", compress_level=1)
    return buffer.getvalue()
