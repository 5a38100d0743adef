"""A store on S3, or on any S3-compatible server."""

import base64
import contextlib
import copy
import hashlib
import io
import math
import re
import shutil
import tempfile
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, Self

from botocore.exceptions import ClientError

from fpfactory.core.errors import FactoryError, MissingFileError
from fpfactory.storage.backoff import TransientError, retry_with_backoff
from fpfactory.storage.base import FileContent, FileStat, Store
from fpfactory.storage.s3_bucket import (
    INITIAL_RETRY_TIMEOUT_SECONDS,
    RETRY_TIMEOUT_SECONDS,
    S3BucketClient,
    get_http_status,
)

_PART_BYTES = 8 << 20  # a larger file is uploaded in parts of this size
_MAX_CONCURRENT_PARTS = 8  # parts in flight, and so in memory, for each file
_BUCKET_NAME = re.compile(r"[a-z0-9][\w.-]{1,253}[a-z0-9]", re.ASCII | re.IGNORECASE)  # old buckets included


class _UploadConflictError(TransientError):
    """A 409 invalidated a multipart upload, which must restart with a new upload id."""


def _parse_s3_uri(uri: str) -> tuple[str, str]:
    """Return the bucket name and the key prefix of the directory `uri`."""
    bucket, *directories = uri.removeprefix("s3://").rstrip("/").split("/")
    if "@" in bucket or ":" in bucket:
        raise FactoryError("an s3:// URI takes no host or credentials: set AWS_ENDPOINT_URL and the AWS keys")
    if not _BUCKET_NAME.fullmatch(bucket) or ".." in bucket:
        raise FactoryError(
            f"'{bucket}' is not a bucket's name, which has three or more letters, digits, dots and hyphens: "
            "write s3://BUCKET/PATH"
        )
    if any(directory.strip() in ("", ".", "..") for directory in directories):
        raise FactoryError(f"{uri} has a folder that is empty, '.' or '..', which S3 does not resolve: remove it")
    return bucket, "".join(f"{directory}/" for directory in directories)


def _build_body_arguments(content: bytes) -> dict[str, Any]:
    """Return the body with its checksum, which Object Lock requires. MD5 is the one that every server supports."""
    digest = hashlib.md5(content, usedforsecurity=False).digest()
    return {"Body": content, "ContentMD5": base64.b64encode(digest).decode()}


