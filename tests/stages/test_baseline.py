"""An evaluation that stands before training measures the starting model as the later one measures the result."""

import pytest

AROUND = "stages=[evaluation@before,training,evaluation]"
LORA = "recipes=smollm2/135m_lora"
MAKES_A_MODEL = "import os; open(os.environ['LAUNCHER_OUTPUT_DIR'] + '/config.json', 'w').write('{}')"


def jobs(launcher, *overrides):
    return {job.name: job for job in launcher.plan(*overrides).jobs}


def test_it_takes_the_starting_model_and_how_that_will_be_spoken_to(launcher, monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hf_" + "a" * 34)
    model = ("hf_model_name_or_path=a/b", "revision=v2", "hf_access_token=${oc.env:MY_TOKEN}")
    data = ("data.train_dir=/data/x.jsonl", "data.chat_template=a/chat", "data.system_prompt=Be brief")
    typed = (f"recipes.model.{key}" for key in (*model, *data, "data.val_share=0.2"))
    found = jobs(launcher, AROUND, LORA, "evaluation=generic/tiny", *typed)
    before, after = found["before"].config, found["evaluation"].config

    assert (before["model"]["hf_model_name_or_path"], before["model"]["revision"]) == ("a/b", "v2")
    assert "HF_TOKEN" in found["before"].secrets
    assert before["data"] == after["data"] | {"chat_template": "a/chat", "system_prompt": "Be brief"}
    assert (before["data"]["train_dir"], before["data"]["val_share"]) == ("/data/x.jsonl", 0.2)
    assert (before["compare_with_base"], after["compare_with_base"]) == (False, True)


def test_the_harness_gets_the_template_and_system_prompt_too(launcher):
    typed = ("recipes.model.data.chat_template=a/chat", "recipes.model.data.system_prompt=Hi")
    harness = ("evaluation=llama/mmlu", "evaluation.apply_chat_template=true")
    before = jobs(launcher, AROUND, LORA, *harness, *typed)["before"].config

    assert (before["chat_template"], before["system_prompt"]) == ("a/chat", "Hi")


def test_it_scores_what_the_last_evaluation_scores(launcher):
    stages = "stages=[evaluation@before,training,dpo,evaluation]"
    found = jobs(launcher, stages, LORA, "dpo=tiny/default")
    before, after = found["before"].config, found["evaluation"].config

    assert before["model"]["hf_model_name_or_path"] == "HuggingFaceTB/SmolLM2-135M"
    assert before["data"]["train_dir"] == "builtin:python_reference_preferences"
    assert (before["data"], before["trained_on"]) == (after["data"], after["trained_on"])

    own = jobs(launcher, AROUND, LORA, "before=generic/loss", "evaluation.data.val_dir=/data/test.jsonl")
    assert own["before"].config["data"]["val_dir"] == "/data/test.jsonl"


def test_it_takes_the_model_and_data_of_earlier_stages_and_is_told_where_to_stand(launcher):
    common = ("recipes=generic/lora", "download=model/smollm2_135m", "quality_filtering=generic/tiny")
    found = jobs(
        launcher, "stages=[download,quality_filtering,evaluation@before,training,evaluation]", *common
    )
    assert {taken.name: taken.stage for taken in found["before"].inputs} == {
        "model": "download",
        "data": "quality_filtering",
    }

    message = launcher.refused(
        "stages=[evaluation@before,download,quality_filtering,training,evaluation]", *common
    )
    assert "has 2 faults" in message
    assert "Put download before before" in message and "Put quality_filtering before before" in message


@pytest.mark.parametrize("stages", [AROUND, "stages=[evaluation@before,training]"])
def test_before_pretraining_there_is_no_model(launcher, stages):
    message = launcher.refused(stages)

    assert "has a fault" in message and "evaluation.compare_with_base=true" in message
    named = jobs(launcher, stages, "before.model.hf_model_name_or_path=a/b")
    assert named["before"].config["model"]["hf_model_name_or_path"] == "a/b"


@pytest.mark.slow
def test_a_model_from_another_run_is_scored_on_this_runs_data(launcher):
    first = launcher.launch(
        "stages=[custom]", *launcher.script(MAKES_A_MODEL, "custom"), "custom.makes=[model]"
    )
    found = jobs(
        launcher, f"from_run={first}", "stages=[evaluation@before,dpo,evaluation]", "dpo=tiny/default"
    )

    assert [taken.stage for taken in found["before"].inputs] == ["from_custom"]
    assert found["before"].config["data"] == found["evaluation"].config["data"]
