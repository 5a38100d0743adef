"""Labels and members that fpfactory does not define pass through its jobs and readers."""

import functools
import shutil

import pytest

from fpfactory import Dataset, ShardStream
from fpfactory.audit.removal import remove_fingers
from fpfactory.cluster.session import connect_cluster
from fpfactory.config.recipes import ComputeConfig
from fpfactory.dataset.build import DatasetBuilder
from fpfactory.storage import open_store
from tests.helpers import read_matching_files, run_cli


def iter_annotated_samples(parent, identities):
    for sample in parent.iter_identity_samples(identities):
        custom_labels = {
            "note": [1, "two"] if sample.identity % 2 else 3,
            "offset": "mine",
            "grade": sample.identity / 2,
        }
        yield sample.with_labels(**custom_labels).with_contents(
            {"mine.bin": sample.key.encode(), "more.json": {"a": 1}}
        )


@pytest.fixture(scope="module")
def annotated_dataset(tiny, tmp_path_factory):
    parent = Dataset(tiny)
    output_directory = tmp_path_factory.mktemp("annotated_dataset")
    builder = DatasetBuilder(open_store(output_directory), parent.manifest.to_description(), 7, 3)
    with connect_cluster(ComputeConfig(ray=False)) as cluster:
        builder.acquire_output()
        builder.write_missing_shards(
            cluster, lambda: functools.partial(iter_annotated_samples, parent), lambda identities: identities, len
        )
    builder.publish_dataset()
    return output_directory


def get_custom_values(samples):
    return [
        ([sample.labels[key] for key in ("note", "offset", "grade")], sample.contents["mine.bin"]) for sample in samples
    ]


def test_readers_return_custom_labels_and_members(annotated_dataset):
    _, sample, _ = Dataset(annotated_dataset).finger(3)
    stream = ShardStream(annotated_dataset, labels=["grade"], members=["mine.bin"])
    assert get_custom_values([sample]) == [([[1, "two"], "mine", 1.5], b"0000000003_01")]
    assert sample.members["more.json"] == {"a": 1}
    assert [(row["grade"], row["mine.bin"]) for row in stream if row["__key__"] == sample.key] == [
        (1.5, b"0000000003_01")
    ]


def test_enhancing_and_removal_preserve_custom_labels_and_members(annotated_dataset, tmp_path):
    run_cli("enhance", annotated_dataset, "--no-ray", "--out", tmp_path / "enhanced")
    assert get_custom_values(Dataset(tmp_path / "enhanced")) == get_custom_values(Dataset(annotated_dataset))
    cleaned_dataset = remove_fingers(
        Dataset(annotated_dataset), {0}, open_store(tmp_path / "clean"), ComputeConfig(ray=False)
    )
    assert get_custom_values(cleaned_dataset) == get_custom_values(Dataset(annotated_dataset))[3:]


def test_index_repair_preserves_custom_labels_and_members(annotated_dataset, tmp_path):
    copy_directory = shutil.copytree(annotated_dataset, tmp_path / "copy")
    (copy_directory / "index/000001.parquet").unlink()
    run_cli("verify", copy_directory, "--repair", "--no-ray")
    assert read_matching_files(copy_directory, "**/*") == read_matching_files(annotated_dataset, "**/*")
