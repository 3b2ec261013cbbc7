"""A job that cannot work fails at its start, says why, and is not restarted."""

import os
import shutil
import subprocess
import sys

import pytest

from launcher.agent.causes import cause_of
from launcher.agent.failure import explain
from tests.support.driver import ROOT


def failed(launcher, *overrides, **options):
    (stage,) = launcher.stages(launcher.launch(*overrides, expect=1, **options)).values()
    return stage


@pytest.fixture
def bare(launcher):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", launcher.folder / "bare"], check=True)
    return f"python={launcher.folder}/bare/bin/python"


def test_a_bare_python_is_told_all_that_it_lacks_and_nothing_that_it_can_do_without(launcher, bare):
    (next(launcher.folder.glob("bare/lib/*/site-packages")) / "transformers.py").write_text("1 / 0")
    stage = failed(launcher, bare)
    assert stage["reason"].endswith(
        "bare/bin/python, lacks packages: pydantic, pyyaml, torch, accelerate, pyarrow"
    )
    assert (stage["cause"], stage["attempts"]) == ("missing_package", 1)
    assert "install_stack=true" in stage["cure"]


def test_what_the_method_needs_is_checked_too(launcher):
    (job,) = launcher.plan("recipes=llama3/8b_qlora", "cluster=slurm").jobs
    assert {"peft", "bitsandbytes"} <= set(job.needed_packages)


def test_a_node_without_git_fails_before_any_attempt(launcher):
    repository = launcher.write("repository/train.py", "").parent
    identity = ("-c", "user.name=a", "-c", "user.email=a@example.com")
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-qm", "a"]):
        subprocess.run(["git", "-C", repository, *command], check=True)
    run = launcher.dry_run(f"git.repo_url_or_path={repository}", "training_cfg.entry_script=train.py")
    (programs := launcher.folder / "bin").mkdir()
    (programs / "bash").symlink_to(shutil.which("bash"))
    agent = [sys.executable, run / "runtime.zip", run / "training"]
    assert subprocess.run(agent, env={**os.environ, "PATH": str(programs)}, capture_output=True).returncode

    stage = launcher.stages(run)["training"]
    assert (stage["cause"], stage["attempts"]) == ("missing_program", 0)
    assert "git.* needs git" in stage["reason"]


def test_packages_on_a_disk_that_hangs_end_the_job():
    code = """
import importlib.util, sys, threading
from launcher.agent import deadlines, packages
deadlines.CHECK_SECONDS, importlib.util.find_spec, sys.argv = 1, lambda _: threading.Event().wait(), ["", "torch"]
packages.main()
"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert cause_of(explain(done.stderr.splitlines(), done.returncode).reason).name == "disk_hung"


def test_a_v100_is_refused_at_launch_only_where_the_torch_is_known(launcher, monkeypatch):
    script = "training_cfg.run.name=x", "instance_type=p3.8xlarge"
    assert "the default image is built for a CUDA that has dropped the V100" in launcher.refused(
        *script, "cluster=k8s"
    )
    assert launcher.plan(*script, "cluster=k8s", "container=mine:1").jobs

    launcher.write("site/torch/__init__.py", "")
    monkeypatch.syspath_prepend(launcher.folder / "site")
    monkeypatch.delitem(sys.modules, "torch", raising=False)
    launcher.write("site/torch/version.py", "__version__ = '2.13.0+cu130'\ncuda: Optional[str] = '13.0'\n")
    assert "has dropped the V100" in launcher.refused(*script, "cluster=slurm")
    for other in ("python=/opt/old/bin/python", "pre_script=['conda activate old']"):
        assert launcher.plan(*script, "cluster=slurm", other).jobs
    launcher.write("site/torch/version.py", "__version__ = '2.13.0+cu126'\ncuda: Optional[str] = '12.6'\n")
    assert launcher.plan(*script, "cluster=slurm").jobs


def test_rwkv_gets_ninja_on_the_default_image(launcher):
    def installed(recipe):
        run = launcher.dry_run(
            f"recipes={recipe}",
            "cluster=k8s",
            "stages=[training,evaluation]",
            "cluster.persistent_volume_claims=[{claimName: a, mountPath: /data}]",
        )
        return ['"ninja"' in (run / stage / "job.json").read_text() for stage in ("training", "evaluation")]

    assert (installed("rwkv/1.5b_finetune"), installed("llama3/8b_lora")) == ([True, True], [False, False])
