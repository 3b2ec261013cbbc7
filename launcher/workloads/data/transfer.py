"""Reads a URL as a stream that retries, and resumes at the byte where the connection broke."""

import http.client
import io
import os
import sys
import time
import urllib.error
import urllib.request
from typing import Any
from urllib.parse import urlsplit

from launcher.workloads.data.rate_limits import RateLimit
from launcher.workloads.stage_run import WorkloadError
from validations import signed_urls

_TIMEOUT = 60
# The waits before each further try. Progress starts them again.
_RETRY_WAITS = (0, 1, 2, 4, 8, 16)
_RETRYABLE_STATUSES = {408, 425, 429, 500, 502, 503, 504}


def hub_endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "https://huggingface.co").rstrip("/")


class ChangedError(WorkloadError):
    """The server's file is no longer the one whose start we have."""


class _HubAuthHandler(urllib.request.BaseHandler):
    """Adds the token at each step of a redirect, so that it goes to the hub and never to its storage hosts."""

    def http_request(self, request: urllib.request.Request) -> urllib.request.Request:
        if (token := os.environ.get("HF_TOKEN")) and request.full_url.startswith(hub_endpoint() + "/"):
            request.add_unredirected_header("Authorization", f"Bearer {token.strip()}")
        return request

    https_request = http_request


class RemoteFile(io.RawIOBase):
    def __init__(self, url: str, position: int = 0, version: str | None = None) -> None:
        """Opens the URL. To resume an earlier transfer, give its `position` and `version`."""
        self.position = position
        self.version = version
        self.size: int | None = None
        self._url = url
        self._public_url = url.partition("?")[0]
        self._response: http.client.HTTPResponse | None = None
        if urlsplit(url).scheme not in ("http", "https"):
            raise WorkloadError(
                f"{self._public_url}: only http and https addresses can be read. Copy it to a folder."
            )

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        waits, limit = iter(_RETRY_WAITS), RateLimit()
        while self.position != self.size:
            try:
                return self._read(buffer)
            except (OSError, http.client.HTTPException) as error:
                self._disconnect()
                if isinstance(error, urllib.error.HTTPError) and error.code not in _RETRYABLE_STATUSES:
                    raise WorkloadError(
                        f"{self._public_url} answered {error.code} {error.reason}. "
                        f"Check {self._what_to_check(error.code)}."
                    ) from None
                is_limited = isinstance(error, urllib.error.HTTPError) and error.code == 429
                if is_limited and limit.wait(self._public_url, getattr(error, "headers", {})):
                    continue
                if (wait := next(waits, None)) is None:
                    raise WorkloadError(
                        f"{self._public_url} failed {len(_RETRY_WAITS) + 1} times at byte {self.position} ({error}). "
                        "Check that this node reaches it."
                    ) from None
                print(
                    f"{self._public_url} broke off at byte {self.position} ({error}); trying again",
                    file=sys.stderr,
                )
                time.sleep(wait)
        return 0

    def close(self) -> None:
        self._disconnect()
        super().close()

    def _what_to_check(self, status: int) -> str:
        if status not in (401, 403):
            return "the address"
        if signed_urls.variable_of(self._url):
            return "that its signature has not expired; `resume` takes the key with a new URL"
        return "that you have access; on the hub, set hf_access_token"

    def _read(self, buffer: Any) -> int:
        response = self._response or self._connect()
        data = response.read1(len(buffer))
        if not data and self.size is not None and self.position < self.size:
            raise ConnectionError("the connection closed early")
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def _connect(self) -> http.client.HTTPResponse:
        url, login = signed_urls.for_request(self._url)
        request = urllib.request.Request(url, headers={"User-Agent": "recipe-launcher"})
        for name, value in login.items():
            request.add_unredirected_header(name, value)
        # One byte early, since a range that starts at the very end is an error.
        start = max(self.position - 1, 0)
        if start:
            request.add_header("Range", f"bytes={start}-")
        response: http.client.HTTPResponse = urllib.request.build_opener(_HubAuthHandler).open(
            request, timeout=_TIMEOUT
        )
        self._response = response
        start = start if response.status == 206 else 0
        size = None if response.length is None else start + response.length
        version = f"{response.headers.get('ETag') or response.headers.get('Last-Modified')} {size}"
        if self.position and version != self.version:
            raise ChangedError(
                f"{self._public_url} changed on the server while it was read. Run the stage again."
            )
        self.size, self.version = size, version
        while start < self.position:
            if not (known := response.read(min(self.position - start, 1 << 20))):
                raise ConnectionError("the connection closed early")
            start += len(known)
        return response

    def _disconnect(self) -> None:
        if self._response:
            self._response.close()
        self._response = None
