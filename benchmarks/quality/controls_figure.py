"""docs/controls.png: one finger under each control. `python -m benchmarks.quality.controls_figure FILE`"""

import sys
from typing import Any

from matplotlib.figure import Figure

from fpfactory import Sample, Synthesizer
from fpfactory.dataset.preview import draw_ground_truth
from fpfactory.models.common.rendering_config import PATTERN_CLASSES, SKIN_CONDITIONS

SEED = 7
IDENTITY = 42
IMPRESSION = 4
COLUMN_COUNT = 6


def render_sample(**controls: Any) -> Sample:
    return Synthesizer(seed=SEED, hardship=0, impressions=IMPRESSION + 1, **controls).finger(IDENTITY)[-1]


def render_panels() -> dict[str, Any]:
    truth_sample = render_sample(truth=True)
    return {
        "--truth": draw_ground_truth(truth_sample, 500),
        "clean.png": truth_sample.members["clean.png"],
        **{f"--skin {skin}": render_sample(skin=skin).image for skin in SKIN_CONDITIONS},
        "--kind rolled": render_sample(kind="rolled").image,
        "--kind latent": render_sample(kind="latent").image,
        "--rotation 180": render_sample(rotation=180).image,
        "--size 160": render_sample(size=160).image,
        "--dpi 1000 --size 384": render_sample(dpi=1000, size=384).image,
        "--dpi 250": render_sample(dpi=250).image,
        **{f"--pattern {name}": render_sample(pattern=name).image for name in PATTERN_CLASSES},
        "--fingers-per-subject 10": render_sample(fingers_per_subject=10).image,
    }


if __name__ == "__main__":
    figure = Figure((12, 6.7), layout="constrained")
    for axes, (title, image) in zip(figure.subplots(3, COLUMN_COUNT).flat, render_panels().items(), strict=True):
        axes.imshow(image, "gray", vmin=0, vmax=255)
        axes.set_title(title, family="monospace", size=9)
        axes.axis("off")
    figure.savefig(sys.argv[1], dpi=130)
