"""Fitting `cgan` and `ridge` to simulated sensors, whose windows and marks are known."""

import csv

import numpy as np
import pytest
import torch
from PIL import Image
from scipy import ndimage, stats

from fpfactory import Dataset, Synthesizer
from fpfactory.models.capture.contact_outline import ContactOutline
from fpfactory.models.common.random_streams import LatentSampler, create_rng, sample_standard_normal
from fpfactory.models.sensors.fitted_sensor import PRINT_PARAMETER_COUNT, FittedSensor
from fpfactory.models.sensors.measurement import measure_sensor
from fpfactory.models.sensors.platen import remove_ridges
from fpfactory.registry.catalog import open_model
from fpfactory.training.cgan.learner import CganLearner
from fpfactory.training.generator.learner import GeneratorInputs
from fpfactory.training.generator.measured_prints import estimate_finger_variance_fraction
from fpfactory.training.generator.recipe import GeneratorRecipe
from fpfactory.training.generator.sensor_prints import split_prints_by_sensor
from fpfactory.training.ridge.learner import RidgeLearner
from tests.helpers import get_cli_error, read_shard_members, run_cli
from tests.ranks import run_on_ranks

LEARNER_CLASSES = {"cgan": CganLearner, "ridge": RidgeLearner}
Y, X = np.mgrid[:160, :200]
WINDOW = abs(X - 100) < 60 + Y / 8  # a trapezoid
SCRATCH = (abs(X - Y / 8 - 6) < 1.2) & (Y > 30) & (Y < 70)


def draw_rings(rng, shape=X.shape):
    y, x = np.indices(shape) - rng.uniform(-60, 220, (2, 1, 1))
    return np.cos(np.hypot(x, y) * 2 * np.pi / 9)


def draw_optical_print(rng):
    """Draw strong ridges on white, in a dark surround that has a light scratch."""
    inside = np.where(np.hypot(X - 100, Y - 80) < rng.uniform(85, 110), 140 + 100 * draw_rings(rng), 250)
    return np.where(WINDOW, inside, 40 + 120 * SCRATCH) + rng.normal(0, 1.5, X.shape)


def draw_faint_print(rng):
    return 170 + 25 * draw_rings(rng, (96, 128)) + rng.normal(0, 3, (96, 128))


@pytest.fixture(scope="module")
def scan_dataset(tmp_path_factory):
    directory = tmp_path_factory.mktemp("sensors")
    rng = create_rng("scans")
    rows = [("path", "subject", "finger", "sensor")]
    for name, draw_print, count in (("Big Optical", draw_optical_print, 32), ("faint", draw_faint_print, 16)):
        for index in range(count):
            Image.fromarray(draw_print(rng).clip(0, 255).astype(np.uint8)).save(directory / f"{name}{index}.png")
            rows.append((f"{name}{index}.png", f"{name}{index // 2}", 1, name))
    with (directory / "labels.csv").open("w") as file:
        csv.writer(file).writerows(rows)
    flags = ["--dpi", 500, "--size", "native", "--no-check-labels", "--no-ray"]
    run_cli("ingest", directory / "labels.csv", *flags, "--out", directory / "data")
    return directory / "data"


def train_generator(data, out, steps, *flags):
    run_cli("train-generator", "--data", data, "--out", out, "--steps", steps, "--batch", 4, "--no-ray", *flags)
    return out


@pytest.fixture(scope="module", params=LEARNER_CLASSES)
def arch(request):
    return request.param


@pytest.fixture(scope="module")
def fitted_model(scan_dataset, arch):
    return str(train_generator(scan_dataset, scan_dataset.with_name(arch), 10, "--arch", arch))


def test_each_sensor_has_its_own_frame_window_marks_and_intensities(fitted_model):
    for sample in Synthesizer(generators=fitted_model, sensor="big_optical", impressions=2, truth=True).finger(0):
        image = sample.image.astype(float)
        mask = sample.members["mask.png"] > 0
        assert (image.shape, sample.labels["sensor"]) == (X.shape, "Big Optical")
        outside = ~ndimage.binary_dilation(WINDOW, iterations=14)
        assert abs(image[outside & ~SCRATCH].mean() - 40) < 15
        assert image[SCRATCH].mean() > 120
        assert not mask[outside].any()
        assert mask[WINDOW].mean() > 0.6
        assert np.corrcoef(image[mask], sample.members["clean.png"][mask])[0, 1] > 0.7
        assert image[mask].std() > 45
    (sample,) = Synthesizer(generators=fitted_model, sensor="faint", impressions=1).finger(0)
    assert sample.image.shape == (96, 128)
    assert (sample.image.mean(), sample.image.std()) == pytest.approx((170, 18), abs=12)


