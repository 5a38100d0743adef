"""Which S3 failures are retried, and for how long. A proxy in front of MinIO injects them."""

import itertools
import random
import time
from urllib.parse import parse_qs, urlsplit

import boto3
import pytest

from fpfactory.core.errors import FactoryError
from fpfactory.storage import open_store, s3
from fpfactory.storage.backoff import TransientError, retry_with_backoff
from tests.proxy import FaultyProxy

MULTIPART_CONTENT = random.Random(0).randbytes(9 << 20)  # two parts
CONFLICT = (409, "ConditionalRequestConflict")


@pytest.fixture
def proxy(bucket, minio, monkeypatch):
    with FaultyProxy(minio.port) as server:
        monkeypatch.setenv("AWS_ENDPOINT_URL", server.endpoint)
        yield server


def get_completed_upload_id(request):
    """Return the upload id of a CompleteMultipartUpload request, and None for any other request."""
    return parse_qs(urlsplit(request.path).query).get("uploadId", [None])[0] if request.command == "POST" else None


def list_incomplete_uploads(bucket):
    return boto3.Session().client("s3").list_multipart_uploads(Bucket=bucket.removeprefix("s3://")).get("Uploads", [])


@pytest.mark.parametrize("status", [400, 403])
@pytest.mark.parametrize("existing_content", [None, b"", b"old"])
def test_write_if_absent_resolves_new_credentials_after_a_token_expires(
    bucket, proxy, monkeypatch, status, existing_content
):
    if existing_content is not None:
        open_store(bucket).write("shard", existing_content)
    sts = boto3.Session().client("sts", region_name="us-east-1")
    credentials = sts.assume_role(RoleArn="arn:aws:iam::123456789012:role/any", RoleSessionName="test")["Credentials"]
    with monkeypatch.context() as patch:  # afterwards the environment has credentials without a session token
        patch.setenv("AWS_ACCESS_KEY_ID", credentials["AccessKeyId"])
        patch.setenv("AWS_SECRET_ACCESS_KEY", credentials["SecretAccessKey"])
        patch.setenv("AWS_SESSION_TOKEN", credentials["SessionToken"])
        store = open_store(bucket)
    proxy.select_fault = lambda request: "X-Amz-Security-Token" in request.headers and (status, "ExpiredToken")
    assert store.write_if_absent("shard", b"new") == (existing_content is None)
    assert store.read("shard") == (b"new" if existing_content is None else existing_content)
    assert proxy.fault_count


@pytest.mark.parametrize("existing_content", [b"", b"old"])
def test_write_if_absent_finds_an_existing_key_when_only_its_head_request_fails(bucket, proxy, existing_content):
    store = open_store(bucket)
    store.write("shard", existing_content)
    proxy.select_fault = lambda request: {"HEAD": (400, "ExpiredToken"), "PUT": (403, "AccessDenied")}.get(
        request.command
    )
    assert not store.write_if_absent("shard", b"new")
    assert proxy.fault_count


@pytest.mark.parametrize("error", [(400, "KeyTooLongError"), (403, "AccessDenied")])
def test_write_if_absent_reports_a_permanent_error_by_its_code_without_retrying(bucket, proxy, error):
    store = open_store(bucket)
    methods = []
    proxy.select_fault = lambda request: methods.append(request.command) or error
    with pytest.raises(FactoryError, match=error[1]):
        store.write_if_absent("shard", b"new")
    assert [method for method in methods if method != "HEAD"] == ["GET"]


@pytest.mark.parametrize(("method", "error"), [("write_if_absent", CONFLICT), ("write", (409, "OperationAborted"))])
def test_a_409_on_completion_restarts_the_upload_with_a_new_id(bucket, proxy, method, error):
    upload_ids = []

    def reject_first_two_completions(request):
        if upload_id := get_completed_upload_id(request):
            upload_ids.append(upload_id)
        return upload_id and len(upload_ids) <= 2 and error

    store = open_store(bucket)
    proxy.select_fault = reject_first_two_completions
    getattr(store, method)("shard", MULTIPART_CONTENT)
    assert len(upload_ids) == len(set(upload_ids)) == 3
    assert store.read("shard") == MULTIPART_CONTENT
    assert not list_incomplete_uploads(bucket)


def test_a_persistent_409_ends_with_its_cause(bucket, proxy, monkeypatch):
    monkeypatch.setattr(s3, "RETRY_TIMEOUT_SECONDS", 0)
    store = open_store(bucket)
    proxy.select_fault = lambda request: get_completed_upload_id(request) and CONFLICT
    with pytest.raises(FactoryError, match=r"shard keeps conflicting with another request \(409\)"):
        store.write_if_absent("shard", MULTIPART_CONTENT)
    assert store.is_empty()
    assert not list_incomplete_uploads(bucket)


def test_delays_double_up_to_five_seconds_and_the_timeout_starts_at_the_first_failure(monkeypatch):
    attempt_times = []
    clock = {"seconds": 0.0}

    def fail_after_long_first_attempt():
        clock["seconds"] = max(clock["seconds"], 1000)
        attempt_times.append(clock["seconds"])
        raise TransientError("connection reset")

    with monkeypatch.context() as patch, pytest.raises(TransientError, match="connection reset"):
        patch.setattr(time, "monotonic", lambda: clock["seconds"])
        patch.setattr(time, "sleep", lambda delay: clock.update(seconds=clock["seconds"] + delay))
        retry_with_backoff(fail_after_long_first_attempt, TransientError, 300)
    assert attempt_times[-2] < 1300 <= attempt_times[-1]
    for index, (start, end) in enumerate(itertools.pairwise(attempt_times)):
        max_delay = min(0.05 * 2**index, 5)
        assert max_delay / 2 <= end - start <= max_delay
