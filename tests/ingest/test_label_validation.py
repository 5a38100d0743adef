"""The label check, on prints whose true fingers are known."""

import json
import re

import numpy as np
import pytest
from PIL import Image

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.dataset import Dataset
from fpfactory.ingest.job import ingest_prints
from fpfactory.ingest.listing import PrintEntry
from fpfactory.ingest.recipe import IngestRecipe
from fpfactory.ingest.sampling import MAX_LABEL_CHECK_PRINTS, select_label_check_files


def save_and_ingest(directory, prints, get_path, transform=lambda image, _: image, **options):
    """Save each print at `get_path(finger, impression)`, unless that is False, and ingest the files."""
    rng = np.random.default_rng(0)
    for index in np.ndindex(prints.shape[:2]):
        if path := get_path(*index):
            file = directory / f"in/{path}.png"
            file.parent.mkdir(parents=True, exist_ok=True)
            transform(Image.fromarray(prints[index]), rng).save(file, compress_level=0)
    recipe = IngestRecipe(source=str(directory / "in"), out=str(directory / "out"), dpi=500, ray=False, **options)
    return ingest_prints(recipe)


@pytest.mark.parametrize(
    ("get_path", "expected_message"),
    [
        (
            lambda finger, impression: impression < 2 and f"{('spring', 'autumn')[impression]}/name{finger}",
            "do not match",
        ),
        (lambda finger, impression: f"person{finger // 3}/scan{finger % 3 * 4 + impression}", "do not match"),
        (lambda finger, impression: impression < 1 and f"person{finger // 3}/scan{finger % 3}", "do not match"),
        (
            lambda finger, impression: f"person{finger}/{impression // 2}/scan{impression}",
            "also there under another label",
        ),
        (lambda finger, impression: impression < 2 and f"{finger}_{impression}_1", "also there under another label"),
        (
            lambda finger, impression: f"DB{impression // 2 + 1}_B/{finger}_{impression}",
            "also there under another label",
        ),
    ],
    ids=["seasons", "people", "people, one each", "numbered visits", "impression in the middle", "shared DBs"],
)
def test_labels_that_the_prints_contradict_are_rejected(full_size_prints, tmp_path, get_path, expected_message):
    with pytest.raises(FactoryError, match=f"{expected_message}.*read as.*is subject.*--names"):
        save_and_ingest(tmp_path, full_size_prints, get_path)
    assert not (tmp_path / "out").exists()


def test_label_check_can_be_disabled(full_size_prints, tmp_path):
    [dataset] = save_and_ingest(
        tmp_path,
        full_size_prints,
        lambda finger, impression: impression < 2 and f"{finger}_{impression}_1",
        check_labels=False,
    )
    assert dataset.manifest.identities == 24


def crop_random_patch(image, rng):
    left, top = rng.integers(100, 190, 2).tolist()
    return image.crop((left, top, left + 96, top + 96))


@pytest.mark.parametrize(
    ("impressions", "transform"),
    [
        (1, lambda image, _: image),
        (3, crop_random_patch),
        (3, lambda image, _: image.resize((110, 110)).resize(image.size)),
        (2, lambda image, rng: image.rotate(rng.uniform(0, 360), Image.Resampling.BILINEAR, fillcolor=255)),
    ],
    ids=["one impression", "small patches", "low resolution", "any angle"],
)
def test_correct_labels_pass_with_low_quality_prints(full_size_prints, tmp_path, impressions, transform):
    [dataset] = save_and_ingest(
        tmp_path, full_size_prints[:, :impressions], lambda finger, impression: f"name{finger}/{impression}", transform
    )
    assert (dataset.manifest.identities, dataset.manifest.samples) == (12, 12 * impressions)


def test_mislabelled_print_is_reported_and_stored(full_size_prints, tmp_path):
    [dataset] = save_and_ingest(
        tmp_path,
        full_size_prints,
        lambda finger, impression: "name1/odd" if (finger, impression) == (0, 0) else f"name{finger}/{impression}",
    )
    assert "it matches name0/" in json.loads((tmp_path / "out/doubts.json").read_text())["name1/odd.png"]
    assert dataset.manifest.samples == 48


def test_a_split_keeps_a_finger_with_two_labels_in_one_dataset(full_size_prints, tmp_path):
    datasets = save_and_ingest(
        tmp_path,
        full_size_prints,
        lambda finger, impression: f"{'alias' if finger < 2 and impression < 2 else 'name'}{finger}/{impression}",
        split=[1, 0, 1],
        seed=1,
    )
    split_subjects = [
        {re.sub(r"\D", "", sample.labels["subject"]) for sample in Dataset(dataset.store)} for dataset in datasets
    ]
    assert sum(map(len, split_subjects)) == 12


@pytest.mark.parametrize(
    "get_identity",
    [
        lambda finger, impression: (f"site{impression}/{finger}", "1"),
        lambda finger, impression: (f"p{finger // 5}", f"{finger % 5}-{impression}"),
    ],
)
def test_sample_of_a_large_source_contains_both_labels_of_a_duplicate_finger(get_identity):
    entries = sorted(
        (
            PrintEntry(f"{finger} {impression}", *get_identity(finger, impression))
            for finger in range(5000)
            for impression in range(2)
        ),
        key=lambda entry: entry.identity,
    )
    selected_files = select_label_check_files(entries)
    sampled_fingers = [file.split()[0] for file, is_randomly_sampled in selected_files.items() if is_randomly_sampled]
    assert len(sampled_fingers) > 50
    assert len(selected_files) < MAX_LABEL_CHECK_PRINTS + 10
    assert all(f"{finger} 0" in selected_files and f"{finger} 1" in selected_files for finger in sampled_fingers)
