"""The second pass of `ingest`: resample and crop the inspected prints into dataset samples."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from fpfactory.core.errors import FactoryError
from fpfactory.core.frame import FrameSize
from fpfactory.core.label_names import escape_filename
from fpfactory.dataset.sample import IMAGE_MEMBER, Sample, create_sample_labels
from fpfactory.imaging.cropping import INGEST_DPI, CropPosition
from fpfactory.imaging.decoding import decode_image
from fpfactory.imaging.hashing import hash_pixels
from fpfactory.imaging.resampling import resample_image
from fpfactory.ingest.inspection import FingerImpressions
from fpfactory.ingest.recipe import MAX_FRAME_SIDE
from fpfactory.storage.records import hash_json

FRAMING_VERSION = 1  # increment it when the same pixels and crop position produce a different image
_ENTRY_LABEL_NAMES = ("subject", "finger", "sensor", "file")


@dataclass(frozen=True)
class PrintFramer:
    """A worker that produces the samples of a shard.

    Args:
        root: The directory to which the entries' paths are relative.
        frame: The size of the stored images.
    """

    root: Path
    frame: FrameSize

    def __call__(self, fingers: dict[int, FingerImpressions]) -> Iterator[Sample]:
        """Yield the samples of `fingers`, whose keys are identity indices. Raise FactoryError if a file changed."""
        for identity, finger in fingers.items():
            # Labels repeat across datasets, so the ID of a real finger derives from its pixels.
            finger_id = hash_json(["real", min(inspected.pixel_hash for inspected in finger)])[:32]
            for impression, inspected in enumerate(finger):
                entry = inspected.entry
                pixels = decode_image(self.root / entry.file).pixels
                if hash_pixels(pixels) != inspected.pixel_hash:
                    raise FactoryError(f"{entry.file} changed while it was being ingested: rerun the command")
                entry_labels = {name: escape_filename(getattr(entry, name)) for name in _ENTRY_LABEL_NAMES}
                entry_labels |= entry.extra_labels
                labels = create_sample_labels(
                    identity, impression, finger_id, generator="real", source=inspected.pixel_hash, **entry_labels
                )
                pixels = resample_image(pixels, INGEST_DPI / inspected.dpi)
                yield Sample(labels, {IMAGE_MEMBER: inspected.crop_position.crop_frame(pixels, *self.frame)})


def apply_native_frame(fingers: list[FingerImpressions]) -> FrameSize:
    """Centre each uncropped image in one common frame, and add its native size as the label `frame`.

    Args:
        fingers: The prints. Their crop positions and labels are replaced in place.

    Returns:
        The smallest frame that contains every image.

    Raises:
        FactoryError: A side of an image exceeds `MAX_FRAME_SIDE`.
    """
    sizes = [inspected.native_size for finger in fingers for inspected in finger]
    frame = FrameSize(max(size.width for size in sizes), max(size.height for size in sizes))
    for finger in fingers:
        for index, inspected in enumerate(finger):
            entry = inspected.entry
            size = inspected.native_size
            if max(size) > MAX_FRAME_SIDE:
                raise FactoryError(
                    f"--size native allows up to {MAX_FRAME_SIDE:,} px a side, but {escape_filename(entry.file)} is "
                    f"{size} at {INGEST_DPI} dpi: check its dpi, or give a --size, which crops around the print"
                )
            x = frame.width / 2 - (frame.width - size.width) // 2
            y = frame.height / 2 - (frame.height - size.height) // 2
            entry = entry._replace(extra_labels=(*entry.extra_labels, ("frame", f"{size.width}x{size.height}")))
            finger[index] = inspected._replace(entry=entry, crop_position=CropPosition((y, x)))
    return frame
