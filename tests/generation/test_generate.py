import json
import shutil
from collections import Counter

import numpy as np
import pytest
import safetensors.torch
import torch
from hypothesis import given
from hypothesis import strategies as st

from fpfactory import Dataset, Synthesizer
from fpfactory.models.common.share_assignment import assign_interleaved
from fpfactory.registry import catalog
from tests.helpers import (
    TINY_GENERATOR_FLAGS,
    generate_tiny_dataset,
    get_cli_error,
    patch_renderer_rounding,
    read_matching_files,
    read_shard_members,
    run_cli,
    save_modified_model,
)


@given(st.lists(st.integers(1, 50), min_size=1, max_size=5))
def test_every_prefix_keeps_the_generator_shares(weights):
    shares = [weight / sum(weights) for weight in weights]
    counts = Counter()
    for number in range(120):
        counts[assign_interleaved(shares, number)] += 1
        assert all(
            abs(counts[index] - share * (number + 1)) <= len(shares) / 2 + 1e-9 for index, share in enumerate(shares)
        )


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    dataset = tmp_path_factory.mktemp("mixed")
    generator_flags = ["--generator", "ridge-w1", "--generator", "ridge-w20", "--generator", "procedural"]
    run_cli("generate", "--no-ray", "--out", dataset, "--identities", 3, "--impressions", 2, *generator_flags)
    return dataset


@pytest.mark.parametrize("hardship", [0, 3])
def test_a_dataset_keeps_its_hardship_when_it_grows_or_is_repaired(tmp_path, tiny, hardship):
    reference = generate_tiny_dataset(tmp_path / "reference", 7, 3, "--hardship", hardship)
    assert read_shard_members(reference) != read_shard_members(tiny)
    grown = generate_tiny_dataset(generate_tiny_dataset(tmp_path / "grown", 2, 3, "--hardship", hardship), 7, 3)
    (grown / "shards/000000.tar").unlink()
    run_cli("verify", grown, "--repair", "--no-ray")
    assert read_shard_members(grown) == read_shard_members(reference)
    assert "hardship differs" in get_cli_error(
        "generate", *TINY_GENERATOR_FLAGS, "--out", reference, "--impressions", 3, "--hardship", 2
    )


def test_procedural_and_ridge_share_their_fingers(mixed, tiny):
    assert Dataset(mixed).finger(1)[0].labels["finger_id"] == Dataset(tiny).finger(1)[0].labels["finger_id"]
    generators = [Dataset(mixed).finger(identity)[0].labels["generator"] for identity in range(3)]
    assert sorted(generators) == ["procedural", "ridge-w1", "ridge-w20"]


def test_shard_size_and_growth_change_no_sample(tiny, tmp_path):
    dataset = generate_tiny_dataset(tmp_path / "grown", 3, 3, "--shard-identities", 2)
    modification_times = {path: path.stat().st_mtime_ns for path in dataset.glob("shards/*")}
    generate_tiny_dataset(dataset, 7, 3, "--shard-identities", 3)
    assert read_shard_members(dataset) == read_shard_members(tiny)
    assert [shard.identities for shard in Dataset(dataset).manifest.shardlist] == [2, 1, 3, 1]
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}
    assert "never shrinks" in get_cli_error(
        "generate", *TINY_GENERATOR_FLAGS, "--out", dataset, "--identities", 3, "--impressions", 3
    )


def test_a_rerun_generates_only_what_is_missing(tiny, tiny_copy):
    (tiny_copy / "manifest.json").unlink()
    shutil.rmtree(tiny_copy / "revisions")
    (tiny_copy / "index/000001.parquet").unlink()
    (tiny_copy / "shards/000002.tar").write_bytes(b"truncated")
    modification_times = {path: path.stat().st_mtime_ns for path in tiny_copy.glob("shards/00000[01].tar")}
    generate_tiny_dataset(tiny_copy, 7, 3, "--shard-identities", 3)
    assert read_matching_files(tiny_copy, "**/*") == read_matching_files(tiny, "**/*")
    assert modification_times == {path: path.stat().st_mtime_ns for path in modification_times}


