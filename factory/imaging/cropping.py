"""Selection of the position at which a print is cropped from its scan. All pixel values are at 500 dpi."""

from typing import NamedTuple

from fpfactory.imaging.contrast import CONTRAST_BLOCK_PIXELS, compute_block_contrast, compute_contrast_centroid
from fpfactory.imaging.decoding import UnusableImageError
from fpfactory.imaging.geometry import crop_image
from fpfactory.imaging.ridge_detection import PointYX, RidgeCellMap
from fpfactory.imaging.types import Uint8Image

INGEST_DPI = 500
_PAGE_PIXEL_COUNT = 1000 * 1000  # a larger scan is a page: no print fills it
_MIN_RIDGE_CELLS = 1.0  # the ridge density that is needed to recentre the crop
_MIN_RIDGE_CELLS_ON_PAGE = 0.3
_MAX_PAPER_CONTRAST = 6  # grey levels; the grain of blank paper stays below it
_MIN_SCORED_SIDE_PX = 256  # in a smaller frame the ridge coverage is mostly noise
_MIN_COVERAGE_RATIO = 0.85  # the ridge coverage at the contrast centroid, relative to that at the ridge centre


class CropPosition(NamedTuple):
    """The centre of the crop in a scan."""

    centre: PointYX
    is_recentered: bool = False  # moved from the contrast centroid, which text, borders or grain had displaced

    def crop_frame(self, pixels: Uint8Image, width: int, height: int) -> Uint8Image:
        """Return the [height, width] crop of `pixels` around `centre`, padded with the background level."""
        if not self.is_recentered:
            return crop_image(pixels, self.centre, width, height)
        # Estimate the background level near the print: the scan's far edges may differ from it.
        y, x = self.centre
        radius = max(width, height) // 2 + 1
        top = max(0, int(y) - radius)
        left = max(0, int(x) - radius)
        return crop_image(pixels[top : int(y) + radius, left : int(x) + radius], (y - top, x - left), width, height)


def _measure_ridge_coverage(ridges: RidgeCellMap, centre: PointYX, width: int, height: int) -> float:
    coverage = ridges.compute_cell_coverage(centre, max(height, _MIN_SCORED_SIDE_PX), max(width, _MIN_SCORED_SIDE_PX))
    return (ridges.oblique_coherence * coverage).sum()


def choose_crop_position(pixels: Uint8Image, ridges: RidgeCellMap, width: int, height: int) -> CropPosition:
    """Choose where to crop a scan.

    Args:
        pixels: The scan.
        ridges: The result of `detect_ridge_cells` for `pixels`.
        width: The width of the crop.
        height: The height of the crop.

    Returns:
        The contrast centroid, which is the more stable across impressions, unless a crop there loses ridges. In that
        case, the centre of the ridges.

    Raises:
        UnusableImageError: The scan is blank, or is a page without ridges.
    """
    centroid = compute_contrast_centroid(pixels, INGEST_DPI)
    is_page = pixels.size > _PAGE_PIXEL_COUNT
    ridge_centre = ridges.find_print_centre(_MIN_RIDGE_CELLS_ON_PAGE if is_page else _MIN_RIDGE_CELLS)
    if ridge_centre is None:
        if is_page:
            raise UnusableImageError("no ridges were found on it: is it a print, and is its dpi right?")
        contrast = compute_block_contrast(pixels, CONTRAST_BLOCK_PIXELS)
        if contrast.size and contrast.max() < _MAX_PAPER_CONTRAST:
            raise UnusableImageError("it is blank")
        return CropPosition(centroid)
    centroid_coverage = _measure_ridge_coverage(ridges, centroid, width, height)
    if centroid_coverage >= _MIN_COVERAGE_RATIO * _measure_ridge_coverage(ridges, ridge_centre, width, height):
        return CropPosition(centroid)
    return CropPosition((round(ridge_centre[0]), round(ridge_centre[1])), is_recentered=True)
