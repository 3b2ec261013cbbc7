"""Makes the hub's library wait out rate limits but not a missing network, and lets one rank ask the API for all.

The library retries only some of its calls after a 429, and transformers takes a refused call for a missing file.
"""

import hashlib
import importlib
import json
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

from launcher.agent import contract
from launcher.workloads.data.rate_limits import RateLimit

# These describe a repository. Tokens and signed addresses must not pass through the ranks' store.
_LISTING = re.compile(r"/api/(models|datasets)/[^/]+(/[^/]+)?(/(tree|revision)/.*)?$")
_SHARED_HEADERS = (
    "content-type",
    "link",
    "location",
    "retry-after",
    "ratelimit",
    "x-error-code",
    "x-error-message",
)
_MODEL = re.compile(r"^/api/models/(?P<listed>.+?)(/(tree|revision)/|$)|^/(?P<fetched>.+?)/resolve/")
_POLL_SECONDS = 0.05
_CONNECT_SECONDS = 10
_CONNECTION_TRIES = 2


@dataclass
class _SharedAnswers:
    """The first rank to make a call makes it, and the others take its answer. They need not call in step."""

    store: Any = None
    calls: Counter[str] = field(default_factory=Counter)

    def answer(self, http: Any, request: Any, ask: Callable[[], Any]) -> Any:
        # A rank's second call gets a second answer, so that a retry is one.
        self.calls[url := str(request.url)] += 1
        words = f"{os.environ.get(contract.ATTEMPT_TOKEN)} {self.calls[url]} {url}"
        key, store = f"hub/{hashlib.sha256(words.encode()).hexdigest()}", self.store
        if store.add(f"{key}/ranks", 1) == 1:
            shared: dict[str, Any] = {}
            try:
                response = ask()
                headers = {
                    name: response.headers[name] for name in _SHARED_HEADERS if name in response.headers
                }
                shared = {"status_code": response.status_code, "headers": headers, "text": response.text}
            except http.TransportError as error:
                shared = {"error": type(error).__name__, "message": str(error)}
                raise
            finally:
                store.set(key, json.dumps(shared))
            return response
        # Waiting in the store itself would end at its time-out.
        while not store.check([key]):
            time.sleep(_POLL_SECONDS)
        shared = json.loads(store.get(key))
        if "error" in shared:
            raise getattr(http, shared["error"], http.TransportError)(shared["message"], request=request)
        return http.Response(**shared, request=request) if shared else ask()


@dataclass
class _Reach:
    """Tells a node with no network from a hub that falters. The library would retry each call for 23 seconds."""

    has_answered: bool = False
    failures: int = 0

    def leave_to_the_cache(self, path: str) -> None:
        """Fails as offline mode does, if the hub has never been reached and the cache has this call's model."""
        from huggingface_hub import constants, errors

        if self.has_answered or self.failures < _CONNECTION_TRIES or not (found := _MODEL.search(path)):
            return
        name = found["listed"] or found["fetched"]
        if os.path.isdir(f"{constants.HF_HUB_CACHE}/models--{name.replace('/', '--')}/snapshots"):
            raise errors.OfflineModeIsEnabled(
                f"this node cannot reach the hub, so {name} must be in its cache"
            )


_SHARED = _SharedAnswers()


def share_answers(store: Any) -> None:
    """Shares the API's answers through this store of torch.distributed. None ends that."""
    _SHARED.store, _SHARED.calls = store, Counter()


@cache
def install() -> None:
    """Replaces the library's client. Call it before using the hub."""
    import huggingface_hub

    # Trainium's environment has a release from before this function.
    if not hasattr(huggingface_hub, "set_client_factory"):
        return
    usual = huggingface_hub.get_session()
    # Its releases differ in which HTTP library they use.
    http: Any = importlib.import_module(type(usual).__module__.partition(".")[0])

    reach = _Reach()

    class Client(http.Client):
        def send(self, request: Any, **options: Any) -> Any:
            ask = partial(self._send_within_limits, request, options)
            is_listing = request.method == "GET" and _LISTING.search(request.url.path)
            is_shared = _SHARED.store is not None and is_listing and not options.get("stream")
            reach.leave_to_the_cache(request.url.path)
            try:
                response = _SHARED.answer(http, request, ask) if is_shared else ask()
            except (http.ConnectError, http.ConnectTimeout):
                reach.failures += 1
                reach.leave_to_the_cache(request.url.path)
                raise
            reach.has_answered = True
            return response

        def _send_within_limits(self, request: Any, options: dict[str, Any]) -> Any:
            limit, can_repeat = RateLimit(), isinstance(request.stream, http.ByteStream)
            while True:
                response = super().send(request, **options)
                is_limited = response.status_code == 429 and can_repeat
                if not (is_limited and limit.wait(str(request.url), response.headers)):
                    return response
                response.close()

    hooks, timeout = usual.event_hooks, http.Timeout(None, connect=_CONNECT_SECONDS)
    huggingface_hub.set_client_factory(
        lambda: Client(event_hooks=hooks, follow_redirects=True, timeout=timeout)
    )
