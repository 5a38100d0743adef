import shutil

import numpy as np
import onnxruntime
import pytest
import torch
from PIL import Image

from fpfactory import Sample, Synthesizer
from fpfactory.dataset.dataset import Dataset
from fpfactory.enhancement import enhancer
from fpfactory.formats import png
from fpfactory.registry.catalog import open_model
from tests.enhancement.non_fingerprint_images import generate_non_fingerprint_images
from tests.helpers import (
    evaluate_matcher,
    flip_bit,
    generate_tiny_dataset,
    get_cli_error,
    read_matching_files,
    read_shard_members,
    run_cli,
    write_recipe,
)


def load_enhancer():
    return enhancer.Enhancer(open_model("finger-unet", "enhancer").load_network(), "cpu")


@pytest.fixture(scope="module")
def enhanced(tmp_path_factory):
    return generate_tiny_dataset(tmp_path_factory.mktemp("enhanced") / "set", 7, 3, "--enhance", "--keep-raw")


def test_enhancing_in_the_stream_or_afterwards_gives_the_same_samples(tiny, enhanced, tmp_path):
    run_cli("enhance", tiny, "--no-ray", "--keep-raw", "--out", tmp_path / "after")
    members = read_shard_members(enhanced)
    raw = read_shard_members(tiny)
    assert read_shard_members(tmp_path / "after") == members
    assert all(
        members[name.replace(".png", ".raw.png")] == raw[name] != members[name] for name in raw if ".png" in name
    )
    assert "already enhanced" in get_cli_error("enhance", enhanced, "--out", tmp_path / "twice")


def test_an_enhanced_dataset_is_repaired_from_its_own_copy_of_the_enhancer(enhanced, tmp_path):
    copy = shutil.copytree(enhanced, tmp_path / "copy")
    flip_bit(copy / "shards/000000.tar")
    run_cli("verify", copy, "--repair", "--no-ray")
    assert read_matching_files(copy, "**/*") == read_matching_files(enhanced, "**/*")


def test_a_directory_gives_pngs_at_the_same_paths_and_sizes(prints, tmp_path):
    source = tmp_path / "scans"
    output_directory = tmp_path / "out"
    (source / "a b").mkdir(parents=True)
    Image.fromarray(prints[0, 0, :91, :53]).save(source / "a b/x.TIF")
    Image.fromarray(prints[0, 1]).save(source / "y.1.bmp")
    (source / "notes.txt").touch()
    run_cli("enhance", source, "--no-ray", "--out", output_directory, "--dpi", 569)
    assert {
        name: Image.open(output_directory / name).size for name in read_matching_files(output_directory, "**/[!.]*")
    } == {
        "a b/x.png": (53, 91),
        "y.1.png": (96, 96),
    }

    (source / "broken.png").write_text("x")
    assert "1 of 3 images were not enhanced" in get_cli_error(
        "enhance", source, "--no-ray", "--out", output_directory, "--dpi", 569
    )
    assert "inside the input" in get_cli_error("enhance", source, "--out", source)
    assert "already holds other files" in get_cli_error("enhance", source / "a b", "--out", tmp_path)
    shutil.copy(source / "y.1.bmp", source / "y.1.jpg")
    assert "would both become" in get_cli_error("enhance", source, "--out", output_directory)


def find_ridge_mask(pixels):
    return load_enhancer().enhance_image(pixels, 500) < 128


def test_pages_with_no_print_stay_blank():
    ridge_fractions = [
        find_ridge_mask(page[:128, :128].copy()).mean() for _, page in list(generate_non_fingerprint_images())[::3]
    ]
    assert max(ridge_fractions) <= 0.02


def test_a_faint_print_keeps_its_ridges_and_they_are_the_true_ones():
    (sample,) = Synthesizer(seed=5, impressions=1, truth=True, hardship=0).finger(0)
    actual = find_ridge_mask(sample.image)
    expected = sample.members["clean.png"] < 128
    assert expected[actual].mean() > 0.85
    assert actual[expected].mean() > 0.7
    assert find_ridge_mask(np.rint(255 - (255 - sample.image) * 0.08).astype(np.uint8))[actual].mean() > 0.8


def test_an_image_without_ridges_is_reported(prints, tmp_path, capfd):
    scans = tmp_path / "scans"
    scans.mkdir()
    Image.fromarray(prints[0, 0]).save(scans / "print.png")
    Image.fromarray(next(generate_non_fingerprint_images())[1]).save(scans / "letter.png")
    run_cli("enhance", scans, "--no-ray", "--out", tmp_path / "out")
    result, progress = capfd.readouterr()
    assert "2 images, with no ridges found in 1" in result
    assert "No ridges found: letter.png" in progress

    bundled_enhancer = load_enhancer()
    samples = [Sample({}, {"png": np.array(Image.open(scans / name))}) for name in ("print.png", "letter.png")]
    assert [sample.labels["blank"] for sample in bundled_enhancer.enhance_samples(samples, 500)] == [False, True]


