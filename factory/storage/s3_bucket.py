"""Requests to one S3 bucket, with retries for transient failures and one-line errors for permanent ones."""

import functools
import os
import re
import threading
import uuid
from collections.abc import Callable
from typing import Any

import boto3
import urllib3
from botocore import exceptions
from botocore.config import Config

from fpfactory.core.errors import FactoryError, MissingFileError
from fpfactory.storage.backoff import TransientError, retry_with_backoff

RETRY_TIMEOUT_SECONDS = 300.0  # how long a running job retries a failing request
INITIAL_RETRY_TIMEOUT_SECONDS = 2.0  # if a server has never responded, its address is probably wrong
_NO_CREDENTIALS_TIMEOUT_SECONDS = 20.0  # after this time, assume that the node has no credentials
_CONNECTION_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)
_CREDENTIAL_REFRESH_ERRORS = (
    exceptions.CredentialRetrievalError,
    exceptions.MetadataRetrievalError,
    exceptions.TokenRetrievalError,
    RuntimeError,  # botocore's, when a refresh brings credentials that have already expired
)
_TRANSIENT_STATUSES = {408, 429, 500, 502, 503, 504}
_TRANSIENT_CODES = {
    "RequestTimeout",
    "IncompleteBody",
    "BadDigest",
    "ConditionalRequestConflict",
    "OperationAborted",
    "SlowDown",
}
# Error codes of S3 and STS.
_STALE_CREDENTIAL_CODES = {"ExpiredToken", "TokenRefreshRequired", "Throttling", "IDPCommunicationError"}
_CREDENTIALS_HINT = "check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"
# Such an endpoint is not passed to boto3, so that it follows redirects to other regions.
_AWS_ENDPOINT = re.compile(r"https://s3(\.[\w-]+)?\.amazonaws\.com")
_client_creation_lock = threading.Lock()


class _RequestError(TransientError):
    """The same request may succeed when it is sent again."""


class _NoCredentialsError(_RequestError):
    max_timeout_seconds = _NO_CREDENTIALS_TIMEOUT_SECONDS


@functools.lru_cache(64)
def _get_cached_client(_cache_key: tuple[int, str], endpoint: str | None, region: str | None) -> Any:
    """Return the boto3 client for `_cache_key`, which is (process id, session id).

    A client is not fork-safe, and a new session may have new credentials.
    """
    config = Config(
        retries={"total_max_attempts": 1},  # `retry_request` retries, and also covers truncated bodies
        connect_timeout=5,
        max_pool_connections=32,
        request_checksum_calculation="when_required",  # many compatible servers reject the default
        response_checksum_validation="when_required",
    )
    with _client_creation_lock:
        return boto3.Session().client("s3", endpoint_url=endpoint, region_name=region, config=config)


def get_http_status(error: exceptions.ClientError) -> int:
    """Return the HTTP status code of the response that caused `error`."""
    return error.response["ResponseMetadata"]["HTTPStatusCode"]


class S3BucketClient:
    """A picklable client. It carries its endpoint to workers, but never credentials: each node resolves its own.

    Args:
        name: The bucket name.

    Raises:
        FactoryError: The AWS configuration is invalid.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._session_id = uuid.uuid4().hex
        self._endpoint: str | None = None
        self._region: str | None = None
        try:
            meta = self.retry_request(f"s3://{name}", self._get_client, INITIAL_RETRY_TIMEOUT_SECONDS).meta
        except ValueError as error:
            raise FactoryError(f"cannot use s3://{name}: {error}") from None
        self._endpoint = None if _AWS_ENDPOINT.fullmatch(meta.endpoint_url) else meta.endpoint_url
        self._region = meta.region_name

    def _get_client(self) -> Any:
        return _get_cached_client((os.getpid(), self._session_id), self._endpoint, self._region)

    def call_operation(self, operation: str, **arguments: Any) -> Any:
        """Call the boto3 method `operation` on this bucket once, and return its response."""
        return getattr(self._get_client(), operation)(Bucket=self.name, **arguments)

    def retry_request[T](self, uri: str, request: Callable[[], T], timeout_seconds: float = RETRY_TIMEOUT_SECONDS) -> T:
        """Call `request`, and retry transient failures.

        Args:
            uri: The location that error messages name.
            request: A function that calls `call_operation` and is safe to repeat.
            timeout_seconds: How long to retry, counted from the first failure.

        Returns:
            The result of `request`.

        Raises:
            MissingFileError: The key does not exist.
            FactoryError: The failure is permanent, or the timeout has expired.
        """
        return retry_with_backoff(lambda: self._send_request(uri, request), _RequestError, timeout_seconds)

    def _reset_client(self) -> None:
        """Force a new boto3 client, since only a new one resolves the credentials again."""
        self._session_id = uuid.uuid4().hex

    def _send_request[T](self, uri: str, request: Callable[[], T]) -> T:
        """Make one attempt, and translate its failure into a `_RequestError` or a permanent `FactoryError`."""
        try:
            return request()
        except _CONNECTION_ERRORS as error:
            raise _RequestError(_format_unreachable_message(uri, type(error).__name__)) from None
        except exceptions.ClientError as error:
            code = error.response["Error"].get("Code", "")
            status = get_http_status(error)
            if code in _STALE_CREDENTIAL_CODES:
                self._reset_client()
                raise _RequestError(_format_refusal_message(uri, code)) from None
            if status in _TRANSIENT_STATUSES or code in _TRANSIENT_CODES:
                raise _RequestError(_format_unreachable_message(uri, code)) from None
            raise self._create_permanent_error(uri, status, code) from None
        except exceptions.NoCredentialsError:
            self._reset_client()
            raise _NoCredentialsError(f"no credentials for {uri}: {_CREDENTIALS_HINT}") from None
        except _CREDENTIAL_REFRESH_ERRORS as error:
            if isinstance(error, RuntimeError) and "credentials" not in str(error):
                raise
            raise _RequestError(f"cannot refresh the credentials for {uri} ({error}): {_CREDENTIALS_HINT}") from None
        except exceptions.BotoCoreError as error:
            raise FactoryError(f"cannot use {uri}: {error}") from None

    def _create_permanent_error(self, uri: str, status: int, code: str) -> FactoryError:
        if code == "NoSuchBucket":
            return FactoryError(f"the bucket {self.name} does not exist: create it, or correct the URI")
        if code == "InvalidBucketName":
            return FactoryError(f"the S3 server allows no bucket named {self.name}: correct the URI")
        if status == 404:
            return MissingFileError(f"{uri} does not exist")
        if status in (401, 403) or "Token" in code:
            return FactoryError(_format_refusal_message(uri, code))
        return FactoryError(f"the S3 server refused {uri} ({status} {code})")


def _format_unreachable_message(uri: str, cause: str) -> str:
    return f"cannot reach {uri} ({cause}): check the server and AWS_ENDPOINT_URL"


def _format_refusal_message(uri: str, code: str) -> str:
    return f"the credentials were refused for {uri} ({code}): {_CREDENTIALS_HINT}"
