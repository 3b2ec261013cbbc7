"""Checks `git.*` before a job queues for it, and pins a branch to its commit."""

import os
import re
import shutil
import subprocess
from functools import cache
from pathlib import Path
from typing import Any

from launcher.agent.git import TOKEN, git_environment
from launcher.plan import GitCode
from launcher.planning.forecasting.findings import Findings
from launcher.planning.schema import Config
from validations.errors import Fault, abbreviate, suggest
from validations.types import absolute_path

_KEY = "git.repo_url_or_path"


class References:
    """Caches what repositories, files and earlier runs say, so that all points of a sweep hear the same."""

    def __init__(self) -> None:
        self.of = cache(_references)
        self.uncommitted = cache(_uncommitted)
        self.stamps: dict[str, str | None] = {}
        self.findings = Findings()
        self.runs: dict[tuple[str, str], Any] = {}


def git_code(config: Config, faults: list[Fault], references: References) -> GitCode | None:
    git = config.launch.git
    url = git.repo_url_or_path
    if not url:
        if git.branch or git.commit:
            faults.append(Fault(_KEY, "needs a value, since a branch or commit is given", f"Add {_KEY}=URL"))
        return None
    if re.match(r"https?://([^/@]*:[^/@]*|[^/@]{20,})@", url):
        faults.append(Fault(_KEY, "holds a password or token, which would be saved", "Move it to git.token"))
        return None
    is_local = ":" not in url or os.path.exists(url)
    code = GitCode(absolute_path(url) if is_local else url, git.branch, git.commit)
    # A dry run needs no network. And a remote cluster may reach a server that this machine cannot.
    if (config.launch.dry_run and not is_local) or not shutil.which("git"):
        return code
    refs, error = references.of(code.url, git.token.value if git.token else None)
    if error:
        if config.cluster.shares_files:
            faults.append(Fault(_KEY, f"cannot be read: {error}", "Check the address and git.token", url))
        return code
    wanted = (f"refs/heads/{git.branch}", f"refs/tags/{git.branch}^{{}}", f"refs/tags/{git.branch}")
    commit = next((refs[name] for name in (wanted if git.branch else ("HEAD",)) if name in refs), None)
    if git.branch and not commit:
        names = {re.sub(r"^refs/\w+/|\^\{\}$", "", name) for name in refs if name != "HEAD"}
        cure = suggest(git.branch, names)
        faults.append(Fault("git.branch", f"{url} has no such branch or tag", cure, git.branch))
    is_here = is_local or url.startswith("file://")
    if is_here and not git.commit and commit and commit == refs.get("HEAD"):
        folder = code.url.removeprefix("file://")
        if files := references.uncommitted(folder, git.branch, config.launch.base_results_dir):
            some = abbreviate(files, 5)
            problem = f"has changes that are not committed, and the job gets a clone without them: {some}"
            cure = "Commit them, or add git.commit=HEAD to launch the last commit as it is"
            faults.append(Fault(_KEY, problem, cure, url))
    return GitCode(code.url, git.branch, refs.get("HEAD") if git.commit == "HEAD" else git.commit or commit)


def _git(*arguments: str, **options: Any) -> subprocess.CompletedProcess[str]:
    return subprocess.run(
        ["git", *arguments],
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        **options,
    )


def _uncommitted(folder: str, branch: str | None, results: str) -> list[str]:
    """Lists the edited files and new programs of a working tree, unless it is on another branch than `branch`."""
    options = ("--porcelain", "-z", "--no-renames", "--branch", "--untracked-files=all")
    done = _git("--no-optional-locks", "-C", folder, "status", *options)
    heading, *entries = done.stdout.split("\0")
    # A bare repository has no working tree, and there git fails.
    if done.returncode or branch not in (None, heading.removeprefix("## ").partition("...")[0]):
        return []
    return [
        name
        for state, name in ((entry[:2], entry[3:]) for entry in entries if entry)
        if state != "??" or (name.endswith((".py", ".sh")) and not Path(folder, name).is_relative_to(results))
    ]


def _references(url: str, token: str | None) -> tuple[dict[str, str], str]:
    """Returns the commits by reference, or else git's error message."""
    environment = git_environment(url, {**os.environ, TOKEN: token or ""})
    try:
        done = _git(
            "ls-remote", "--", url, "HEAD", "refs/heads/*", "refs/tags/*", env=environment, timeout=30
        )
    except subprocess.TimeoutExpired:
        return {}, "no answer in 30 seconds"
    if done.returncode:
        return {}, done.stderr.strip().partition("\n")[0].removeprefix("fatal: ") or "git failed"
    return {name: commit for commit, name in (line.split("\t") for line in done.stdout.splitlines())}, ""
