"""After any fault, a dataset has the bytes of a run without faults. Real Ray, real MinIO."""

import random
import signal
import subprocess

import pytest
import torch

from fpfactory.core.errors import FactoryError
from fpfactory.storage import open_store
from tests.cluster.jobs import GENERATE_JOB_ARGUMENTS, read_store_contents, start_blocked_job, wait_for_success
from tests.helpers import (
    REPOSITORY_ROOT,
    get_cli_error,
    run_subprocess,
    start_subprocess,
    wait_for_subprocess,
    wait_until,
)
from tests.servers import S3_TEST_CREDENTIALS


def test_ctrl_c_then_a_killed_driver_then_a_killed_worker_on_a_failing_network(cluster, minio, bucket, expected_files):
    with start_blocked_job(cluster, minio, bucket) as (driver, _):
        driver.send_signal(signal.SIGINT)
        assert wait_for_subprocess(driver).returncode == 130
    with start_blocked_job(cluster, minio, bucket) as (driver, _):
        driver.kill()
    wait_until(lambda: not cluster.find_processes("MapWorker"))
    rng = random.Random(0)
    pending_faults = {"PUT": ["cut upload"] * 3, "GET": ["cut download"] * 3}

    def select_fault(request):
        if ".tar" in request.path and pending_faults.get(request.command):
            return pending_faults[request.command].pop()
        return "503" if rng.random() < 0.3 else None

    with start_blocked_job(cluster, minio, bucket, "--workers", 1, select_fault=select_fault) as (driver, resume_event):
        cluster.find_processes("MapWorker")[0].kill()
        minio.stop()
        resume_event.set()
        minio.start()
        log = wait_for_success(driver)
    assert "A worker died" in log
    assert pending_faults == {"PUT": [], "GET": []}
    assert read_store_contents(bucket) == expected_files
    assert not any(
        key in log or key.encode() in content
        for key in S3_TEST_CREDENTIALS.values()
        for content in expected_files.values()
    )


def test_a_node_whose_gpu_is_busy_then_unusable_and_which_dies_permanently(cluster, minio, bucket, expected_files):
    cluster.add_node()
    try:
        gpu_reservation_script = (
            "import ray, sys; ray.init(); ray.util.placement_group([{'GPU': 1}]).wait(300); print(flush=True); input()"
        )
        with start_subprocess(
            "-c", gpu_reservation_script, program="python", env=cluster.env, stdin=subprocess.PIPE
        ) as other_job:
            other_job.stdout.readline()
            plan = run_subprocess("plan", *GENERATE_JOB_ARGUMENTS[1:], "--out", bucket, env=cluster.env)
        assert "GPUs are busy" in plan.stderr
        assert "3 CPU workers" in plan.stdout
        if not torch.cuda.is_available():
            result = run_subprocess(*GENERATE_JOB_ARGUMENTS, "--out", bucket, env=cluster.env, check=False)
            assert result.stderr.splitlines()[-1].startswith("error: torch cannot use the GPU")
            assert "Traceback" not in result.stderr
        with start_blocked_job(cluster, minio, bucket, "--gpus", 0) as (driver, resume_event):
            wait_until(lambda: cluster.find_processes("MapWorker(Map(_TaskActor)).submit", cluster.nodes[1:]))
            cluster.kill_node()
            resume_event.set()
            wait_for_success(driver)
    finally:
        if len(cluster.nodes) > 1:
            cluster.kill_node()
        wait_until(lambda: cluster.count_nodes() == 1)
    assert read_store_contents(bucket) == expected_files


def test_two_jobs_on_one_uri_on_the_cluster(cluster, bucket, expected_files):
    drivers = [
        start_subprocess(*GENERATE_JOB_ARGUMENTS, "--workers", 1, "--out", bucket, env=cluster.env) for _ in range(2)
    ]
    wait_until(lambda: not open_store(bucket).is_empty())
    assert "another recipe" in get_cli_error(*GENERATE_JOB_ARGUMENTS, "--seed", 1, "--out", bucket)
    for driver in drivers:
        wait_for_success(driver)
    assert read_store_contents(bucket) == expected_files


def test_deleted_truncated_and_flipped_shards_are_repaired_on_the_cluster(cluster, bucket, expected_files):
    store = open_store(bucket)
    flipped = bytearray(expected_files["shards/000009.tar"])
    flipped[900] ^= 1
    for key, content in (expected_files | {"shards/000005.tar": flipped[:999], "shards/000009.tar": flipped}).items():
        store.write(key, bytes(content))
    store.delete_file("shards/000002.tar")
    assert "Repaired 3 shards" in run_subprocess("verify", bucket, "--repair", "--workers", 1, env=cluster.env).stderr
    assert read_store_contents(bucket) == expected_files


def test_a_full_disk_then_freed(cluster, tmp_path, expected_files):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=200k", "tmpfs", tmp_path], capture_output=True).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        result = run_subprocess(*GENERATE_JOB_ARGUMENTS, "--out", tmp_path, env=cluster.env, check=False)
        assert result.returncode == 1
        assert "No space left on device" in result.stderr.splitlines()[-1]
        assert not (tmp_path / "manifest.json").exists()
        wait_until(lambda: not cluster.find_processes("MapWorker"))
        subprocess.run(["mount", "-o", "remount,size=20m", tmp_path], check=True)
        run_subprocess(*GENERATE_JOB_ARGUMENTS, "--out", tmp_path, env=cluster.env)
        assert read_store_contents(tmp_path) == expected_files
    finally:
        subprocess.run(["umount", "--lazy", tmp_path], check=True)


def test_occasional_worker_failures_are_retried_but_a_task_that_always_crashes_ends_the_job(cluster, tmp_path):
    result = run_subprocess(
        "-m",
        "tests.cluster.worker_failures",
        tmp_path,
        program="python",
        env=cluster.env,
        cwd=REPOSITORY_ROOT,
        check=False,
    )
    assert result.stdout.split() == [str(index) for index in range(24)]
    assert len(list(tmp_path.iterdir())) == 3
    assert f"{FactoryError.__name__}: workers died 2 times in a row" in result.stderr
