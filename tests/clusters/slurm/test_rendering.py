import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import awkward

GOLDEN = Path(__file__).with_name("golden")
GPU_SCRIPT = ("cluster=slurm", "training_cfg.run.name=x", "instance_type=p5.48xlarge")
LLAMA = (
    "recipes=llama/7b_finetune",
    "cluster=slurm",
    "recipes.trainer.num_nodes=2",
    "recipes.run.time_limit=2d",
)


def directives(run, stage="training"):
    return re.findall(r"^#SBATCH --(.*)", (run / stage / "job.sbatch").read_text(), re.MULTILINE)


@pytest.mark.parametrize("name", ["submit.sh", "training/job.sbatch", "training/run.sh"])
def test_scripts_match_the_golden_ones(launcher, name):
    """After a wanted change, run with UPDATE_GOLDEN=1 and read the diff."""
    run = launcher.dry_run(*LLAMA, "python=/opt/venv/bin/python")
    text = (run / name).read_text().replace(str(launcher.results), "/results").replace(run.name[-5:], "abcde")
    if os.environ.get("UPDATE_GOLDEN"):
        (GOLDEN / Path(name).name).write_text(text)
    assert text == (GOLDEN / Path(name).name).read_text()


def test_every_kind_of_script_passes_shellcheck(launcher):
    script = (launcher.script(awkward.REPORTS)[0], *awkward.overrides(), "env_vars.A_TOKEN=x", "after=123")
    hooks = "pre_script=module load cuda", "post_script=echo over"
    contained = ("container=example.invalid/image:1", "container_mounts=[/a b:/c:ro]", *GPU_SCRIPT)
    awkward.shellcheck(
        launcher.dry_run(*script, *hooks),
        launcher.dry_run(*script, "cluster=slurm", "base_results_dir=50% 'odd' $dir"),
        launcher.dry_run("pipeline=tiny", "cluster=slurm", "dependency=afterok"),
        launcher.dry_run(*GPU_SCRIPT, "instance_type=trn1.32xlarge"),
        *(
            launcher.dry_run(*contained, f"cluster.container_runtime={r}")
            for r in ("pyxis", "apptainer", "docker")
        ),
    )


def test_settings_become_directives(launcher):
    settings = {
        "partition": "big", "account": "my team", "qos": "high", "reservation": "r", "constraint": "a&b",
        "exclusive": "false", "mem": "200G", "gpu_request": "gres", "gpu_type": "h100", "nodelist": "n[1-2]",
        "exclude": "[n3,n4]", "mail_user": "me@example.invalid", "job_name_prefix": "lab-",
        "sbatch_options.gres_flags": "enforce-binding", "sbatch_options.no-kill": "true",
    }  # fmt: skip
    run = launcher.dry_run(*GPU_SCRIPT, *(f"cluster.{key}={value}" for key, value in settings.items()))
    assert {
        *("partition=big", 'account="my team"', "qos=high", "reservation=r", 'constraint="a&b"', "mem=200G"),
        *("gres=gpu:h100:8", 'nodelist="n[1-2]"', "exclude=n3,n4", "mail-user=me@example.invalid", "no-kill"),
        *("mail-type=END,FAIL", f"job-name=lab-{run.name}-training", "gres-flags=enforce-binding"),
    } < set(directives(run))
    assert "exclusive" not in directives(run)


def test_a_stage_that_needs_no_gpu_asks_for_none(launcher):
    where = "instance_type=h100x8", "cluster.partition=gpu", "cluster.cpu_partition=cpu", "cluster.cpu_mem=9G"
    run = launcher.dry_run("pipeline=tiny", "cluster=slurm", *where)
    assert {"partition=gpu", "gpus-per-node=2", "cpus-per-task=8"} < set(directives(run))
    assert [d for d in directives(run, "data_preparation") if d.startswith(("gpu", "mem", "partition"))] == [
        "mem=9G",
        "partition=cpu",
    ]


def test_pyxis_gets_the_image_in_enroots_spelling_and_the_mounts(launcher):
    data = launcher.write("data/train.jsonl", '{"text": "a"}\n')
    image = "container=registry.example.invalid/team/image:1"
    run = launcher.dry_run(
        "cluster=slurm", image, "container_mounts=/fsx", f"recipes.model.data.train_dir={data}"
    )
    script = (run / "training/job.sbatch").read_text()
    assert "--container-image 'registry.example.invalid#team/image:1'" in script
    assert f"/fsx:/fsx,{launcher.results}:{launcher.results},{data}:{data}:ro" in script
    assert sys.executable not in script


def test_without_sbatch_the_run_is_left_with_the_way_to_submit_it(launcher):
    done = launcher.cli("cluster=slurm", env={"PATH": "/nowhere"}, expect=3)
    (script,) = launcher.results.glob("*/submit.sh")
    assert f"bash {script}" in done.stderr


def test_a_node_without_efa_gets_none_of_its_settings(launcher):
    shows = launcher.write("own/show.sh", 'echo "${FI_PROVIDER-none} $NCCL_DEBUG"')
    run = launcher.dry_run(*GPU_SCRIPT, f"training_cfg.entry_script={shows}")
    printed = subprocess.run(
        ["bash", run / "training/run.sh"], capture_output=True, text=True, check=True
    ).stdout
    assert printed == f"{'efa' if os.path.isdir('/sys/module/efa') else 'none'} WARN\n"


def test_pyxis_gets_a_root_that_caches_can_be_written_to(launcher):
    for more, is_writable in (([], True), (["cluster.container_args=[--container-readonly]"], False)):
        run = launcher.dry_run(*GPU_SCRIPT, "container=example.invalid/image:1", *more)
        assert ("--container-writable" in (run / "training/job.sbatch").read_text()) == is_writable
