"""Installs the package outside the checkout, as a user would. pip uses the index that it is configured with."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest

from launcher.clusters.registry import CLUSTERS
from tests.support.driver import ROOT

pytestmark = pytest.mark.slow


def call(*command, cwd=None, expect=0, **variables):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"} | variables
    done = subprocess.run(list(map(str, command)), cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == expect, done.stdout[-3000:] + done.stderr[-3000:]
    return done


class Environment:
    def __init__(self, folder):
        venv.create(folder / "venv", symlinks=True)
        self.folder, self.python = folder, folder / "venv/bin/python"
        (self.site_packages,) = folder.glob("venv/lib/*/site-packages")

    def install(self, *arguments):
        pip = sys.executable, "-m", "pip", "--python", self.python, "--disable-pip-version-check"
        call(*pip, "install", "--no-compile", "--constraint", ROOT / "constraints.txt", *arguments)

    def cli(self, *arguments, **options):
        program = self.python.with_name("recipe-launcher")
        return call(program, *arguments, cwd=self.folder, HF_HUB_OFFLINE="1", **options)

    def launch(self, *overrides):
        return Path(json.loads(self.cli(*overrides, "json=true").stdout)["run_dir"])

    def evaluate(self, code):
        return call(self.python, "-c", code, cwd=self.folder).stdout.strip()


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as a repository of its own, so that what is not yet committed is tested too."""
    folder = tmp_path_factory.mktemp("repository")
    listed = call("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).stdout
    for name in listed.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    author = "-c", "user.name=Test", "-c", "user.email=test@example.com", "-c", "commit.gpgsign=false"
    for command in (("init",), ("add", "."), (*author, "commit", "-m", "All")):
        call("git", *command, cwd=folder)
    return folder


@pytest.fixture(scope="module")
def core(repository, tmp_path_factory):
    """The wheel and its core dependencies, and nothing else."""
    environment = Environment(tmp_path_factory.mktemp("core"))
    call(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", environment.folder, repository)
    environment.install(*environment.folder.glob("*.whl"))
    return environment


@pytest.mark.parametrize("cluster", CLUSTERS.built_in)
def test_the_wheel_renders_for_every_back_end_and_imports_nothing_heavy(core, cluster):
    recipe = "pipeline=tiny" if cluster == "local" else "recipes=llama/7b_finetune"
    done = core.cli(recipe, f"cluster={cluster}", "dry_run=true", "json=true", PYTHONPROFILEIMPORTTIME="1")
    run = Path(json.loads(done.stdout)["run_dir"])
    assert "launcher.workloads.training" in (run / "training/run.sh").read_text()
    assert (run / "submit.sh").is_file()
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "hydra" in imported
    assert not imported & {"plotly", "boto3", "kubernetes"}


def test_the_wheel_needs_no_training_stack_for_its_other_verbs(core):
    assert core.evaluate("import importlib.util as u; print(u.find_spec('torch'))") == "None"
    assert (core.site_packages / "launcher/py.typed").is_file()
    run = core.evaluate("from launcher import api; print(api.dry_run('cluster=local').folder)")
    assert "plotly.js" in (core.folder / core.cli("report", run).stdout.strip()).read_text()
    assert "llama/7b_finetune" in core.cli("recipes", "llama").stdout
    assert "complete -o default -F _recipe_launcher recipe-launcher" in core.cli("completion", "bash").stdout
    assert "The peak learning rate." in core.cli("schema").stdout


def test_the_example_package_adds_a_stage_and_a_back_end(core, repository):
    both = "stages=[custom,checksums]", "cluster=workstation", f"cluster.lock_file={core.folder}/lock"
    assert "workstation" in core.cli(*both, expect=2).stderr
    core.install(repository / "examples/plugin")
    script = core.folder / "code/makes_a_model.sh"
    script.parent.mkdir()
    script.write_text('printf weights >"$LAUNCHER_OUTPUT_DIR/model.safetensors"')
    making = f"custom.entry_script={script}", "custom.makes=model"

    run = core.launch(*both, *making, "checksums.algorithm=sha512")
    core.cli("wait", run)
    listing = (run / "checksums/output/SHA512SUMS").read_text()
    assert listing == f"{hashlib.sha512(b'weights').hexdigest()}  model.safetensors\n"
    assert "Did you mean algorithm?" in core.cli(*both, *making, "checksums.algoritm=x", expect=2).stderr
    assert (
        core.cli("-sc", "query=bash", COMP_LINE="recipe-launcher cluster=w").stdout
        == "cluster=workstation \n"
    )

    script.write_text("sleep 900")
    run = core.launch(*both, *making)
    core.cli("cancel", run)
    assert json.loads(core.cli("wait", run, "--json", expect=1).stdout)["state"] == "cancelled"


@pytest.mark.campaign
def test_installed_from_a_git_url_with_the_training_extra_it_runs_the_tiny_pipeline(repository, tmp_path):
    environment = Environment(tmp_path)
    # pip then finds torch and its kin installed. The environment's own packages still come first.
    (environment.site_packages / "tested.pth").write_text(sysconfig.get_path("purelib"))
    environment.install(f"recipe-launcher[train] @ git+file://localhost{repository}")
    location = environment.evaluate("import launcher.bundle as b; print(b.COLLECTION)")
    assert Path(location).is_relative_to(environment.site_packages)

    run = environment.launch("pipeline=tiny", "recipes.trainer.devices=1")
    results = json.loads((run / "evaluation/output/results.json").read_text())
    assert results["metrics"]["perplexity"] < results["base"]["metrics"]["perplexity"] / 2
    assert "<dd>untrained</dd>" in (tmp_path / environment.cli("report", "tiny").stdout.strip()).read_text()
