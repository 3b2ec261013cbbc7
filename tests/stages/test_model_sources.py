"""Which model a stage starts from, and what the plan says of it."""

import pytest

LORA = "recipes=smollm2/135m_lora"
OWN_RECIPE = "model: {hf_model_name_or_path: team/model, data: {train_dir: team/data}}"


def models_taken(plan):
    return {job.name: taken.stage for job in plan.jobs for taken in job.inputs if taken.name == "model"}


def test_dpo_goes_on_from_the_adapter_before_it(launcher):
    chain = (LORA, "stages=[training,dpo]", "dpo=smollm2/135m")
    plan = launcher.plan(*chain)

    assert models_taken(plan) == {"dpo": "training"}
    assert plan.jobs[1].config["model"]["hf_model_name_or_path"] is None
    assert models_taken(launcher.plan(*chain, "dpo.model.hf_model_name_or_path=team/model")) == {}


def test_a_recipe_goes_on_from_a_conversion(launcher):
    chain = (LORA, "stages=[conversion,training]", "conversion.model.hf_model_name_or_path=team/adapter")
    assert models_taken(launcher.plan(*chain)) == {"training": "conversion"}


@pytest.mark.parametrize(
    ("recipe", "key"), [("own/one", "hf_model_name_or_path"), ("tiny/pretrain", "do_finetune")]
)
def test_a_file_cannot_make_a_stage_discard_the_model_before_it(launcher, recipe, key):
    launcher.write("configs/recipes/own/one.yaml", OWN_RECIPE)
    chain = (
        f"recipes={recipe}",
        "stages=[conversion,training]",
        "conversion.model.hf_model_name_or_path=a/b",
    )
    said = launcher.refused(*chain, config_dirs=(launcher.folder / "configs",))

    assert f"recipes.model.{key}: {recipe} does not start from the model of conversion" in said
    typed = f"recipes.model.{key}={'false' if key == 'do_finetune' else 'team/model'}"
    assert models_taken(launcher.plan(*chain, typed, config_dirs=(launcher.folder / "configs",))) == {}


def test_adapter_stages_start_from_the_same_model_and_others_build_on_them(launcher):
    stages = ("ia3_learning", "peft", "dpo")
    plan = launcher.plan(f"stages=[training,{','.join(stages)}]", *(f"{s}=tiny/default" for s in stages))
    assert models_taken(plan) == {"ia3_learning": "training", "peft": "training", "dpo": "peft"}


def test_a_learned_prompt_cannot_be_trained_on(launcher):
    chain = (LORA, "recipes.model.peft.peft_type=prompt_tuning", "stages=[training,dpo]", "dpo=smollm2/135m")
    assert "the adapter of training, which cannot be merged" in launcher.refused(*chain)


def test_the_plan_names_each_stages_model_and_data(launcher):
    launcher.write("mine.jsonl", '{"text": "a"}\n')
    shown = launcher.cli(
        *("recipes=llama3/8b_lora", "recipes.model.data.val_dir=mine.jsonl", "stages=[training,export]"),
        *("cluster=slurm", "dry_run=true"),
    ).stdout

    assert "training: Model: meta-llama/" in shown
    assert "data: trl-lib/Capybara (the config's own), validated on mine.jsonl." in shown
    assert "export: Model: the adapter of training." in shown
