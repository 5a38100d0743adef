"""What is constant in a sensor's frame: the platen's intensity and marks, and the window in which fingers show."""

import math

import torch
from torch import Tensor
from torch.nn import functional as F

# The window is a convex polygon.
WINDOW_SIDE_COUNT = 64
_WINDOW_UNCERTAINTY_PX = 6  # the maximum error of a measured edge
_FRAME_OVERHANG_PX = 24  # a finger that reaches the frame's edge continues beyond it
_MAX_EXTENT_QUANTILE = 0.98
_EDGE_QUANTILE = 0.85
_EDGE_TOLERANCE_PX = 8  # a side is an edge if both quantiles of the prints' extents are this close
_OPEN_SIDE_MARGIN_FACTOR = 3.0
_MIN_WINDOW_PRINT_COUNT = 10  # with fewer, an edge cannot be distinguished from where the prints happen to end

# Ridge removal.
_RIDGE_KERNEL_PX = 15  # wider than any ridge or valley
_RIDGE_PATCH_PX = 21  # detail that fills a patch of this width may be ridges
_RIDGE_PATCH_DILATION_PX = 41  # and so may the detail near it
_MIN_EDGE_STEP = 0.15  # the intensity step of an edge that stays sharp
_EDGE_STEP_GAIN = 10
_LINE_QUANTILE = 0.25  # a row or a column keeps the offset that all but this fraction of its pixels have

# Fixed marks.
_MARK_KERNEL_PX = 5
_MARK_PROMINENCE = 2.5
_MIN_MARK_AMPLITUDE = 0.004
_MAX_DETAIL_PRINT_COUNT = 64
_MARK_SIGNIFICANCE = 5.0  # a mark must be in more prints than this, so it cannot come from one print
_MARK_SIGNIFICANCE_PER_PRINT = 0.14  # more prints allow a higher threshold, which ridges do not reach by chance

# The platen's intensity.
_MIN_BACKGROUND_VIEW_COUNT = 3  # a pixel that is uncovered in fewer prints takes the intensity of its surroundings
_SHADING_SIGNIFICANCE = (3.0, 6.0)  # in standard errors: rarely uncovered shading is dropped below, and kept above
_RELIABLE_VIEW_FRACTION = (0.3, 0.6)  # of the highest view count: a pixel above this needs no significance
_INPAINTING_KERNELS_PX = (17, 49, 145, 433)
_INPAINTING_PRIOR_WEIGHT = 0.02
_BACKGROUND_QUANTILE = 0.95  # of a print's intensities, if the platen is never uncovered


