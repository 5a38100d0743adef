import fnmatch
import hashlib
import io
import json
import shutil

import jsonschema
import numpy as np
import pyarrow.parquet as pq
import pytest
import webdataset as wds
import wids
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from PIL import Image

from fpfactory.cli.schemas import build_json_schema
from fpfactory.core.errors import FactoryError
from fpfactory.dataset.card import build_shard_globs, render_unfinished_card
from fpfactory.dataset.dataset import Dataset
from fpfactory.formats import png
from tests.helpers import REPOSITORY_ROOT, generate_tiny_dataset, read_shard_members


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_pillow_decodes_encode_png_output(pixels):
    image = Image.open(io.BytesIO(png.encode_png(pixels, 500)))
    assert image.mode == "L"
    assert round(image.info["dpi"][0]) == 500
    assert np.array_equal(image, pixels)


@given(arrays(np.uint8, array_shapes(min_dims=2, max_dims=2, max_side=40)))
def test_decode_png_reads_encode_png_and_pillow_output(pixels):
    pillow_png = io.BytesIO()
    Image.fromarray(pixels).save(pillow_png, "PNG", dpi=(500, 500))
    for content in (png.encode_png(pixels, 500), pillow_png.getvalue()):
        assert np.array_equal(png.decode_png(content), pixels)


def test_stock_webdataset_reads_every_sample(tiny):
    urls = [str(path) for path in sorted(tiny.glob("shards/*.tar"))]
    samples = list(wds.WebDataset(urls, shardshuffle=False).decode("l8"))
    assert [sample["__key__"] for sample in samples] == [
        f"{identity:010d}_{impression:02d}" for identity in range(7) for impression in range(3)
    ]
    assert [sample["cls"] for sample in samples] == [identity for identity in range(7) for _ in range(3)]
    assert {sample["png"].shape for sample in samples} == {(64, 64)}
    assert len({sample["json"]["finger_id"] for sample in samples}) == 7


def test_the_manifest_is_a_wids_index(tiny, tmp_path):
    dataset = wids.ShardListDataset(str(tiny / "manifest.json"), cache_dir=str(tmp_path))
    assert len(dataset) == 21
    assert dataset[20][".cls"] == 6


def test_documented_readers_return_current_images_after_replacement(tmp_path, monkeypatch):
    example = (REPOSITORY_ROOT / "docs/formats.md").read_text().split("```python")[1].split("```")[0]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("WIDS_CACHE", str(tmp_path / "wids"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    for seed in (1, 2):
        shutil.rmtree("out", ignore_errors=True)
        expected = Dataset(generate_tiny_dataset(tmp_path / "out/demo", 1, 1, "--seed", seed)).finger(0)[0].image
        variables = {}
        exec(example, variables)
        assert np.array_equal(variables["sample"][".png"].convert("L"), expected)
        assert np.array_equal(variables["row"]["png"], expected)


def test_manifest_and_index_describe_the_stored_bytes(tiny):
    manifest = json.loads((tiny / "manifest.json").read_text())
    contents = read_shard_members(tiny)
    jsonschema.validate(manifest, build_json_schema("manifest"))
    jsonschema.validate(json.loads((tiny / "recipe.json").read_text()), build_json_schema("stored-recipe"))
    for number, shard in enumerate(manifest["shardlist"]):
        tar = (tiny / shard["url"]).read_bytes()
        assert (shard["filesize"], shard["sha256"]) == (len(tar), hashlib.sha256(tar).hexdigest())
        rows = pq.read_table(tiny / f"index/{number:06d}.parquet").to_pylist()
        assert len(rows) == shard["nsamples"]
        assert all(tar[row["offset"] :][: row["size"]] == contents[row["key"] + ".png"] for row in rows)
    assert Image.open(tiny / "preview.png").size == (3 * 64, 4 * 64)


def test_the_cards_example_runs(tiny, monkeypatch, capsys):
    monkeypatch.chdir(tiny)
    exec((tiny / "README.md").read_text().split("```python")[1].split("```")[0], {})
    assert capsys.readouterr().out.count("(64, 64)") == 21


def test_any_finger_can_be_fetched(tiny):
    dataset = Dataset(tiny)
    contents = read_shard_members(tiny)
    for identity in range(7):
        assert [sample.contents["png"] for sample in dataset.finger(identity)] == [
            contents[f"{identity:010d}_{impression:02d}.png"] for impression in range(3)
        ]
    with pytest.raises(FactoryError, match="identities 0 to 6"):
        dataset.finger(7)


def test_unfinished_damaged_and_newer_datasets_raise_distinct_errors(tiny_copy):
    manifest = tiny_copy / "manifest.json"
    text = manifest.read_text()
    for content, message in [
        (text.replace('"format_version": 2', '"format_version": 3'), "newer fpfactory"),
        (text[:100], "is damaged"),
        (text.replace("shards/000000.tar", "../../secret"), "is damaged"),
    ]:
        manifest.write_text(content)
        with pytest.raises(FactoryError, match=message):
            Dataset(tiny_copy)
    manifest.unlink()
    with pytest.raises(FactoryError, match="unfinished"):
        Dataset(tiny_copy)


def test_hugging_face_datasets_reads_the_shards_that_the_manifest_lists(tiny_copy, tmp_path):
    import datasets

    shutil.copy(tiny_copy / "shards/000001.tar", tiny_copy / "shards/000003.tar")  # left by interrupted growth
    rows = datasets.load_dataset(str(tiny_copy), split="train", cache_dir=str(tmp_path / "cache"))
    assert list(rows["cls"]) == [identity for identity in range(7) for _ in range(3)]
    assert np.array_equal(rows[4]["png"], png.decode_png(read_shard_members(tiny_copy)["0000000001_01.png"]))
    (tiny_copy / "README.md").write_bytes(render_unfinished_card())
    with pytest.raises(FileNotFoundError):
        datasets.load_dataset(str(tiny_copy), split="train", cache_dir=str(tmp_path / "other"))


@given(st.integers(1, 1200))
def test_the_cards_globs_match_exactly_the_listed_shards(count):
    keys = [f"shards/{number:06d}.tar" for number in range(1300)]
    assert [key for pattern in build_shard_globs(count) for key in fnmatch.filter(keys, pattern)] == keys[:count]


def test_the_card_and_the_croissant_file_state_the_licence_and_every_setting(tmp_path):
    dataset_directory = generate_tiny_dataset(tmp_path, 1, 1, "--seed", 31337, "--rotation", 20, "--skin", "dry")
    card = (dataset_directory / "README.md").read_text()
    croissant = json.loads((dataset_directory / "croissant.json").read_text())
    settings = {setting["name"]: setting["value"] for setting in croissant["additionalProperty"]}
    assert set(settings) == set(Dataset(dataset_directory).manifest.recipe)
    assert (settings["seed"], settings["rotation"], settings["skin"]) == (31337, 20, '{"dry": 1.0}')
    assert all(f"| `{name}` |" in card for name in settings)
    assert "| `seed` | `31337` |" in card
    assert "license: mit" in card
    assert "MIT" in croissant["license"]


def test_the_reference_validator_accepts_and_loads_the_croissant_metadata(tiny):
    import mlcroissant

    records = mlcroissant.Dataset(tiny / "croissant.json").records("samples")
    actual = sorted((record["samples/identity"], record["samples/impression"]) for record in records)
    assert actual == [(identity, impression) for identity in range(7) for impression in range(3)]
