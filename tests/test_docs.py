"""The commands that README.md and docs/ show. docs/extending.md states the convention."""

import os
import re
import shlex
import subprocess
import sys
from itertools import takewhile
from pathlib import Path

import pytest

from launcher.cli.arguments import Parser
from launcher.cli.main import main
from launcher.cli.registry import VERBS
from tests.support.driver import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def blocks(page, *labels):
    found = re.findall(r"^( *)```(\w*)\n(.*?)^\1```$", page.read_text(), re.MULTILINE | re.DOTALL)
    return [re.sub(rf"(?m)^{indent}", "", text) for indent, label, text in found if label in labels]


def console_commands(page):
    """Each with the output that is shown beneath it."""
    text = "".join(blocks(page, "console")).replace("\\\n", " ")
    return [entry.partition("\n")[::2] for entry in re.split(r"(?m)^\$ ", text)[1:]]


def launcher_calls(page):
    """The arguments of each call in the blocks that cannot simply be run."""
    for line in "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines():
        if call := re.match(r"(?:\S*python3? main\.py|recipe-launcher)(.*)", line):
            yield list(
                takewhile(lambda word: word[:1] not in ("|", ">", "&"), shlex.split(call[1], comments=True))
            )


def with_shown_files(page, launcher):
    """A YAML block whose first line is a comment with a path is that file."""
    for text in blocks(page, "yaml"):
        if named := re.match(r"# ([\w/]+\.yaml)\b", text):
            launcher.write(named[1], text)


def pages_with(find):
    return [pytest.param(page, id=page.name) for page in PAGES if list(find(page))]


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with(console_commands))
def test_console_commands_work(page, launcher):
    with_shown_files(page, launcher)
    (launcher.folder / "main.py").symlink_to(ROOT / "main.py")
    env = {**os.environ, **launcher.env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for command, shown in console_commands(page):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=launcher.folder,
            env=env,
            capture_output=True,
            text=True,
        )
        is_refused = shown.startswith("error:")
        assert done.returncode == (2 if is_refused else 0), f"{command}\n{done.stdout}{done.stderr}"
        if is_refused:
            assert " ".join(shown.split()) in " ".join(done.stderr.split()), command


class Understood(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with(launcher_calls))
def test_other_launches_pass_as_dry_runs_and_other_verbs_are_understood(page, launcher, monkeypatch, capsys):
    with_shown_files(page, launcher)
    monkeypatch.chdir(launcher.folder)
    read = Parser.read

    def read_and_stop(parser, arguments):
        read(parser, arguments)
        raise Understood

    for arguments in launcher_calls(page):
        if arguments and arguments[0] in VERBS:
            with monkeypatch.context() as patch, pytest.raises(Understood):
                patch.setattr(Parser, "read", read_and_stop)
                main(arguments)
        elif not any(word.startswith("~/") for word in arguments):  # which would be configs of the reader's
            for script in re.findall(r"entry_script=(\w[\w/.]*)", " ".join(arguments)):
                launcher.write(script, "")
            assert main([*arguments, "--dry-run"]) == 0, f"{shlex.join(arguments)}\n{capsys.readouterr().err}"


def test_the_pages_have_commands_of_both_kinds_and_every_console_block_has_one():
    assert pages_with(console_commands)
    assert pages_with(launcher_calls)
    assert [
        page.name for page in PAGES for text in blocks(page, "console") if not text.startswith("$ ")
    ] == []


def test_links_lead_to_files_that_exist():
    links = [
        (page, link)
        for page in PAGES
        for link in re.findall(r"\]\(([\w./-]+)(?:#[\w-]*)?\)", page.read_text())
    ]
    assert links
    assert [f"{page.name}: {link}" for page, link in links if not (page.parent / link).exists()] == []
