"""A script's arguments come after `--`, or as a list, and may name the stage's folders."""

import json
import os

import pytest

from tests.support import awkward

SAVES = """
import json, os, sys
json.dump([sys.argv[1:], os.path.isdir(sys.argv[2])], open(sys.argv[1].removeprefix("--out="), "w"))
"""


def test_all_that_follows_two_dashes_arrives_byte_for_byte(launcher):
    words = [*awkward.VALUES, "--help", "-m", "a=b", "null", "\\${x}", "a__u41u__", "'"]
    done = launcher.cli(*launcher.script(awkward.REPORTS), "json=true", "--", *words)
    seen = os.path.join(json.loads(done.stdout)["run_dir"], "training/output/seen-0.json")
    with open(seen, encoding="utf-8") as file:
        assert json.load(file)["arguments"] == words


def test_an_unmodified_script_is_given_its_folders(launcher):
    given = "['--out=$LAUNCHER_OUTPUT_DIR/a b.json',$LAUNCHER_CHECKPOINT_DIR,$LAUNCHER_OUTPUT_DIRS]"
    stage = launcher.launch(*launcher.script(SAVES), f"training_cfg.script_args={given}") / "training"
    expected = [f"--out={stage}/output/a b.json", f"{stage}/checkpoints", "$LAUNCHER_OUTPUT_DIRS"]
    assert json.loads((stage / "output/a b.json").read_text()) == [expected, True]


@pytest.mark.parametrize("text", ["--lr 3e-4", "--lr=3e-4 --steps=2"])
def test_several_flags_in_one_text_are_refused(launcher, text):
    assert "Write a list" in launcher.refused(*launcher.script(""), f"training_cfg.script_args={text}")
    assert (
        launcher.plan(*launcher.script(""), "training_cfg.script_args=--say=a b").jobs[0].command[-1]
        == "--say=a b"
    )


def test_arguments_in_both_forms_are_refused(launcher):
    both = (*launcher.script(""), "training_cfg.script_args=a", "--", "b")
    assert "Keep one" in launcher.cli(*both, expect=2).stderr


def test_a_script_that_imports_a_sibling_folder_is_told_of_code_dir(launcher):
    launcher.write("lib/__init__.py", "")
    script = (
        f"training_cfg.entry_script={launcher.write('src/train.py', 'import lib')}",
        "training_cfg.launcher=python",
    )
    assert "code_dir" in launcher.stages(launcher.launch(*script, expect=1))["training"]["cure"]
    launcher.launch(*script, "training_cfg.code_dir=.")


def test_resume_and_rerun_take_new_arguments_after_two_dashes(launcher):
    script = launcher.script("import sys; print('got', sys.argv[1:]); sys.exit(sys.argv[2] == 'bad')")
    run = launcher.launch(*script, "max_restarts=0", "training_cfg.script_args=[--text,bad]", expect=1)
    assert "got ['--text', 'a b']" in launcher.cli("resume", run, "--", "--text", "a b").stdout
    assert "got ['--json', '1']" in launcher.cli("rerun", run, "--", "--json", "1").stdout
