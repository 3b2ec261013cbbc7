import json
import re
import subprocess
import sys

from launcher.cli.registry import VERBS
from tests.support.driver import ROOT


def test_help_is_short_and_names_every_verb(launcher):
    lines = launcher.cli("--help").stdout.splitlines()
    assert len(lines) < 40
    assert set(VERBS.built_in) <= {line.split()[0] for line in lines if line.strip()}


def test_a_wrong_call_says_what_was_meant(launcher):
    assert "mean status?" in launcher.cli("statsu", "x", expect=2).stderr
    assert "neither a run folder" in launcher.cli("status", "x", expect=2).stderr
    assert "RUN" in launcher.cli("status", expect=2).stderr
    assert "--dryrun" in launcher.cli("--dryrun", expect=2).stderr


def test_recipes_are_listed_and_searched(launcher):
    names = [row["name"] for row in json.loads(launcher.cli("recipes", "llama", "7b", "--json").stdout)]
    assert ("llama/7b_finetune" in names, "tiny/pretrain" in names) == (True, False)


def test_a_shared_name_means_the_newest_run_to_look_at_and_is_refused_to_act_on(launcher):
    launcher.dry_run()
    newest = launcher.dry_run()
    assert launcher.status("tiny")["run_dir"] == str(newest)
    assert newest.name in launcher.cli("cancel", "tiny", expect=2).stderr


def test_the_llama_dry_run_needs_no_further_argument_and_nothing_heavy(launcher):
    arguments = ["recipes=llama/7b_finetune", "cluster=slurm", "dry_run=true"]
    command = [sys.executable, "-X", "importtime", ROOT / "main.py", *arguments]
    done = subprocess.run(command, cwd=launcher.folder, capture_output=True, text=True, check=True)
    imported = set(re.findall(r"\| +(\w+)", done.stderr))
    assert "hydra" in imported
    assert not imported & {"torch", "boto3", "botocore", "kubernetes", "transformers", "ray", "numpy"}
    assert ("gated" in done.stdout, "HF_TOKEN" in done.stdout) == (True, True)
    assert (launcher.folder / re.search(r"\S+/job.sbatch", done.stdout)[0]).is_file()


def test_text_that_the_locale_cannot_show_is_escaped(launcher):
    shown = launcher.cli("recipes.run.name=café", "--cfg", "job", env={"PYTHONIOENCODING": "ascii"})
    assert "caf\\xe9" in shown.stdout
