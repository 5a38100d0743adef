"""Lines of printed words and numbers, in the DejaVu fonts that matplotlib ships.

FreeType only reads the outlines, in font units and without hinting. They are filled at integer coordinates, so the
atlas depends on neither the system's fonts nor its rasterizer.
"""

import functools
import itertools
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch import Tensor

from fpfactory.models.common.random_streams import create_rng

FONT_NAMES = ("DejaVuSans", "DejaVuSans-Bold", "DejaVuSerif", "DejaVuSansMono")
LINES_PER_FONT = 8
EM_PX = 48
LINE_HEIGHT_PX = 64
LINE_WIDTH_PX = 2048

_BASELINE_PX = 46
_UNITS_PER_EM = 2048  # of every DejaVu font
_POINTS_PER_INCH = 72
_SUPERSAMPLING = 8
_CURVE_STEPS = np.arange(1, 9)[:, None] / 8  # exact in binary, so that every machine computes the same vertices
_GLYPH_MARGIN_PX = 6  # an outline may overhang its advance
_NUMBER_FORMATS = ("{0}{1:02d}", "${0}.{1:02d}", "{2:02d}/{1:02d}", "No. {0}", "{0}-{1:02d}{2:02d}")
_NUMBER_LIMITS = (1000, 29, 13)  # of the three format arguments
_NUMBER_PROBABILITY = 0.2
_WORD_CASES = (str.lower, str.lower, str.capitalize, str.upper)
_VOCABULARY = """
    account address after amount and are balance bank before box by card cash change check city copy credit customer
    date dear delivery deposit dollars due each express five for form from have here hundred invoice is item keep mail
    may member month name not note number of office on only open or order page paid pay payment phone please post price
    quantity receipt received reference return road sale service signature state store street subject tax thank that
    the this ticket time to total twenty valid value was weight which will with year you your zip
"""


def _flatten_outline(vertices: np.ndarray, codes: np.ndarray) -> list[np.ndarray]:
    """Convert a TrueType outline, which consists of lines and quadratic curves, to polygons."""
    from matplotlib.path import Path as Outline

    contours: list[list[np.ndarray]] = []
    segments = zip(vertices, codes, strict=True)
    for vertex, code in segments:
        if code == Outline.MOVETO:
            contours.append([vertex])
        elif code == Outline.LINETO:
            contours[-1].append(vertex)
        elif code == Outline.CURVE3:
            start = contours[-1][-1]
            end, _ = next(segments)
            t = _CURVE_STEPS
            contours[-1].extend((1 - t) * (1 - t) * start + 2 * t * (1 - t) * vertex + t * t * end)
    return [np.array(contour) for contour in contours]


def _rasterize_glyph(font: Any, character: str) -> tuple[np.ndarray, int]:
    """Return the coverage of `character` as uint8 [LINE_HEIGHT_PX, advance + 2 × margin], and its advance."""
    from matplotlib.ft2font import LoadFlags

    scale = EM_PX / _UNITS_PER_EM
    glyph = font.load_char(ord(character), LoadFlags.NO_HINTING)
    advance = round(glyph.horiAdvance / 64 * scale)  # FreeType's metrics have six fractional bits
    width = advance + 2 * _GLYPH_MARGIN_PX
    polygons = [
        np.rint((contour * (scale, -scale) + (_GLYPH_MARGIN_PX, _BASELINE_PX)) * _SUPERSAMPLING).astype(np.int32)
        for contour in _flatten_outline(*font.get_path())
    ]
    samples = np.zeros((LINE_HEIGHT_PX * _SUPERSAMPLING, width * _SUPERSAMPLING), np.uint8)
    if polygons:
        cv2.fillPoly(samples, polygons, (255,))
    row_sums = samples.reshape(LINE_HEIGHT_PX, _SUPERSAMPLING, -1).sum(1, np.uint16)
    sums = row_sums.reshape(LINE_HEIGHT_PX, width, _SUPERSAMPLING).sum(2)
    return (sums // _SUPERSAMPLING**2).astype(np.uint8), advance


def _sample_word(rng: np.random.Generator) -> str:
    if rng.random() < _NUMBER_PROBABILITY:
        return _NUMBER_FORMATS[rng.integers(len(_NUMBER_FORMATS))].format(*rng.integers(1, _NUMBER_LIMITS))
    words = _VOCABULARY.split()
    return _WORD_CASES[rng.integers(len(_WORD_CASES))](words[rng.integers(len(words))])


def _render_lines(font_name: str) -> np.ndarray:
    """Return uint8 [LINES_PER_FONT, LINE_HEIGHT_PX, LINE_WIDTH_PX]. Each line holds only whole words."""
    import matplotlib  # imported here, so that only a process that renders text spends time on it
    from matplotlib.ft2font import FT2Font

    font = FT2Font(str(Path(matplotlib.get_data_path(), "fonts", "ttf", f"{font_name}.ttf")))
    font.set_size(_UNITS_PER_EM, _POINTS_PER_INCH)
    get_glyph = functools.cache(functools.partial(_rasterize_glyph, font))
    rng = create_rng("text", font_name)
    lines = np.zeros((LINES_PER_FONT, LINE_HEIGHT_PX, LINE_WIDTH_PX), np.uint8)
    for line in lines:
        word_left = 0
        while True:
            glyphs, advances = zip(*map(get_glyph, f"{_sample_word(rng)} "), strict=True)
            *lefts, word_left = itertools.accumulate(advances, initial=word_left)
            if word_left + 2 * _GLYPH_MARGIN_PX > LINE_WIDTH_PX:
                break
            for glyph, left in zip(glyphs, lefts, strict=True):
                target = line[:, left : left + glyph.shape[1]]
                np.maximum(target, glyph, out=target)
    return lines


@functools.cache
@torch.inference_mode(False)  # training uses the cached tensor too
def get_text_atlas(device: torch.device) -> Tensor:
    """Return the ink coverage, from 0 to 1, of all fonts' lines stacked vertically: [1, rows, LINE_WIDTH_PX]."""
    lines = np.concatenate([_render_lines(font_name) for font_name in FONT_NAMES])
    return (torch.from_numpy(lines).view(1, -1, LINE_WIDTH_PX) / 255).to(device)
