"""Flight storage in an S3-compatible bucket.

- Credentials come only from the environment or the shared credentials file. The default provider chain
  would also contact an instance metadata address, which the user did not specify.
- The endpoint is AWS_ENDPOINT_URL, or Amazon's if that is not set. It may contain a password, so client
  errors are redacted, and are not chained to the error that is raised.
"""

import logging
import re
import secrets
from collections.abc import Iterator
from contextlib import closing, contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import CredentialResolver, EnvProvider, SharedCredentialProvider
from botocore.exceptions import BotoCoreError, ClientError

from skytally.common.errors import InputError
from skytally.common.files import compute_sha256
from skytally.flightlog.directory import MANIFEST_FILE, MAX_LOG_FILE_BYTES
from skytally.upload.receiver import UnreachableError

if TYPE_CHECKING:
    from mypy_boto3_s3 import S3Client

logger = logging.getLogger(__name__)

_LOCK_DIRECTORY = ".locks"  # no flight name starts with a dot
_CLIENT_CONFIG = Config(
    connect_timeout=10,
    read_timeout=60,
    retries={"total_max_attempts": 2},
    # Some compatible servers lack the newer checksums, and verification reads every file back.
    request_checksum_calculation="when_required",
    response_checksum_validation="when_required",
)
_URL_USERINFO_PATTERN = re.compile(r"(?<=://)\S*@")


class S3Store:
    """An ObjectStore under `prefix` in `bucket`. It raises InputError if the AWS settings are invalid."""

    def __init__(self, bucket: str, prefix: str) -> None:
        self._bucket = bucket
        self._prefix = f"{prefix}/" if prefix else ""
        self._client = _create_client()
        endpoint = self._client.meta.endpoint_url.rpartition("@")[2]
        self.name = f"s3://{bucket}/{prefix} at {endpoint}"

    def reserve_name(self, flight_name: str, manifest_json: bytes) -> None:
        if self.get_file_sizes(flight_name):
            return
        key = self._get_object_key(flight_name, MANIFEST_FILE)
        with self._translate_errors("PreconditionFailed"):  # another uploader won the race
            try:
                self._client.put_object(Bucket=self._bucket, Key=key, Body=manifest_json, IfNoneMatch="*")
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != HTTPStatus.NOT_IMPLEMENTED:
                    raise
                logger.info("%s does not implement If-None-Match; using a lock object", self.name)
                self._reserve_name_with_lock(flight_name, manifest_json)

    def _reserve_name_with_lock(self, flight_name: str, manifest_json: bytes) -> None:
        """Store the manifest without a conditional write, unless another flight has or is taking the name.

        Each uploader writes its lock object and then lists all of them, so of two concurrent uploaders at
        least one sees the other's lock or manifest. Locks for the same manifest do not conflict, so one that
        a power loss left behind does not block its own flight.
        """
        lock_directory, digest = f"{_LOCK_DIRECTORY}/{flight_name}", compute_sha256(manifest_json)
        lock_name = f"{digest}-{secrets.token_hex(8)}"
        self.write_file(lock_directory, lock_name, b"")
        try:
            is_contended = any(not name.startswith(digest) for name in self.get_file_sizes(lock_directory))
            if not is_contended and not self.get_file_sizes(flight_name):
                self.write_file(flight_name, MANIFEST_FILE, manifest_json)
        finally:
            self.delete_file(lock_directory, lock_name)

    def get_file_sizes(self, flight_name: str) -> dict[str, int]:
        prefix = self._get_object_key(flight_name, "")
        with self._translate_errors():
            pages = self._client.get_paginator("list_objects_v2").paginate(Bucket=self._bucket, Prefix=prefix)
            entries = [entry for page in pages for entry in page.get("Contents", [])]
        return {entry["Key"].removeprefix(prefix): entry["Size"] for entry in entries}

    def read_file(self, flight_name: str, file_name: str) -> bytes | None:
        key = self._get_object_key(flight_name, file_name)
        with self._translate_errors("NoSuchKey"):
            response = self._client.get_object(Bucket=self._bucket, Key=key)
            with closing(response["Body"]) as body:
                return body.read() if response["ContentLength"] <= MAX_LOG_FILE_BYTES else None
        return None

    def write_file(self, flight_name: str, file_name: str, data: bytes) -> None:
        key = self._get_object_key(flight_name, file_name)
        with self._translate_errors():
            self._client.put_object(Bucket=self._bucket, Key=key, Body=data)

    def delete_file(self, flight_name: str, file_name: str) -> None:
        key = self._get_object_key(flight_name, file_name)
        with self._translate_errors("NoSuchKey"):
            self._client.delete_object(Bucket=self._bucket, Key=key)

    def _get_object_key(self, flight_name: str, file_name: str) -> str:
        return f"{self._prefix}{flight_name}/{file_name}"

    @contextmanager
    def _translate_errors(self, *ignored_codes: str) -> Iterator[None]:
        """Suppress the S3 errors in `ignored_codes`, and raise UnreachableError for other client errors."""
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            if not isinstance(error, ClientError) or error.response["Error"].get("Code") not in ignored_codes:
                raise UnreachableError(f"{self.name}: {_redact_error(error)}") from None


def _create_client() -> "S3Client":
    session = botocore.session.get_session()
    session.set_config_variable("defaults_mode", "legacy")  # "auto" queries instance metadata for a region
    try:
        file_provider = SharedCredentialProvider(
            session.get_config_variable("credentials_file"), session.profile
        )
        session.register_component("credential_provider", CredentialResolver([EnvProvider(), file_provider]))
        if session.get_credentials() is None:
            raise InputError(
                "no S3 credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or put them in ~/.aws/credentials"
            )
        return boto3.Session(botocore_session=session).client("s3", config=_CLIENT_CONFIG)
    except (BotoCoreError, ValueError) as error:
        raise InputError(f"invalid S3 settings: {_redact_error(error)}") from None


def _redact_error(error: Exception) -> str:
    """Return the message of `error` without the user name and password of any URL in it."""
    return _URL_USERINFO_PATTERN.sub("", str(error))
