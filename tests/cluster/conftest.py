import os

import pytest

from tests.cluster.jobs import GENERATE_JOB_ARGUMENTS
from tests.helpers import read_matching_files, run_cli
from tests.servers import RayCluster


@pytest.fixture(scope="package")
def endpoint(minio):
    return minio.endpoint if minio else os.environ["AWS_ENDPOINT_URL"]


@pytest.fixture(scope="package")
def cluster(endpoint):
    ray_cluster = RayCluster(endpoint)
    yield ray_cluster
    ray_cluster.stop()


@pytest.fixture(scope="package")
def expected_files(tmp_path_factory):
    """The files that `GENERATE_JOB_ARGUMENTS` produces without Ray or faults."""
    out = tmp_path_factory.mktemp("expected_files")
    run_cli(*GENERATE_JOB_ARGUMENTS, "--no-ray", "--out", out)
    return read_matching_files(out, "**/*")
