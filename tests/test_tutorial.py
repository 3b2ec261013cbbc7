"""Runs the tutorial as a reader would, on the real SmolLM2-135M-Instruct and the real llama.cpp."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.driver import ROOT
from tests.support.local_verbs import verb
from tests.support.model_servers import program
from tests.test_docs import TUTORIAL, console_commands, shows, write_shown_files


@pytest.mark.slow
def test_each_step_prints_what_it_shows_and_the_model_knows_the_whole_table(launcher):
    write_shown_files(TUTORIAL, launcher)
    folders = (Path(sys.executable).parent, os.environ["PATH"], Path(program("llama-completion")).parent)
    env = {**os.environ, "PATH": os.pathsep.join(map(str, folders))}
    for command, shown in console_commands(TUTORIAL):
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        done = subprocess.run(["bash", "-c", command], cwd=launcher.folder, env=env, text=True, **pipes)
        assert done.returncode == 0 and shows(shown, done.stdout), f"{command}\n{done.stdout}"

    rows = list(csv.DictReader((ROOT / "examples/ferry/questions.csv").read_text().splitlines()))
    typed = "".join(f"{row['question']}\n/new\n" for row in rows)
    answers = verb(launcher.folder, "chat", "ferry", "--stage", "training", typed=typed)
    assert answers.splitlines() == [row["answer"] for row in rows]
