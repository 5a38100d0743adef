from pathlib import Path

import pyarrow.fs

from fpfactory.cluster.run_filesystem import create_run_filesystem, get_filesystem_path
from fpfactory.storage import open_store


def test_checkpoints_are_readable_and_writes_are_discarded(bucket, tmp_path):
    store = open_store(f"{bucket}/run")
    store.write("checkpoints/1/weights", b"123")
    filesystem = create_run_filesystem(store)
    metadata_path = f"{get_filesystem_path(store)}/metadata"
    filesystem.open_output_stream(metadata_path).close()
    assert filesystem.get_file_info(metadata_path).is_file
    assert not create_run_filesystem(store).get_file_info(metadata_path).is_file
    pyarrow.fs.copy_files(
        get_filesystem_path(store.get_substore("checkpoints/1")), str(tmp_path), source_filesystem=filesystem
    )
    assert Path(tmp_path, "weights").read_bytes() == b"123"
    assert list(store.list_file_sizes()) == ["checkpoints/1/weights"]
