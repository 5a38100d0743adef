"""The effect of each control, by measures that are independent of the generator."""

from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from scipy import ndimage

from fpfactory import Dataset, Matcher, Synthesizer
from fpfactory.models.capture.conditions import sample_finger_parameters
from fpfactory.models.common.rendering_config import PATTERN_CLASSES, RenderingConfig
from fpfactory.models.finger.master import generate_master_prints
from tests.helpers import (
    REPOSITORY_ROOT,
    generate_tiny_dataset,
    get_cli_error,
    read_shard_members,
    run_cli,
    write_recipe,
)
from tests.reference_measures import classify_pattern, compute_nfiq2_score, extract_nbis_template, synthesize_samples


def sample_fingers(count, impressions=1, **controls):
    return sample_finger_parameters(RenderingConfig(**controls), "space", 0, range(count), impressions)


def test_a_poincare_count_finds_the_requested_pattern():
    samples = list(synthesize_samples(15, kind="rolled", pattern=list(PATTERN_CLASSES)))
    assert {sample.labels["pattern"] for sample in samples} == set(PATTERN_CLASSES)
    assert sum(classify_pattern(sample.image) == sample.labels["pattern"] for sample in samples) >= 13


@given(st.lists(st.integers(0, 5), min_size=5, max_size=5).filter(any))
def test_patterns_keep_their_shares_under_each_of_two_generators(weights):
    shares = tuple(weight / sum(weights) for weight in weights)
    counts = Counter(labels["pattern"] for labels in sample_fingers(40, pattern=shares).labels[::2])
    for name, share in zip(PATTERN_CLASSES, shares, strict=True):
        assert abs(counts[name] - 20 * share) <= (2 if share else 0)


@given(st.lists(st.integers(0, 3), min_size=4, max_size=4).filter(any))
def test_skins_keep_their_shares_within_each_finger(weights):
    fingers = sample_fingers(3, sum(weights), skin=tuple(weight / sum(weights) for weight in weights))
    for skins in fingers.conditions.skin:
        counts = skins.bincount(minlength=4).numpy()
        assert (abs(counts - weights) <= np.minimum(weights, 1)).all()


def test_a_finger_keeps_its_id_only_while_it_keeps_its_ridges():
    defaults = sample_fingers(20)
    whorls = sample_fingers(20, pattern=(0, 0, 0, 0, 1))
    hands = sample_fingers(20, fingers_per_subject=10)
    for first, second, third in zip(defaults.labels, whorls.labels, hands.labels, strict=True):
        assert (first["finger_id"] == second["finger_id"]) == (first["pattern"] == "whorl")
        assert first["finger_id"] != third["finger_id"]


def test_hands_have_positions_and_galtons_rates():
    fingers = sample_fingers(3000, fingers_per_subject=10)
    assert [labels["finger"] for labels in fingers.labels[10:20]] == [str(position) for position in range(1, 11)]
    assert len({labels["subject"] for labels in fingers.labels}) == 300
    rates = [Counter(labels["pattern"] for labels in fingers.labels[position::10]) for position in range(10)]
    assert (rates[0]["whorl"] / 300, rates[9]["whorl"] / 300) == pytest.approx((0.44, 0.08), abs=0.06)
    assert min(rates[4]["right-loop"], rates[9]["left-loop"]) > 0.8 * 300
    scales = fingers.traits.finger_scale
    assert scales[0] > scales[1] > scales[4]
    assert [labels["finger"] for labels in sample_fingers(2, fingers_per_subject=2).labels] == ["2", "7"]


@pytest.mark.slow
def test_each_skin_and_latents_lower_the_quality():
    def compute_mean_quality(**control):
        return np.mean([compute_nfiq2_score(sample.image) for sample in synthesize_samples(20, **control)])

    normal = compute_mean_quality(skin="normal")
    assert all(compute_mean_quality(skin=skin) <= normal - 5 for skin in ("dry", "wet", "worn"))
    assert compute_mean_quality(kind="latent") <= normal - 20


def test_a_finger_matches_itself_rolled_and_at_1000_dpi():
    plain = [extract_nbis_template(sample.image) for sample in list(synthesize_samples(5, impressions=2))[1::2]]
    rolled = [extract_nbis_template(sample.image) for sample in synthesize_samples(5, kind="rolled")]
    high_resolution = [
        extract_nbis_template(np.array(Image.fromarray(sample.image).reduce(2)))
        for sample in synthesize_samples(5, dpi=1000)
    ]
    for templates in (rolled, high_resolution):
        assert np.median([first.compare(second) for first, second in zip(plain, templates, strict=True)]) >= 40
    assert sum(len(template.get()) for template in rolled) >= 1.5 * sum(len(template.get()) for template in plain)