def test_sensor_shares_follow_the_data_or_the_request(fitted_model, tmp_path):
    def list_sensor_labels(**settings):
        return [
            sample.labels["sensor"] for sample in Synthesizer(generators=fitted_model, size=32, **settings).finger(1)
        ]

    assert 10 <= list_sensor_labels(impressions=60).count("faint") <= 30
    assert list_sensor_labels(impressions=8, sensor=["faint=3", "Big Optical"]).count("faint") == 6
    assert "faint" in get_cli_error("generate", "--generator", fitted_model, "--sensor", "feint", "--out", tmp_path)
    assert "knows no sensor" in get_cli_error("generate", "--sensor", "faint", "--out", tmp_path)


def test_a_fitted_generator_gets_hardship_only_on_request(fitted_model, tmp_path):
    def render_finger(identity, generators, **settings):
        finger = Synthesizer(generators=generators, size=64, impressions=6, **settings).finger(identity)
        return np.array([sample.image for sample in finger])

    mixed = [fitted_model, "procedural"]
    assert np.array_equal(render_finger(0, mixed), render_finger(0, fitted_model, hardship=0))
    assert not np.array_equal(render_finger(0, mixed), render_finger(0, mixed, hardship=1))
    assert np.array_equal(render_finger(1, mixed), render_finger(1, "procedural", hardship=1))
    for index, flags in enumerate((["--generator", "procedural"], ["--sensor", "faint"])):
        out = tmp_path / str(index)
        sizes = ["--size", 64, "--identities", 2, "--impressions", 3]
        run_cli("generate", "--generator", fitted_model, *flags, *sizes, "--no-ray", "--out", out)
        expected_members = read_shard_members(out)
        (out / "shards/000000.tar").unlink()
        run_cli("verify", out, "--repair", "--no-ray")
        assert read_shard_members(out) == expected_members


@pytest.mark.parametrize("settings", [{"dpi": 1000, "skin": "wet"}, {"dpi": 250, "kind": ["rolled", "latent"]}])
def test_controls_work_on_a_fitted_sensor(fitted_model, settings):
    for sample in Synthesizer(
        generators=fitted_model, sensor="big-optical", impressions=2, truth=True, **settings
    ).finger(2):
        mask = sample.members["mask.png"] > 0
        assert np.corrcoef(sample.image[mask], sample.members["clean.png"][mask])[0, 1] > 0.3
        if sample.labels["kind"] == "plain":
            assert sample.image[:8, :8].mean() < 70  # the surround, at any scale of the platen


def test_it_resumes_exactly_and_reports_the_distance_to_holdout_prints(scan_dataset, arch, fitted_model, tmp_path):
    model = open_model(fitted_model, "generator")
    train_generator(scan_dataset, tmp_path, 2, "--arch", arch)
    assert open_model(train_generator(scan_dataset, tmp_path, 10), "generator").hash == model.hash  # with no --arch
    if arch == "ridge":
        assert model.card.training["init"] == open_model("ridge-w1", "generator").hash
        assert model.card.metrics["look_distance/faint"] < model.card.metrics["start_look_distance/faint"] / 3
        assert open_model("ridge-w1", "generator").card.lineage.real[0] in model.card.lineage.stored
    assert [len(prints.hashes) for prints in model.card.lineage.real] == [48]  # all that an audit must search for
    optical, _ = split_prints_by_sensor([Dataset(scan_dataset)], 0.1, 0)
    assert (len(optical.holdout_prints), len({*optical.training_prints, *optical.holdout_prints})) == (3, 32)


def compute_gradients(data, arch, **settings):
    recipe = GeneratorRecipe(out="", data="", arch=arch, **{"batch": 4} | settings)
    datasets = [Dataset(data)]
    network_settings = LEARNER_CLASSES[arch].resolve_network_settings(recipe, datasets)
    learner = LEARNER_CLASSES[arch](GeneratorInputs(recipe, network_settings, datasets), "cpu")
    learner.accumulate_gradients(0, create_rng(1))
    return {name: weight.grad for name, weight in learner.generator.named_parameters()}


