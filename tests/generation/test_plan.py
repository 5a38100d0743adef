"""Resolving a recipe into a plan, and parsing a stored recipe back."""

import json
import pickle

import pytest

from fpfactory import Dataset
from fpfactory.generation import repair
from fpfactory.generation.plan import parse_stored_recipe, resolve_generation_plan
from fpfactory.generation.recipe import SynthesisConfig
from fpfactory.generation.rendering_versions import LAST_RELEASE_BY_VERSION
from fpfactory.models.common.rendering_config import RENDERING_VERSION
from fpfactory.storage.records import hash_json
from tests.helpers import REPOSITORY_ROOT, run_subprocess

RELEASE_DIRECTORY = REPOSITORY_ROOT / "tests/releases/0.3.0"


def resolve_plan(**settings):
    return resolve_generation_plan(SynthesisConfig.from_file_and_flags(None, settings))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"generators": ["procedural=3", str(RELEASE_DIRECTORY / "ridge")], "size": "96x64"},  # unequal hardships
        {"pattern": {"whorl": 2, "arch": 1}, "skin": "dry", "kind": "rolled", "rotation": 0, "lookalikes": 2},
        {"truth": True, "enhance": "finger-unet", "keep_raw": True, "precision": "bfloat16", "hardship": 0},
    ],
)
def test_a_plan_survives_pickling_and_its_stored_recipe(settings):
    plan = resolve_plan(**settings)
    stored_recipe = json.loads(json.dumps(plan.to_stored_recipe()))
    assert parse_stored_recipe(stored_recipe, plan.generators, plan.enhancer) == plan
    assert pickle.loads(pickle.dumps(plan)).to_stored_recipe() == stored_recipe


@pytest.mark.parametrize("name", ["procedural", "mix", "enhanced"])
def test_a_stored_recipe_keeps_its_hash(name, monkeypatch):
    dataset = Dataset(RELEASE_DIRECTORY / name)
    monkeypatch.setattr(repair, "check_rendering_version", lambda *_: None)  # nothing is rendered here
    assert hash_json(repair.load_generation_plan(dataset).to_stored_recipe()) == dataset.manifest.recipe_hash


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"kind": ["plain", "latent"]}, (384, 384)),
        ({"kind": ["plain", "rolled"]}, (640, 576)),
        ({"kind": "rolled", "dpi": 250}, (320, 288)),
        ({"kind": "rolled", "size": 96}, (96, 96)),
    ],
)
def test_the_default_frame_covers_each_capture_type(settings, expected):
    assert resolve_plan(**settings).frame == expected


def test_resolving_a_plain_plan_does_not_import_torch():
    program = """
import sys
from fpfactory.generation.plan import resolve_generation_plan
from fpfactory.generation.recipe import SynthesisConfig
resolve_generation_plan(SynthesisConfig())
resolve_generation_plan(SynthesisConfig(kind="plain"))
print("torch" in sys.modules)
"""
    assert run_subprocess("-c", program, program="python").stdout == "False\n"


def test_every_retired_rendering_version_has_a_last_release():
    assert list(LAST_RELEASE_BY_VERSION) == list(range(1, RENDERING_VERSION))
