"""The jobs on a real Ray cluster, and on a private Ray."""

import ipaddress
import json
import shutil
import signal

import boto3
import psutil
import pytest
import safetensors.torch
import torch
import webdataset as wds

from fpfactory.storage import open_store
from tests.helpers import (
    REPOSITORY_ROOT,
    TINY_GENERATOR_FLAGS,
    generate_tiny_dataset,
    get_cli_error,
    kill_process_tree,
    read_matching_files,
    run_cli,
    run_subprocess,
    save_finger_images,
    start_subprocess,
    wait_for_subprocess,
    wait_until,
    write_recipe,
)


def test_a_submitted_checkout_writes_to_s3_and_stock_webdataset_reads_it(cluster, bucket, tmp_path):
    ignored = shutil.ignore_patterns(".venv", ".tools", ".git", "*_cache", "__pycache__", "out", "data", "tests")
    checkout = shutil.copytree(REPOSITORY_ROOT, tmp_path / "checkout", symlinks=True, ignore=ignored)
    with (checkout / "factory/dataset/writer.py").open("a") as source_file:
        source_file.write(f"open({str(tmp_path / 'importers')!r}, 'a').write(__import__('sys').argv[0] + ' ')")
    flags = ["--out", f"{bucket}/set", "--identities", 5, "--shard-identities", 3]
    cluster.submit_job("jobs/generate.py", *flags, cwd=checkout)
    assert all(name in (tmp_path / "importers").read_text() for name in ("generate.py", "default_worker.py"))
    run_cli("verify", f"{bucket}/set")
    s3 = boto3.Session().client("s3")
    bucket_name = bucket.removeprefix("s3://")
    manifest = json.load(s3.get_object(Bucket=bucket_name, Key="set/manifest.json")["Body"])
    urls = [
        s3.generate_presigned_url("get_object", {"Bucket": bucket_name, "Key": f"set/{shard['url']}"})
        for shard in manifest["shardlist"]
    ]
    samples = list(wds.WebDataset(urls, shardshuffle=False).decode("l8"))
    assert [sample["cls"] for sample in samples] == [identity for identity in range(5) for _ in range(11)]
    assert all(sample["png"].shape == (384, 384) and sample["png"].std() > 5 for sample in samples)
    assert {sample["json"]["generator"] for sample in samples} == {"cgan-w1", "cgan-w20"}


def test_an_output_that_the_job_would_lose_is_refused(cluster):
    result = cluster.submit_job("jobs/generate.py", "--out", "out/lost", check=False)
    assert result.returncode
    assert "error: out/lost would be lost" in result.stdout + result.stderr


def test_more_workers_than_the_node_of_a_local_output_holds(cluster, tmp_path):
    result = run_subprocess("generate", "--out", tmp_path / "out", "--workers", 3, env=cluster.env, check=False)
    assert result.returncode == 1
    assert result.stderr.count("\n") == 1
    assert "lower --workers" in result.stderr
    assert not (tmp_path / "out").exists()


def test_a_private_ray_stays_on_loopback_beside_a_users_own_models_package(tmp_path):
    (tmp_path / "models").mkdir()
    (tmp_path / "models/__init__.py").write_text("raise SystemExit('the wrong models')")
    flags = [*TINY_GENERATOR_FLAGS, "--identities", 2000, "--shard-identities", 20, "--out", "out"]
    jobs_client_environment = {"RAY_ADDRESS": "http://127.0.0.1:9"}
    driver = start_subprocess("generate", *flags, cwd=tmp_path, env=jobs_client_environment)
    try:
        wait_until(lambda: read_matching_files(tmp_path / "out") or driver.poll() is not None)
        pids = {process.pid for process in psutil.Process(driver.pid).children(recursive=True)} | {driver.pid}
        connections = [connection for connection in psutil.net_connections("tcp") if connection.pid in pids]
        driver.send_signal(signal.SIGINT)
        result = wait_for_subprocess(driver)
    finally:
        kill_process_tree(driver)
    addresses = {
        address.ip.removeprefix("::ffff:")
        for connection in connections
        for address in (connection.laddr, connection.raddr)
        if address
    }
    assert addresses
    assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
    assert result.returncode == 130
    assert result.stderr.startswith("Running on this machine")
    assert not any(text in result.stderr for text in ("Traceback", "raylet", "core_worker", "Warning")), result.stderr
    assert not (tmp_path / "out/manifest.json").exists()


@pytest.mark.parametrize("job", ["generate", "ingest"])
def test_a_small_job_starts_no_ray_and_gives_a_workers_bytes(cluster, prints, tmp_path, job):
    flags = ["--identities", 2] if job == "generate" else [save_finger_images(tmp_path / "scans", prints), "--dpi", 500]
    run_subprocess(job, *flags, "--out", tmp_path / "cluster", env=cluster.env)
    local_result = run_subprocess(
        job, *flags, "--out", tmp_path / "local", env={"OMP_NUM_THREADS": "2", "PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in local_result.stderr.splitlines()}
    assert "numpy" in imported
    assert "ray" not in imported
    assert read_matching_files(tmp_path / "local", "**/*") == read_matching_files(tmp_path / "cluster", "**/*") != {}


def test_two_train_workers_keep_equal_weights_and_match_a_single_worker(tmp_path):
    """The loop compares the workers' weights at every checkpoint, and fails the job if they differ."""
    # With one image, any partition of the data gives the same batch.
    data = generate_tiny_dataset(tmp_path / "data", 1, 1)
    recipe = write_recipe(tmp_path / "r.yaml", data=str(data), steps=3, checkpoint_every=1, learning_rate=1e-4)
    result = run_subprocess("train-generator", recipe, "--workers", 2, "--out", tmp_path / "two")
    assert result.stdout == f"{tmp_path / 'two'}\n"
    assert not any(text in result.stderr for text in ("Traceback", "Controller")), result.stderr
    run_cli("train-generator", recipe, "--no-ray", "--out", tmp_path / "one")
    expected = safetensors.torch.load_file(tmp_path / "one/model.safetensors")
    actual = safetensors.torch.load_file(tmp_path / "two/model.safetensors")
    assert torch.cat([(expected[name] - actual[name]).abs().flatten() for name in expected]).mean() < 1e-6


def test_a_submitted_pipeline_audits_on_s3_as_one_process_would(cluster, bucket, tmp_path):
    real = generate_tiny_dataset(f"{bucket}/1", 3, 1, "--size", 256, "--seed", 1)
    synthetic = generate_tiny_dataset(f"{bucket}/2", 3, 1, "--size", 256, "--seed", 2)
    stages = {"audit": {"job": "audit", "dataset": synthetic, "real": real, "sample": 8, "workers": 1}}
    result = cluster.submit_job(
        "jobs/run.py", write_recipe(tmp_path / "pipeline.yaml", out=f"{bucket}/run", stages=stages), check=False
    )
    assert "stage audit: the audit of 2 is inconclusive" in result.stdout + result.stderr
    get_cli_error("audit", synthetic, "--real", real, "--no-ray", "--out", tmp_path / "local")
    out = open_store(f"{bucket}/run")
    local_report = json.loads((tmp_path / "local/report.json").read_text())
    (key,) = (key for key in out.list_file_sizes() if key.startswith("audit") and key.endswith("report.json"))
    ray_report = json.loads(out.read(key))
    assert ray_report["leakage"]["images_searched"] == 3
    assert ray_report["leakage"]["best_evidence"]["mean"] == pytest.approx(
        local_report["leakage"]["best_evidence"]["mean"], 1e-3
    )
    assert not any("audit-parts" in key for key in out.list_file_sizes())