class S3Store(Store):
    """A key prefix in an S3 bucket. Transient failures are retried for `RETRY_TIMEOUT_SECONDS`.

    Args:
        uri: s3://BUCKET or s3://BUCKET/PATH.

    Raises:
        FactoryError: `uri` is invalid, or the bucket cannot be listed.
    """

    is_shared = True

    def __init__(self, uri: str) -> None:
        bucket_name, self._prefix = _parse_s3_uri(uri)
        self.uri = uri.rstrip("/")
        self._bucket = S3BucketClient(bucket_name)
        self._supports_conditional_writes = True  # until the server responds with 501
        self._retry_request("", self._find_first_key, INITIAL_RETRY_TIMEOUT_SECONDS)

    def _retry_request[T](
        self, key: str, request: Callable[[], T], timeout_seconds: float = RETRY_TIMEOUT_SECONDS
    ) -> T:
        return self._bucket.retry_request(f"{self}/{key}".rstrip("/"), request, timeout_seconds)

    def _call_operation(self, operation: str, key: str, **arguments: Any) -> Any:
        return self._bucket.call_operation(operation, Key=self._prefix + key, **arguments)

    def _call_with_retries(self, operation: str, key: str, **arguments: Any) -> Any:
        return self._retry_request(key, lambda: self._call_operation(operation, key, **arguments))

    def get_substore(self, key: str) -> Self:
        substore = copy.copy(self)
        substore.uri = f"{self.uri}/{key}"
        substore._prefix = f"{self._prefix}{key}/"
        return substore

    def open_file(self, key: str) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115 (the caller closes it)

        def download_object() -> None:
            file.seek(0)
            file.truncate()
            shutil.copyfileobj(self._call_operation("get_object", key)["Body"], file, 1 << 20)

        self._retry_request(key, download_object)
        file.seek(0)
        return file

    def read(self, key: str, byte_range: range | None = None) -> bytes:
        range_arguments = {} if byte_range is None else {"Range": f"bytes={byte_range.start}-{byte_range.stop - 1}"}
        return self._retry_request(
            key, lambda: self._call_operation("get_object", key, **range_arguments)["Body"].read()
        )

    def _commit_object(self, operation: str, key: str, exclusive: bool, **arguments: Any) -> bool:
        """Send the request that creates `key`. Return False if `exclusive` is set and `key` exists."""
        if exclusive and self._supports_conditional_writes:
            try:
                self._call_operation(operation, key, IfNoneMatch="*", **arguments)
                return True
            except ClientError as error:
                if get_http_status(error) == 412:
                    return False
                if get_http_status(error) != 501:
                    raise
                self._supports_conditional_writes = False
        self._call_operation(operation, key, **arguments)
        return True

    def _upload_parts(self, key: str, upload_id: str, file: IO[bytes], size: int) -> list[dict[str, Any]]:
        file_lock = threading.Lock()

        def upload_part(part_number: int) -> dict[str, Any]:
            with file_lock:
                file.seek((part_number - 1) * _PART_BYTES)
                part = file.read(_PART_BYTES)
            response = self._call_with_retries(
                "upload_part", key, UploadId=upload_id, PartNumber=part_number, **_build_body_arguments(part)
            )
            return {"PartNumber": part_number, "ETag": response["ETag"]}

        with ThreadPoolExecutor(_MAX_CONCURRENT_PARTS) as pool:
            return list(pool.map(upload_part, range(1, math.ceil(size / _PART_BYTES) + 1)))

    def _finish_upload(self, key: str, exclusive: bool, **arguments: Any) -> bool:
        try:
            return self._commit_object("complete_multipart_upload", key, exclusive, **arguments)
        except ClientError as error:
            if get_http_status(error) != 409:
                raise
            raise _UploadConflictError(
                f"the upload of {self}/{key} keeps conflicting with another request (409): "
                "stop the other job that writes or deletes this key"
            ) from None

    def _put_multipart(self, key: str, file: IO[bytes], size: int, exclusive: bool) -> bool:
        upload_id = self._call_with_retries("create_multipart_upload", key)["UploadId"]
        is_written = False
        try:
            parts = self._upload_parts(key, upload_id, file, size)
            upload_arguments = {"UploadId": upload_id, "MultipartUpload": {"Parts": parts}}
            is_written = self._retry_request(key, lambda: self._finish_upload(key, exclusive, **upload_arguments))
            return is_written
        finally:
            if not is_written:
                with contextlib.suppress(FactoryError):
                    self._retry_request(
                        key,
                        lambda: self._call_operation("abort_multipart_upload", key, UploadId=upload_id),
                        timeout_seconds=0,
                    )

    def _put_object(self, key: str, content: FileContent, exclusive: bool) -> bool:
        file = io.BytesIO(content) if isinstance(content, bytes) else content
        size = file.seek(0, io.SEEK_END)
        if size <= _PART_BYTES:
            file.seek(0)
            body = _build_body_arguments(file.read())
            return self._retry_request(key, lambda: self._commit_object("put_object", key, exclusive, **body))

        def upload_file() -> bool:
            with contextlib.suppress(MissingFileError):  # after a lost response, a completed upload's id is unknown
                return self._put_multipart(key, file, size, exclusive)
            return self._put_multipart(key, file, size, exclusive)

        return retry_with_backoff(upload_file, _UploadConflictError, RETRY_TIMEOUT_SECONDS)

    def _check_key_exists(self, key: str) -> None:
        """Return if `key` exists, and otherwise raise a `ClientError` that names the cause.

        A response to HEAD has no body, so an expired token looks like any other 400 or 403. A GET has the error code.
        """
        try:
            self._call_operation("head_object", key)
            return
        except ClientError as error:
            if get_http_status(error) not in (400, 401, 403):
                raise
        try:
            self._call_operation("get_object", key, Range="bytes=0-0")["Body"].close()
        except ClientError as error:
            if get_http_status(error) != 416:  # an empty object has no byte 0
                raise

    def write(self, key: str, content: FileContent) -> None:
        self._put_object(key, content, exclusive=False)

    def write_if_absent(self, key: str, content: FileContent) -> bool:
        try:  # some servers ignore or reject If-None-Match, so check for the key first
            self._retry_request(key, lambda: self._check_key_exists(key))
        except MissingFileError:
            return self._put_object(key, content, exclusive=True)
        return False

    def count_write_requests(self, size: int) -> int:
        return 1 if size <= _PART_BYTES else math.ceil(size / _PART_BYTES) + 2

    def list_files(self, directory: str = "") -> dict[str, FileStat]:
        file_stats = {}
        query = {"Prefix": self._prefix + (f"{directory}/" if directory else "")}
        while True:
            page = self._retry_request(directory, lambda: self._bucket.call_operation("list_objects_v2", **query))
            for item in page.get("Contents", []):
                if not item["Key"].endswith("/"):  # web consoles create such keys as directory markers
                    key = item["Key"].removeprefix(self._prefix)
                    file_stats[key] = FileStat(item["Size"], item["LastModified"].timestamp())
            if not page["IsTruncated"]:
                return file_stats
            query["ContinuationToken"] = page["NextContinuationToken"]

    def _find_first_key(self) -> str | None:
        """Return the first key, or None. As in `LocalStore`, hidden files are skipped."""
        page = self._bucket.call_operation("list_objects_v2", Prefix=self._prefix, MaxKeys=100)
        keys = (item["Key"].removeprefix(self._prefix) for item in page.get("Contents", []))
        return next((key for key in keys if key and not key.startswith(".")), None)

    def is_empty(self) -> bool:
        return self._retry_request("", self._find_first_key) is None

    def delete_file(self, key: str) -> None:
        self._call_with_retries("delete_object", key)
