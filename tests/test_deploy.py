"""The cluster files, as far as they can be checked without a cloud."""

import json
import re
import shlex
import shutil
import sysconfig
import tomllib
import venv
from pathlib import Path

import boto3
import pytest
import yaml

from fpfactory.cli.arguments import parse_arguments
from fpfactory.core.errors import FactoryError
from fpfactory.storage import open_store
from tests.helpers import REPOSITORY_ROOT, TINY_GENERATOR_FLAGS, generate_tiny_dataset, run_cli, run_subprocess

OLD_RELEASES = ["boto3==1.29.7", "botocore==1.32.7", "s3transfer==0.7.0", "pydantic==1.10.17", "fsspec==2023.12.1"]


def get_dockerfile_arguments(instruction):
    return re.search(rf"^{instruction} (.*)", (REPOSITORY_ROOT / "deploy/Dockerfile").read_text(), re.MULTILINE)[1]


def load_deploy_file(name):
    return yaml.safe_load((REPOSITORY_ROOT / "deploy" / name).read_text())


def list_image_files():
    """Return the paths that the .dockerignore file includes in the image."""
    patterns = re.findall(r"^!(.*)", (REPOSITORY_ROOT / "deploy/Dockerfile.dockerignore").read_text(), re.MULTILINE)
    return [path for pattern in patterns for path in REPOSITORY_ROOT.glob(pattern)]


def test_the_image_has_every_html_template():
    templates = set(REPOSITORY_ROOT.glob("factory/**/*.html"))
    assert templates
    assert templates <= set(list_image_files())


def test_the_runtime_environment_lists_the_projects_dependencies():
    project = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]
    dependencies = sorted(project["dependencies"] + project["optional-dependencies"]["nbis"])
    assert sorted(load_deploy_file("runtime-env.yaml")["pip"]) == [
        name for name in dependencies if not name.startswith("ray")
    ]


def test_the_cluster_file_fits_rays_schema():
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = prepare_config(load_deploy_file("ray-cluster.yaml"))
    validate_config(config)
    assert config["available_node_types"]["gpu"]["max_workers"] == 16


def test_the_rayjobs_command_parses():
    _, *arguments = shlex.split(load_deploy_file("rayjob.yaml")["spec"]["entrypoint"])
    assert (
        REPOSITORY_ROOT / Path(parse_arguments(arguments).recipe_path).relative_to(get_dockerfile_arguments("WORKDIR"))
    ).exists()


def test_the_rayjob_requests_a_token():
    assert load_deploy_file("rayjob.yaml")["spec"]["rayClusterSpec"]["authOptions"] == {"mode": "token"}


def test_the_head_may_pass_only_the_worker_role():
    (statement,) = load_deploy_file("head-policy.json")["Statement"]
    assert statement["Action"] == ["iam:PassRole"]
    assert statement["Resource"] == ["WORKER_ROLE_ARN"]
    node_types = load_deploy_file("ray-cluster.yaml")["available_node_types"]
    profiles = {name: node["node_config"]["IamInstanceProfile"]["Arn"] for name, node in node_types.items()}
    assert profiles == {"head": "HEAD_PROFILE_ARN", "gpu": "WORKER_PROFILE_ARN"}


def test_the_image_and_the_rayjob_have_the_projects_ray_and_python():
    dependencies = tomllib.loads((REPOSITORY_ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    ray = next(name for name in dependencies if name.startswith("ray")).partition(">=")[2]
    python = (REPOSITORY_ROOT / ".python-version").read_text().strip().replace(".", "")
    assert get_dockerfile_arguments("FROM") == f"rayproject/ray:{ray}.0-py{python}"
    assert load_deploy_file("rayjob.yaml")["spec"]["rayClusterSpec"]["rayVersion"] == f"{ray}.0"


@pytest.mark.slow
def test_the_images_install_replaces_old_libraries_and_then_writes_to_s3(bucket, tmp_path):
    """Run the Dockerfile's steps without Docker. Libraries not in `OLD_RELEASES` come from this environment."""
    for path in list_image_files():
        destination = tmp_path / "checkout" / path.relative_to(REPOSITORY_ROOT)
        destination.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, destination, follow_symlinks=False)
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv/bin/python"
    (packages,) = tmp_path.glob("venv/lib/*/site-packages")
    (packages / "libraries.pth").write_text(sysconfig.get_path("purelib"))
    environment = {"PYTHONPATH": "", "PIP_COMPILE": "false"}
    run_subprocess("-m", "pip", "install", "--no-deps", *OLD_RELEASES, program=python, env=environment)
    run_subprocess(
        "-m", *shlex.split(get_dockerfile_arguments("RUN")), program=python, cwd=tmp_path / "checkout", env=environment
    )
    flags = ["--identities", 2, "--impressions", 1, "--no-ray", "--out", bucket]
    run_subprocess("generate", *flags, program=python.with_name("fpfactory"), cwd=tmp_path, env=environment)
    run_cli("verify", bucket)


def test_the_s3_policy_is_enough_and_cannot_delete_data(bucket, monkeypatch):
    policy = (REPOSITORY_ROOT / "deploy/s3-policy.json").read_text().replace("BUCKET", bucket.removeprefix("s3://"))
    role = {"RoleArn": "arn:aws:iam::123456789012:role/any", "RoleSessionName": "test"}
    sts = boto3.Session().client("sts", region_name="us-east-1")
    credentials = sts.assume_role(**role, Policy=json.dumps(json.loads(policy)))["Credentials"]
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
    monkeypatch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])

    run_cli("plan", *TINY_GENERATOR_FLAGS, "--out", f"{bucket}/set")
    store = open_store(generate_tiny_dataset(f"{bucket}/set", 2, 2))
    store.write("shards/000000.tar", b"damage")
    run_cli("verify", store, "--repair", "--no-ray")
    run_cli(
        "train-recognizer",
        REPOSITORY_ROOT / "manifests/debug-recognizer.yaml",
        "--no-ray",
        "--steps",
        15,
        "--data",
        store,
        "--out",
        f"{bucket}/m",
    )
    with pytest.raises(FactoryError, match="refused"):
        store.delete_file("shards/000000.tar")
