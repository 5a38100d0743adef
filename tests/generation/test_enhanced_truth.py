"""The ground truth of enhanced samples describes the stored image."""

import numpy as np
import pytest
from scipy import ndimage

from fpfactory import Dataset, Synthesizer
from fpfactory.dataset.enhanced_truth import TRUTH_RESTRICTED_KEY, restrict_truth
from fpfactory.enhancement import job as enhancement_job
from fpfactory.models.common.minutiae import Minutiae
from tests.helpers import flip_bit, get_cli_error, read_matching_files, run_cli


def test_enhanced_latents_have_ground_truth_only_on_their_ridges():
    settings = {"generators": "ridge-w1", "kind": "latent", "hardship": 2, "size": 256, "impressions": 4}
    samples = list(Synthesizer(truth=True, enhance="finger-unet", **settings).fingers(range(4)))
    assert {sample.labels["blank"] for sample in samples} == {False, True}
    for sample in samples:
        truth = sample.members["truth.json"]
        mask = sample.members["mask.png"] > 0
        points = truth["minutiae"] + truth["cores"] + truth["deltas"]
        if sample.labels["blank"]:
            assert not points
            assert not mask.any()
        assert (ndimage.distance_transform_edt(sample.image >= 128)[mask] <= 12).all()
        assert all(mask[round(point["y"]), round(point["x"])] for point in points)
        assert not sample.members["orientation.png"][~mask].any()
        assert (sample.members["clean.png"][~mask] == 255).all()


@pytest.mark.parametrize("dpi", [250, 500, 1000])
@pytest.mark.parametrize("defect", ["erased", "invented"])
def test_only_the_defective_half_loses_its_ground_truth(dpi, defect):
    settings = {"generators": "procedural", "pattern": "arch", "rotation": 0, "hardship": 0, "impressions": 1}
    original = Synthesizer(truth=True, dpi=dpi, **settings).finger(0)[0]
    image = original.members["clean.png"].copy()
    boundary = len(image) // 2
    margin = 20 * dpi // 500
    vertical_ridges = 255 * (np.sin(np.arange(len(image)) * 2 * np.pi / (9 * dpi / 500)) > 0)
    image[boundary:] = 255 if defect == "erased" else vertical_ridges
    members = restrict_truth(original.with_contents({"png": image}).encode_members(dpi), dpi).members

    original_y = Minutiae.from_records(original.members["truth.json"]["minutiae"]).positions[:, 1]
    restricted_y = Minutiae.from_records(members["truth.json"]["minutiae"]).positions[:, 1]
    assert (restricted_y < boundary - margin).sum() >= 0.85 * (original_y < boundary - margin).sum() > 5
    assert (original_y > boundary + margin).any()
    assert (restricted_y < boundary + margin).all()
    is_far_from_vertical = np.abs(original.members["orientation.png"].astype(int) - 90) > 50
    assert not (members["mask.png"] * is_far_from_vertical)[boundary + margin :].any()
    assert members["truth.json"]["pose"] == original.members["truth.json"]["pose"]


GENERATE_COMMAND = ["generate", "--truth", "--kind", "latent", "--size", 256, "--impressions", 2, "--no-ray"]


def read_truth(directory):
    return [sample.members["truth.json"] for sample in Dataset(directory)]


def test_enhance_restricts_the_ground_truth_as_generate_does(tmp_path):
    run_cli(*GENERATE_COMMAND, "--identities", 4, "--out", tmp_path / "raw")
    run_cli(*GENERATE_COMMAND, "--identities", 4, "--enhance", "finger-unet", "--out", tmp_path / "generated")
    run_cli("enhance", tmp_path / "raw", "--no-ray", "--out", tmp_path / "enhanced")
    assert any(sample.labels["reversed"] for sample in Dataset(tmp_path / "raw"))
    assert read_truth(tmp_path / "enhanced") == read_truth(tmp_path / "generated") != read_truth(tmp_path / "raw")
    assert TRUTH_RESTRICTED_KEY not in Dataset(tmp_path / "raw").manifest.recipe


def test_a_dataset_with_unrestricted_ground_truth_is_repaired_but_does_not_grow(tmp_path, monkeypatch):
    output_directory = tmp_path / "dataset"
    command = ["enhance", tmp_path / "raw", "--no-ray", "--out", output_directory]
    run_cli(*GENERATE_COMMAND, "--identities", 2, "--out", tmp_path / "raw")
    with monkeypatch.context() as patch:  # write it as release 0.3.0 did
        patch.setattr(enhancement_job, "should_restrict_truth", lambda *_: False)
        run_cli(*command)
    expected = read_matching_files(output_directory)
    flip_bit(output_directory / "shards/000000.tar")
    get_cli_error("verify", output_directory, "--repair", "--no-ray")
    run_cli(*command)
    run_cli("verify", output_directory, "--repair", "--no-ray")
    run_cli(*GENERATE_COMMAND, "--identities", 3, "--out", tmp_path / "raw")
    assert "no samples can be added" in get_cli_error(*command)
    assert read_matching_files(output_directory) == expected
