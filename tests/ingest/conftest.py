import numpy as np
import pytest

from fpfactory.dataset.dataset import Dataset
from tests.helpers import run_cli


@pytest.fixture(scope="session")
def full_size_prints(tmp_path_factory):
    """Procedural prints [12 fingers, 4 impressions, 384, 384]."""
    output_directory = tmp_path_factory.mktemp("full-size")
    flags = ["--identities", 12, "--impressions", 4, "--seed", 15, "--hardship", 0]
    run_cli("generate", "--generator", "procedural", "--no-ray", "--out", output_directory, *flags)
    return np.reshape([sample.image for sample in Dataset(output_directory)], (12, 4, 384, 384))
