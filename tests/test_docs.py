"""Runs the commands that README.md and docs/ show. Each page starts in an empty folder.

- In a `console` block, each line that starts with `$ ` is run. It must succeed, or be refused if the text beneath it
  starts with `error:`. A refusal or a dry run must print that text, in which `...` stands for anything.
- In an `sh` or `bash` block, each launch must pass as a dry run, and each verb's arguments must parse. So must those
  of a `console` block beneath the line `<!-- not run -->`, which is for slow commands and those that need a cluster.
  A launch that names a folder under `~/` is left out.
- A block whose first line is a comment with a file's path is that file. A `pyproject.toml` counts as installed.
"""

import os
import re
import shlex
import subprocess
import sys
import tomllib
from itertools import takewhile
from pathlib import Path

import pytest

from launcher.cli.arguments import Parser
from launcher.cli.main import main
from launcher.cli.registry import VERBS
from tests.support.driver import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
TUTORIAL = ROOT / "docs/tutorial.md"
"""It needs the hub and llama.cpp, and has a test of its own."""
BLOCK = re.compile(r"^( *<!-- not run -->\n)?( *)```(\w*)\n(.*?)^\2```$", re.MULTILINE | re.DOTALL)


def blocks(page, *labels):
    """Returns the blocks with these labels. One that is marked `not run` has that as its label."""
    return [
        re.sub(rf"(?m)^{indent}", "", text)
        for mark, indent, label, text in BLOCK.findall(page.read_text())
        if ("not run" if mark else label) in labels
    ]


def console_commands(page, label="console"):
    """Returns each command with the output that is shown beneath it."""
    text = "".join(blocks(page, label)).replace("\\\n", " ")
    return [entry.partition("\n")[::2] for entry in re.split(r"(?m)^\$ ", text)[1:]]


def launcher_calls(page):
    """Yields the arguments of each call in the blocks that are not run."""
    lines = "".join(blocks(page, "sh", "bash")).replace("\\\n", " ").splitlines()
    for line in [*lines, *(command for command, _ in console_commands(page, "not run"))]:
        if call := re.match(r"(?:\S*python3? main\.py|recipe-launcher)(.*)", line):
            yield list(
                takewhile(lambda word: word[:1] not in ("|", ">", "&"), shlex.split(call[1], comments=True))
            )


def write_shown_files(page, launcher):
    for name in ("main.py", "examples"):
        (launcher.folder / name).symlink_to(ROOT / name)
    for text in blocks(page, "yaml", "python", "toml"):
        if named := re.match(r"# ([\w/]+\.(yaml|py|toml))\b", text):
            launcher.write(named[1], text)


def install_entry_points(package):
    """Writes the metadata that pip would, so that the folder's entry points are found once it is on the path."""
    project = tomllib.loads((package / "pyproject.toml").read_text())["project"]
    metadata = package / f"{package.name}-{project['version']}.dist-info"
    metadata.mkdir()
    lines = []
    for group, points in project["entry-points"].items():
        lines += [f"[{group}]", *(f"{name} = {target}" for name, target in points.items())]
    (metadata / "entry_points.txt").write_text("\n".join(lines))


def shows(shown, printed):
    """Says whether `printed` has the shown text, whatever the spacing and the runs' random suffixes."""

    def plain(text):
        return " ".join(re.sub(r"(results/[\w.-]+-)[a-z0-9]{5}\b", r"\1", text).split())

    pattern = ".*".join(re.escape(plain(piece)) for piece in shown.split("..."))
    return re.search(pattern, plain(printed)) is not None


def pages_with(find):
    return [pytest.param(page, id=page.name) for page in PAGES if page != TUTORIAL and list(find(page))]


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with(console_commands))
def test_console_commands_work(page, launcher):
    write_shown_files(page, launcher)
    env = {**os.environ, **launcher.env, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    for project in launcher.folder.glob("*/pyproject.toml"):
        install_entry_points(project.parent)
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(project.parent), env.get("PYTHONPATH")]))
    for command, shown in console_commands(page):
        done = subprocess.run(
            ["bash", "-o", "pipefail", "-c", command],
            cwd=launcher.folder,
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        is_refused = shown.startswith("error:")
        assert done.returncode == (2 if is_refused else 0), f"{command}\n{done.stdout}"
        if is_refused or "dry_run=true" in command:
            assert shows(shown, done.stdout), f"{command}\n{done.stdout}"


class Understood(Exception):
    pass


@pytest.mark.slow
@pytest.mark.parametrize("page", pages_with(launcher_calls))
def test_other_launches_pass_as_dry_runs_and_other_verbs_are_understood(page, launcher, monkeypatch, capsys):
    write_shown_files(page, launcher)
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
                if not (launcher.folder / script).exists():
                    launcher.write(script, "")
            assert main(["--dry-run", *arguments]) == 0, f"{shlex.join(arguments)}\n{capsys.readouterr().err}"


def test_the_pages_have_commands_of_both_kinds_and_every_console_block_has_one():
    assert pages_with(console_commands)
    assert pages_with(launcher_calls)
    assert [
        page.name
        for page in PAGES
        for text in blocks(page, "console", "not run")
        if not text.startswith("$ ")
    ] == []


def anchors(page):
    headings = re.findall(r"(?m)^#+ (.*)", BLOCK.sub("", page.read_text()))
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_lead_to_files_and_headings_that_exist():
    links = [
        (page, page.parent / file if file else page, anchor)
        for page in PAGES
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", page.read_text())
    ]
    assert links
    assert [
        f"{page.name}: {target.name}#{anchor}"
        for page, target, anchor in links
        if not target.exists() or (anchor and anchor not in anchors(target))
    ] == []
