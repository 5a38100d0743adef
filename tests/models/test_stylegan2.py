import copy
import importlib.util
import json
import os

import numpy as np
import pytest
import torch
from scipy import signal

from fpfactory import Synthesizer
from fpfactory.dataset.dataset import Dataset
from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
from fpfactory.models.stylegan2.blur import blur_feature_maps
from fpfactory.models.stylegan2.discriminator import StyleGAN2Discriminator, apply_adaptive_augmentation
from fpfactory.models.stylegan2.generator import (
    SINGLE_LATENT_GROUPS,
    StyleGAN2,
    compute_channel_counts,
    list_level_resolutions,
)
from fpfactory.registry.catalog import open_model
from tests.helpers import get_cli_error, require_shared_path, run_cli
from tests.untrained_models import save_untrained_stylegan2


def save_fpgan_release(directory, arguments, weights):
    """Write a model in the layout of FPGAN-Control's release."""
    (directory / "checkpoint").mkdir(parents=True)
    (directory / "args.json").write_text(json.dumps(arguments))
    torch.save({"g_ema": {}}, directory / "checkpoint/000000.pt")
    torch.save({"g_ema": weights, "g_optim": {"state": {}}}, directory / "checkpoint/000100.pt")
    return directory


def build_small_fpgan_release(colour_channels):
    """Return the arguments and weights of a 12 px FPGAN-Control model whose appearance group is first and shorter."""
    shapes = {"input.input": (1, 4, 3, 3)}
    for name, length in (("id", 300), ("pose", 20)):
        shapes |= {f"style.{name}.1.weight": (length, length), f"style.{name}.1.bias": (length,)}
    for name in ["conv1", *(f"convs.{index}" for index in range(4)), "to_rgb1", "to_rgbs.0", "to_rgbs.1"]:
        shapes |= {f"{name}.conv.modulation.weight": (4, 320), f"{name}.conv.modulation.bias": (4,)}
        if "rgb" in name:
            shapes |= {f"{name}.conv.weight": (1, 3, 4, 1, 1), f"{name}.bias": (1, 3, 1, 1)}
        else:
            shapes |= {
                f"{name}.conv.weight": (1, 4, 4, 3, 3),
                f"{name}.noise.weight": (1,),
                f"{name}.activate.bias": (4,),
            }
    weights = {
        name: sample_standard_normal(create_rng(name), *shape) * (100 if "style" in name else 0.5)
        for name, shape in shapes.items()
    }
    weights |= {name: value[:, colour_channels] for name, value in weights.items() if "rgb" in name and value.ndim > 2}
    groups = {"id": {"place_in_latent": [20, 320]}, "pose": {"place_in_latent": [0, 20]}}
    arguments = {
        "model_config": {"size": 12, "n_mlp": 1, "split_fc": True},
        "training_config": {"sub_groups_dict": groups},
    }
    return arguments, weights


def generate_images(generator, z):
    """Run `generator` on `z` [F, 1 + I, 256], whose rows are each finger's z_id and then its z_app."""
    return generator(generator.generate_identity_state(z[:, 0]), z[:, 0], z[:, 1:])


def test_imported_generator_matches_the_authors_output(tmp_path, capsys):
    reference_directory = require_shared_path("fpgan-reference")
    spec = importlib.util.spec_from_file_location("reference", reference_directory / "make_checkpoint.py")
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    save_fpgan_release(
        tmp_path / "release", json.loads((reference_directory / "args.json").read_text()), script.state_dict()
    )
    run_cli("import-fpgan", tmp_path / "release", "--out", tmp_path / "imported")
    assert "non-commercial" in capsys.readouterr().err
    model = open_model(tmp_path / "imported", "generator")
    z, noise_maps = script.reference_inputs()
    assert model.card.settings["channels"] == compute_channel_counts(384)
    network = model.load_network()
    with torch.inference_mode():
        images = network(torch.cat([noise.flatten() for noise in noise_maps])[None], z[:1, :256], z[None, :, 256:])
    expected = np.load(reference_directory / "expected.npy")[:, 0]
    assert np.abs(images.numpy() - expected).max() < 1e-4 * np.abs(expected).max()


def test_import_averages_three_colour_channels(tmp_path):
    z = sample_standard_normal(create_rng("z"), 1, 3, 256)
    images = []
    for index, colour_channels in enumerate([[0], [1], [2], [0, 1, 2]]):
        release_directory = save_fpgan_release(
            tmp_path / f"release{index}", *build_small_fpgan_release(colour_channels)
        )
        run_cli("import-fpgan", release_directory, "--out", tmp_path / f"imported{index}")
        network = open_model(tmp_path / f"imported{index}", "generator").load_network()
        images.append(generate_images(network, z))
    assert [tuple(group) for group in network.latent_groups] == [("app", 20), ("id", 300)]
    torch.testing.assert_close(images[3], sum(images[:3]) / 3)


def test_imported_licence_reaches_the_dataset_and_conflicting_sizes_are_rejected(tmp_path):
    run_cli(
        "import-fpgan",
        save_fpgan_release(tmp_path / "release", *build_small_fpgan_release([0])),
        "--out",
        tmp_path / "imported",
    )
    flags = ["generate", "--no-ray", "--identities", 4, "--generator", tmp_path / "imported", "--generator"]
    assert "which makes only" in get_cli_error(*flags, "ridge-w1", "--size", 64, "--out", tmp_path / "rejected")
    run_cli(*flags, "procedural", "--out", tmp_path / "dataset")
    assert "non-commercial" in (tmp_path / "dataset/README.md").read_text()
    assert len(Dataset(tmp_path / "dataset").manifest.fingers) == 2