def _compute_side_normals(device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.arange(WINDOW_SIDE_COUNT, device=device) * (2 * math.pi / WINDOW_SIDE_COUNT)
    return angles.cos(), angles.sin()


def compute_window_distance(side_distances: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Return the signed distance of each point (`x`, `y`) from the window's edge, in pixels, positive inside.

    `side_distances` [WINDOW_SIDE_COUNT] are the distances of the window's sides from the frame's centre.
    """
    cos, sin = _compute_side_normals(side_distances.device)
    return (side_distances - x[..., None] * cos - y[..., None] * sin).amin(-1)


def _extend_border_coordinates(coordinates: Tensor) -> Tensor:
    direction = (coordinates == coordinates.max()).float() - (coordinates == coordinates.min()).float()
    return coordinates + _FRAME_OVERHANG_PX * direction


def estimate_sensor_window(contact_masks: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Estimate the polygon around the cells that fingers covered.

    A line at which many prints end is an edge. Where the prints' extents vary, the side is put well beyond them.

    Args:
        contact_masks: The covered cells of each print, bool [N, rows, columns].
        x: Each cell's coordinate from the frame's centre, [1, rows, columns].
        y: Likewise.

    Returns:
        The `side_distances` of `compute_window_distance`.
    """
    cos, sin = _compute_side_normals(contact_masks.device)
    x = _extend_border_coordinates(x)
    y = _extend_border_coordinates(y)
    distances = (x[..., None] * cos + y[..., None] * sin)[0]
    print_extents = [distances[mask].amax(0) for mask in contact_masks if mask.any()]
    if len(print_extents) < _MIN_WINDOW_PRINT_COUNT:
        return distances.amax((0, 1))
    extents = torch.stack(print_extents)
    max_extent, edge_extent = extents.quantile(extents.new_tensor([_MAX_EXTENT_QUANTILE, _EDGE_QUANTILE]), dim=0)
    return max_extent + _OPEN_SIDE_MARGIN_FACTOR * (max_extent - edge_extent - _EDGE_TOLERANCE_PX).clamp(min=0)


def _blur_box(image: Tensor, side: int) -> Tensor:
    """Average `image` over a square of `side` pixels around each pixel, clipped to the image."""
    for _ in range(2):
        sums = F.pad(image.double().cumsum(1), (1, 0))
        columns = torch.arange(image.shape[1], device=image.device)
        start = (columns - side // 2).clamp(min=0)
        stop = (columns + side // 2 + 1).clamp(max=len(columns))
        image = ((sums[:, stop] - sums[:, start]) / (stop - start)).T
    return image.float()


def _dilate_image(image: Tensor, side: int) -> Tensor:
    rows = F.max_pool2d(image[None], (1, side), 1, (0, side // 2))
    return F.max_pool2d(rows, (side, 1), 1, (side // 2, 0))[0]


def _erode_image(image: Tensor, side: int) -> Tensor:
    return -_dilate_image(-image, side)


def _expand_mark_mask(mask: Tensor) -> Tensor:
    return _blur_box(_dilate_image(mask.float(), _MARK_KERNEL_PX), _MARK_KERNEL_PX)


def _smooth_preserving_edges(image: Tensor) -> Tensor:
    """Remove everything as thin as a ridge from `image`, by a closing and an opening. Only edges stay sharp."""
    kernel = _RIDGE_KERNEL_PX
    closed = _erode_image(_dilate_image(image, kernel), kernel)
    opened = _blur_box(_dilate_image(_erode_image(closed, kernel), kernel), 3)
    blurred = _blur_box(_blur_box(_blur_box(image, kernel), kernel - 4), kernel - 2)
    local_range = _dilate_image(opened, kernel) - _erode_image(opened, kernel)
    edge_mask = (local_range - _MIN_EDGE_STEP).mul(_EDGE_STEP_GAIN).clamp(0, 1)
    return torch.lerp(blurred, opened, _blur_box(edge_mask, kernel))


def remove_ridges(image: Tensor, mark_mask: Tensor | float = 1.0) -> Tensor:
    """Remove all detail that repeats as ridges do.

    Thin detail is removed, and restored only where it is a whole row or column, or stands out from its surroundings,
    which a ridge among other ridges never does.

    Args:
        image: Intensities [H, W].
        mark_mask: Where isolated marks may stay, from 0 to 1.

    Returns:
        The image [H, W] with its edges, lines and isolated marks.
    """
    base = _smooth_preserving_edges(image)
    residual = image - base
    for axis in (0, 1):
        low, high = residual.quantile(residual.new_tensor([_LINE_QUANTILE, 1 - _LINE_QUANTILE]), dim=axis, keepdim=True)
        line_offset = low.clamp(min=0) + high.clamp(max=0)
        base = base + line_offset
        residual = residual - line_offset
    amplitude = (residual - _blur_box(residual, _RIDGE_KERNEL_PX)).abs()
    patch_amplitude = _erode_image(_blur_box(amplitude, _RIDGE_KERNEL_PX // 2), _RIDGE_PATCH_PX)
    margin = _RIDGE_PATCH_PX // 2  # an isolated mark can fill a patch that the frame clips
    patch_amplitude = F.pad(patch_amplitude[margin:-margin, margin:-margin], [margin] * 4)
    clutter = _dilate_image(patch_amplitude, _RIDGE_PATCH_DILATION_PX)
    is_isolated = _blur_box(amplitude, _MARK_KERNEL_PX) > _MARK_PROMINENCE * clutter + _MIN_MARK_AMPLITUDE
    return base + residual * mark_mask * _expand_mark_mask(is_isolated)


def _estimate_fixed_pattern(images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the fine detail that `images` share, even under fingers, and a soft mask of where it is significant."""
    weighted_sum, square_sum, weight_sum = images.new_zeros(3, *images.shape[1:])
    images = images[:: math.ceil(len(images) / _MAX_DETAIL_PRINT_COUNT)]
    for image in images:
        detail = image - _blur_box(image, _RIDGE_KERNEL_PX)
        weight = 1 / (_blur_box(detail.abs(), _RIDGE_KERNEL_PX) + _MIN_MARK_AMPLITUDE)
        weighted_sum = weighted_sum + weight * detail
        square_sum = square_sum + (weight * detail).square()
        weight_sum = weight_sum + weight
    threshold = max(_MARK_SIGNIFICANCE, _MARK_SIGNIFICANCE_PER_PRINT * len(images))
    is_significant = _blur_box(weighted_sum.square() / (square_sum + 1e-9), _MARK_KERNEL_PX) > threshold
    return weighted_sum / weight_sum, _expand_mark_mask(is_significant)


def _inpaint_image(image: Tensor, weight: Tensor) -> Tensor:
    """Return a smooth image that follows `image` where `weight` is high, and extends it elsewhere."""
    inpainted = ((image * weight).sum() / weight.sum()).expand_as(image)
    for side in reversed(_INPAINTING_KERNELS_PX):
        weighted_sum = _blur_box(image * weight, side) + _INPAINTING_PRIOR_WEIGHT * inpainted
        inpainted = weighted_sum / (_blur_box(weight, side) + _INPAINTING_PRIOR_WEIGHT)
    return inpainted


def _compute_ramp(values: Tensor, start: float, stop: float) -> Tensor:
    return ((values - start) / (stop - start)).clamp(0, 1)


def _compute_median_reliability(images: Tensor, background_masks: Tensor, median: Tensor) -> Tensor:
    """Return how far the `median` of the uncovered views of each pixel shows the platen, from 0 to 1.

    A rarely uncovered pixel lies next to the finger in a few prints, so its median may be their smudges and paper tone.
    It counts only if those prints agree that it differs from the often uncovered pixels.
    """
    view_counts = background_masks.sum(0)
    reliability = _compute_ramp(view_counts / view_counts.max(), *_RELIABLE_VIEW_FRACTION)
    deviation = _blur_box((median - _inpaint_image(median, reliability)) * view_counts, _RIDGE_KERNEL_PX)
    squared_error = _blur_box((images - median).mul_(background_masks).square_().sum(0), _RIDGE_KERNEL_PX)
    significance = deviation.abs() / (squared_error + 1e-9).sqrt()
    return torch.maximum(reliability, _compute_ramp(significance, *_SHADING_SIGNIFICANCE).square())


def _estimate_background(images: Tensor, background_masks: Tensor) -> Tensor:
    """Return the median [H, W] of `images` within `background_masks`, inpainted where few images are uncovered."""
    view_counts = background_masks.sum(0)
    is_observed = view_counts >= _MIN_BACKGROUND_VIEW_COUNT
    if not is_observed.any():
        return images[:, ::4, ::4].flatten(1).quantile(_BACKGROUND_QUANTILE, dim=1).median().expand_as(is_observed)
    median = torch.where(background_masks, images, torch.nan).nanmedian(0).values.nan_to_num()
    reliability = _compute_median_reliability(images, background_masks, median) * is_observed
    inpainted = _inpaint_image(median, reliability * background_masks.float().mean(0))
    confidence = ((view_counts - _MIN_BACKGROUND_VIEW_COUNT + 1) / (2 * _MIN_BACKGROUND_VIEW_COUNT)).clamp(0, 1)
    return torch.lerp(inpainted, median, _blur_box(confidence, _RIDGE_KERNEL_PX) * reliability)


def estimate_platen_image(images: Tensor, background_masks: Tensor, window_distance: Tensor) -> Tensor:
    """Estimate the image of the empty platen, without any latent print that lies on it.

    Args:
        images: The sensor's prints [N, H, W].
        background_masks: The pixels of each print that no finger covers.
        window_distance: Each pixel's distance inside the window. Pixels outside it do not affect those inside.

    Returns:
        Intensities [H, W].
    """
    background = _estimate_background(images, background_masks & (window_distance > _WINDOW_UNCERTAINTY_PX))
    pattern, pattern_mask = _estimate_fixed_pattern(images)
    if len(images) >= _MIN_WINDOW_PRINT_COUNT:
        window_mask = (window_distance / _WINDOW_UNCERTAINTY_PX).clamp(0, 1)
        background = torch.lerp(images.median(0).values, background, window_mask)
    platen = torch.lerp(background, _blur_box(background, _RIDGE_KERNEL_PX) + pattern, pattern_mask)
    return remove_ridges(platen, pattern_mask)
