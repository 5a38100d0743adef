import io
import tarfile
import threading

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fpfactory.dataset import packing
from fpfactory.dataset.sample import Sample, create_sample_labels
from fpfactory.dataset.shards import _encode_tar_header


def generate_samples(count):
    rng = np.random.default_rng(0)
    for identity in range(count):
        yield Sample(create_sample_labels(identity, 0, "a"), {"png": rng.integers(0, 256, (8, 8), np.uint8)})


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0"), max_size=25), st.integers(0, 8**11 - 1))
def test_headers_match_tarfile(name, size):
    member = tarfile.TarInfo(name)
    member.size = size
    assert _encode_tar_header(name, size) == member.tobuf(tarfile.USTAR_FORMAT)


def test_output_is_independent_of_thread_count():
    serial_tar = io.BytesIO()
    threaded_tar = io.BytesIO()
    index = packing.encode_and_pack(generate_samples(1000), 500, serial_tar, thread_count=0)
    assert packing.encode_and_pack(generate_samples(1000), 500, threaded_tar, thread_count=3).equals(index)
    assert serial_tar.getvalue() == threaded_tar.getvalue()


def test_a_blocked_writer_bounds_the_queue_and_its_error_propagates(monkeypatch):
    monkeypatch.setattr(packing, "_MAX_CHUNK_SAMPLES", 1)
    produced_samples = []
    queue_full = threading.Event()

    def record_samples():
        for sample in generate_samples(10_000):
            produced_samples.append(sample)
            if len(produced_samples) > packing._MAX_QUEUED_CHUNKS:
                queue_full.set()
            yield sample

    class FullDisk(io.BytesIO):
        def write(self, _):
            assert queue_full.wait(60)
            raise OSError("no space")

    with pytest.raises(OSError, match="no space"):
        packing.encode_and_pack(record_samples(), 500, FullDisk(), thread_count=2)
    assert len(produced_samples) <= packing._MAX_QUEUED_CHUNKS + 2


def test_a_source_error_propagates():
    with pytest.raises(ZeroDivisionError):
        packing.encode_and_pack((1 / 0 for _ in range(1)), 500, io.BytesIO(), thread_count=2)
