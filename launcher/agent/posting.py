"""Posts a message to a webhook. No error here quotes the URL, which is a secret."""

from __future__ import annotations

import http.client
import json
import time
import urllib.error
import urllib.request
from collections.abc import Mapping
from urllib.parse import urlsplit

from launcher.agent.webhooks import FORMS, Notice, form_of, is_within

_TIMEOUT_SECONDS = 10
_TRIES = 3


def post(address: str, notice: Notice, proxies: Mapping[str, str]) -> str | None:
    """Returns what went wrong, if anything. `proxies` go over the environment's, by scheme; `no` is no_proxy."""
    form, url = form_of(address)
    proxies = {**urllib.request.getproxies(), **proxies}
    direct = proxies.get("no", "").split(",")
    is_direct = "*" in direct or any(is_within(urlsplit(url).hostname or "", name) for name in direct)
    # Without the usual handlers, every answer comes back as it is, and no redirect takes the message elsewhere.
    opener = urllib.request.OpenerDirector()
    opener.add_handler(urllib.request.ProxyHandler({} if is_direct else dict(proxies)))
    opener.add_handler(urllib.request.HTTPSHandler())
    opener.add_handler(urllib.request.HTTPHandler())
    opener.add_handler(urllib.request.UnknownHandler())
    body = json.dumps(FORMS[form](notice)).encode()
    # Discord refuses Python's own User-Agent.
    headers = {"Content-Type": "application/json", "User-Agent": "recipe-launcher"}
    for tried in range(1, _TRIES + 1):
        try:
            with opener.open(urllib.request.Request(url, body, headers), timeout=_TIMEOUT_SECONDS) as answer:
                status = answer.status
        except (OSError, ValueError, http.client.HTTPException) as error:
            cause = error.reason if isinstance(error, urllib.error.URLError) else error
            return f"it cannot be reached ({type(cause).__name__})"
        # Only these two say that the message was not taken, so that another try cannot double it.
        if status not in (429, 503) or tried == _TRIES:
            break
        time.sleep(tried)
    if 300 <= status < 400:
        return f"it redirects (status {status}), and redirects are not followed"
    return None if 200 <= status < 300 else f"it answered with status {status}"
