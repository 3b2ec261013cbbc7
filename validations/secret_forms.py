"""Recognises a secret by the name it stands under, by its form, or by its value in the environment.

This needs only the standard library, since error messages pass through it on every machine.
"""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from functools import cache, lru_cache
from typing import NamedTuple

from validations import signed_urls

HIDDEN = "***"
SIGNED_URL = "a URL with a password or signature"

_PASSWORDS = ("password", "passwd", "passphrase", "apikey", "accesskey", "secretkey", "authtoken", "sshpass")
_ACCOUNTS = frozenset(
    {
        *("access", "api", "auth", "bearer", "bot", "client", "deploy", "oauth", "private", "refresh"),
        *("anthropic", "aws", "comet", "gh", "git", "github", "gitlab", "hf", "hub", "huggingface", "mlflow"),
        *("neptune", "ngc", "openai", "secret", "session", "slack", "tracking", "wandb"),
    }
)
_OF_TOKENIZERS = frozenset(
    {"bos", "cls", "end", "eos", "eot", "image", "mask", "max", "pad", "per", "sep", "start", "stop", "unk"}
)
_OF_ALGORITHMS = frozenset({"backward", "first", "forward", "multi", "one", "second", "single", "two"})
_SWITCHES = frozenset({"disable", "no", "use"})
_WHERE_IT_IS = frozenset({"arn", "dir", "file", "length", "limit", "name", "path"})

_KNOWN_TOKEN = (
    r"(?<![\w-])(?:hf_(?=[a-z0-9]*[A-Z]|[a-z]{30})[A-Za-z0-9]{30,}|hf_[a-z0-9]{34}|gh[pousr]_[A-Za-z0-9]{30,}"
    r"|github_pat_\w{30,}|glpat-[\w-]{20,}|A[KS]IA[A-Z0-9]{16}\b|xox[abeprs]-[\w-]{20,}|AIza[\w-]{35}"
    r"|sk-(?:(?:ant|proj)-[\w-]{30,}|[A-Za-z0-9]{32,})|(?:nvapi-|wandb_v1_|pypi-AgE|dckr_pat_)[\w-]{20,}"
    r"|eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]{8,}|hooks\.slack\.com/services/\w+/\w+/\w+)"
)
_PRIVATE_KEY = (
    r"-----BEGIN [A-Z0-9 ]*PRIVATE KEY(?: BLOCK)?-----(?:\s|\\[rn])+[\w+/=:](?:[\w\s+/=:,\\]|-(?!----))*"
)
_VALUE = r"""(?P<secret>"[^"\n]*"|'[^'\n]*'|[^\s"',;&|)\]}]+)"""
_NAMED = (
    rf"(?<![\w/$?&{{])(?P<name>\w[\w-]{{0,80}})\\?={_VALUE}",
    rf"(?<![\w-])(?P<name>--?[A-Za-z][\w.-]*)[\"']?(?:[ \t]+|,[ \t]*)(?![\"']?-){_VALUE}",
    rf"""(?:(?<!\$)[{{,]\s*["']?|["'])(?P<name>[\w.-]+)["']?:\s*{_VALUE}""",
)
_IN_COMMANDS = (
    rf"(?i:authorization:\s*(?:bearer|basic|token)|(?:private-token|x-api-key):)\s*{_VALUE}",
    r"""\b(?:curl|wget)\b[^\n;|]*\s(?:-u\s*|--user[ =])["']?[^\s:]+:(?P<secret>[^\s"']+)""",
    rf"\b(?:login\b[^\n;|]*|sshpass)\s-p\s*{_VALUE}",
    r"\bwandb login\s+(?:--\S+\s+)*(?P<secret>[\w-]{40,})",
    rf"\baws configure set \S*(?:secret_access_key|session_token)\s+{_VALUE}",
)
_compiled = cache(re.compile)


class Found(NamedTuple):
    start: int
    end: int
    what: str
    """Describes the secret for a message, such as `the value of --token`."""


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)]


@cache
def is_secret_key(name: str) -> bool:
    """Returns whether a flag, or a key's last part, names a secret. `eos_token` and `label_key` do not."""
    *before, last = ["", *_words(name)]
    if last.endswith((*_PASSWORDS, "secret")):
        return not {"k", "kubernetes", "not", "pull"} & set(before)
    if last == "token":
        return before[-1] in _ACCOUNTS or before == [""]
    if last == "key":
        return before[-1] in _ACCOUNTS
    return last in ("pat", "pwd", "pass") and before[-1] in _ACCOUNTS | {"db", "mysql", "smtp", "docker"}


@cache
def is_secret_name(name: str) -> bool:
    """Returns whether a variable may hold a secret. It accepts more than `is_secret_key`, which costs nothing here."""
    words = _words(name)
    if not words or words[-1] in _WHERE_IT_IS or "disable" in words:
        return False
    pairs = zip(["", *words], words)  # noqa: B905 (Python 3.9 has no `strict`)
    return (
        is_secret_key(name)
        or words[-1] in ("pat", "pgpass", "authorization")
        or (words[-1] in ("pass", "pwd") and len(words) > 1 and words[-2] not in _OF_ALGORITHMS)
        or any(
            word.endswith((*_PASSWORDS, "secret", "token")) or word == "key"
            for previous, word in pairs
            if previous not in _OF_TOKENIZERS
        )
    )


