"""Puts a message in the form that a webhook's service takes, and posts it. No error here quotes the URL."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Callable, Mapping
from typing import Any
from urllib.parse import urlsplit

Notice = Mapping[str, Any]
"""This is the plain JSON form. The other forms show its `text`."""

LONGEST_TEXT = 950
"""Discord takes 2,000 characters, however it counts those beyond 16 bits. Teams takes 28 KB, and Slack more."""

_HOSTS = {
    "slack": ("hooks.slack.com", "hooks.slack-gov.com"),
    "teams": ("logic.azure.com", "api.powerplatform.com"),
    "discord": ("discord.com", "discordapp.com"),
}
_TIMEOUT_SECONDS = 10
_TRIES = 3


def _slack(notice: Notice) -> object:
    text = notice["text"].replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    # Services that copy Slack's form, such as Mattermost, ping on a bare @channel.
    return {"text": re.sub(r"\B@", "@\u200b", text), "mrkdwn": False, "unfurl_links": False}


def _teams(notice: Notice) -> object:
    # A TextBlock would read Markdown, and a TextRun does not.
    body = [
        {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": line}]}
        for line in notice["text"].splitlines()
    ]
    card = {
        "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": body,
    }
    attachment = {
        "contentType": "application/vnd.microsoft.card.adaptive",
        "contentUrl": None,
        "content": card,
    }
    return {"type": "message", "attachments": [attachment]}


def _discord(notice: Notice) -> object:
    text = notice["text"].replace("`", "'")
    return {"content": f"```\n{text}\n```", "allowed_mentions": {"parse": []}}


FORMS: dict[str, Callable[[Notice], object]] = {
    "slack": _slack,
    "teams": _teams,
    "discord": _discord,
    "json": dict,
}


def _is_within(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain.strip().lstrip('.')}")


def form_of(address: str) -> tuple[str, str]:
    """Returns the name of the form and the URL. A prefix such as `slack+` chooses the form, and else the host does."""
    prefix, _, url = address.partition("+")
    if prefix in FORMS:
        return prefix, url
    host = urlsplit(address).hostname or ""
    known = (form for form, domains in _HOSTS.items() if any(_is_within(host, domain) for domain in domains))
    return next(known, "json"), address


def post(address: str, notice: Notice, proxies: Mapping[str, str]) -> str | None:
    """Returns what went wrong, if anything. `proxies` go over the environment's, by scheme; `no` is no_proxy."""
    # Most jobs send nothing, and this import would slow the start of each.
    import http.client
    import urllib.request

    form, url = form_of(address)
    proxies = {**urllib.request.getproxies(), **proxies}
    direct = proxies.get("no", "").split(",")
    is_direct = "*" in direct or any(_is_within(urlsplit(url).hostname or "", name) for name in direct)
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
