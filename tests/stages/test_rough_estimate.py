"""A model type that has no formula is sized by its config or its weights, and never refused on that."""

import json

import pytest

from launcher.cli.fit import fit
from launcher.config import catalogue
from launcher.stages.stored_weights import INDEX
from tests.support.hub_mirror import mirroring
from validations.memory.estimate import estimate
from validations.memory.load import Load
from validations.memory.model_types import read_architecture
from validations.memory.rough import rough_architecture
from validations.memory.verdict import format_count

SEVEN_B = {**catalogue.models_of("llama")["7b"]["architecture"], "model_type": "novel", "hidden_act": "silu"}
COUNT = 6_738_415_616
ANY_MODEL = ("recipes=generic/finetune", "cluster=slurm", "instance_type=g5.xlarge")
NINE_B = json.dumps({"metadata": {"total_parameters": 9 * 10**9}})


def safetensors_header(**shapes):
    header = json.dumps({"__metadata__": {}, **{name: {"shape": shape} for name, shape in shapes.items()}})
    return len(header).to_bytes(8, "little") + header.encode()


def model_with(launcher, config, files=None):
    folder = launcher.write("model/config.json", json.dumps(config)).parent
    for name, content in (files or {}).items():
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return f"recipes.model.hf_model_name_or_path={folder}"


def report(capsys, *overrides):
    fit([*ANY_MODEL, *overrides, "--json"])
    return json.loads(capsys.readouterr().out)


def test_an_overflow_is_called_rough_and_only_warns(launcher, capsys):
    model = model_with(launcher, SEVEN_B)
    (job,) = launcher.plan(*ANY_MODEL, model).jobs
    assert "That is rough: the estimate has no formula for this novel model" in job.notes[0]
    assert "may run out of memory" in job.warnings[0]
    found = report(capsys, model)
    assert (found["rough"], found["verdict"], found["parameters"]) == (True, "overflow", COUNT)
    assert found["suggestions"]
    fit([*ANY_MODEL, model])
    assert "g5.xlarge: overflow (rough)" in capsys.readouterr().out
    assert report(capsys, model_with(launcher, SEVEN_B | {"model_type": "llama"}))["rough"] is False


def test_nothing_else_is_refused_on_a_guess(launcher, capsys):
    """The host is far too small for these weights, and the guessed layers have other names."""
    launch = (
        "recipes=generic/lora",
        *ANY_MODEL[1:],
        model_with(launcher, SEVEN_B | {"num_hidden_layers": 320}),
    )
    launch += (
        "recipes.model.peft.target_modules=[Wqkv]",
        "stages=[training,evaluation]",
        "evaluation=generic/loss",
    )
    assert len(launcher.plan(*launch).jobs) == 2
    fit([*launch, "--json"])
    stages = json.loads(capsys.readouterr().out)["stages"]
    assert ["no formula for this novel model" in stage["remark"] for stage in stages] == [True, True]


SHARDS = json.dumps({"weight_map": {"a": "1.safetensors", "b": "1.safetensors", "c": "2.safetensors"}})
BYTES = json.dumps({"metadata": {"total_size": 8 * 10**9}})


@pytest.mark.parametrize(
    ("config", "files", "count"),
    [
        (SEVEN_B, {INDEX: NINE_B}, 9 * 10**9),
        ({"model_type": "novel"}, {INDEX: NINE_B}, 9 * 10**9),
        (SEVEN_B, {"model.safetensors": safetensors_header(a=[1000, 5000], b=[7])}, 5_000_007),
        (
            SEVEN_B,
            {
                INDEX: SHARDS,
                "1.safetensors": safetensors_header(a=[10**9], b=[2, 10**9]),
                "2.safetensors": safetensors_header(c=[5]),
            },
            3_000_000_005,
        ),
        (SEVEN_B, {INDEX: BYTES}, 4 * 10**9),
        (SEVEN_B | {"torch_dtype": "float32"}, {"pytorch_model.bin.index.json": BYTES}, 2 * 10**9),
        (SEVEN_B | {"quantization_config": {"quant_method": "awq"}}, {INDEX: BYTES}, COUNT),
        (SEVEN_B, {INDEX: "[1]", "model.safetensors": "version https://git-lfs.github.com/spec/v1"}, COUNT),
        (SEVEN_B | {"model_type": "llama"}, {INDEX: NINE_B}, COUNT),
    ],
)
def test_the_stored_weights_correct_the_guess(launcher, config, files, count):
    (job,) = launcher.plan(*ANY_MODEL, model_with(launcher, config, files), "skip_checks=memory").jobs
    assert job.notes[0].startswith(f"{format_count(count)} parameters")


def test_an_override_of_the_size_sets_the_stored_weights_aside(launcher):
    def note(change):
        model = model_with(launcher, SEVEN_B, {INDEX: NINE_B})
        return launcher.plan(*ANY_MODEL, model, f"recipes.model.config_overrides.{change}").jobs[0].notes[0]

    assert note("attention_dropout=0.1").startswith("9B parameters")
    assert note("num_hidden_layers=16").startswith("3.5B parameters")


@pytest.mark.slow
def test_fit_fetches_the_index_and_no_weights(launcher):
    model_with(launcher, SEVEN_B, {INDEX: NINE_B, "1.safetensors": "weights"})
    with mirroring({"lab/novel": launcher.folder / "model"}) as hub:
        cache = launcher.folder / "cache"
        launcher.online().env |= {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(cache),
            "HF_HUB_CACHE": str(cache / "hub"),
        }
        found = launcher.cli("fit", *ANY_MODEL, "recipes.model.hf_model_name_or_path=lab/novel", "--json")
    assert json.loads(found.stdout)["parameters"] == 9 * 10**9
    assert hub.downloads == ["lab/novel/config.json", f"lab/novel/{INDEX}"]


@pytest.mark.parametrize(
    "name", ["llama3/8b", "mixtral/8x7b", "gemma3/27b", "glm/4.5-air", "deepseek_v3/671b"]
)
def test_with_its_weights_counted_the_guess_is_near_the_formula(name):
    family, size = name.split("/")
    fields = catalogue.models_of(family)[size]["architecture"]
    exact = read_architecture(fields)
    rough = rough_architecture(fields, exact.parameters)
    ours, theirs = (
        estimate(Load(model, 1, 2048, strategy="fsdp", ranks=8, shard_degree=8, checkpointing=True)).total
        for model in (rough, exact)
    )
    assert rough.parameters == exact.parameters
    assert ours == pytest.approx(theirs, rel=0.1)
