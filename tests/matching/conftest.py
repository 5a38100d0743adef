import pytest

import fpfactory
from tests.helpers import run_cli


@pytest.fixture(scope="session")
def fingers(tmp_path_factory):
    """A dataset of six full-size fingers with three impressions each."""
    out = tmp_path_factory.mktemp("fingers")
    flags = ["--generator", "procedural", "--hardship", 0, "--skin", "normal=2", "--skin", "dry", "--seed", 31]
    run_cli("generate", *flags, "--identities", 6, "--impressions", 3, "--no-ray", "--out", out)
    return out


@pytest.fixture(scope="session")
def matcher():
    return fpfactory.Matcher("recognizer")


@pytest.fixture(scope="session")
def images(fingers):
    return [[sample.image for sample in fpfactory.Dataset(fingers).finger(identity)] for identity in range(6)]
