"""The labels of latent prints, from the renderer to the readers."""

import csv

import numpy as np
import pytest
from scipy.stats import spearmanr
from torch.utils.data import default_collate

from fpfactory import Dataset, ShardStream, Synthesizer
from fpfactory.dataset.batching import to_tensor_dict
from fpfactory.dataset.sample import MISSING_LABEL_VALUES
from fpfactory.models.capture.latent import LatentCapture
from tests.helpers import generate_tiny_dataset, run_cli

LABEL_NAMES = ["reversed", "overlapped", "usable_minutiae"]


def synthesize_samples(finger_count, **settings):
    settings = {"generators": "procedural", "kind": "latent", "size": 256, "impressions": 4, "hardship": 0} | settings
    return list(Synthesizer(**settings).fingers(range(finger_count)))


def count_usable_records(sample):
    return sum(minutia["usable"] for minutia in sample.members["truth.json"]["minutiae"])


@pytest.mark.parametrize(
    "settings", [{}, {"dpi": 250, "size": 130}, {"dpi": 700}, {"kind": {"plain": 3, "latent": 1}, "impressions": 2}]
)
def test_labels_and_pixels_do_not_depend_on_truth(settings):
    pairs = list(zip(*(synthesize_samples(4, truth=truth, **settings) for truth in (False, True)), strict=True))
    assert any(sample.labels["usable_minutiae"] > 0 for sample, _ in pairs)
    for sample, annotated in pairs:
        assert sample.labels == annotated.labels
        assert np.array_equal(sample.image, annotated.image)
        is_latent = sample.labels["kind"] == "latent"
        assert sample.labels["usable_minutiae"] == (count_usable_records(annotated) if is_latent else -1)


def test_usable_minutiae_are_where_the_image_shows_the_true_ridges():
    correlations = []
    flags = []
    for sample in synthesize_samples(6, truth=True):
        image = 255 - sample.image if sample.labels["reversed"] else sample.image
        for minutia in sample.members["truth.json"]["minutiae"]:
            window = tuple(slice(max(round(minutia[axis]) - 10, 0), round(minutia[axis]) + 11) for axis in "yx")
            correlations.append(np.corrcoef(image[window].ravel(), sample.members["clean.png"][window].ravel())[0, 1])
            flags.append(minutia["usable"])
    assert spearmanr(flags, correlations).statistic > 0.5


def test_enhanced_latents_agree_with_their_ground_truth():
    raw_samples = synthesize_samples(3, truth=True)
    samples = synthesize_samples(3, truth=True, enhance="finger-unet")
    counts = np.array([[sample.labels["usable_minutiae"] for sample in row] for row in (raw_samples, samples)])
    assert counts[1].tolist() == list(map(count_usable_records, samples))
    assert (counts[1] <= counts[0]).all()
    assert (counts[1] < counts[0]).any()
    reversed_samples = [sample for sample in samples if sample.labels["reversed"] and sample.labels["usable_minutiae"]]
    assert reversed_samples
    for sample in reversed_samples:
        mask = sample.members["mask.png"] > 0
        assert np.corrcoef(sample.image[mask], sample.members["clean.png"][mask])[0, 1] > 0.3


def test_samples_without_the_labels_collate_with_latents():
    samples = synthesize_samples(1, kind="plain", impressions=1) + synthesize_samples(1, impressions=1)
    assert not samples[0].labels.keys() & LABEL_NAMES
    batch = default_collate([to_tensor_dict(sample, 0, truth=False, labels=LABEL_NAMES) for sample in samples])
    assert batch["usable_minutiae"].tolist() == [-1, samples[1].labels["usable_minutiae"]]
    assert LatentCapture.default_labels == MISSING_LABEL_VALUES


def test_a_dataset_with_rare_latents_opens_in_every_reader(tmp_path):
    import datasets

    flags = ["--kind", "plain=7", "--kind", "latent"]
    directory = generate_tiny_dataset(tmp_path / "data", 16, 1, *flags, "--shard-identities", 2)
    dataset = Dataset(directory)
    labels = [sample.labels for sample in dataset]
    expected = [row["usable_minutiae"] for row in labels]
    assert [count >= 0 for count in expected] == [row["kind"] == "latent" for row in labels]
    assert min(expected) < 0 <= max(expected)

    assert dataset.table("usable_minutiae")["usable_minutiae"].to_pylist() == expected
    assert sorted(row["usable_minutiae"] for row in ShardStream(directory, labels=LABEL_NAMES)) == sorted(expected)
    assert (
        list(datasets.load_dataset(str(directory), split="train", cache_dir=str(tmp_path / "cache"))["json"]) == labels
    )
    run_cli("unpack", directory, "--out", tmp_path / "files")
    with (tmp_path / "files/labels.csv").open() as file:
        assert [int(row["usable_minutiae"]) for row in csv.DictReader(file)] == expected