@lru_cache(maxsize=4096)
def is_secret_value(name: str, value: str) -> bool:
    """Returns whether a value is a secret under this key, flag or variable. A switch, path or reference is not."""
    value = value.strip("\"'\\")
    words = _words(name)
    if not words or not _is_literal(value) or (words[0] in _SWITCHES and not value.startswith("hf_")):
        return False
    # One of AWS's keys in 64 starts with a slash.
    if value.startswith(("/", "./", "../", "~/")) and not (len(value) == 40 and _is_random(value)):
        return False
    if value.startswith(("<", "[", "{")) and not words[-1].startswith("pass"):
        return False
    if is_secret_key(name):
        return not (words[-1] == "token" and value.isdigit() and len(value) < 7)
    if words[-1] in ("credential", "credentials", "auth"):
        return _is_random(value) or bool(re.fullmatch(r"[\w.@-]+:[^/\s]\S*", value))
    if not is_secret_name(name):
        return False
    # A name that only may be a secret's, such as `cache_key`, needs a value that looks drawn at random.
    return _is_random(value) or (name.isupper() and words[-1] in ("token", "pat", "pass", "pwd", "pgpass"))


def _is_random(value: str) -> bool:
    return bool(re.fullmatch(r"(?=.*\d)(?=.*[a-z])(?=.*[A-Z])[A-Za-z0-9+/]{20,}=*", value))


def _is_literal(value: str) -> bool:
    is_nothing = value.lower() in ("", "true", "false", "none", "null", "0", "1", "empty", "...")
    return not is_nothing and not re.match(r"\$([{(A-Za-z_]|\d$)|`|\*\*\*", value)


def holds_credential(text: str) -> bool:
    """Returns whether the text of a file has a private key, or a token of a well-known shape."""
    has_key = text.startswith("PuTTY-User-Key-File-") or (
        "PRIVATE KEY" in text and _compiled(_PRIVATE_KEY).search(text)
    )
    return bool(has_key or _compiled(_KNOWN_TOKEN).search(text))


def environment_secrets() -> tuple[tuple[str, str], ...]:
    """Returns the names and values of the secrets in this environment that no ordinary text could equal."""
    named = ((name, os.environ[name]) for name in filter(is_secret_name, os.environ))
    return tuple(
        (name, value)
        for name, value in named
        if len(value) >= (13 if re.fullmatch(r"[a-z_-]+", value) else 8) and is_secret_value(name, value)
    )


@lru_cache(maxsize=4096)
def find_secrets(text: str, known: tuple[tuple[str, str], ...] = ()) -> Sequence[Found]:
    """Returns where secrets stand in a value, a shell line or a message. `known` is from `environment_secrets`."""
    return tuple(_find(text, known))


def _find(text: str, known: Sequence[tuple[str, str]]) -> Iterator[Found]:
    for name, value in known:
        for found in re.finditer(re.escape(value), text) if value in text else ():
            yield Found(*found.span(), f"the value of ${name}")
    if len(text) >= 20:
        for found in _compiled(_KNOWN_TOKEN).finditer(text):
            yield Found(*found.span(), "an access token")
    if "PRIVATE KEY" in text:
        yield from (Found(*found.span(), "a private key") for found in _compiled(_PRIVATE_KEY).finditer(text))
    for found in signed_urls.URL.finditer(text) if "://" in text else ():
        if signed_urls.is_signed(found[0]):
            yield Found(*found.span(), SIGNED_URL)
    if not re.search(r"token|key|secret|pass|pat\b|pwd|login|auth|credential|curl|wget", text, re.IGNORECASE):
        return
    # Looking ahead finds `--token=x` inside `script_args=--token=x` too.
    for pattern in _NAMED:
        for found in _compiled(f"(?={pattern})").finditer(text):
            if is_secret_value(found["name"].rpartition(".")[2], found["secret"]):
                yield Found(*found.span("secret"), f"the value of {found['name']}")
    for pattern in _IN_COMMANDS:
        for found in _compiled(pattern).finditer(text):
            if _is_literal(found["secret"].strip("\"'")):
                yield Found(*found.span("secret"), "a password or token")


def redact(text: str) -> str:
    """Returns the text with `***` for each secret. A signed URL keeps its host and path."""
    pieces, done = [], 0
    secrets = find_secrets(text, environment_secrets())
    for start, end, what in sorted(secrets, key=lambda found: (found.start, -found.end)):
        if start >= done:
            public = signed_urls.unsigned(text[start:end]).partition("?")[0] if what == SIGNED_URL else ""
            pieces += [text[done:start], f"{redact(public)}?{HIDDEN}" if public else HIDDEN]
        done = max(done, end)
    return "".join(pieces) + text[done:]
