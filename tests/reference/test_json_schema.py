"""The schema, under an independent validator, on files as a plain YAML reader sees them."""

import json
from functools import cache

import pytest
import yaml

from launcher.bundle import COLLECTION
from launcher.cli.main import main
from launcher.reference.json_schema import json_schema


@cache
def validator(group):
    from jsonschema import Draft202012Validator

    return Draft202012Validator(json.loads(json.dumps(json_schema(group))))


def test_the_verb_prints_keys_with_their_descriptions(capsys):
    assert main(["schema"]) == 0
    lr = json.loads(capsys.readouterr().out)["$defs"]["Optimizer"]["properties"]["lr"]
    assert (lr["description"], lr["default"]) == ("The peak learning rate.", 2e-5)
    assert main(["schema", "evalution"]) == 2
    assert "Did you mean evaluation?" in capsys.readouterr().err


@pytest.mark.slow
def test_it_is_a_valid_schema_that_accepts_all_our_files_and_saved_configs(launcher):
    validator("recipes").check_schema(validator("config").schema)
    files = [
        file for file in COLLECTION.rglob("*.yaml") if not file.is_relative_to(COLLECTION / "_catalogue")
    ]
    assert len(files) > 50
    for file in files:
        text = file.read_text()
        is_whole = file.parent == COLLECTION or "@package _global_" in text
        group = "config" if is_whole else file.relative_to(COLLECTION).parts[0]
        assert validator(group).is_valid(yaml.safe_load(text) or {}), file
    for cluster in ("slurm", "ray", "sm_jobs"):
        saved = launcher.dry_run("pipeline=tiny", f"cluster={cluster}") / "config.yaml"
        validator("config").validate(yaml.safe_load(saved.read_text()))


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ("recipes", "run: {time_limit: 4h, name: 2024}"),
        ("recipes", "run: {time_limit: '2-00:00:00'}"),
        (
            "recipes",
            "model: {peft: {target_modules: q_proj}, optim: {lr: 1e-5}, hf_access_token: '${oc.env:T}'}",
        ),
        (
            "recipes",
            "{trainer: {num_nodes: '${multiply:2,2}', precision: 16, tf32: 'no'}, exp_manager: null}",
        ),
        ("recipes", "model: {strategy: '${oc.env:S}', optim: '${peft.model.optim}', data: {fallback: a/b}}"),
        ("cluster", "{cluster_type: k8s, persistent_volume_claims: [null], namespace: 7}"),
        ("cluster", "{cluster_type: slurm, srun_args: null, sbatch_options: {requeue: true, nice: 5}}"),
        ("data_preparation", "{family: llama, pile: {shards: 0-9}}"),
        (
            "config",
            "{stages: training, env_vars: {A: 1.10}, node_setup: [clear_extension_cache, {step: nvme}]}",
        ),
    ],
)
def test_it_accepts_what_users_type(group, text):
    validator(group).validate(yaml.safe_load(text))


@pytest.mark.parametrize(
    ("group", "text"),
    [
        ("recipes", "trainer: {num_nodez: 2}"),
        ("recipes", "trainer: {num_nodes: 0}"),
        ("recipes", "trainer: {num_nodes: many}"),
        ("recipes", "run: {time_limit: 240}"),
        ("recipes", "model: {strategy: fspd}"),
        ("cluster", "{cluster_type: k8s, partition: gpu}"),
        ("config", "recipes: {modle: {}}"),
    ],
)
def test_it_flags_mistakes(group, text):
    assert not validator(group).is_valid(yaml.safe_load(text))


@pytest.mark.slow
def test_a_section_of_another_name_is_a_named_stages(launcher):
    run = launcher.dry_run("stages=[training@first,evaluation@quiz]", "quiz=llama/mmlu")
    validator("config").validate(yaml.safe_load((run / "config.yaml").read_text()))

    assert not validator("config").is_valid({"stages": ["evaluation@quiz"], "quiz": {"limt": 1}})
    assert not validator("config").is_valid({"stages": ["evaluation"], "quiz": {"limit": 1}})
