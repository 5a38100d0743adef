"""Integration with Ray Train and Ray Tune."""

import json

from fpfactory.storage import open_store
from tests.cluster.jobs import wait_for_success
from tests.helpers import REPOSITORY_ROOT, kill_process_tree, run_subprocess, start_subprocess, wait_until

PROGRAM = ["-m", "tests.cluster.training"]


def test_tune_gets_the_metrics_and_checkpoints_of_a_run_with_a_loader_process(cluster, tiny, tmp_path):
    result = run_subprocess(
        *PROGRAM,
        "tune",
        tiny,
        tmp_path / "model",
        tmp_path / "tune",
        program="python",
        env=cluster.env,
        cwd=REPOSITORY_ROOT,
    )
    reports = json.loads(result.stdout.splitlines()[-1])
    assert reports["step"] == [1, 2]
    assert all(loss > 0 for loss in reports["cosface"])
    assert reports["checkpoint_path"] == [str(tmp_path / f"model/checkpoints/00000000{step}") for step in (1, 2)]


def test_a_group_grows_at_a_checkpoint_into_a_node_that_joins(cluster, bucket):
    store = open_store(bucket)
    driver = start_subprocess(*PROGRAM, "grow", bucket, program="python", env=cluster.env, cwd=REPOSITORY_ROOT)
    try:
        wait_until(lambda: store.list_file_sizes("sizes") or driver.poll() is not None)
        cluster.add_node()
        wait_for_success(driver)
    finally:
        kill_process_tree(driver)
        cluster.kill_node()
        wait_until(lambda: cluster.count_nodes() == 1)
    assert set(store.list_file_sizes()) == {"sizes/1", "sizes/3"}
