"""Compares the memory estimate with PyTorch's memory tracker, and prints the table in docs/benchmarks.md.

    python benchmarks/memory.py [WORD ...]    # only the rows that have one of these

The workload's own trainer takes a step of the full-size model on fake tensors, which have shapes but no data,
as one rank of a fake process group. It needs no GPU and no download, and seconds to a minute for each row.
Rows that are counted in tokens take the GPU's kernel of attention, which PyTorch can trace on fake tensors.
"""

import sys
from collections.abc import Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks.fake_step import peak_bytes
from launcher.config.catalogue import model_named
from launcher.config.compose import Collection
from launcher.planning.planner import Planner
from launcher.stages.training.stage import Training
from launcher.verbs import launching

_SHORT = {
    "nodes": "trainer.num_nodes",
    "devices": "trainer.devices",
    "precision": "trainer.precision",
    "chunked": "trainer.chunked_loss",
    "accumulation": "trainer.accumulate_grad_batches",
    "batch": "model.train_batch_size",
    "width": "model.max_context_width",
    "recompute": "model.activation_checkpointing",
    "strategy": "model.strategy",
    "shards": "model.shard_degree",
    "tokens": "model.tokens_per_step",
    "pass": "model.tokens_per_pass",
    "context": "model.context_parallel_degree",
    "layers": "model.config_overrides.num_hidden_layers",
    "pattern": "model.config_overrides.hybrid_override_pattern",
    "experts": "model.expert_model_parallel_degree",
}

