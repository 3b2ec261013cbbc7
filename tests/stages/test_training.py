"""Planning the training and tuning stages, and running them through the command line."""

import json
import os
import re

import pytest

from launcher.settings.training import TrainingSettings
from tests.support.driver import ROOT, metrics

LLAMA = ("recipes=llama/7b_finetune", "cluster=slurm")
TUNING = ("fine_tuning", "peft", "prompt_learning", "adapter_learning", "ia3_learning")


def model(**keys):
    return [f"recipes.model.{key.replace('__', '.')}={value}" for key, value in keys.items()]


def test_llama_plans_with_no_further_argument(launcher):
    (job,) = launcher.plan(*LLAMA).jobs

    assert (job.instance.name, job.processes_per_node, job.stage_class) == ("p4d.24xlarge", 8, "GpuTraining")
    assert "HF_TOKEN" in job.optional_secrets
    assert any("is gated" in note and "HF_TOKEN" in note for note in job.notes)
    assert TrainingSettings.model_validate(job.config).model.shard_degree == 8


@pytest.mark.parametrize(("nodes", "instance", "ranks"), [(3, "p5.48xlarge", 24), (5, "a100-80gx4", 20)])
def test_llama_shards_over_whatever_it_is_given(launcher, nodes, instance, ranks):
    (job,) = launcher.plan(*LLAMA, f"recipes.trainer.num_nodes={nodes}", f"instance_type={instance}").jobs

    assert job.config["model"]["shard_degree"] == ranks


def test_another_model_sheds_what_was_said_of_the_recipes_own(launcher, tmp_path):
    other = model(hf_model_name_or_path=tmp_path, max_context_width=8192)
    (job,) = launcher.plan(*LLAMA, *other).jobs

    assert not any("gated" in note for note in job.notes)


def test_accumulation_follows_from_the_global_batch(launcher):
    (job,) = launcher.plan(*LLAMA, *model(global_batch_size=64, tensor_model_parallel_degree=2)).jobs

    assert job.config["trainer"]["accumulate_grad_batches"] == 8


def test_the_tiny_recipe_needs_no_token_and_exp_dir_moves_its_storage(launcher, tmp_path):
    plan = launcher.plan(f"recipes.exp_manager.exp_dir={tmp_path}/big")

    assert plan.jobs[0].optional_secrets == ()
    assert plan.jobs[0].storage == f"{tmp_path}/big/{plan.run_id}/training"


def test_a_name_can_be_derived(launcher):
    plan = launcher.plan("recipes=smollm2/135m_lora", "recipes.run.name=auto")

    assert plan.name == "SmolLM2-135M-python_reference_completions-lora-lr0.0005-bs4-seed42"


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (
            ["recipes.trainer.num_nodes=2", *model(shard_degree=7)],
            "7 does not divide 2 nodes x 8 GPUs = 16. Use 4 or 8",
        ),
        (
            ["recipes.trainer.num_nodes=3", *model(tensor_model_parallel_degree=3)],
            "3 does not divide num_attention_heads = 32, nor num_key_value_heads = 32. Use 2 or 4",
        ),
        (
            model(tensor_model_parallel_degree=2, shard_degree=8),
            "8 GPUs / tensor-parallel degree 2 = 4. Use 4",
        ),
        (model(global_batch_size=40), "x train_batch_size 2 = 16. Use 32 or 48, or train_batch_size 1"),
        (
            ["recipes.trainer.accumulate_grad_batches=2", *model(global_batch_size=64)],
            "x accumulate_grad_batches 2 = 32",
        ),
        (["recipes.trainer.devices=9"], "asks for 9 devices a node, but p4d.24xlarge has 8 GPUs"),
        (["instance_type=cpu"], "runs on GPUs"),
        (model(optim__lr=-1), "recipes.model.optim.lr"),
        (model(max_context_width=8192), "max_position_embeddings is 4096"),
        (model(strategy="zero2", shard_degree=2), "is for FSDP, not zero2"),
        (model(deepspeed_config="ds.json"), "fsdp would ignore it"),
        (model(strategy="zero3", optim__name="adafactor"), "Use adamw"),
        (model(peft__peft_type="qlora_8bit"), "cannot shard the quantised weights"),
        (model(expert_model_parallel_degree=2), "a llama model has no experts"),
        (
            ["recipes=mixtral/8x7b_finetune", *model(expert_model_parallel_degree=3)],
            "3 does not divide the ranks",
        ),
        (
            ["recipes=mixtral/8x7b_finetune", *model(expert_model_parallel_degree=8)],
            "divide num_local_experts = 8",
        ),
        (["recipes=mixtral/8x7b_lora", *model(expert_model_parallel_degree=8)], "together with lora"),
        (model(peft__peft_type="prefix_tuning"), "cannot recompute a learned prefix"),
        (model(peft__peft_type="lora", do_finetune="false"), "would adapt random weights"),
        (
            model(config_overrides__num_key_value_heads=3),
            "does not divide num_attention_heads = 32. Use 2 or 4",
        ),
        (model(config_overrides__hidden_size=4100), "does not divide hidden_size = 4100"),
        (["recipes.trainer.precision=16"], "no loss scaling"),
        (["recipes.trainer.args.save_steps=5"], "Use exp_manager.checkpoint_callback_params"),
    ],
)
def test_what_cannot_work_is_refused_with_its_arithmetic(launcher, overrides, message):
    assert message in launcher.refused(*LLAMA, *overrides)


