"""Names that go on to accelerate, transformers, TRL and PEFT are checked at launch."""

import json
import runpy

import pytest

from launcher.stages.launchers import accelerate_flags
from tests.support.driver import ROOT

ON_SLURM = ("cluster=slurm", "instance_type=h100x8")


def after_training(stage):
    return f"stages=[training,{stage}]", f"{stage}=tiny/default", *ON_SLURM


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["recipes.trainer.args.torch_compil=true"], "Did you mean torch_compile?"),
        (["recipes.trainer.args.loss_type=ipo"], "TrainingArguments has no such field"),
        ([*after_training("dpo"), "dpo.trainer.args.los_type=ipo"], "DPOConfig has no such field"),
        ([*after_training("peft"), "peft.model.peft.args.use_rslorra=true"], "Did you mean use_rslora?"),
        ([*after_training("ia3_learning"), "ia3_learning.model.peft.args.use_rslora=true"], "IA3Config"),
        (["recipes.model.optim.name=adafacter"], "Did you mean adafactor?"),
        (["recipes.model.optim.sched.name=cosin"], "Did you mean cosine?"),
        (["recipes.model.attn_implementation=spda"], "Did you mean sdpa?"),
        (["recipes.model.architecture.hiden_size=128"], "Did you mean hidden_size?"),
        (["recipes.model.architecture.model_type=lama"], "Did you mean llama?"),
        (
            ["recipes=smollm2/135m_lora", "recipes.model.config_overrides.atention_dropout=0"],
            "attention_dropout?",
        ),
    ],
)
def test_a_wrong_name_is_refused_unless_the_check_is_skipped(launcher, overrides, message):
    refusal = launcher.refused(*overrides)
    assert message in refusal and "skip_checks=names" in refusal
    assert launcher.plan(*overrides, "skip_checks=names").jobs


def test_right_names_reach_the_jobs_config(launcher):
    plan = launcher.plan(
        *after_training("grpo"),
        "grpo.trainer.args.scale_rewards=none",
        "recipes.model.architecture.rope_theta=500000",
        "recipes.model.attn_implementation=kernels-community/flash-attn",
    )
    assert plan.jobs[0].config["model"]["attn_implementation"] == "kernels-community/flash-attn"
    assert plan.jobs[1].config["trainer"]["args"]["scale_rewards"] == "none"


@pytest.mark.slow
def test_the_tables_are_those_of_the_installed_libraries():
    script = runpy.run_path(str(ROOT / "scripts/library_tables.py"))

    for file, make in script["TABLES"].items():
        assert file.read_text() == script["as_json"](make()), "run `python scripts/library_tables.py`"


def test_the_flags_that_we_reserve_are_accelerates():
    table = json.loads((ROOT / "launcher/stages/launchers/accelerate_flags.json").read_text())

    assert set(accelerate_flags.RESERVED) <= set(table["all"])


def test_a_dry_run_checks_names_and_flags_without_importing_the_libraries(launcher):
    names = "recipes.trainer.args.torch_compile=true", "recipes.model.optim.name=adafactor"
    flags = "recipes.launcher=accelerate", "recipes.accelerate_launch_args.debug=true"
    done = launcher.cli(*names, *flags, "dry_run=true", env={"PYTHONPROFILEIMPORTTIME": "1"})

    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "launcher.stages.launchers.accelerate_flags" in imported
    assert not imported & {"accelerate", "peft", "torch", "transformers", "trl"}
