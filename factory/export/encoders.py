"""The table of formats that `unpack` writes. A new format needs a codec in `formats/` and a row here."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.manifest import Manifest
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample
from fpfactory.formats import iso, wsq
from fpfactory.models.common.minutiae import Minutiae


class ExportFormat(NamedTuple):
    """One choice of `unpack --format`.

    Attributes:
        description: its text in the command's help.
        encode_sample: returns the contents of a sample's file.
        is_template: whether the files hold ground-truth minutiae instead of images.
        check_manifest: raises `FactoryError` for a dataset that the format cannot represent.
        get_lock_settings: returns the settings, other than the format's name, that determine the files' contents.
    """

    description: str
    encode_sample: Callable[[Sample, Manifest], bytes]
    is_template: bool = False
    check_manifest: Callable[[Manifest], None] = lambda _: None
    get_lock_settings: Callable[[Manifest], dict[str, Any]] = lambda _: {}


def _check_wsq_frame(manifest: Manifest) -> None:
    if min(manifest.frame) < wsq.MIN_SIDE_PX:
        raise FactoryError(
            f"WSQ corrupts images with a side under {wsq.MIN_SIDE_PX} px, and these are {manifest.frame}: "
            "give --format png"
        )


def _read_minutiae(sample: Sample) -> Minutiae:
    """Return the true minutiae by distance from the finger's centre, so that a full template drops the outermost."""
    truth = sample.members["truth.json"]
    pose = truth["pose"]
    records = sorted(truth["minutiae"], key=lambda record: math.hypot(record["x"] - pose["x"], record["y"] - pose["y"]))
    return Minutiae.from_records(records)


def _encode_iso_sample(sample: Sample, manifest: Manifest) -> bytes:
    return iso.encode_iso_template(
        _read_minutiae(sample),
        manifest.frame,
        manifest.dpi,
        finger_position=int(sample.labels.get("finger") or 0),
        is_rolled=sample.labels.get("kind") == "rolled",
    )


def _get_iso_lock_settings(manifest: Manifest) -> dict[str, Any]:
    template_dpi = iso.get_template_dpi(manifest.dpi)
    return {} if template_dpi == manifest.dpi else {"dpi": template_dpi}


DEFAULT_EXPORT_FORMAT = "png"
# A key is also the extension of the format's files.
EXPORT_FORMATS = {
    "png": ExportFormat("PNG images", lambda sample, _: sample.contents[IMAGE_MEMBER]),
    "wsq": ExportFormat(
        "WSQ images",
        lambda sample, manifest: wsq.encode_wsq(sample.image, manifest.dpi),
        check_manifest=_check_wsq_frame,
    ),
    "iso": ExportFormat(
        "the true minutiae as ISO/IEC 19794-2:2005 templates",
        _encode_iso_sample,
        is_template=True,
        get_lock_settings=_get_iso_lock_settings,
    ),
    "nbis": ExportFormat(
        "the true minutiae in nbis-py's variant of the ISO template",
        lambda sample, manifest: iso.encode_nbis_template(_read_minutiae(sample), manifest.frame),
        is_template=True,
    ),
}