def test_a_receipt_describes_the_tar_that_another_writer_stored(tiny_copy, monkeypatch):
    stored = read_matching_files(tiny_copy)
    (tiny_copy / "index/000000.parquet").unlink()
    patch_renderer_rounding(monkeypatch)
    generate_tiny_dataset(tiny_copy, 7, 3)
    assert read_matching_files(tiny_copy) == stored
    assert len(list(Dataset(tiny_copy))) == 21


@pytest.mark.parametrize(("flags", "cause"), [(["--seed", 1], "seed differs"), (["--impressions", 4], "impressions")])
def test_another_recipe_at_a_used_uri_is_refused(tiny, tiny_copy, flags, cause):
    assert cause in get_cli_error(
        "generate", *TINY_GENERATOR_FLAGS, "--out", tiny_copy, "--identities", 7, "--impressions", 3, *flags
    )
    assert read_matching_files(tiny_copy, "**/*") == read_matching_files(tiny, "**/*")


def test_a_directory_of_other_files_is_not_modified(tmp_path):
    (tmp_path / "README.md").write_text("mine")
    assert "already holds other files" in get_cli_error("generate", "--out", tmp_path)
    assert read_matching_files(tmp_path, "**/*") == {"README.md": b"mine"}


def test_growth_survives_an_upgrade_of_the_bundled_models(tmp_path, monkeypatch):
    flags = ["generate", "--no-ray", "--generator", "ridge-w1", "--impressions", 1, "--identities"]
    run_cli(*flags, 1, "--out", tmp_path / "grown")
    run_cli(*flags, 2, "--out", tmp_path / "reference")
    save_modified_model("ridge-w1", tmp_path / "bundled/ridge-w1", lambda weight: weight * 1.1)
    monkeypatch.setattr(catalog, "BUNDLED_MODELS_DIRECTORY", tmp_path / "bundled")
    run_cli(*flags, 2, "--out", tmp_path / "grown")
    assert read_shard_members(tmp_path / "grown") == read_shard_members(tmp_path / "reference")


def test_a_users_model_is_named_and_never_copied(tmp_path):
    model = shutil.copytree(catalog.BUNDLED_MODELS_DIRECTORY / "ridge-w1", tmp_path / "mine")
    flags = ["generate", "--no-ray", "--generator", model, "--impressions", 1, "--identities", 1]
    run_cli(*flags, "--out", tmp_path / "out")
    manifest = json.loads((tmp_path / "out/manifest.json").read_text())
    assert manifest["model_sources"] == {"mine": str(model)}
    assert manifest["lineage"]["real"] == json.loads((model / "model.json").read_text())["lineage"]["real"]
    assert not (tmp_path / "out/models").exists()
    (model / "model.safetensors").write_bytes(safetensors.torch.save({"x": torch.ones(1)}))
    assert "does not match the hash" in get_cli_error(*flags, "--out", tmp_path / "other")


def test_a_broken_model_leaves_no_manifest(tmp_path):
    model = save_modified_model("ridge-w1", tmp_path / "broken", lambda weight: weight * torch.nan)
    assert "NaN" in get_cli_error("generate", "--no-ray", "--generator", model, "--out", tmp_path / "out")
    assert not (tmp_path / "out/manifest.json").exists()


def render_in_both_precisions(**settings):
    """Return the absolute differences [impression, H, W] between a finger in float32 and in bfloat16."""
    full, half = (
        np.array(
            [sample.image for sample in Synthesizer(precision=precision, impressions=2, **settings).finger(0)], int
        )
        for precision in ("float32", "bfloat16")
    )
    return np.abs(full - half)


@pytest.mark.parametrize(
    "settings", [{"generators": "stylegan2-w20"}, {"generators": "ridge-w1", "size": 160, "enhance": "finger-unet"}]
)
def test_networks_in_half_precision_are_close_to_full(settings):
    for differences in render_in_both_precisions(**settings):
        assert 0 < differences.mean() < 2


@pytest.mark.parametrize("generator", ["procedural", "ridge-w1"])
def test_master_based_generators_always_render_in_full_precision(generator):
    assert not render_in_both_precisions(generators=generator, size=160).any()
