import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

from launcher.agent import checkpoints
from launcher.settings.export import ConversionSettings
from launcher.workloads import models
from launcher.workloads.conversion import convert
from launcher.workloads.stage_run import WorkloadError
from launcher.workloads.training import saved_model, tensor_files
from tests.support.finished_models import logits, run_stage, write_adapter, write_model


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def converted(tmp_path):
    return lambda source, name="conversion", **settings: run_stage(
        convert, ConversionSettings, tmp_path / name, source, **settings
    )


def plain(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder)


def write_checkpoint(root, step, source):
    loaded, folder = models.load(source), checkpoints.folder_for(root, step)
    tensors = saved_model.trained_tensors(loaded.model)
    tensor_files.write(folder / tensor_files.WEIGHTS, tensor_files.own_pieces(tensors))
    saved_model.describe(loaded.model, loaded.tokenizer, folder)
    checkpoints.seal(folder, step)
    return folder


def test_it_converts_the_newest_checkpoint_that_is_whole(model, converted, tmp_path, capsys):
    root, other = tmp_path / "checkpoints", write_model(tmp_path / "other", seed=1)
    for step, source in {99: other, 989: model, 990: other, 1000: other}.items():
        write_checkpoint(root, step, source)
    (root / "checkpoint-1000/manifest.json").unlink()
    damaged = next((root / "checkpoint-990/weights").glob("*.safetensors"))
    damaged.write_bytes(damaged.read_bytes()[:-4] + b"oops")
    assert torch.equal(logits(plain(converted(root))), logits(plain(model)))
    assert "checkpoint-990 is damaged" in capsys.readouterr().err
    with pytest.raises(WorkloadError, match="fails its checksum"):
        converted(root / "checkpoint-990")


def test_no_complete_checkpoint_is_a_clear_error(converted, tmp_path):
    (tmp_path / "checkpoints/checkpoint-5").mkdir(parents=True)
    with pytest.raises(WorkloadError, match="holds no complete checkpoint"):
        converted(tmp_path / "checkpoints")


@pytest.mark.parametrize("method", ["lora", "ia3"])
def test_a_merged_adapter_gives_the_adapted_logits(model, converted, tmp_path, method):
    adapter = write_adapter(tmp_path / "adapter", model, method)
    output = converted(adapter, model={"dtype": "float32"})
    assert not (output / "adapter_config.json").exists()
    torch.testing.assert_close(logits(plain(output)), logits(models.load(adapter).model))
    assert not torch.allclose(logits(plain(output)), logits(plain(model)), atol=1e-3)


@pytest.mark.parametrize("method", ["prompt", "bottleneck"])
@pytest.mark.slow
def test_an_adapter_that_cannot_be_merged_can_stay_one(model, converted, tmp_path, method):
    adapter = write_adapter(tmp_path / "adapter", model, method)
    with pytest.raises(WorkloadError, match="merge_adapter=false"):
        converted(adapter)
    kept = converted(adapter, merge_adapter=False)
    assert torch.equal(logits(models.load(kept).model), logits(models.load(adapter).model))


def test_dtype_rounds_the_weights_and_is_recorded(model, converted):
    output = converted(model, model={"dtype": "bfloat16"})
    before, after = (load_file(folder / "model.safetensors") for folder in (model, output))
    torch.testing.assert_close(after, {name: w.bfloat16() for name, w in before.items()}, rtol=0, atol=0)
    assert plain(output).dtype == torch.bfloat16


@pytest.mark.slow
def test_weights_that_overflow_the_dtype_are_refused(model, converted, tmp_path):
    loaded = models.load(model)
    loaded.model.lm_head.weight.data[0, 0] = 1e6
    loaded.model.save_pretrained(write_model(tmp_path / "large"))
    with pytest.raises(WorkloadError, match="not finite in float16"):
        converted(tmp_path / "large", model={"dtype": "float16"})


@pytest.mark.parametrize(
    ("model_type", "shape"),
    [("llama", {}), ("qwen2", {"tie_word_embeddings": True}), ("mixtral", {"num_local_experts": 2})],
)
@pytest.mark.slow
def test_shards_join_to_the_very_same_weights(converted, tmp_path, model_type, shape):
    source = write_model(tmp_path / "model", model_type, **shape)
    shards = converted(source, "split", tensor_parallel_size=2)
    joined = converted(shards, "join")
    before, after = (load_file(folder / "model.safetensors") for folder in (source, joined))
    torch.testing.assert_close(after, before, rtol=0, atol=0)
    assert torch.equal(logits(plain(joined)), logits(plain(source)))
    assert len(json.loads((shards / "tensor_parallel.json").read_text())["cuts"]) >= 4


def test_each_shard_computes_its_part_of_a_layer(model, converted):
    hidden, total = torch.randn(3, 32), 0
    shards = converted(model, tensor_parallel_size=2)
    for file in shards.glob("rank-*"):
        gate, up, down = (
            load_file(file)[f"model.layers.0.mlp.{n}_proj.weight"] for n in ("gate", "up", "down")
        )
        assert gate.shape == (24, 32)
        total += (torch.nn.functional.silu(hidden @ gate.T) * (hidden @ up.T)) @ down.T
    torch.testing.assert_close(total, plain(model).model.layers[0].mlp(hidden))
    (shards / "rank-01-of-02.safetensors").unlink()
    with pytest.raises(WorkloadError, match=r"cannot read the shard .*rank-01"):
        converted(shards, "join")


@pytest.mark.slow
def test_a_split_that_cannot_work_says_what_would(model, converted, tmp_path):
    with pytest.raises(WorkloadError, match=r"2 key-value heads\. Use one of 1, 2"):
        converted(model, tensor_parallel_size=3)
    with pytest.raises(WorkloadError, match="no tensor-parallel plan for gpt2"):
        converted(write_model(tmp_path / "gpt2", "gpt2"), tensor_parallel_size=2)


@pytest.mark.slow
def test_a_second_attempt_leaves_nothing_of_the_first(model, converted):
    converted(model, tensor_parallel_size=2)
    assert [file.name for file in converted(model).glob("*.safetensors")] == ["model.safetensors"]
