"""Makes boto3 clients that retry, and puts AWS's errors in plain words."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

from validations.errors import ClusterError

_ATTEMPTS = 8
_SIGN_IN = "Sign in again (`aws sso login`, `aws configure`), or set AWS_PROFILE"
_CURES = {
    ("ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRetrievalError",
     "UnauthorizedSSOTokenError", "SSOTokenLoadError"): f"The AWS credentials have expired. {_SIGN_IN}",
    ("NoCredentialsError", "PartialCredentialsError", "ProfileNotFound",
     "CredentialRetrievalError"): f"There are no AWS credentials. {_SIGN_IN}",
    ("InvalidClientTokenId", "UnrecognizedClientException", "InvalidAccessKeyId", "SignatureDoesNotMatch",
     "InvalidSignatureException", "InvalidToken"): f"AWS does not accept the credentials. {_SIGN_IN}",
    ("AccessDenied", "AccessDeniedException", "403"):
        "A permission is missing. `doctor cluster=sm_jobs` checks them, and docs/sagemaker.md lists them",
    ("ResourceLimitExceeded",):
        "The account's quota is too low. Raise it in the Service Quotas console under Amazon SageMaker, "
        "or choose another instance_type or region",
    ("Throttling", "ThrottlingException", "SlowDown"): "AWS throttled every retry. Try again in a minute",
    ("NoSuchBucket",): "Create the bucket, or correct its name",
    ("EndpointConnectionError", "ConnectTimeoutError", "ReadTimeoutError"):
        "AWS cannot be reached. Check the network and the region",
}  # fmt: skip


class AwsError(ClusterError):
    def __init__(self, doing: str, error: BaseException) -> None:
        response = getattr(error, "response", None) or {}
        self.code: str = response.get("Error", {}).get("Code") or type(error).__name__
        self.detail: str = (response.get("Error", {}).get("Message") or str(error)).rstrip(".")
        self.is_refusal = 400 <= response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0) < 500
        """Unless AWS refused it, the call may have had its effect."""
        self.cure = next((cure for codes, cure in _CURES.items() if self.code in codes), "")
        super().__init__(
            f"cannot {doing}: {self.detail} ({self.code}).{f' {self.cure}.' if self.cure else ''}"
        )

    @property
    def is_absence(self) -> bool:
        if self.code == "ValidationException":
            return any(words in self.detail for words in ("not found", "Could not find", "does not exist"))
        return self.code in ("404", "NoSuchKey", "NoSuchEntity") or "NotFound" in self.code

    @property
    def is_denial(self) -> bool:
        return self.code == "403" or self.code.startswith("AccessDenied")


@contextmanager
def trying_to(doing: str, *, absent_ok: bool = False) -> Iterator[None]:
    """Turns boto3's errors into an AwsError. With `absent_ok`, a thing that does not exist only ends the block."""
    from boto3.exceptions import Boto3Error
    from botocore.exceptions import BotoCoreError, ClientError

    try:
        yield
    except (Boto3Error, BotoCoreError, ClientError) as error:
        # A failed upload hides the service's answer one level down.
        wraps = isinstance(error, Boto3Error) and isinstance(error.__context__, ClientError)
        plain = AwsError(doing, (wraps and error.__context__) or error)
        if not (absent_ok and plain.is_absence):
            raise plain from error


@cache
def session() -> Any:
    import boto3

    return boto3.Session()


@cache
def client(service: str, region: str) -> Any:
    """AWS_MAX_ATTEMPTS, where it is set, wins over our number of attempts."""
    from botocore.config import Config

    attempts = {} if "AWS_MAX_ATTEMPTS" in os.environ else {"total_max_attempts": _ATTEMPTS}
    config = Config(retries={"mode": "standard", **attempts}, connect_timeout=10, max_pool_connections=80)
    return session().client(service, region_name=region, config=config)


def paged(service: Any, operation: str, key: str, **arguments: object) -> Iterator[Any]:
    for page in service.get_paginator(operation).paginate(**arguments):
        yield from page.get(key, ())


def delete_secret(name: str, region: str) -> None:
    with trying_to(f"delete the secret {name}", absent_ok=True):
        client("secretsmanager", region).delete_secret(SecretId=name, ForceDeleteWithoutRecovery=True)