def test_import_executes_no_code_and_reports_invalid_input(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "executed"),)

    arguments, weights = build_small_fpgan_release([0])
    flags = ["--out", tmp_path / "imported"]
    assert "could run code" in get_cli_error(
        "import-fpgan", save_fpgan_release(tmp_path / "a", arguments, {"x": Payload()}), *flags
    )
    assert not (tmp_path / "executed").exists()
    del weights["convs.2.noise.weight"]
    assert "convs.2.noise.weight" in get_cli_error(
        "import-fpgan", save_fpgan_release(tmp_path / "b", arguments, weights), *flags
    )
    assert "not in the authors' layout" in get_cli_error(
        "import-fpgan", save_fpgan_release(tmp_path / "c", {}, weights), *flags
    )
    assert "args.json: No such file" in get_cli_error("import-fpgan", tmp_path, *flags)


@pytest.mark.parametrize("size", [12, 16, 48, 64, 384, 512])
def test_networks_accept_every_supported_size(size):
    channels = [2] * len(list_level_resolutions(size))
    z = sample_standard_normal(create_rng(size), 1, 3, 256)
    images = generate_images(StyleGAN2(size, 500, channels, mapping_depth=1), z)
    assert images.shape == (2, size, size)
    assert StyleGAN2Discriminator(size, channels, patches=True)([images[:, None]])[0].shape == (2, 1)
    assert not list_level_resolutions(size + 2)


def test_inference_mode_matches_autograd_mode_before_and_after_loading_weights():
    generator = StyleGAN2(12, 500, [4] * 3)
    z = sample_standard_normal(create_rng("modes"), 1, 3, 256)
    for _ in range(2):
        with torch.inference_mode():
            actual = generate_images(generator, z)
        torch.testing.assert_close(actual, generate_images(generator, z))
        generator.load_state_dict(StyleGAN2(12, 500, [4] * 3).state_dict())


def test_single_latent_baseline_gives_identical_impressions():
    generator = StyleGAN2(12, 500, [4] * 3, SINGLE_LATENT_GROUPS)
    z = sample_standard_normal(create_rng("plain"), 2, 3, 256)
    reference, same_finger, other_finger, _ = generate_images(generator, z)
    torch.testing.assert_close(reference, same_finger)
    assert not torch.allclose(reference, other_finger)


@pytest.mark.parametrize("padding", [1, 2])
def test_blur_matches_scipy_and_has_correct_first_and_second_derivatives(padding):
    x = sample_standard_normal(create_rng("blur"), 1, 2, 5, 5).double().requires_grad_()
    kernel = np.outer([1, 3, 3, 1], [1, 3, 3, 1]) / 64
    expected = signal.convolve2d(np.pad(x[0, 1].detach(), padding), kernel, "valid")
    np.testing.assert_allclose(blur_feature_maps(x, padding)[0, 1].detach(), expected, atol=1e-12)
    assert torch.autograd.gradcheck(lambda x: blur_feature_maps(x, padding), x)
    assert torch.autograd.gradgradcheck(lambda x: blur_feature_maps(x, padding).square(), x)


def test_augmentation_probability_follows_the_real_logits():
    images = sample_standard_normal(create_rng("images"), 4, 1, 12, 12)
    uniforms = torch.special.ndtr(sample_standard_normal(create_rng("uniforms"), 4, 13))
    unaugmented = apply_adaptive_augmentation(images, uniforms, torch.tensor(0.0))
    torch.testing.assert_close(unaugmented, images, atol=1e-4, rtol=0)
    assert (apply_adaptive_augmentation(images, uniforms, torch.tensor(1.0)) - images).abs().mean() > 0.3
    discriminator = StyleGAN2Discriminator(12, [2] * 3, patches=False)
    for logits, expected in (([1.0, 2.0], 0.1), ([1.0, 2.0], 0.2), ([1.0, -2.0], 0.1)):
        discriminator.update_augmentation_probability(torch.tensor(logits), target=0.6, step_size=0.1)
        assert discriminator.probability.item() == pytest.approx(expected)


def test_kernel_cache_is_invalidated_by_a_weight_update_and_by_a_copy():
    torch.manual_seed(0)
    network = StyleGAN2(24, 500, [8, 8, 8, 128], mapping_depth=1)
    z = sample_standard_normal(create_rng("z"), 1, 3, 256)
    with torch.inference_mode():
        before_update = generate_images(network, z)
    with torch.no_grad():
        network.layers[-1].weight.neg_()
        expected = generate_images(network, z)
    assert (expected - before_update).abs().max() > 0.1
    for generator in (network, copy.deepcopy(network)):
        with torch.inference_mode():
            actual = generate_images(generator, z)
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=0)


def test_pixels_do_not_depend_on_the_thread_count(tmp_path):
    model_directory = save_untrained_stylegan2(tmp_path, size=96, dpi=250, channels=[128] * 6)
    original_thread_count = torch.get_num_threads()
    images_by_run = []
    for thread_count in (1, 3):
        torch.set_num_threads(thread_count)
        try:
            samples = Synthesizer(generators=str(model_directory), impressions=2).fingers(range(4))
            images_by_run.append({sample.key: sample.image.tobytes() for sample in samples})
        finally:
            torch.set_num_threads(original_thread_count)
    assert list(images_by_run[0].items()) == list(images_by_run[1].items())
    assert len(set(images_by_run[0].values())) == 8
