import re
import subprocess
import sys

import jsonschema
import pytest
import yaml

from fpfactory import __version__
from fpfactory.cli.arguments import parse_arguments
from fpfactory.cli.commands import COMMANDS
from fpfactory.cli.schemas import SCHEMA_MODELS, build_json_schema, render_generated_files
from fpfactory.generation.recipe import GenerateRecipe
from tests.helpers import REPOSITORY_ROOT, get_cli_error, run_cli, write_recipe


def test_flags_override_the_file_which_overrides_defaults(tmp_path):
    path = write_recipe(tmp_path / "r.yaml", out="a", seed=3, identities=5, generators=["x=2", {"model": "y=z/m"}])
    recipe = GenerateRecipe.from_file_and_flags(path, {"identities": 9})
    assert (recipe.seed, recipe.identities, recipe.impressions) == (3, 9, 11)
    assert [(share.model, share.share) for share in recipe.generators] == [("x", 2), ("y=z/m", 1)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("identites: 5", "unknown recipe key 'identites': did you mean 'identities'?"),
        ("generators: [{model: procedural, shar: 2}]", "did you mean 'share'?"),
        ("identities: 0", "identities is 0"),
        ("identities: 100000000000", "less than or equal to"),
        ("size: 100000", "size is 100000"),
        ("generators: [procedural=0]", "greater than 0"),
        ("generators: [procedural, procedural]", "named twice"),
        ("generators: [nowhere]", "no model at nowhere"),
        ("generators: [recognizer]", "is a recognizer"),
        ("seed: 1\nseed: 2", "'seed' is given twice"),
        ("a: &a [1, 1]\nb: [*a, *a]", "no aliases"),
        ("a: " + "[" * 5000, "at most 10 levels"),
        ("#" * 70_000, "too large"),
        ("- 1", "not a recipe"),
        ("a: b: c", "not valid YAML"),
        ("zzz: 2", "choose from"),
        ("identities: 10.000", "without separators, such as 10000"),
        ("identities: 1,000", "without separators"),
        ("identities: 1:30", "valid integer"),
        ("identities: 0x10", "valid integer"),
        ("identities: 1.5", "valid integer"),
        ("identities: 1e999999999", "valid integer"),
        ("identities: true", "give a number"),
        ("hardship: 0,5", "valid number"),
        ("seed: 2027-13-45", "valid integer"),
        ("seed: !!timestamp 2027-13-45", "!tags"),
        ("pattern: whirl", "did you mean 'whorl'?"),
        ("kind: [plain, Plain]", "given twice"),
        ("rendering_version: 1", "use release 0.2.1"),
        ("rendering_version: 2", "use release 0.3.0 (commit be49620)"),
        ("dpi: 200", "from 250 to 1,000 dpi"),
        ("workers: 5000", "5000 workers were asked for"),
        ("gpus: 5000", "5000 GPUs were asked for"),
    ],
    ids=lambda value: value[:20],
)
def test_an_invalid_recipe_gets_one_error_line_and_writes_nothing(tmp_path, text, message):
    (tmp_path / "r.yaml").write_text(text)
    assert message in get_cli_error("generate", tmp_path / "r.yaml", "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_missing_arguments_and_files():
    assert "out is required" in get_cli_error("generate")
    assert "nowhere.yaml: No such file" in get_cli_error("generate", "nowhere.yaml")


def test_the_committed_schemas_and_scripts_are_current():
    expected = render_generated_files()
    committed = {path: (REPOSITORY_ROOT / path).read_text() for path in expected}
    assert committed == expected, "run `make schemas`"


@pytest.mark.parametrize("name", COMMANDS)
def test_each_commands_help_has_an_example_that_is_valid(name, capsys, monkeypatch):
    monkeypatch.chdir(REPOSITORY_ROOT)
    command, recipe_path, flags, _ = parse_arguments([name, *COMMANDS[name].example.split()])
    command.load_recipe_class().from_file_and_flags(recipe_path, flags)
    with pytest.raises(SystemExit):
        run_cli(name, "--help")
    assert f"Example: fpfactory {name}" in capsys.readouterr().out


def test_the_version(capsys):
    with pytest.raises(SystemExit):
        run_cli("--version")
    assert capsys.readouterr().out == f"fpfactory {__version__}\n"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("identities: 010", 10),
        ("identities: 1e3", 1000),
        ("identities: 2.5E4", 25_000),
        ("identities: 10_000", 10_000),
        ("identities: 12.0", 12),
        ("hardship: 5e-1", 0.5),
        ("seed: 9007199254740993", 9007199254740993),
        ("size: 0320 X 480", (320, 480)),
        ("enhance: 0123", "0123"),
        ("enhance: 2027-13-45", "2027-13-45"),
        ("enhance: no", "no"),
        ("truth: yes", True),
        ("pattern: [Left Loop=3, WHORL]", {"left-loop": 0.75, "whorl": 0.25}),
        ("skin: {wet: 1, dry: 1, worn: 0}", {"dry": 0.5, "wet": 0.5}),
    ],
)
def test_scalars_are_parsed_by_field_type(tmp_path, line, expected):
    (tmp_path / "r.yaml").write_text(line)
    recipe = GenerateRecipe.from_file_and_flags(tmp_path / "r.yaml", {"out": "x"})
    assert getattr(recipe, line.partition(":")[0]) == expected


