"""Stores that differ from AWS, and multipart uploads. A proxy in front of MinIO emulates each store."""

import contextlib
import datetime
import json
import random
import threading

import boto3
import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.storage import open_store
from tests.helpers import generate_tiny_dataset, read_matching_files, run_cli
from tests.proxy import FaultyProxy
from tests.servers import S3_TEST_CREDENTIALS

MULTIPART_CONTENT = random.Random(0).randbytes(17 << 20)  # three parts


@pytest.fixture
def start_proxy(bucket, minio, monkeypatch):
    """A function that starts a `FaultyProxy` in front of MinIO, and directs S3 requests to it."""
    with contextlib.ExitStack() as stack:

        def start_faulty_proxy(*arguments):
            proxy = stack.enter_context(FaultyProxy(minio.port, *arguments))
            monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
            return proxy

        yield start_faulty_proxy


def check_job_and_multipart_upload(uri, tiny):
    store = open_store(generate_tiny_dataset(f"{uri}/set", 7, 3, "--shard-identities", 3))
    store.write("shards/000001.tar", b"damage")
    run_cli("verify", store, "--repair", "--no-ray")
    assert {key: store.read(key) for key in store.list_file_sizes()} == read_matching_files(tiny, "**/*")
    store = open_store(uri)
    assert store.write_if_absent("large", MULTIPART_CONTENT)
    assert not store.write_if_absent("large", b"other")
    assert store.read("large") == MULTIPART_CONTENT


def test_a_store_that_answers_a_conditional_write_with_501(bucket, start_proxy, tiny):
    proxy = start_proxy(lambda request: "501" if "If-None-Match" in request.headers else None)
    check_job_and_multipart_upload(bucket, tiny)
    assert proxy.fault_count >= 2


def test_a_bucket_with_object_lock(bucket, start_proxy, tiny):
    s3 = boto3.Session().client("s3")
    name = f"{bucket.removeprefix('s3://')}-locked"
    s3.create_bucket(Bucket=name, ObjectLockEnabledForBucket=True)
    rule = {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}
    s3.put_object_lock_configuration(
        Bucket=name, ObjectLockConfiguration={"ObjectLockEnabled": "Enabled", "Rule": rule}
    )
    start_proxy(lambda request: "501" if request.command == "PUT" and "Content-MD5" not in request.headers else None)
    check_job_and_multipart_upload(f"s3://{name}", tiny)
    assert s3.head_object(Bucket=name, Key="large")["ObjectLockMode"] == "COMPLIANCE"


def test_a_mount_without_hard_links(no_hard_links, tmp_path, tiny):
    check_job_and_multipart_upload(tmp_path.as_uri(), tiny)
    assert not list(tmp_path.rglob("*.partial"))


def test_failed_refreshes_of_credentials(bucket, start_proxy, tiny, tmp_path, monkeypatch):
    """Every request refreshes the nearly expired keys. One refresh exits with 1, and one returns expired keys."""
    for name, minutes in (("fresh", 9), ("expired", -1)):
        expiry = datetime.datetime.now(datetime.UTC) + datetime.timedelta(minutes=minutes)
        keys = dict(zip(("AccessKeyId", "SecretAccessKey"), S3_TEST_CREDENTIALS.values(), strict=True))
        (tmp_path / name).write_text(json.dumps(keys | {"Version": 1, "Expiration": expiry.isoformat()}))
    script = (
        f"cd {tmp_path}; echo >> calls; case $(grep -c '' calls) in 9) exit 1;; 15) cat expired;; *) cat fresh; esac"
    )
    (tmp_path / "keys.sh").write_text(script)
    (tmp_path / "config").write_text(f"[default]\ncredential_process = sh {tmp_path / 'keys.sh'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))
    for name in S3_TEST_CREDENTIALS:
        monkeypatch.delenv(name)
    start_proxy()
    check_job_and_multipart_upload(bucket, tiny)
    assert len((tmp_path / "calls").read_text()) > 15


def test_parts_are_uploaded_concurrently(bucket, start_proxy):
    barrier = threading.Barrier(3, timeout=60)

    def wait_for_all_parts(request):
        if "partNumber" in request.path:
            barrier.wait()

    start_proxy(wait_for_all_parts)
    open_store(bucket).write("large", MULTIPART_CONTENT)
    assert not barrier.broken


def test_a_broken_part_and_a_lost_response_to_the_last_request(bucket, start_proxy):
    faults = {"PUT": ["cut upload", "503"], "POST": ["lose reply"]}

    def select_fault(request):
        pending_faults = faults.get(request.command)
        return "uploadId" in request.path and pending_faults and pending_faults.pop()

    start_proxy(select_fault)
    store = open_store(bucket)
    store.write("large", MULTIPART_CONTENT)
    assert store.read("large") == MULTIPART_CONTENT
    assert faults == {"PUT": [], "POST": []}


def test_an_upload_that_loses_a_race_or_fails_leaves_no_parts(bucket, start_proxy):
    concurrent_store = open_store(bucket)
    s3 = boto3.Session().client("s3")

    def inject_race_or_failure(request):
        if "partNumber=2" in request.path:
            return concurrent_store.write("raced", b"first") if "raced" in request.path else "501"
        return None

    start_proxy(inject_race_or_failure)
    store = open_store(bucket)
    assert not store.write_if_absent("raced", MULTIPART_CONTENT)
    with pytest.raises(FactoryError, match="refused"):
        store.write("failed", MULTIPART_CONTENT)
    assert store.list_file_sizes() == {"raced": 5}
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket.removeprefix("s3://"))
