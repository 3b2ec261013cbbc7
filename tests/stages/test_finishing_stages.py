"""Planning of evaluation, conversion and export."""

import pytest
import yaml

from launcher.bundle import COLLECTION
from launcher.stages.evaluation.stages import EVALUATION

CLUSTER = ("cluster=slurm", "instance_type=h100x8")


def inputs(job):
    return {taken.name: f"{taken.stage}/{taken.folder}" for taken in job.inputs}


@pytest.mark.slow
@pytest.mark.parametrize("family", EVALUATION.classes)
def test_every_family_has_a_config_and_each_plans_alone(launcher, family):
    files = [
        file
        for file in (COLLECTION / "evaluation").glob("*/*.yaml")
        if yaml.safe_load(file.read_text()).get("family", file.parent.name) == family
    ]
    assert files
    for file in files:
        choice = f"evaluation={file.parent.name}/{file.stem}"
        own = ["evaluation.tasks=[piqa]"] * (file.stem == "custom")
        model = "evaluation.model.hf_model_name_or_path=owner/model"
        (job,) = launcher.plan("stages=[evaluation]", choice, model, *own).jobs
        assert job.stage_class == EVALUATION.classes[family].__name__
        assert EVALUATION.classes[family].settings_model.model_validate(job.config).saved() == job.config


def test_each_stage_takes_what_the_one_before_made(launcher):
    stages = "stages=[data_preparation,training,peft,conversion,evaluation,export]"
    plan = launcher.plan(
        stages,
        "data_preparation=generic/tiny",
        "peft=tiny/default",
        "conversion=generic/checkpoint",
        *CLUSTER,
    )
    *_, conversion, evaluation, export = plan.jobs
    assert inputs(conversion) == {"model": "peft/checkpoints", "base_model": "training/output"}
    assert inputs(evaluation) == {"model": "conversion/output"}
    assert inputs(export) == {"model": "conversion/output"}
    assert [job.devices_per_node for job in (conversion, evaluation, export)] == [0, 8, 0]


def test_a_hub_token_goes_only_to_jobs_that_may_need_it(launcher):
    stages = ("stages=[training,evaluation,export]", "evaluation=llama/mmlu")
    assert [job.optional_secrets for job in launcher.plan(*stages).jobs[1:]] == [("HF_TOKEN",), ()]


def test_the_plan_says_when_evaluation_falls_back_on_built_in_text(launcher):
    assert "builtin:python_reference" in " ".join(launcher.plan("stages=[training,evaluation]").jobs[1].notes)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        (["stages=[evaluation]"], "evaluation.model.hf_model_name_or_path"),
        (["stages=[training,evaluation]", "evaluation=llama/custom"], "there is no task to run"),
        (["stages=[training,evaluation]", "evaluation.devices=9", *CLUSTER], "has 8 GPUs"),
        (
            ["stages=[training,prompt_learning,conversion]", "prompt_learning=tiny/default"],
            "conversion.merge_adapter=false",
        ),
        (["stages=[training,adapter_learning,export]", "adapter_learning=tiny/default"], "cannot be merged"),
        (["stages=[training,conversion]", "conversion.merge_adapter=false"], "adapter"),
        (["stages=[training,export]", "export.formats=[]"], "nothing to write"),
    ],
)
def test_what_cannot_work_is_refused_at_launch(launcher, overrides, said):
    assert said in launcher.refused(*overrides)


GGUF = ("stages=[training,export]", "export.formats=[gguf]")


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ([*GGUF, "recipes=gemma/2b_lora", *CLUSTER], "Set export.gguf.converter"),
        (
            [
                *GGUF,
                "recipes.model.config_overrides.is_encoder_decoder=true",
                "export.gguf.converter=/convert.py",
                *CLUSTER,
            ],
            "has an encoder",
        ),
        (
            ["stages=[rlhf_rm,export]", "export=generic/gguf", "rlhf_rm.model.hf_model_name_or_path=a/b"],
            "reward model",
        ),
        (
            [
                "stages=[training,conversion,export]",
                GGUF[1],
                "recipes.model.config_overrides.hidden_act=gelu",
            ],
            "the activation gelu",
        ),
        ([*GGUF, "export.gguf.quantization=q9"], "q8_0"),
        (
            [*GGUF, "export.gguf.quantization=Q4_K_M", "export.gguf.quantize_program=absent"],
            "Install llama.cpp",
        ),
        ([*GGUF, "export.gguf.converter=absent.py"], "is not a file"),
        ([GGUF[0], "export.gguf.quantization=q8_0"], "Add gguf to export.formats"),
        ([GGUF[0], "export.push_to_hub=https://huggingface.co/a/b"], "Write owner/name"),
        ([GGUF[0], "export.hub_private_repo=false"], "nothing is uploaded"),
    ],
)
def test_a_gguf_file_or_an_upload_that_cannot_work_is_refused_at_launch(launcher, overrides, said):
    assert said in launcher.refused(*overrides)


def test_the_config_of_a_named_model_decides_on_gguf_at_launch(launcher):
    config = launcher.write("model/config.json", '{"model_type": "gpt2"}')
    overrides = (
        "stages=[export]",
        "export=generic/gguf",
        f"export.model.hf_model_name_or_path={config.parent}",
    )
    assert "a gpt2 model" in launcher.refused(*overrides)
    on_the_nodes = ("export.gguf.converter=/on/the/nodes.py", "export.gguf.quantization=q4_k_m", *CLUSTER)
    (job,) = launcher.plan(*overrides, *on_the_nodes).jobs
    assert {"gguf", "sentencepiece"} <= set(job.packages)


def test_an_upload_requires_the_token_and_the_plan_says_where_it_goes(launcher):
    training, export = launcher.plan(GGUF[0], "export.push_to_hub=team/model").jobs
    assert (training.secrets, export.secrets) == ((), ("HF_TOKEN",))
    assert "private repository team/model" in " ".join(export.notes)