def test_pores_keep_their_positions_across_impressions_at_1000_dpi():
    """Detail on the ridge crests that is finer than a ridge correlates between two impressions."""
    samples = synthesize_samples(1, impressions=2, dpi=1000, truth=True, generators="procedural", size=400, seed=4)
    details = []
    for sample in samples:
        cell_coordinates = (np.mgrid[:400, :400] - 3.5) / 8
        x, y = (
            ndimage.map_coordinates(sample.members["warp.npy"][..., axis], cell_coordinates, order=1) for axis in (0, 1)
        )
        spots = np.maximum(-ndimage.gaussian_laplace(sample.image.astype(float), 1.7), 0)
        crest = (sample.members["clean.png"] < 20) & (np.minimum(cell_coordinates, 49 - cell_coordinates).min(0) > 0)
        total, count = (
            np.histogram2d(x[crest], y[crest], 200, [[-150, 150]] * 2, weights=weights)[0]
            for weights in (spots[crest], None)
        )
        details.append(np.where(count > 3, total / np.maximum(count, 1), np.nan))
    is_shared = np.isfinite(details).all(0)
    assert is_shared.sum() > 1000
    assert np.corrcoef(details[0][is_shared], details[1][is_shared])[0, 1] > 0.6


@pytest.mark.parametrize("generator", ["procedural", "ridge-w1"])
@pytest.mark.parametrize(("size", "dpi"), [("64x1600", 1000), ("333x65", 250), ("97x130", 569)])
def test_any_frame_has_ridges_of_the_right_period(generator, size, dpi):
    synthesizer = Synthesizer(generators=generator, size=size, dpi=dpi, impressions=1, truth=True, hardship=0)
    (sample,) = synthesizer.finger(1)
    assert "x".join(map(str, sample.image.shape[::-1])) == size
    assert sample.members["warp.npy"].shape == (sample.image.shape[0] // 8, sample.image.shape[1] // 8, 2)
    interior = ndimage.binary_erosion(sample.members["mask.png"], iterations=2)
    is_valley = sample.members["clean.png"] > 127
    edge_density = np.hypot(*np.gradient(ndimage.gaussian_filter(is_valley.astype(float), 0.5)))[interior].mean()
    assert 0.38 < 2 / edge_density * 25.4 / dpi < 0.7  # in mm: a period has two edges


def test_rotation_is_uniform_and_a_small_frame_covers_varying_regions():
    settings = {"generators": "procedural", "size": 96, "truth": True, "impressions": 60}
    poses = [sample.members["truth.json"]["pose"] for sample in Synthesizer(rotation=150, **settings).finger(0)]
    assert np.histogram([pose["angle"] for pose in poses], 3, (-150, 150))[0].min() >= 12
    assert max(abs(pose["angle"]) for pose in poses) <= 150
    upright = Synthesizer(rotation=0, **settings).finger(0)
    assert {sample.members["truth.json"]["pose"]["angle"] for sample in upright} == {0}
    assert np.std([sample.members["warp.npy"][6, 6] for sample in upright], axis=0).min() > 30


def test_controls_are_in_the_hash_and_the_labels_and_survive_repair(tmp_path):
    controls = {
        "pattern": "whorl",
        "skin": "worn",
        "kind": "latent",
        "rotation": 0,
        "fingers_per_subject": 2,
        "dpi": 600,
    }
    dataset = generate_tiny_dataset(tmp_path / "set", 2, 1, write_recipe(tmp_path / "r.yaml", truth=True, **controls))
    labels = Dataset(dataset).finger(1)[0].labels
    assert [labels[name] for name in ("pattern", "skin", "kind", "finger")] == ["whorl", "worn", "latent", "7"]
    expected = read_shard_members(dataset)
    (dataset / "shards/000000.tar").unlink()
    run_cli("verify", dataset, "--repair", "--no-ray")
    assert read_shard_members(dataset) == expected
    for name in controls:
        changed_recipe = write_recipe(tmp_path / "r.yaml", truth=True, **controls | {name: None})
        flags = ["--generator", "procedural", "--size", 64, "--impressions", 1, "--identities", 2, "--out", dataset]
        assert f"{name} differs" in get_cli_error("generate", changed_recipe, *flags)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--truth"], "has no truth"),
        (["--pattern", "whorl"], "has no pattern"),
        (["--rotation", 0], "has no rotation"),
        (["--size", 64], "makes only 24 × 24 px at 250 dpi"),
    ],
)
def test_stylegan2_rejects_unsupported_settings(tmp_path, flags, cause):
    model = REPOSITORY_ROOT / "tests/releases/0.2.1/stylegan2"
    assert cause in get_cli_error("generate", "--generator", model, *flags, "--out", tmp_path)


def test_lookalikes_share_a_flow_but_not_their_minutiae():
    settings = {"generators": "procedural", "impressions": 1, "truth": True, "hardship": 0, "seed": 4}
    first, lookalike, other = Synthesizer(lookalikes=2, **settings).fingers(range(3))
    default_samples = list(Synthesizer(**settings).fingers(range(2)))
    assert (first.image == default_samples[0].image).all()
    assert lookalike.labels["finger_id"] not in {sample.labels["finger_id"] for sample in (*default_samples, other)}
    rendering = RenderingConfig(384, 384, lookalikes=2)
    fingers = [sample_finger_parameters(rendering, "space", 4, [number], 1) for number in range(3)]
    orientations = [generate_master_prints(finger.z_id, finger.traits).orientation for finger in fingers]
    assert torch.equal(orientations[0], orientations[1])
    assert not torch.equal(orientations[0], orientations[2])
    assert not Matcher().matches(first, lookalike, far=1e-4)
