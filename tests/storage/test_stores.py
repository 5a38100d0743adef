import io
import itertools
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from fpfactory.core.errors import FactoryError, MissingFileError
from fpfactory.storage import open_store
from tests.helpers import get_cli_error
from tests.proxy import FaultyProxy


@pytest.fixture(params=["local", "no hard links", "s3"])
def store(request, tmp_path):
    if request.param == "no hard links":
        request.getfixturevalue("no_hard_links")
    return open_store(request.getfixturevalue("bucket") + "/a b/" if request.param == "s3" else tmp_path / "new")


def test_write_list_read_and_delete(store):
    assert store.is_empty()
    store.write("a/x", b"old")
    store.write("a/x", io.BytesIO(b"0123456789"))
    store.get_substore("ab").write("y", b"")
    assert not store.is_empty()
    assert store.list_file_sizes() == {"a/x": 10, "ab/y": 0}
    assert store.list_file_sizes("a") == {"a/x": 10}
    assert store.read("a/x", range(2, 5)) == b"234"
    with store.get_substore("a").open_file("x") as file:
        assert file.read() == b"0123456789"
    store.delete_file("a/x")
    with pytest.raises(MissingFileError):
        store.read("a/x")


def test_exactly_one_concurrent_write_if_absent_succeeds(store):
    with ThreadPoolExecutor(8) as pool:
        was_written = list(pool.map(lambda index: store.write_if_absent("key", bytes([index])), range(8)))
    assert sum(was_written) == 1
    assert store.read("key") == bytes([was_written.index(True)])


def test_listings_pass_a_thousand_keys(bucket):
    store = open_store(bucket)
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: store.write(f"many/{index}", b"x"), range(1003)))
    assert len(store.list_file_sizes("many")) == 1003


@pytest.mark.parametrize(("method", "fault"), [("GET", "cut download"), ("PUT", "cut upload"), ("PUT", "503")])
def test_broken_transfers_are_retried(bucket, minio, monkeypatch, method, fault):
    content = random.Random(0).randbytes(300_000)
    faults = itertools.cycle([fault, fault, None])

    def select_fault(request):
        return request.command == method and "blob" in request.path and next(faults)

    with FaultyProxy(minio.port, select_fault) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        store = open_store(bucket)
        store.write("blob", io.BytesIO(content))
        assert store.read("blob") == content
        with store.open_file("blob") as file:
            assert file.read() == content
        assert proxy.fault_count >= 2


def test_a_missing_bucket_is_named(bucket):
    assert "the bucket nope does not exist" in get_cli_error("generate", "--out", "s3://nope/x")


@pytest.mark.parametrize("key", ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
def test_bad_credentials_are_named_but_not_shown(bucket, monkeypatch, key):
    monkeypatch.setenv(key, "wrongwrongwrong")
    message = get_cli_error("generate", "--out", bucket)
    assert "credentials were refused" in message
    assert "wrongwrong" not in message


def test_no_credentials_and_no_server(monkeypatch):
    assert "no credentials" in get_cli_error("generate", "--out", "s3://bucket/x")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "a")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "b")
    assert "cannot reach" in get_cli_error("generate", "--out", "s3://bucket/x")


@pytest.mark.parametrize("uri", ["gs://bucket/x", "s3://key:hunter2@bucket/x", "s3://", ""])
def test_unusable_uris(uri):
    with pytest.raises(FactoryError) as error:
        open_store(uri)
    assert "hunter2" not in str(error.value)


@pytest.mark.parametrize(
    ("uri", "cause"),
    [
        *((f"s3://bucket/{path}", "folder that is empty") for path in ("/a", "a//b", "./a", "a/..", "a/ /b")),
        *((f"s3://{name}/a", "not a bucket's name") for name in ("", "ab", "my bucket", "-abc", "a..b", "bücket")),
    ],
)
def test_a_mistyped_uri_is_refused_before_any_request(uri, cause):
    assert cause in get_cli_error("generate", "--out", uri)  # a request would have failed with a credentials error
