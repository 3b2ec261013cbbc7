"""Models that are drawn, converted and written a part at a time are those that transformers makes at once."""

from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.config import catalogue
from launcher.settings.export import ConversionSettings
from launcher.workloads.conversion import convert
from launcher.workloads.models import Kind, scratch, weight_writer
from launcher.workloads.models.structure import replace_parameters
from launcher.workloads.training import saved_model, undrawn
from tests.support.finished_models import run_stage, tokenizer, write_adapter, write_model
from tests.support.shrunken import shrunken_config

FAMILIES = {family: list(catalogue.models_of(family).values())[-1] for family in catalogue.families()}
CONFIGS = {family: model["architecture"] for family, model in FAMILIES.items()}
# It draws from a truncated normal distribution.
CONFIGS["modernbert"] = {"model_type": "modernbert", "hidden_size": 0, "intermediate_size": 0}
CONFIGS["modernbert"] |= {"num_hidden_layers": 0, "num_attention_heads": 0}


def small(family):
    return shrunken_config(CONFIGS[family], vocab_size=320, pad_token_id=3)


def files_of(folder):
    return {name: value for file in folder.glob("*.safetensors") for name, value in load_file(file).items()}


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if not ours[name].equal(theirs[name])] == []


@pytest.fixture
def as_if_large(monkeypatch):
    monkeypatch.setattr(undrawn, "LARGE", 2**10)
    monkeypatch.setattr(undrawn, "_BLOCK", 1000)


def undrawn_model(family, seed=0):
    torch.manual_seed(seed)
    return undrawn.new_model(Kind.of(small(family)).auto_class, small(family))


@pytest.mark.parametrize("family", CONFIGS)
def test_undrawn_weights_are_distributed_as_transformers_draws_them(family, as_if_large):
    ours = undrawn_model(family)
    assert any(isinstance(value, undrawn.Undrawn) for value in ours.parameters())
    replace_parameters(ours, undrawn.drawn)
    theirs = dict(Kind.of(ours.config).auto_class.from_config(small(family)).named_parameters())

    assert dict(ours.named_parameters()).keys() == theirs.keys()
    for name, value in ours.named_parameters():
        other = theirs[name]
        assert (value == 0).equal(other == 0), name
        if value.numel() >= undrawn.LARGE:
            shares = torch.tensor([0.02, 0.25, 0.5, 0.75, 0.98])
            assert (value.quantile(shares) - other.quantile(shares)).abs().max() <= 0.35 * other.std(), name


def test_a_slice_has_the_values_of_the_whole_and_no_values_repeat(as_if_large):
    first, second = (
        [value.detach() for value in undrawn_model("mixtral", seed).parameters() if value.dim() == 3]
        for seed in (0, 1)
    )
    whole = first[0].clone()
    for index in [(slice(1, 2),), (slice(None), slice(7, 40)), (..., slice(3, 5)), (slice(3, 3),)]:
        assert first[0][index].clone().equal(whole[index])
    rows = torch.cat([value.clone().flatten(0, 1) for value in first + second])
    assert len(rows.unique(dim=0)) == len(rows)


def test_a_model_of_405b_is_built_without_its_weights():
    fields = catalogue.model_named("meta-llama/Llama-3.1-405B")["architecture"] | {"num_hidden_layers": 2}
    model = undrawn.new_model(transformers.AutoModelForCausalLM, transformers.AutoConfig.for_model(**fields))

    assert (
        sum(value.numel() for value in model.parameters() if not isinstance(value, undrawn.Undrawn)) < 10**6
    )
    assert float(model.lm_head.weight.detach()[-8:].std()) == pytest.approx(0.02, rel=0.02)


@pytest.mark.parametrize("family", CONFIGS)
def test_the_written_model_is_the_one_that_save_pretrained_writes(family, tmp_path):
    model = Kind.of(small(family)).auto_class.from_config(small(family))
    saved_model.save(model, tokenizer(), saved_model.trained_tensors(model).items(), tmp_path / "ours")
    model.save_pretrained(tmp_path / "theirs")

    assert_same_tensors(files_of(tmp_path / "ours"), files_of(tmp_path / "theirs"))


def test_a_model_in_several_files_loads_in_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr(weight_writer, "FILE_BYTES", 100_000)
    model = transformers.AutoModelForCausalLM.from_config(small("mixtral"))
    weight_writer.write(model, model.state_dict().items(), tmp_path)

    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 3
    assert_same_tensors(type(model).from_pretrained(tmp_path).state_dict(), model.state_dict())


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_a_merge_through_the_disk_holds_no_matrix_and_gives_the_same_weights(
    model_type, tmp_path, monkeypatch
):
    base = write_model(tmp_path / "base", model_type)
    source = {
        "hf_model_name_or_path": str(write_adapter(tmp_path / "adapter", base, target_modules="all-linear")),
        "dtype": "float32",
    }
    run_stage(convert, ConversionSettings, tmp_path / "roomy", model=source)
    write, in_files = weight_writer.write, []

    def watch(model, weights, folder):
        mappings = [
            line.split()[0] for line in Path("/proc/self/maps").read_text().splitlines() if " /" in line
        ]
        spans = [range(*(int(end, 16) for end in mapping.split("-"))) for mapping in mappings]
        in_files.extend(
            any(v.data_ptr() in span for span in spans) for v in model.parameters() if v.dim() > 1
        )
        write(model, weights, folder)

    monkeypatch.setattr(weight_writer, "write", watch)
    monkeypatch.setattr(scratch, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(scratch, "SMALLEST_BYTES", 1)
    run_stage(convert, ConversionSettings, tmp_path / "cramped", model=source)

    assert in_files and all(in_files)
    assert_same_tensors(*(files_of(tmp_path / name / "output") for name in ("cramped", "roomy")))
    assert not list(tmp_path.glob("cramped/.weight-*"))
