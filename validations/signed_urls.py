"""Handles URLs that carry a credential. A run stores them without it, and names the variable that has it.

    https://host/a.jsonl?X-Amz-Signature=...   is stored as   https://host/a.jsonl?from-env=URL_SECRET_3F2A9C1B

Only the code that sends the request looks the variable up, so nothing that a job writes can hold the signature.
"""

from __future__ import annotations

import base64
import hashlib
import os
import re
from urllib.parse import unquote

VARIABLE_PREFIX = "URL_SECRET_"

URL = re.compile(r"""\b[a-zA-Z][\w+.-]{0,30}://[^\s"'<>]+""")

_PARTS = re.compile(r"(?P<scheme>[^:]*)://(?:(?P<login>[^/?#]*)@)?(?P<place>[^?#]*)\??(?P<query>[^#]*)")
_CREDENTIAL = re.compile(
    r"sig|(.*[-_])?(signature|token|password|secret|api_?key|jwt|hmac)|tempauth|rlkey|authkey",
    re.IGNORECASE,
)
# What changes when S3, CloudFront, Cloud Storage or Azure sign the same file again.
_OF_THE_SIGNING = re.compile(
    r"x-(amz|goog)-.*|awsaccesskeyid|googleaccessid|expires|policy|key-pair-id|s[vtepri]|spr|sip|srt|ss|sk\w+",
    re.IGNORECASE,
)
_STORED = re.compile(rf"[?&]from-env=({VARIABLE_PREFIX}[0-9A-F]{{8}})\b")


def _is_credential(parameter: str) -> bool:
    name, _, value = parameter.partition("=")
    is_long_key = name.lower() == "key" and re.fullmatch(r"[\w-]{24,}", value)
    return bool(is_long_key or _CREDENTIAL.fullmatch(name.rstrip("\\"))) and _is_literal(value)


def _is_literal(value: str) -> bool:
    return bool(value) and not value.startswith(("$", "`", "{", "***"))


def is_signed(url: str) -> bool:
    """Returns whether a URL has a password, a token as its user's name, or a signature or token in its query."""
    if not (parts := _PARTS.match(url)):
        return False
    # Enroot writes docker://user@registry#image, and Azure abfss://container@account.
    user, colon, password = re.sub(r"\$\{.*?\}", "$", parts["login"] or "").partition(":")
    is_token = parts["scheme"].endswith(("http", "https")) and len(user) >= 20 and _is_literal(user)
    return (_is_literal(password) if colon and password else is_token) or any(
        map(_is_credential, parts["query"].split("&"))
    )


def unsigned(url: str) -> str:
    """Returns the URL without its credential. The result is the same however often the file is signed."""
    parts = _PARTS.match(url)
    assert parts, "only a URL has a signature"
    query = "&".join(
        parameter
        for parameter in parts["query"].split("&")
        if not _is_credential(parameter)
        and not _OF_THE_SIGNING.fullmatch(parameter.partition("=")[0].rstrip("\\"))
    )
    return f"{parts['scheme']}://{parts['place']}?{query}".removesuffix("?")


def stored(url: str) -> str:
    """Returns what stands for a signed URL in a run's files."""
    public = unsigned(url)
    digest = hashlib.sha256(public.encode(errors="surrogateescape")).hexdigest()[:8].upper()
    return f"{public}{'&' if '?' in public else '?'}from-env={VARIABLE_PREFIX}{digest}"


def variable_of(url: str) -> str | None:
    """Returns the variable that holds the whole URL, if this is a stored one."""
    found = _STORED.search(url)
    return found[1] if found else None


def for_request(url: str) -> tuple[str, dict[str, str]]:
    """Returns the address to request, and headers that must not follow a redirect. Show neither in a message."""
    whole = os.environ.get(variable_of(url) or "") or url
    parts = _PARTS.match(whole)
    if not parts or parts["login"] is None:
        return whole, {}
    user, _, password = parts["login"].partition(":")
    login = base64.b64encode(f"{unquote(user)}:{unquote(password)}".encode()).decode()
    return whole.replace(f"{parts['login']}@", "", 1), {"Authorization": f"Basic {login}"}


def is_renewal(old: object, new: object) -> bool:
    """Returns whether a key that held signed URLs in clear now holds the same ones as they are stored."""
    if isinstance(old, list) and isinstance(new, list):
        return len(old) == len(new) and all(map(is_renewal, old, new))
    return old == new or (isinstance(old, str) and is_signed(old) and stored(old) == new)
