"""A subject's fingers. Positions are those of ANSI/NIST: 1 to 5 from the right thumb, 6 to 10 from the left."""

import numpy as np

from fpfactory.models.finger.traits import PATTERN_PROBABILITIES

_POSITION_PRIORITY = (2, 7, 3, 8, 1, 6, 4, 9, 5, 10)  # a subject with N fingers has the first N

# By position, among 500 people (Galton, Finger Prints, 1892, tables I and V).
_ARCH_PERCENT = (3, 17, 7, 2, 1, 5, 17, 8, 3, 2)
_WHORL_PERCENT = (44, 30, 15, 45, 13, 30, 28, 16, 31, 8)
_RADIAL_LOOP_PERCENT = (1, 21, 1, 1, 1)  # on either hand; Galton counts the index finger's and calls the others rare
# From the thumb to the little finger, among 254 students of the University of South China: the mean of both sexes.
_FINGER_WIDTHS_MM = (18.7, 17.5, 17.4, 16.5, 14.7)
_REFERENCE_WIDTH_MM = 17.0
_SUBJECT_SCALE_STD = 0.05
_MAX_Z_SCORE = 2.0


def compute_subject_and_position(identity: int, fingers_per_subject: int) -> tuple[int, int]:
    subject_index, finger_index = divmod(identity, fingers_per_subject)
    return subject_index, sorted(_POSITION_PRIORITY[:fingers_per_subject])[finger_index]


def compute_pattern_probabilities(position: int) -> tuple[float, ...]:
    """Return probabilities in the order of PATTERN_CLASSES. On a right hand, an ulnar loop is a right loop."""
    arch, whorl, radial_loop = (
        table[(position - 1) % len(table)] / 100 for table in (_ARCH_PERCENT, _WHORL_PERCENT, _RADIAL_LOOP_PERCENT)
    )
    ulnar_loop = 1 - arch - whorl - radial_loop
    plain_fraction = PATTERN_PROBABILITIES[0] / (PATTERN_PROBABILITIES[0] + PATTERN_PROBABILITIES[1])
    loops = (radial_loop, ulnar_loop) if position <= 5 else (ulnar_loop, radial_loop)
    return arch * plain_fraction, arch * (1 - plain_fraction), *loops, whorl


def sample_finger_scale(position: int, subject_rng: np.random.Generator) -> float:
    z_score = float(np.clip(subject_rng.standard_normal(), -_MAX_Z_SCORE, _MAX_Z_SCORE))
    return (1 + _SUBJECT_SCALE_STD * z_score) * _FINGER_WIDTHS_MM[(position - 1) % 5] / _REFERENCE_WIDTH_MM
