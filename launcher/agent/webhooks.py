"""Puts a message in the form that a webhook's service takes."""

from __future__ import annotations

import re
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


def is_within(host: str, domain: str) -> bool:
    return f".{host}".endswith(f".{domain.strip().lstrip('.')}")


def form_of(address: str) -> tuple[str, str]:
    """Returns the name of the form and the URL. A prefix such as `slack+` chooses the form, and else the host does."""
    prefix, _, url = address.partition("+")
    if prefix in FORMS:
        return prefix, url
    host = urlsplit(address).hostname or ""
    known = (form for form, domains in _HOSTS.items() if any(is_within(host, domain) for domain in domains))
    return next(known, "json"), address
