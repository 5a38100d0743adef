"""Jobs under Ray's real autoscaler, from a head with no CPUs and no workers."""

import contextlib
import json
import threading
import time

import psutil
import pytest

from fpfactory.storage import open_store
from fpfactory.training.checkpoints import list_checkpoint_steps
from tests.cluster.jobs import GENERATE_JOB_ARGUMENTS, read_store_contents, wait_for_success
from tests.helpers import (
    REPOSITORY_ROOT,
    kill_process_tree,
    read_matching_files,
    run_cli,
    run_subprocess,
    save_finger_images,
    start_subprocess,
    wait_for_subprocess,
    wait_until,
)
from tests.proxy import FaultyProxy
from tests.servers import start_autoscaling_cluster


@pytest.fixture(scope="module")
def autoscaler(endpoint, tmp_path_factory):
    ray_cluster = start_autoscaling_cluster(endpoint, tmp_path_factory.mktemp("autoscaler"))
    yield ray_cluster
    ray_cluster.stop()


@pytest.fixture
def idle_cluster(autoscaler):
    wait_until(lambda: autoscaler.count_nodes() == 1)
    return autoscaler


def get_worker_directory(request, cluster):
    """Return the working directory of the worker that sent `request`. It identifies the worker's node."""
    for worker in cluster.find_processes("MapWorker"):
        with contextlib.suppress(psutil.NoSuchProcess):
            if any(connection.laddr.port == request.client_address[1] for connection in worker.net_connections()):
                return worker.cwd()
    return None


def test_a_submitted_job_grows_into_a_node_that_joins_after_it_began(idle_cluster, minio, bucket, expected_files):
    node_directories = set()
    two_nodes_event = threading.Event()

    def delay_uploads_until_two_nodes(request):
        if request.command == "PUT" and ".tar" in request.path and not two_nodes_event.is_set():
            node_directories.add(get_worker_directory(request, idle_cluster))
            if len(node_directories - {None}) == 2:
                two_nodes_event.set()
            two_nodes_event.wait(20)

    with FaultyProxy(minio.port, delay_uploads_until_two_nodes) as proxy:
        result = idle_cluster.submit_job(
            "jobs/generate.py", *GENERATE_JOB_ARGUMENTS[1:], "--out", bucket, env={"AWS_ENDPOINT_URL": proxy.endpoint}
        )
    assert two_nodes_event.is_set(), result.stdout
    assert read_store_contents(bucket) == expected_files
    run_cli("verify", bucket)


def test_the_head_enhances_a_local_directory_and_an_unschedulable_job_fails(autoscaler, bucket, prints, tmp_path):
    unschedulable_job = start_subprocess(*GENERATE_JOB_ARGUMENTS, "--gpus", 1, "--out", bucket, env=autoscaler.env)
    try:
        scans = save_finger_images(tmp_path / "scans", prints[:1])
        run_subprocess("enhance", scans, "--out", tmp_path / "enhanced", env=autoscaler.env)
        assert len(read_matching_files(tmp_path / "enhanced", "*/*.png")) == 3
        local_result = run_subprocess(
            *GENERATE_JOB_ARGUMENTS, "--out", tmp_path / "set", env=autoscaler.env, check=False
        )
        assert "other nodes do not share" in local_result.stderr
        result = wait_for_subprocess(unschedulable_job)
    finally:
        kill_process_tree(unschedulable_job)
    assert result.returncode == 1
    assert "Waiting for nodes to join: the job needs 1 GPU, but the cluster has 0." in result.stderr
    assert result.stderr.endswith("has 0 and is starting no node: add nodes, or lower --gpus\n")


def test_training_gets_two_nodes_survives_a_killed_worker_and_shows_in_the_dashboard(idle_cluster, bucket):
    run_cli(*GENERATE_JOB_ARGUMENTS, "--no-ray", "--identities", 8, "--out", f"{bucket}/data")
    out = open_store(f"{bucket}/recognizer")
    flags = [
        REPOSITORY_ROOT / "manifests/debug-recognizer.yaml",
        "--data",
        f"{bucket}/data",
        "--batch",
        8,
        "--out",
        out,
    ]
    job = start_subprocess("train-recognizer", *flags, "--workers", 2, env=idle_cluster.env)
    try:
        wait_until(lambda: time.sleep(0.2) or list_checkpoint_steps(out) or job.poll() is not None, timeout_seconds=400)
        raylet_pids = {worker.ppid() for worker in idle_cluster.find_processes("RayTrainWorker")}
        assert len(raylet_pids) == 2, wait_for_subprocess(job).stderr
        idle_cluster.find_processes("RayTrainWorker")[0].kill()
        log = wait_for_success(job)
        assert "Resuming" in log
        assert "Reporting training result" not in log
        assert "Found credentials" not in log
    finally:
        kill_process_tree(job)
    assert '"name": "recognizer"' in json.dumps(idle_cluster.query_dashboard("api/train/v2/runs/v1"))
    run_cli("train-recognizer", *flags, "--no-ray", "--steps", 42)
    assert list_checkpoint_steps(out) == [40, 42]
