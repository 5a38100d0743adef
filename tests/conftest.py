import multiprocessing
import os
import secrets
import shutil
import signal
import tempfile
import uuid
from pathlib import Path

import boto3
import hypothesis
import pytest

from tests.helpers import BIN_DIRECTORY, generate_tiny_dataset
from tests.servers import S3_TEST_CREDENTIALS, MinioServer

hypothesis.settings.register_profile("quick", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis.settings.load_profile("quick")


def pytest_configure(config):
    """Keep Ray and the S3 clients on this machine: by default both call cloud metadata addresses."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # children of a background shell ignore it
    multiprocessing.set_forkserver_preload(["torch._dynamo", "fpfactory.dataset.stream"])  # once, not in each rank
    home = tempfile.TemporaryDirectory()
    config.add_cleanup(home.cleanup)
    Path(home.name, "ray_bootstrap_config.yaml").write_text("{}")
    for name in [name for name in os.environ if name.startswith(("AWS_", "RAY_"))]:
        del os.environ[name]
    os.environ.update(
        HOME=home.name,
        PATH=f"{BIN_DIRECTORY}{os.pathsep}{os.environ['PATH']}",
        RAY_AUTH_MODE="token",
        RAY_AUTH_TOKEN=secrets.token_hex(32),
        RAY_USAGE_STATS_ENABLED="0",
        RAY_USAGE_STATS_REPORT_URL="http://127.0.0.1:9/",
        RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",
        RAY_worker_niceness="0",  # otherwise any other load starves the workers
        AWS_EC2_METADATA_DISABLED="true",
        AWS_ENDPOINT_URL="http://127.0.0.1:9",
        GLOO_SOCKET_IFNAME="lo" if Path("/sys/class/net/lo").exists() else "lo0",
        HF_HUB_OFFLINE="1",
        OMP_NUM_THREADS="1",  # as in a Ray actor, so that bytes can be compared
    )


def pytest_itemcollected(item):
    if item.path.parent.name == "cluster":
        item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def minio(tmp_path_factory):
    """A MinIO server, or None if MinIO is not installed."""
    if not shutil.which("minio"):
        assert not os.environ.get("REQUIRE_MINIO"), "minio is not on the PATH"
        yield None
        return
    server = MinioServer(tmp_path_factory.mktemp("minio"))
    yield server
    server.stop()


@pytest.fixture
def bucket(minio, monkeypatch):
    """The URI of a new bucket, with the environment set to reach it."""
    if minio is None:
        pytest.skip("minio is not on the PATH (conda-forge has it, as minio-server)")
    for name, value in (S3_TEST_CREDENTIALS | {"AWS_ENDPOINT_URL": minio.endpoint}).items():
        monkeypatch.setenv(name, value)
    name = uuid.uuid4().hex
    boto3.Session().client("s3").create_bucket(Bucket=name)
    return f"s3://{name}"


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """Seven fingers × 3 at 64 px, in shards of 3, 3 and 1 fingers. Tests that modify it use `tiny_copy`."""
    return generate_tiny_dataset(tmp_path_factory.mktemp("data") / "tiny", 7, 3, "--shard-identities", 3)


@pytest.fixture
def tiny_copy(tiny, tmp_path):
    return shutil.copytree(tiny, tmp_path / "copy")


@pytest.fixture(scope="session")
def prints():
    """Procedural prints [6 fingers, 3 impressions, 96, 96], as substitutes for real prints."""
    import torch

    from fpfactory.models.common.generator import to_uint8
    from fpfactory.models.common.random_streams import create_rng, sample_standard_normal
    from fpfactory.models.sensors.procedural import ProceduralGenerator

    generator = ProceduralGenerator(96)
    latents = sample_standard_normal(create_rng("test prints"), 6, 4, 256)
    with torch.no_grad():
        images = generator(generator.generate_identity_state(latents[:, 0]), latents[:, 0], latents[:, 1:])
    return to_uint8(images).view(6, 3, 96, 96).numpy()