def test_tiles_leave_no_seam(prints, monkeypatch):
    bundled_enhancer = load_enhancer()
    pixels = png.tile_images(prints)
    expected = bundled_enhancer.enhance_image(pixels, 500)
    monkeypatch.setattr(enhancer, "_TILE_SIDE_PX", 192)
    assert np.abs(bundled_enhancer.enhance_image(pixels, 500).astype(int) - expected).max() <= 1


def test_a_recognizer_includes_the_enhancer_of_its_training_data(tiny, enhanced, prints, tmp_path):
    train_command = ["train-recognizer", "--no-ray", "--steps", 2, "--batch", 4]
    model = tmp_path / "model"
    run_cli(*train_command, "--data", enhanced, "--out", model)
    raw = generate_tiny_dataset(tmp_path / "raw", 4, 2, "--seed", 1)
    run_cli("enhance", raw, "--no-ray", "--out", tmp_path / "enhanced")
    means = [evaluate_matcher(model, data).impostor_mean for data in (raw, tmp_path / "enhanced")]
    assert means[0] == pytest.approx(means[1], abs=1e-3)

    run_cli("export", model, "--out", tmp_path / "r.onnx")
    pixels = prints[:3, 0, :90].copy()
    network = open_model(model, "recognizer").load_network()
    enhanced_pixels = load_enhancer().enhance_batch(torch.from_numpy(pixels))
    expected = network.compute_embeddings(enhanced_pixels[:, None] / 127.5 - 1, 500, enhanced=True)
    actual = onnxruntime.InferenceSession(tmp_path / "r.onnx").run(None, {"pixels": pixels})[0]
    np.testing.assert_allclose(actual, expected, atol=2e-3)

    assert "learnt from raw prints" in get_cli_error("evaluate", "recognizer", tmp_path / "enhanced")
    assert "not enhanced alike" in get_cli_error(*train_command, "--data", enhanced, tiny, "--out", tmp_path / "x")
    assert "give data with the model's enhancement" in get_cli_error(
        *train_command, "--data", tiny, "--init", model, "--out", tmp_path / "x"
    )


def train_enhancer(output_directory, steps, **settings):
    small_settings = {"generators": "procedural", "fingers": 2, "crop": 32, "widths": [4, 8, 8], "batch": 4}
    run_cli(
        "train-enhancer",
        write_recipe(output_directory.with_suffix(".yaml"), **small_settings | settings),
        "--no-ray",
        "--out",
        output_directory,
        "--steps",
        steps,
    )
    return open_model(output_directory, "enhancer")


@pytest.fixture(scope="module")
def with_truth(tmp_path_factory):
    return generate_tiny_dataset(tmp_path_factory.mktemp("truth") / "set", 3, 2, "--truth")


@pytest.mark.parametrize("stored", [False, True])
def test_training_resumes_exactly_and_reports_ssim_and_psnr(tiny, with_truth, tmp_path, stored):
    settings = {"data": str(with_truth), "generators": []} if stored else {"validation": str(tiny)}
    train_enhancer(tmp_path / "resumed", 2, snapshot_every=4, **settings)
    model = train_enhancer(tmp_path / "resumed", 4, snapshot_every=4, **settings)
    assert model.hash == train_enhancer(tmp_path / "uninterrupted", 4, snapshot_every=4, **settings).hash
    assert set(model.card.metrics) == {"ssim", "psnr"} | (set() if stored else {"validation_nbis_eer"})
    assert (Dataset(with_truth).manifest.recipe_hash in model.lineage.datasets) == stored


def test_training_needs_raw_prints_with_truth(tiny, with_truth, tmp_path):
    assert "generate it with --truth" in get_cli_error("train-enhancer", "--data", tiny, "--out", tmp_path / "run")
    run_cli("enhance", with_truth, "--no-ray", "--out", tmp_path / "set")
    assert "already enhanced" in get_cli_error("train-enhancer", "--data", tmp_path / "set", "--out", tmp_path / "run")


def test_the_papers_ablations_are_settings(tiny, tmp_path):
    model = train_enhancer(
        tmp_path / "run", 1, wavelets=False, separable=False, multitask=False, loss="l2", generators="ridge-w1"
    )
    assert not model.load_network().guides
    assert all(getattr(layer, "groups", 1) == 1 for layer in model.load_network().modules())
    run_cli("enhance", tiny, "--no-ray", "--model", tmp_path / "run", "--out", tmp_path / "set")
    assert Dataset(tmp_path / "set").manifest.enhancer_hash == model.hash
