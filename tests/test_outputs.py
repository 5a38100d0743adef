"""A command never replaces a file that it did not write, and incomplete output is never ingested."""

import shutil

import pytest

from fpfactory import Dataset
from fpfactory.cli.commands import COMMANDS
from fpfactory.storage import open_store
from fpfactory.storage.local import LocalStore
from fpfactory.storage.outputs import OutputConflictError, OutputFiles
from fpfactory.training.checkpoints import list_checkpoint_steps
from tests.helpers import (
    generate_tiny_dataset,
    get_cli_error,
    read_matching_files,
    run_cli,
    save_finger_images,
    write_recipe,
)
from tests.models.test_stylegan2 import build_small_fpgan_release, save_fpgan_release

USER_DATA = b"user data"
# By command: its arguments, and a file that it writes.
CASES = {
    "generate": ("--generator procedural --size 64 --identities 1 --no-ray", "README.md"),
    "ingest": ("{scans} --dpi 500 --size 64 --no-check-labels --no-ray", "README.md"),
    "train-generator": ("--data {dataset} --steps 1 --batch 4 --no-ray", "model.json"),
    "train-recognizer": ("--data {dataset} --steps 1 --batch 4 --no-ray", "model.json"),
    "train-enhancer": ("--steps 1 --batch 2 --no-ray", "model.json"),
    "enhance": ("{scans} --dpi 500 --no-ray", "person-000/scan0.png"),
    "evaluate": ("nbis {dataset}", "scores.png"),
    "pairs": ("{dataset}", "pairs.csv"),
    "audit": ("{dataset} --no-ray", "report.html"),
    "run": ("{recipe} --no-ray", "report.html"),
    "unpack": ("{dataset}", "labels.csv"),
    "export": ("recognizer", "model.onnx"),
    "import-fpgan": ("{release}", "model.json"),
}


@pytest.fixture(scope="module")
def inputs(tmp_path_factory, tiny, prints):
    directory = tmp_path_factory.mktemp("inputs")
    return {
        "dataset": tiny,
        "scans": save_finger_images(directory / "scans", prints[:2]),
        "release": save_fpgan_release(directory / "release", *build_small_fpgan_release([0])),
        "recipe": write_recipe(directory / "run.yaml", stages={"files": {"job": "unpack", "dataset": str(tiny)}}),
    }


@pytest.fixture(params=["disk", "s3"])
def store(request, tmp_path):
    return open_store(tmp_path if request.param == "disk" else request.getfixturevalue("bucket")).get_substore("out")


def build_arguments(command, inputs, store):
    template, name = CASES[command]
    out = f"{store}/{name}" if command in ("pairs", "export") else store.uri
    return [command, *(word.format(**inputs) for word in template.split()), "--out", out]


def test_every_command_with_an_output_has_a_case():
    writers = {name for name, command in COMMANDS.items() if "out" in command.load_recipe_class().model_fields}
    assert writers - {"plan"} == set(CASES)


@pytest.mark.parametrize(
    "command", [pytest.param(name, marks=[pytest.mark.slow] * (name == "export")) for name in CASES]
)
def test_a_users_file_is_never_replaced(command, inputs, store):
    name = CASES[command][1]
    store.write(name, USER_DATA)
    assert "--out" in get_cli_error(*build_arguments(command, inputs, store))
    assert {key: store.read(key) for key in store.list_file_sizes()} == {name: USER_DATA}


@pytest.mark.parametrize("command", ["evaluate", "pairs", "run", "unpack", "import-fpgan"])
def test_a_rerun_works_until_the_user_edits_the_output(command, inputs, store):
    arguments = build_arguments(command, inputs, store)
    name = CASES[command][1]
    run_cli(*arguments)
    run_cli(*arguments)
    edited = store.read(name) + b" "
    store.write(name, edited)
    assert f"{store}/{name} " in get_cli_error(*arguments)
    assert store.read(name) == edited
    store.delete_file(name)
    run_cli(*arguments)
    assert name in store.list_file_sizes()


def test_previous_outputs_are_replaced_beside_a_users_files(store):
    store.write("notes.txt", USER_DATA)
    for content in (b"first", b"second", b"third"):
        OutputFiles(store).write({"a": content})
        assert store.read("a") == content
    with pytest.raises(OutputConflictError):
        OutputFiles(store).write({"a": b"fourth", "notes.txt": b"fourth"})
    assert (store.read("a"), store.read("notes.txt")) == (b"third", USER_DATA)


def test_an_edited_dataset_card_survives_a_rerun_and_growth(tmp_path):
    card = generate_tiny_dataset(tmp_path, 1, 1) / "README.md"
    edited = card.read_bytes() + USER_DATA
    card.write_bytes(edited)
    generate_tiny_dataset(tmp_path, 1, 1)
    assert read_matching_files(tmp_path, "README*") == {"README.md": edited}
    generate_tiny_dataset(tmp_path, 2, 1)
    assert list(read_matching_files(tmp_path, "README.*.md").values()) == [edited]
    assert "2 fingers" in card.read_text()


def test_a_users_files_are_not_checkpoints(tmp_path):
    for key in ("000000002/checkpoint.json", "best/checkpoint.json", "000000001/my-checkpoint.json", "notes.txt"):
        open_store(tmp_path).write(f"checkpoints/{key}", b"{}")
    assert list_checkpoint_steps(open_store(tmp_path)) == [2]


def test_unpack_keeps_an_edited_image(tiny, tmp_path):
    run_cli("unpack", tiny, "--out", tmp_path)
    image = tmp_path / "finger-00000001/impression-00.png"
    image.write_bytes(USER_DATA)
    assert "impression-00.png exists" in get_cli_error("unpack", tiny, "--out", tmp_path)
    assert image.read_bytes() == USER_DATA


@pytest.mark.parametrize("is_growing", [False, True])
def test_an_interrupted_unpack_is_not_ingested_until_it_is_completed(tmp_path, monkeypatch, is_growing):
    dataset = tmp_path / "dataset"
    images = tmp_path / "parent/images"
    if is_growing:
        run_cli("unpack", generate_tiny_dataset(dataset, 2, 2), "--out", images)
    generate_tiny_dataset(dataset, 4, 2)
    write = LocalStore.write

    def write_until_last_finger(self, key, content):
        if key.startswith("finger-00000003"):
            raise InterruptedError
        write(self, key, content)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "write", write_until_last_finger)
        get_cli_error("unpack", dataset, "--out", images)
    table = tmp_path / "listing.csv"
    table.write_text("path,subject,finger\nparent/images/finger-00000000/impression-00.png,a,1")
    sources = [[images], [images.parent], [images / "finger-00000000"], [images, "--names", "{subject}/{}"], [table]]
    options = ["--size", 64, "--dpi", 500, "--no-check-labels", "--no-ray", "--out", tmp_path / "ingested"]
    for source in sources:
        assert f"{images} is incomplete" in get_cli_error("ingest", *source, *options)

    run_cli("unpack", dataset, "--out", images)
    run_cli("ingest", images, *options)
    assert len(Dataset(tmp_path / "ingested")) == 8


def test_an_unpack_without_its_labels_is_incomplete(tiny, tmp_path):
    run_cli("unpack", tiny, "--out", tmp_path / "images")
    copy = shutil.copytree(tmp_path / "images", tmp_path / "copy", ignore=shutil.ignore_patterns(".*", "labels.csv"))
    assert "it has no labels.csv" in get_cli_error("ingest", copy, "--out", tmp_path / "ingested")
