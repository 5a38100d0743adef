"""The files of a source and their labels, before any image is decoded."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

SubjectFingerKey = tuple[str, str]


class PrintEntry(NamedTuple):
    """One image file and its labels."""

    file: str  # relative to the listing's root
    subject: str
    finger: str
    sensor: str = ""
    dpi: float | None = None
    capture_id: str | None = None  # files with the same ID are one capture at several resolutions
    extra_labels: tuple[tuple[str, str], ...] = ()  # additional sample labels, as (name, value)

    @property
    def identity(self) -> SubjectFingerKey:
        return self.subject, self.finger


@dataclass
class SourceListing:
    """The labelled and the excluded files of a source."""

    root: Path
    layout_description: str = ""  # how the labels were inferred; logged after "Read as"
    fix_hint: str = ""  # shown if the label check fails
    entries: list[PrintEntry] = field(default_factory=list)
    excluded_files: dict[str, str] = field(default_factory=dict)  # the exclusion reason, by file
    may_repeat_across_sensors: bool = False  # the dataset's publisher numbered each sensor's fingers separately
