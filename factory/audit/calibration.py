"""Models the score distribution of impostor pairs, and derives the match threshold from it."""

import math
from typing import Literal, NamedTuple, Self

import numpy as np
from pydantic import AliasChoices, BaseModel, Field

from fpfactory.models.recognition.matching import CONFIDENT_MATCH_SCORE

MIN_CALIBRATION_PAIR_COUNT = 400  # the impostor pairs that a fit requires
# The tail is fitted to quantiles rather than moments, so that a few outliers have little effect.
_TAIL_START_QUANTILE = 0.9
_TAIL_END_QUANTILE = 0.99
_MIN_COSINE_DEVIATION = 0.03  # an untrained recognizer gives all pairs nearly the same cosine

VerifierName = Literal["descriptors", "dense-descriptors", "nbis"]  # the first is of the `steered` backbone


class ImpostorCalibration(BaseModel):
    """The score distribution of shortlisted pairs of different real fingers, which score higher than random pairs."""

    judge: VerifierName = "nbis"
    pairs: int
    score_mean: float = Field(validation_alias=AliasChoices("score_mean", "nbis_mean"))  # the aliases of release 0.2.1
    score_deviation: float = Field(validation_alias=AliasChoices("score_deviation", "nbis_deviation"))
    cosine_mean: float
    cosine_deviation: float
    tail_start: float = 0  # the evidence that 10% of the pairs exceed
    tail_decade: float = 0  # the increase in evidence that reduces the tail probability tenfold

    @classmethod
    def fit(cls, verifier_name: VerifierName, scores: np.ndarray, cosines: np.ndarray) -> Self:
        """Fit the distribution to impostor pairs.

        Args:
            verifier_name: The verifier that produced `scores`.
            scores: The verifier's score of each pair.
            cosines: The embedding cosine of each pair.

        Returns:
            The calibration.
        """
        profile = VERIFIER_PROFILES[verifier_name]
        capped_scores = np.minimum(scores, np.quantile(scores, _TAIL_END_QUANTILE)) ** profile.score_exponent
        calibration = cls(
            judge=verifier_name,
            pairs=len(scores),
            score_mean=capped_scores.mean(),
            score_deviation=max(capped_scores.std(), profile.min_score_deviation),
            cosine_mean=cosines.mean(),
            cosine_deviation=max(cosines.std(), _MIN_COSINE_DEVIATION),
        )
        evidence = calibration.compute_evidence(scores, cosines)
        tail_start, tail_end = np.quantile(evidence, (_TAIL_START_QUANTILE, _TAIL_END_QUANTILE))
        tail_decade = max(float(tail_end - tail_start), profile.min_tail_decade)
        return calibration.model_copy(update={"tail_start": float(tail_start), "tail_decade": tail_decade})

    def compute_evidence(self, scores: np.ndarray, cosines: np.ndarray) -> np.ndarray:
        """Return the standard score of `scores`, plus the weighted standard score of `cosines` where it is positive."""
        profile = VERIFIER_PROFILES[self.judge]
        score_evidence = (scores**profile.score_exponent - self.score_mean) / self.score_deviation
        cosine_evidence = np.maximum(cosines - self.cosine_mean, 0) / self.cosine_deviation
        return score_evidence + profile.cosine_weight * cosine_evidence

    def compute_threshold(self, comparison_count: float, false_alarm: float) -> float:
        """Return the evidence that any of `comparison_count` impostor pairs reaches with probability `false_alarm`.

        The tail is extrapolated as an exponential.
        """
        tail_pair_count = (1 - _TAIL_START_QUANTILE) * comparison_count
        return self.tail_start + self.tail_decade * math.log10(max(1, tail_pair_count / false_alarm))

    def is_match(self, scores: np.ndarray, cosines: np.ndarray, threshold: float) -> np.ndarray:
        """Return whether each pair reaches both the verifier's minimum score and the evidence `threshold`."""
        has_min_score = scores >= VERIFIER_PROFILES[self.judge].min_match_score
        return has_min_score & (self.compute_evidence(scores, cosines) >= threshold)


class VerifierProfile(NamedTuple):
    """The score scale and the defaults of a verifier."""

    min_match_score: float  # required for a match, regardless of the cosine
    confident_match_score: float  # no impostor among a few thousand pairs reaches it
    score_exponent: int  # impostor scores raised to this power have an exponential tail, so the fit uses those
    min_score_deviation: float
    min_tail_decade: float  # a few hundred pairs may underestimate the tail
    cosine_weight: float
    default_shortlist_size: int
    default_calibration: ImpostorCalibration  # fitted to public prints, for audits with too few real prints


VERIFIER_PROFILES: dict[VerifierName, VerifierProfile] = {
    "descriptors": VerifierProfile(
        min_match_score=0.28,
        confident_match_score=CONFIDENT_MATCH_SCORE,
        score_exponent=2,
        min_score_deviation=0.005,
        min_tail_decade=2.5,
        cosine_weight=0,
        default_shortlist_size=12,
        default_calibration=ImpostorCalibration(
            judge="descriptors",
            pairs=0,
            score_mean=0.0056,
            score_deviation=0.0058,
            cosine_mean=0.35,
            cosine_deviation=0.057,
            tail_start=1.31,
            tail_decade=2.91,
        ),
    ),
    "dense-descriptors": VerifierProfile(
        min_match_score=0.28,
        confident_match_score=CONFIDENT_MATCH_SCORE,
        score_exponent=1,
        min_score_deviation=0.03,
        min_tail_decade=1.3,
        cosine_weight=0,
        default_shortlist_size=12,
        default_calibration=ImpostorCalibration(
            judge="dense-descriptors",
            pairs=0,
            score_mean=0.06,
            score_deviation=0.04,
            cosine_mean=0.35,
            cosine_deviation=0.04,
            tail_start=1.3,
            tail_decade=1.4,
        ),
    ),
    "nbis": VerifierProfile(
        min_match_score=25,
        confident_match_score=60,
        score_exponent=1,
        min_score_deviation=3,  # its scores are small integers
        min_tail_decade=1.5,
        cosine_weight=1,
        default_shortlist_size=6,
        default_calibration=ImpostorCalibration(
            pairs=0,
            score_mean=10.4,
            score_deviation=5.2,
            cosine_mean=0.5,
            cosine_deviation=0.06,
            tail_start=2.25,
            tail_decade=1.92,
        ),
    ),
}
