"""Deterministic assignment of indices to weighted choices, in proportions that hold even for a few indices."""

import bisect
import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

_GOLDEN_RATIO_STEP = 0x9E3779B97F4A7C15  # 2⁶⁴ divided by the golden ratio


@functools.lru_cache(64)
def _scale_to_integers(shares: tuple[float, ...]) -> tuple[int, ...]:
    """Return integers in exactly the proportions of `shares`."""
    fractions = [Fraction(share) for share in shares]
    denominator = math.lcm(*(fraction.denominator for fraction in fractions))
    return tuple(int(fraction * denominator) for fraction in fractions)


def assign_interleaved(shares: Sequence[float], index: int) -> int:
    """Return the choice for `index`, as an index into `shares`. Every range of indices keeps their proportions."""
    integer_shares = _scale_to_integers(tuple(shares))
    remaining_total = sum(integer_shares)
    index = int(index)  # the products overflow a NumPy integer
    for choice, share in enumerate(integer_shares[:-1]):
        # Each count is a multiple of share / remaining_total, rounded half up.
        count_before = (2 * index * share + remaining_total) // (2 * remaining_total)
        count_after = (2 * (index + 1) * share + remaining_total) // (2 * remaining_total)
        if count_after > count_before:
            return choice
        index -= count_before
        remaining_total -= share
    return len(shares) - 1


def assign_quasirandom(shares: Sequence[float], index: int) -> int:
    """Return a choice like `assign_interleaved`, but without a period, so that the two are never correlated."""
    cumulative_shares = list(itertools.accumulate(shares))
    fraction = (index * _GOLDEN_RATIO_STEP % 2**64 >> 12) / 2**52
    return bisect.bisect(cumulative_shares, fraction * cumulative_shares[-1])
