import itertools
from collections import Counter, defaultdict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from fpfactory.core.errors import CorruptFileError, FactoryError
from fpfactory.dataset.shuffle_order import ShuffleOrder
from fpfactory.dataset.stream import ShardStream
from fpfactory.formats import png
from fpfactory.storage import open_store
from tests.helpers import flip_bit, generate_tiny_dataset, read_matching_files, read_shard_members
from tests.proxy import FaultyProxy
from tests.ranks import run_on_ranks


def get_keys(samples):
    return [sample["__key__"] for sample in samples]


def test_an_epoch_is_every_sample_once_shuffled_across_shards(tiny):
    samples = list(ShardStream(tiny, epochs=2))
    contents = read_shard_members(tiny)
    first_epoch = get_keys(samples[:21])
    second_epoch = get_keys(samples[21:])
    assert sorted(first_epoch) == sorted(second_epoch) == sorted({name.split(".")[0] for name in contents})
    assert first_epoch != second_epoch
    assert len(list(itertools.groupby(int(key[:10]) // 3 for key in first_epoch))) > 3
    for sample in samples:
        assert sample["label"] == int(sample["__key__"][:10])
        assert np.array_equal(sample["image"][0], png.decode_png(contents[sample["__key__"] + ".png"]))


def test_together_keeps_consecutive_samples_adjacent(tiny):
    labels = [sample["label"] for sample in ShardStream(tiny, together=3)]
    assert labels[0::3] == labels[1::3] == labels[2::3] != sorted(labels[::3])


def test_stream_is_a_webdataset_pipeline(tiny):
    images, labels = next(iter(ShardStream(tiny).to_tuple("image", "label").batched(5)))
    assert images.shape == (5, 1, 64, 64)
    assert len(labels) == 5


def simulate_loader(order, start_step, worker_count):
    """Return the batches of two epochs, in the order in which a DataLoader would yield them."""
    worker_batches = []
    for worker_index in range(worker_count):
        windows = order.iter_windows(start_step, 2, worker_index, worker_count)
        samples = [sample for window in windows for sample in zip(*window, strict=True)]
        worker_batches.append(list(itertools.batched(samples, order.batch_size, strict=False)))
    return [batch for batches in itertools.zip_longest(*worker_batches) for batch in batches if batch]


@given(st.lists(st.integers(1, 9), min_size=1, max_size=6), *[st.integers(1, 4)] * 5, st.integers(0, 12))
def test_any_layout_has_equal_step_counts_full_coverage_and_exact_resume(
    sample_counts, batch_size, shards_per_window, world_size, worker_count, group_size, start_step
):
    read_counts = Counter()
    for rank in range(world_size):
        order = ShuffleOrder(sample_counts, 0, batch_size, shards_per_window, rank, world_size, group_size)
        batches = simulate_loader(order, 0, worker_count)
        assert [len(batch) for batch in batches] == [batch_size] * 2 * order.steps_per_epoch
        assert simulate_loader(order, start_step, worker_count) == batches[start_step:]
        read_counts.update(itertools.chain(*batches[: order.steps_per_epoch]))
    assert len(read_counts) == sum(sample_counts)
    assert read_counts.total() - sum(sample_counts) < batch_size * world_size


def test_a_dataloader_with_processes_resumes_mid_epoch(tiny):
    def read_batches(start):
        stream = ShardStream(tiny, batch_size=2, epochs=2, start=start)
        return get_keys(DataLoader(stream, 2, num_workers=2, multiprocessing_context="fork"))

    assert read_batches(5) == read_batches(0)[5:]


def read_in_lockstep(datasets):
    keys_by_dataset = []
    for dataset in datasets:
        keys_by_dataset.append([])
        for batch in torch.utils.data.DataLoader(ShardStream(dataset, batch_size=2), 2):
            torch.distributed.all_reduce(torch.ones(1))  # hangs if a rank has fewer steps
            keys_by_dataset[-1] += batch["__key__"]
    return keys_by_dataset


def test_one_shard_and_three_uneven_shards_finish_on_two_ranks(tiny, tmp_path):
    rank_results = run_on_ranks(2, read_in_lockstep, [generate_tiny_dataset(tmp_path / "one", 3, 3), tiny])
    for sample_count, first_rank_keys, second_rank_keys in zip([9, 21], *rank_results, strict=True):
        assert len(first_rank_keys) == len(second_rank_keys)
        assert len({*first_rank_keys, *second_rank_keys}) == sample_count


def test_mixed_datasets_get_one_label_for_each_finger(tiny, tmp_path):
    overlapping_dataset = generate_tiny_dataset(tmp_path / "same", 2, 1)
    disjoint_dataset = generate_tiny_dataset(tmp_path / "other", 3, 1, "--seed", 1)
    stream = ShardStream([overlapping_dataset, disjoint_dataset, tiny])
    finger_ids_by_label = defaultdict(set)
    for sample in stream:
        finger_ids_by_label[sample["label"]].add(sample["finger_id"])
    assert sorted(finger_ids_by_label) == list(range(10))
    assert stream.classes == len(set.union(*finger_ids_by_label.values())) == 10


def test_datasets_of_different_sizes_do_not_mix(tiny, tmp_path):
    with pytest.raises(FactoryError, match="one size and dpi"):
        ShardStream([tiny, generate_tiny_dataset(tmp_path / "small", 1, 1, "--size", 32)])


@pytest.mark.parametrize("file", ["shards/000001.tar", "index/000001.parquet"])
@pytest.mark.parametrize("damage", [flip_bit, lambda path: path.write_bytes(path.read_bytes()[:-512])])
def test_a_truncated_or_altered_file_is_an_error(tiny_copy, file, damage):
    damage(tiny_copy / file)
    with pytest.raises(CorruptFileError, match=file):
        list(ShardStream(tiny_copy))


@pytest.fixture
def s3_dataset(tiny, bucket):
    store = open_store(bucket)
    for key, content in read_matching_files(tiny, "**/*").items():
        store.write(key, content)
    return bucket


def test_failed_reads_from_s3_are_retried(tiny, s3_dataset, minio, monkeypatch):
    faults = itertools.cycle(["cut download", "503", None])
    with FaultyProxy(minio.port, lambda request: ".tar" in request.path and next(faults)) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        assert get_keys(ShardStream(s3_dataset)) == get_keys(ShardStream(tiny))
        assert proxy.fault_count >= 2


def test_cache_serves_shards_replaces_corrupt_entries_and_respects_its_limit(tiny, s3_dataset, tmp_path):
    cache = tmp_path / "cache"
    expected = get_keys(ShardStream(tiny))
    cache.mkdir()
    (cache / "mine.txt").write_text("not a shard")
    cache_bytes = max(map(len, read_matching_files(tiny).values())) + 1
    assert get_keys(ShardStream(s3_dataset, cache=cache, cache_bytes=cache_bytes)) == expected
    assert 0 < sum(map(len, read_matching_files(cache, "*.shard").values())) <= cache_bytes
    flip_bit(next(cache.glob("*.shard")))
    assert get_keys(ShardStream(s3_dataset, cache=cache)) == expected
    for key in read_matching_files(tiny):
        open_store(s3_dataset).delete_file(key)
    assert get_keys(ShardStream(s3_dataset, cache=cache)) == expected
    assert (cache / "mine.txt").exists()


def read_passes(loader, pass_count):
    return [get_keys(loader) for _ in range(pass_count)]


@pytest.mark.parametrize("persistent", [False, True])
def test_dataloader_passes_advance_the_epoch_regardless_of_the_torch_seed(tiny, persistent):
    stream = ShardStream(tiny)
    loader = DataLoader(stream, None, num_workers=2, persistent_workers=persistent, multiprocessing_context="fork")
    epochs = []
    for _ in range(3):
        torch.manual_seed(0)
        epochs.append(get_keys(loader))
    assert all(sorted(epoch) == sorted(get_keys(ShardStream(tiny))) for epoch in epochs)
    assert len(set(map(tuple, epochs))) == 3
    stream.set_epoch(1)
    assert read_passes(loader, 2) == epochs[1:]


def test_epoch_advances_after_a_partial_pass_and_a_new_worker_count(tiny):
    stream = ShardStream(tiny)
    fork_options = {"multiprocessing_context": "fork"}
    next(iter(DataLoader(stream, None, num_workers=1, **fork_options)))
    assert len(set(get_keys(DataLoader(stream, None, num_workers=3, **fork_options)))) == 21
    assert get_keys(stream) == read_passes(ShardStream(tiny), 3)[2] == get_keys(ShardStream(tiny, start=42))


def test_with_epoch_reaches_every_sample(tiny):
    epochs = read_passes(ShardStream(tiny).map(dict).with_epoch(7), 20)
    assert {len(epoch) for epoch in epochs} == {7}
    assert len({key for epoch in epochs for key in epoch}) == 21
    assert len(set(get_keys(ShardStream(tiny).with_epoch(42))[21:])) == 21
