"""The `plan`, `status` and `verify --repair` commands, and growth after lost files."""

import itertools
import json
import os
import random
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from PIL import Image

from fpfactory.core.errors import FactoryError
from fpfactory.dataset.build import mark_shards_damaged
from fpfactory.dataset.dataset import Dataset
from fpfactory.dataset.manifest import publish_manifest
from fpfactory.dataset.status import StatusRecipe, get_dataset_status
from fpfactory.generation import job
from fpfactory.generation.recipe import GenerateRecipe
from fpfactory.generation.renderer import Renderer
from fpfactory.models.sensors import master_generator
from fpfactory.storage import open_store
from tests.helpers import (
    TINY_GENERATOR_FLAGS,
    flip_bit,
    generate_tiny_dataset,
    get_cli_error,
    patch_renderer_rounding,
    read_matching_files,
    read_shard_members,
    run_cli,
)


def get_status(dataset):
    return get_dataset_status(StatusRecipe(dataset=dataset))


DAMAGE_FUNCTIONS = {
    "deleted": lambda path: path.unlink(),
    "truncated": lambda path: path.write_bytes(path.read_bytes()[: path.stat().st_size // 2]),
    "flipped": lambda path: flip_bit(path, min(700, path.stat().st_size // 2)),
}


@pytest.mark.parametrize("file", ["shards/000001.tar", "index/000001.parquet", "manifest.json", "recipe.json"])
@pytest.mark.parametrize("damage", DAMAGE_FUNCTIONS)
def test_verify_detects_damage_and_repairs_only_the_damaged_file(tiny, tiny_copy, file, damage):
    run_cli("verify", tiny_copy)
    DAMAGE_FUNCTIONS[damage](tiny_copy / file)
    assert "--repair" in get_cli_error("verify", tiny_copy)
    intact_file_mtimes = {path: path.stat().st_mtime_ns for path in tiny_copy.glob("*/00000[02].*")}
    run_cli("verify", tiny_copy, "--repair", "--no-ray")
    assert read_matching_files(tiny_copy, "**/*") == read_matching_files(tiny, "**/*")
    assert intact_file_mtimes == {path: path.stat().st_mtime_ns for path in intact_file_mtimes}


def test_a_corrupt_tar_without_an_index_is_rewritten(tmp_path):
    dataset_directory = generate_tiny_dataset(tmp_path / "set", 1, 1, "--size", 32)
    expected_files = read_matching_files(dataset_directory)
    for position in random.Random(0).sample(range(len(expected_files["shards/000000.tar"])), 25):
        for name in ("manifest.json", "revisions/000001.json", "index/000000.parquet"):
            (dataset_directory / name).unlink()
        flip_bit(dataset_directory / "shards/000000.tar", position)
        assert read_matching_files(generate_tiny_dataset(dataset_directory, 1, 1, "--size", 32)) == expected_files


def test_a_repair_that_changes_bytes_publishes_a_revision(tiny_copy, monkeypatch):
    (tiny_copy / "shards/000000.tar").unlink()
    patch_renderer_rounding(monkeypatch)
    run_cli("verify", tiny_copy, "--repair", "--no-ray")
    assert Dataset(tiny_copy).manifest.revision == 2
    assert list(read_matching_files(tiny_copy, "revisions/*")) == ["revisions/000001.json", "revisions/000002.json"]


def test_a_real_dataset_is_repaired_by_its_ingest(prints, tmp_path):
    (tmp_path / "scans").mkdir()
    for number, pixels in enumerate(prints[0]):
        Image.fromarray(pixels).save(tmp_path / f"scans/1_{number}.png")
    ingest_command = ["ingest", tmp_path / "scans", "--dpi", 500, "--no-ray", "--out", tmp_path / "set"]
    run_cli(*ingest_command)
    expected_files = read_matching_files(tmp_path / "set", "**/*")
    flip_bit(tmp_path / "set/shards/000000.tar")
    assert "run the same `ingest` again" in get_cli_error("verify", tmp_path / "set", "--repair")
    run_cli(*ingest_command)
    assert read_matching_files(tmp_path / "set", "**/*") == expected_files


def test_readers_see_the_old_dataset_until_growth_ends_and_it_never_shrinks(tiny_copy, monkeypatch):
    old_manifest = Dataset(tiny_copy).manifest
    observed_sample_counts = set()
    render_fingers = Renderer.render_fingers

    def record_and_render(*arguments):
        observed_sample_counts.add(len(list(Dataset(tiny_copy))))
        return render_fingers(*arguments)

    monkeypatch.setattr(Renderer, "render_fingers", record_and_render)
    generate_tiny_dataset(tiny_copy, 10, 3, "--shard-identities", 1)
    assert observed_sample_counts == {21}
    publish_manifest(open_store(tiny_copy), old_manifest)  # a concurrent job that finishes later
    assert len(list(Dataset(tiny_copy))) == 30


@pytest.mark.parametrize("seeds", [(0, 0), (0, 1)])
def test_concurrent_jobs_on_one_uri_agree_or_one_is_rejected(tiny, bucket, seeds):
    def try_generate(seed):
        settings = {"generators": "procedural", "size": 64, "identities": 7, "impressions": 3, "shard_identities": 3}
        try:
            return list(job.generate_dataset(GenerateRecipe(out=bucket, ray=False, seed=seed, **settings)))
        except FactoryError as error:
            return str(error)

    with ThreadPoolExecutor(2) as pool:
        first, second = sorted(pool.map(try_generate, seeds), key=lambda result: isinstance(result, str))
    assert len(first) == 21
    assert first == second == list(Dataset(tiny)) if seeds == (0, 0) else "another recipe" in second
    run_cli("verify", bucket)


def test_a_model_that_renders_blank_images_leaves_no_manifest(tmp_path, monkeypatch):
    monkeypatch.setattr(master_generator, "render_impression", lambda relief, *_: torch.ones_like(relief))
    assert "blank images" in get_cli_error("generate", "--generator", "procedural", "--no-ray", "--out", tmp_path)
    assert not (tmp_path / "manifest.json").exists()


def test_status_from_storage_alone(tiny_copy, capsys):
    assert get_status(tiny_copy).state == "finished"
    (tiny_copy / "shards/000002.tar").unlink()
    assert get_status(tiny_copy).state == "damaged"
    (tiny_copy / "manifest.json").unlink()
    shutil.rmtree(tiny_copy / "revisions")
    for path in tiny_copy.rglob("*"):
        path.touch()
    assert get_status(tiny_copy).state == "running"
    start_time = time.time() - 3600
    for path in tiny_copy.glob("*/*"):
        os.utime(path, (start_time, start_time + 30 * (path.name == "000001.parquet")))
    run_cli("status", tiny_copy, "--json")
    report = json.loads(capsys.readouterr().out)
    assert (report["state"], report["missing_shards"], report["identities_done"]) == ("stalled", [2], 6)
    assert [report["identities_per_second"], report["seconds_left"]] == pytest.approx([3 / 30, 10])
    assert "no dataset" in get_cli_error("status", tiny_copy / "nowhere")


def test_a_plan_for_ten_million_writes_nothing_and_matches_a_real_run(tiny, tmp_path, capsys):
    flags = [*TINY_GENERATOR_FLAGS, "--impressions", 3, "--shard-identities", 1000, "--workers", 500, "--json"]
    run_cli("plan", *flags, "--identities", 10_000_000, "--out", tmp_path / "out")
    plan = json.loads(capsys.readouterr().out)
    assert (plan["images"], plan["shards"], plan["requests"]) == (30_000_000, 10_000, 30_000)
    assert plan["bytes"] / plan["images"] == pytest.approx(
        sum(map(len, read_matching_files(tiny).values())) / 21, rel=0.15
    )
    assert plan["seconds"] == pytest.approx(plan["images"] / plan["images_per_second"] / 500, rel=0.051)
    assert not read_matching_files(tmp_path, "**/*")
    assert "raise --shard-identities" in get_cli_error(
        "plan", "--identities", 10**8, "--shard-identities", 1, "--out", tmp_path
    )


DELETABLE_PATHS = ["layout", "revisions", "index", "shards", "manifest.json", "README.md", "layout/0000000000.json"]


def remove_path(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)


@pytest.fixture(scope="module")
def expected_members(tmp_path_factory):
    return read_shard_members(generate_tiny_dataset(tmp_path_factory.mktemp("expected_members"), 11, 1, "--size", 32))


@pytest.mark.parametrize(
    "deleted_paths",
    [[name] for name in DELETABLE_PATHS] + list(itertools.combinations(DELETABLE_PATHS[:5], 2)),
    ids=str,
)
def test_growth_is_correct_after_interrupted_growth_and_deleted_files(tmp_path, expected_members, deleted_paths):
    generate_command = [
        "generate",
        *TINY_GENERATOR_FLAGS,
        "--size",
        32,
        "--impressions",
        1,
        "--no-ray",
        "--out",
        tmp_path,
        "--identities",
    ]
    run_cli(*generate_command, 4, "--shard-identities", 2)
    published_files = read_matching_files(tmp_path, "[mRc]*.*")
    run_cli(*generate_command, 7, "--shard-identities", 1)
    for name, content in published_files.items():
        (tmp_path / name).write_bytes(content)
    for name in ("revisions/000002.json", "index/000004.parquet", *deleted_paths):
        remove_path(tmp_path / name)
    run_cli(*generate_command, 11, "--shard-identities", 3)
    run_cli("verify", tmp_path)
    assert get_status(tmp_path).state == "finished"
    assert b"".join(sample.contents["png"] for sample in Dataset(tmp_path)) == b"".join(
        content for name, content in expected_members.items() if name.endswith(".png")
    )


def test_a_lost_revision_does_not_hide_the_manifest(tiny_copy):
    generate_tiny_dataset(tiny_copy, 9, 3)
    (tiny_copy / "revisions/000002.json").unlink()
    run_cli("verify", tiny_copy, "--repair")
    assert Dataset(tiny_copy).manifest.identities == 9
    assert "never shrinks" in get_cli_error(
        "generate", *TINY_GENERATOR_FLAGS, "--out", tiny_copy, "--identities", 7, "--impressions", 3
    )


def test_a_damaged_revision_is_restored_from_the_manifest(tiny, tiny_copy):
    (tiny_copy / "revisions/000001.json").write_text("{")
    assert "revisions/000001.json" in get_cli_error("verify", tiny_copy)
    run_cli("verify", tiny_copy, "--repair")
    assert read_matching_files(tiny_copy, "**/*") == read_matching_files(tiny, "**/*")


@pytest.mark.parametrize("file", ["model.safetensors", "model.json"])
@pytest.mark.parametrize("damage", ["deleted", "truncated"])
def test_a_copied_model_is_verified_and_restored(tmp_path, file, damage):
    run_cli(
        "generate", "--generator", "ridge-w1", "--size", 64, "--identities", 1, "--impressions", 1, "--out", tmp_path
    )
    expected_files = read_matching_files(tmp_path, "**/*")
    DAMAGE_FUNCTIONS[damage](tmp_path / "models/ridge-w1" / file)
    assert "models/ridge-w1" in get_cli_error("verify", tmp_path)
    assert get_status(tmp_path).state == "damaged"
    run_cli("verify", tmp_path, "--repair")
    assert read_matching_files(tmp_path, "**/*") == expected_files


def test_a_damage_marker_from_an_interrupted_repair_counts_as_damage(tiny_copy):
    mark_shards_damaged(open_store(tiny_copy), [1])
    assert (get_status(tiny_copy).state, get_status(tiny_copy).missing_shards) == ("damaged", [1])
    run_cli("verify", tiny_copy, "--repair")
    assert get_status(tiny_copy).state == "finished"