SETTINGS = (
    "bert/base_finetune devices=8 batch=64 width=128 recompute=false",
    "bert/base_pretrain devices=1 batch=32 width=512 recompute=false",
    "deepseek_v3/671b_finetune layers=6 devices=8 nodes=16 batch=1 width=2048 recompute=false",
    "falcon/7b_finetune devices=8 batch=2 width=2048 recompute=false",
    "gemma/2b_finetune devices=1 batch=1 width=2048 recompute=false",
    "gemma/2b_finetune devices=8 batch=2 width=2048 chunked=true",
    "gemma3/4b_finetune layers=6 devices=1 batch=1 width=2048 recompute=true chunked=true",
    "gemma4/26b-a4b_finetune layers=6 devices=8 nodes=2 batch=2 width=2048 recompute=false chunked=true",
    "gemma4/e2b_finetune devices=8 batch=1 width=2048 recompute=true chunked=true",
    "gemma4/e2b_lora devices=1 batch=2 width=2048 recompute=false chunked=true",
    "glm/4.7-flash_finetune layers=4 devices=8 nodes=2 batch=4 width=2048 recompute=false chunked=true",
    "glm/5_lora layers=4 devices=8 nodes=4 batch=2 width=2048 recompute=true chunked=true",
    "gpt2/124m_finetune devices=1 batch=2 width=512 recompute=false precision=fp32",
    "gpt2/124m_lora devices=8 strategy=fsdp batch=16 width=512 recompute=false",
    "gpt2/124m_pretrain devices=1 batch=8 width=1024 recompute=false",
    "gpt_oss/20b_finetune devices=8 batch=1 width=2048 recompute=false",
    "llama/7b_finetune devices=8 batch=2 width=2048",
    "llama3/1b_dpo devices=4 batch=2 width=1024",
    "llama3/1b_finetune devices=1 batch=1 width=2048",
    "llama3/1b_finetune devices=1 batch=4 width=2048 recompute=false",
    "llama3/1b_finetune devices=8 batch=1 width=512 recompute=false strategy=ddp",
    "llama3/1b_finetune devices=4 batch=2 width=1024 recompute=false precision=fp32",
    "llama3/1b_finetune devices=1 batch=1 width=16384 accumulation=8 recompute=false",
    "llama3/1b_finetune devices=1 batch=4 width=2048 recompute=selective chunked=true",
    "llama3/1b_finetune devices=1 tokens=16384 width=16384 recompute=false chunked=true",
    "llama3/1b_finetune devices=8 strategy=fsdp tokens=65536 width=65536 context=8 recompute=false chunked=true",
    "llama3/1b_lora devices=1 batch=2 width=2048",
    "llama3/1b_lora devices=1 batch=4 width=2048 recompute=selective chunked=true",
    "llama3/1b_pretrain devices=8 nodes=4 shards=8 batch=1 width=8192 accumulation=4 recompute=false",
    "llama3/3b_lora devices=1 batch=2 width=4096 recompute=false",
    "llama3/8b_finetune devices=8 batch=1 width=8192 recompute=selective chunked=true",
    "llama3/8b_finetune devices=8 tokens=131072 width=131072 context=8 recompute=true chunked=true",
    "llama3/1b_qlora devices=2 strategy=fsdp tokens=8192 width=4096 recompute=selective chunked=true",
    "llama3/8b_qlora devices=2 strategy=fsdp tokens=4096 width=2048 recompute=true chunked=true",
    "llama4/maverick_finetune layers=6 devices=8 nodes=16 batch=1 width=2048 recompute=true chunked=true",
    "llama4/scout_finetune layers=4 devices=8 nodes=8 batch=1 width=2048 recompute=false chunked=true",
    "mixtral/8x7b_finetune devices=8 nodes=4 batch=2 width=2048",
    "mixtral/8x7b_finetune devices=8 nodes=4 batch=2 width=2048 recompute=selective chunked=true",
    "mixtral/8x7b_finetune layers=6 devices=8 nodes=1 experts=8 tokens=32768 width=4096 recompute=true chunked=true",
    "nemotron/9b_finetune pattern=M-M*-M- devices=8 batch=2 width=2048 recompute=false chunked=true",
    "nemotron/9b_lora pattern=M-M*-M- devices=1 batch=2 width=2048 recompute=true chunked=true",
    "nemotron3/120b-a12b_finetune pattern=MEMEMEM*E devices=8 nodes=8 batch=1 width=2048"
    " recompute=selective chunked=true",
    "nemotron3/30b-a3b_lora pattern=MEMEM*E devices=8 batch=2 width=2048 recompute=true chunked=true",
    "qwen3.5/35b-a3b_finetune layers=4 devices=8 nodes=2 batch=8 width=512 recompute=selective chunked=true",
    "qwen3.5/4b_lora layers=4 devices=1 batch=8 width=512 recompute=true chunked=true",
    "qwen3.5/9b_finetune layers=4 devices=8 batch=16 width=512 recompute=false chunked=true",
    "qwen3/30b-a3b_finetune layers=4 devices=8 nodes=2 experts=8 tokens=131072 width=8192 recompute=false chunked=true",
    "qwen3/0.6b_finetune devices=8 batch=4 width=1024 recompute=false",
    "t5/small_finetune devices=1 batch=8 width=512 recompute=false",
    "t5/small_pretrain devices=8 strategy=ddp batch=32 width=128 recompute=false",
)


def stage_of(setting: str) -> Training:
    recipe, *changes = setting.split()
    overrides = [f"recipes={recipe}", "cluster=slurm", "instance_type=p5.48xlarge", "skip_checks=memory"]
    overrides += ["recipes.trainer.accelerator=cpu", "recipes.trainer.precision=bf16"]
    overrides += [f"recipes.{_SHORT.get(key, key)}={value}" for key, value in (c.split("=") for c in changes)]
    config, _ = launching.plan_draft(launching.draft(overrides, Collection()), "table")
    stage = Planner(config, model_named).stages()[0]
    assert isinstance(stage, Training)
    return stage


def estimated(setting: str) -> int:
    estimate = stage_of(setting).fit.estimate
    assert estimate is not None
    return estimate.total


def main(words: Sequence[str]) -> None:
    print("| Recipe | Settings | Estimate, GiB | Tracker, GiB | Error |\n| --- | --- | --: | --: | --: |")
    for setting in (setting for setting in SETTINGS if not words or any(w in setting for w in words)):
        ours, theirs = estimated(setting), peak_bytes(stage_of(setting))
        recipe, _, changes = setting.partition(" ")
        figures = f"{ours / 2**30:.1f} | {theirs / 2**30:.1f} | {ours / theirs - 1:+.1%}"
        print(f"| `{recipe}` | {changes} | {figures} |", flush=True)


if __name__ == "__main__":
    sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
    main(sys.argv[1:])