@pytest.mark.parametrize("out", ["s3:/bucket/a", "S3:bucket", "s3//bucket/a", " s3://bucket/a", "s3:\\\\b", "file://a"])
@pytest.mark.parametrize("command", [["generate"], ["export", "recognizer"], ["import-fpgan", "."]])
def test_a_mistyped_uri_is_refused_and_creates_no_directory(tmp_path, monkeypatch, command, out):
    monkeypatch.chdir(tmp_path)
    assert re.search("mistyped|not supported|not an absolute", get_cli_error(*command, "--out", f"{out}/x.onnx"))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", sorted(REPOSITORY_ROOT.glob("manifests/**/*.yaml")), ids=lambda path: path.name)
def test_committed_recipes_are_valid(path):
    job = path.read_text().split("fpfactory ")[1].split()[0]  # its first comment gives its command
    jsonschema.validate(yaml.safe_load(path.read_text()), build_json_schema(f"{job}-recipe"))
    flags = {"out": "x"} | ({"data": "y"} if "--data" in path.read_text().splitlines()[0] else {})
    assert SCHEMA_MODELS[f"{job}-recipe"].from_file_and_flags(path, flags).out == "x"


@pytest.mark.parametrize(
    ("module", "forbidden_modules"),
    [
        ("fpfactory", {"torch", "ray", "numpy", "pydantic"}),
        ("fpfactory.cli", {"torch", "ray", "numpy", "boto3"}),
        ("fpfactory.dataset.stream", {"fpfactory.models", "ray"}),
        ("fpfactory.generation.job", {"torch", "ray"}),
        ("fpfactory.training.generator_job", {"ray"}),
        (
            "fpfactory.models.sensors.ridge_generator, fpfactory.models.recognition.recognizer",
            {"fpfactory.storage", "ray", "boto3"},
        ),
        ("fpfactory.generation.synthesizer", {"timm", "pyarrow", "boto3", "ray"}),
    ],
)
def test_layers_import_only_what_they_may(module, forbidden_modules):
    loaded = subprocess.check_output([sys.executable, "-c", f"import sys, {module}; print(*sys.modules)"], text=True)
    assert not forbidden_modules & set(loaded.split())


def test_a_hint_is_given_only_for_a_similar_name(capsys, tmp_path):
    (tmp_path / "recipe.yaml").write_text("count: 5")
    assert "'count': choose from" in get_cli_error("generate", tmp_path / "recipe.yaml")
    for flag, expects_hint in (("--identites=3", True), ("--count", False)):
        with pytest.raises(SystemExit):
            run_cli("generate", flag)
        error = capsys.readouterr().err
        assert ("did you mean" in error, "--identities?" in error) == (expects_hint, expects_hint)
    assert "finger-unet" not in get_cli_error("generate", "--generator", "ridge-w2", "--out", tmp_path / "out")