@pytest.mark.slow
def test_two_workers_take_one_workers_step(scan_dataset, arch):
    single_worker = compute_gradients(scan_dataset, arch)
    rank_0, _ = run_on_ranks(2, compute_gradients, scan_dataset, arch)
    for name, expected in single_worker.items():
        assert (rank_0[name] - expected).norm() <= 1e-2 * expected.norm() + 1e-7


def test_w_app_reduces_the_effect_of_z_id_on_the_appearance(tiny, arch):
    unweighted, weighted = (
        compute_gradients(tiny, arch, w_app=weight, batch=16)["sensors.0.finger_angle"] for weight in (0, 20)
    )
    assert abs(unweighted) < 1e-6 < 1e-3 < weighted


def test_measured_outlines_match_the_drawn_ellipses():
    y, x = np.mgrid[:320, :320] - 160.0
    rng = create_rng("outlines")
    expected = [(-30, 10, 0.3, 70, 115), (25, -20, -0.2, 90, 125), (0, 30, 0.1, 60, 100)] * 3
    prints = []
    for centre_x, centre_y, rotation, half_width, half_height in expected:
        local = (x - centre_x + 1j * (y - centre_y)) * np.exp(-1j * rotation)
        is_inside = np.hypot(local.real / half_width, local.imag / half_height) < 1
        prints.append(np.where(is_inside, 128 + 90 * draw_rings(rng, x.shape), 240))
    measurements = measure_sensor(torch.from_numpy(np.array(prints, np.uint8)))
    outline = ContactOutline.from_parameters(measurements.print_parameters)
    measured = torch.cat([*outline[:3], outline.log_half_width.exp(), outline.log_half_height.exp()], dim=1)[..., 0]
    assert (abs(measured.numpy() - expected) < [6, 6, 0.12, 8, 8]).all()
    assert measurements.ridge_periods.tolist() == pytest.approx([9] * 9, abs=0.3)


@pytest.mark.parametrize("period", [7, 9.5, 13])
@pytest.mark.parametrize("depth", [0.03, 0.5])
def test_a_platen_keeps_no_ridges(period, depth):
    ridges = np.cos(np.hypot(X - 90, Y - 200) * 2 * np.pi / period) * (np.hypot(X - 110, Y - 80) < 60)
    platen = remove_ridges(torch.from_numpy(0.3 + depth * ridges).float()).numpy()
    ridges *= np.hypot(X - 110, Y - 80) < 50  # its outline is an edge, which may stay
    assert abs(((platen - 0.3) * ridges).sum() / (ridges**2).sum()) < 0.03 * depth


def test_a_platen_keeps_a_line_across_its_corner():
    line = abs(X + Y - 14) < 3
    platen = remove_ridges(torch.from_numpy(0.3 - 0.4 * line).float()).numpy()
    assert platen[line].mean() == pytest.approx(-0.1, abs=0.02)


def test_sampled_parameters_keep_the_quantiles_and_correlations_of_measured_ones():
    z = sample_standard_normal(create_rng("numbers"), 400, PRINT_PARAMETER_COUNT)
    z[:, 1] = (0.8 * z[:, 0] + 0.6 * z[:, 1]).exp()
    sensor = FittedSensor(8, 8)
    sensor.fit_parameter_distribution(z)
    samples = sensor.sample_print_parameters(
        LatentSampler(sample_standard_normal(create_rng("draws"), 4000, PRINT_PARAMETER_COUNT))
    )
    assert stats.ks_2samp(samples[:, 1], z[:, 1]).statistic < 0.05
    assert stats.spearmanr(*samples.T[:2]).statistic == pytest.approx(stats.spearmanr(*z.T[:2]).statistic, abs=0.04)


def test_the_finger_variance_fraction_is_recovered():
    finger_effect, print_effect = sample_standard_normal(create_rng("shares"), 2, 300, 4, 5)
    parameters = (0.8**0.5 * finger_effect[:, :1] + 0.2**0.5 * print_effect).flatten(0, 1)
    assert estimate_finger_variance_fraction(parameters, [(0, index // 4) for index in range(1200)]) == pytest.approx(
        0.8, abs=0.03
    )
