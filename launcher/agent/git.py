"""Builds git commands that keep the token out of every file and argument."""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path

TOKEN = "GIT_TOKEN"
_HELPER = f'!answer() {{ echo username=x-access-token; echo "password=${TOKEN}"; }}; answer'


def git_environment(url: str, environment: Mapping[str, str]) -> dict[str, str]:
    result = {**environment, "GIT_TERMINAL_PROMPT": "0"}
    server = re.match(r"https?://[^/]+", url)
    if server and environment.get(TOKEN):
        # The empty helper drops the user's own, which might store the token. Other servers never see it.
        first = int(environment.get("GIT_CONFIG_COUNT") or 0)
        for index, value in enumerate(("", _HELPER), first):
            result[f"GIT_CONFIG_KEY_{index}"] = f"credential.{server[0]}.helper"
            result[f"GIT_CONFIG_VALUE_{index}"] = value
        result["GIT_CONFIG_COUNT"] = str(first + 2)
    return result


def checkout_commands(url: str, branch: str | None, commit: str | None, target: Path) -> list[list[str]]:
    inside = ["git", "-C", str(target), "-c", "advice.detachedHead=false"]
    return [
        [
            "git",
            "clone",
            "--quiet",
            "--no-checkout",
            *(["--branch", branch] if branch else []),
            "--",
            url,
            str(target),
        ],
        [*inside, "checkout", "--quiet", commit or "HEAD", "--"],
        [*inside, "submodule", "update", "--quiet", "--init", "--recursive"],
        [*inside, "--no-pager", "log", "-1", "--format=at commit %H"],
    ]
