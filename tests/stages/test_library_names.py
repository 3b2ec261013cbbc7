"""Names that go on to transformers, TRL and PEFT are checked at launch."""

import dataclasses
import json
import os

import pytest

from launcher.stages.training import library_names
from tests.support.driver import ROOT
from validations.memory.model_types import READERS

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
def test_the_lists_are_those_of_the_installed_libraries():
    """After changing constraints.txt, run with UPDATE_GOLDEN=1."""
    import peft
    import transformers
    import trl
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
    from transformers.training_args import OptimizerNames

    kinds = [transformers.TrainingArguments, trl.DPOConfig, trl.GRPOConfig]
    kinds += [getattr(peft, name) for name in library_names.PEFT_CONFIGS.values()]
    found = {kind.__name__: [f.name for f in dataclasses.fields(kind) if f.init] for kind in kinds}
    found["optimiser"] = ["adamw", *(name.value for name in OptimizerNames)]
    found["schedule"] = [name.value for name in transformers.SchedulerType]
    found["attention"] = ["eager", *(name for name in ALL_ATTENTION_FUNCTIONS if name.isidentifier())]
    found["model type"] = list(transformers.CONFIG_MAPPING.keys())
    configs = [transformers.AutoConfig.for_model(kind) for kind in READERS]
    found["config field"] = {
        name for config in configs for name in (*config.to_dict(), *config.attribute_map)
    }
    lines = [f" {json.dumps(kind)}: {json.dumps(sorted(names))}" for kind, names in found.items()]
    text = "{\n" + ",\n".join(lines) + "\n}\n"

    file = ROOT / "launcher/stages/training" / library_names.FILE
    if os.environ.get("UPDATE_GOLDEN"):
        file.write_text(text)
    assert file.read_text() == text
