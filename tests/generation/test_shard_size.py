import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.layout import MAX_SHARDS, plan_shard_spans
from fpfactory.storage import open_store


def test_a_default_shard_size_rises_with_growth_and_keeps_the_stored_layout(tmp_path):
    store = open_store(tmp_path)
    stored = plan_shard_spans(store, None, 1000, 90, commit=True, max_shard_identities=10_000)
    grown = plan_shard_spans(store, None, 100_000_000, 90, commit=False, max_shard_identities=10_000)
    assert [len(span.identities) for span in stored] == [90] * 11 + [10]
    assert grown[:12] == stored
    assert len(grown) <= MAX_SHARDS
    assert sum(len(span.identities) for span in grown) == 100_000_000


def test_a_count_that_no_shard_size_allows_names_the_limit(tmp_path):
    with pytest.raises(FactoryError, match="at most 20,000,000 identities"):
        plan_shard_spans(open_store(tmp_path), None, 100_000_000, 1, commit=False, max_shard_identities=100)
