"""Selection of the prints for the label check, in a source that is too large to compare completely."""

import itertools
import random
import re
from collections import defaultdict
from collections.abc import Iterator

from fpfactory.ingest.listing import PrintEntry, SubjectFingerKey

MAX_LABEL_CHECK_PRINTS = 400  # about eight seconds of recognizer time
_MAX_PRINTS_PER_FINGER = 8
_SIMILAR_LABEL_COUNT = 3
_MAX_SAMPLED_LABEL_COUNT = 2000

TokenValues = dict[int, dict[str, None]]  # an ordered set of the tokens seen at each token index


def _split_tokens(identity: SubjectFingerKey) -> list[str]:
    return re.findall(r"\d+|[^\W\d_]+|.", "\0".join(identity))


def _select_impressions(entries: list[PrintEntry]) -> list[PrintEntry]:
    """Return evenly spaced pairs of adjacent `entries`, so that a label with several fingers shows each one twice."""
    if len(entries) <= _MAX_PRINTS_PER_FINGER:
        return entries
    pair_count = _MAX_PRINTS_PER_FINGER // 2
    starts = (pair_index * (len(entries) - 2) // (pair_count - 1) for pair_index in range(pair_count))
    return [entry for start in starts for entry in entries[start : start + 2]]


def _iter_similar_labels(identity: SubjectFingerKey, token_values: TokenValues) -> Iterator[SubjectFingerKey]:
    """Yield labels that differ from `identity` in one token.

    Tokens with few distinct values vary first, because they are likely to be sessions or sensors.
    """
    tokens = _split_tokens(identity)
    for index in sorted(range(len(tokens)), key=lambda index: len(token_values[index])):
        for token in itertools.islice(token_values[index], _SIMILAR_LABEL_COUNT + 1):
            subject, _, finger = "".join([*tokens[:index], token, *tokens[index + 1 :]]).partition("\0")
            if token != tokens[index]:
                yield subject, finger


def select_label_check_files(entries: list[PrintEntry]) -> dict[str, bool]:
    """Select about `MAX_LABEL_CHECK_PRINTS` files for the label check.

    A random sample of a large source rarely contains both labels of a finger that has two. So each sampled finger adds
    its most likely duplicates: the labels that differ in one token, and the adjacent ones in sort order.

    Args:
        entries: The labelled files, sorted by identity.

    Returns:
        For each selected file, whether its finger was sampled at random.
    """
    if len(entries) <= MAX_LABEL_CHECK_PRINTS:
        return {entry.file: True for entry in entries}
    fingers = {identity: list(group) for identity, group in itertools.groupby(entries, lambda entry: entry.identity)}
    identities = list(fingers)
    sampled_indices = random.Random(0).sample(range(len(identities)), min(len(identities), _MAX_SAMPLED_LABEL_COUNT))
    token_values: TokenValues = defaultdict(dict)
    for index in sampled_indices:
        for token_index, token in enumerate(_split_tokens(identities[index])):
            token_values[token_index][token] = None
    selected_files: dict[str, bool] = {}
    for index in sampled_indices:
        similar_labels = filter(fingers.get, _iter_similar_labels(identities[index], token_values))
        adjacent_labels = identities[max(index - 1, 0) : index + 2]
        for identity in (*itertools.islice(similar_labels, _SIMILAR_LABEL_COUNT), *adjacent_labels):
            selected_files = {entry.file: False for entry in _select_impressions(fingers[identity])} | selected_files
        selected_files |= {entry.file: True for entry in _select_impressions(fingers[identities[index]])}
        if len(selected_files) >= MAX_LABEL_CHECK_PRINTS:
            break
    return selected_files