def test_a_misspelt_layer_is_refused_beside_a_right_one(launcher):
    said = launcher.refused("recipes=smollm2/135m_lora", "recipes.model.peft.target_modules=[q_proj,vproj]")
    assert "no linear layer is named vproj. Did you mean v_proj?" in said


def test_a_classifiers_labels_are_refused_where_a_language_model_would_be_trained(launcher):
    said = launcher.refused("recipes=bert/base_finetune", "recipes.model.config_overrides.num_labels=3")
    assert "num_labels: is for a classifier" in said


def test_a_checkpoint_on_trainium_counts_the_weights_of_each_copy_of_the_model(launcher):
    def size(nodes):
        keys = "recipes=llama3/8b_finetune_trn1", "cluster=slurm", f"recipes.trainer.num_nodes={nodes}"
        return float(re.search(r"([\d.]+) GiB a checkpoint", " ".join(launcher.plan(*keys).jobs[0].notes))[1])

    assert size(2) > size(1)


def test_a_new_model_is_refused_on_trainium(launcher):
    assert "llama3/8b_lora_trn1" in launcher.refused("cluster=slurm", "instance_type=trn1.32xlarge")


@pytest.mark.parametrize("stage", TUNING)
def test_every_tuning_config_plans(launcher, stage):
    for path in sorted((ROOT / "recipes_collection" / stage).glob("*/*.yaml")):
        choice = f"{stage}={path.parent.name}/{path.stem}"
        plan = launcher.plan(f"stages=[training,{stage}]", choice, "cluster=slurm", "instance_type=h100x8")

        assert [taken.stage for taken in plan.jobs[1].inputs] == ["training"]


@pytest.mark.parametrize(("stage", "method"), [("peft", "lora"), ("ia3_learning", "ia3")])
def test_a_tuning_stage_has_a_default_method(launcher, stage, method):
    plan = launcher.plan(f"stages=[training,{stage}]", f"{stage}.model.data.train_dir=owner/name")

    assert plan.jobs[1].config["model"]["peft"]["peft_type"] == method


def test_data_for_a_hub_model_cannot_get_a_new_tokenizer(launcher):
    chain = (*LLAMA, "stages=[data_preparation,training]", "data_preparation.data.train_dir=owner/name")
    cure = "data_preparation.tokenizer.name_or_path=meta-llama/Llama-2-7b-hf"

    assert cure in launcher.refused(*chain)
    assert launcher.plan(*chain, cure)


def test_a_tuning_stage_needs_a_model_and_one_of_its_own_methods(launcher):
    message = launcher.refused("stages=[peft]", "peft=tiny/default", "peft.model.peft.peft_type=ia3")

    assert "peft.model.hf_model_name_or_path" in message
    assert "Use lora, dora" in message


def test_the_default_recipe_learns_and_leaves_a_model_that_others_can_read(launcher):
    run = launcher.launch(umask=0o022) / "training"

    lines = metrics(run)
    before, after = (line["eval_perplexity"] for line in lines if "eval_loss" in line)
    assert after < before / 3
    assert (lines[0]["step"], lines[1]["total_steps"]) == (0, 120)
    assert lines[1]["tokens_per_second"] > 0
    assert {os.stat(path).st_mode & 0o777 for path in (run / "output").iterdir()} == {0o644}
    assert json.loads((run / "output/config.json").read_text())["architectures"] == ["LlamaForCausalLM"]


def ranks_of(stage_folder):
    report = json.loads((stage_folder / "ranks.json").read_text())
    return len(report["ranks"]), report["same_weights"]


@pytest.mark.slow
@pytest.mark.parametrize("starter", ["accelerate", "deepspeed"])
@pytest.mark.campaign
def test_two_ranks_train_under_another_launcher(launcher, starter):
    keys = f"recipes.launcher={starter}", "recipes.trainer.devices=2", "recipes.trainer.max_steps=2"

    assert ranks_of(launcher.launch(*keys, "recipes.trainer.limit_val_batches=1") / "training") == (2, True)


@pytest.mark.slow
@pytest.mark.campaign
def test_lora_on_smollm2_under_plain_python_lowers_held_out_loss_and_loads_in_peft(launcher):
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    short = "recipes.trainer.max_steps=6", "recipes.trainer.limit_val_batches=4"
    run = (
        launcher.online().launch("recipes=smollm2/135m_lora", "recipes.launcher=python", *short) / "training"
    )

    assert ranks_of(run) == (1, True)

    before, after = (line["eval_loss"] for line in metrics(run) if "eval_loss" in line)
    assert after < before
    base = AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M")
    adapted = PeftModel.from_pretrained(base, run / "output")
    assert all(value.any() for name, value in adapted.named_parameters() if "lora_B" in name)


def test_data_of_another_tokenizer_is_warned_of(launcher):
    chain = "stages=[data_preparation,training]", "recipes=llama/7b_finetune", "cluster=slurm"
    (warning,) = launcher.plan(*chain, "data_preparation=gpt3/pile").jobs[1].warnings
    assert "tokenizer.name_or_path=meta-llama/Llama-2-7b-hf" in warning
    assert not launcher.plan(*chain, "data_preparation=llama/pile").jobs[1].warnings
