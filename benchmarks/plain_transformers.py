"""Makes the models of gpu.py, and trains them with transformers, PEFT and PyTorch alone, as their guides do."""

import resource
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

_WARM_STEPS = 4


@dataclass(frozen=True)
class Task:
    model: Path
    examples: tuple[tuple[int, ...], ...]
    steps: int
    rate: float
    device: str
    lora: bool = False
    ranks: int = 1
    recomputes: bool = False

    @property
    def lengths(self) -> list[int]:
        return [len(example) for example in self.examples]


def describe(folder: Path, **fields: Any) -> None:
    """Writes a Llama's config, and a tokenizer in which the word `w7` is the token 7. Token 0 ends a text."""
    tokens = {"bos_token_id": None, "eos_token_id": 0, "pad_token_id": 1}
    transformers.LlamaConfig(**fields, **tokens, max_position_embeddings=8192).save_pretrained(folder)
    words = {"<end>": 0, "<pad>": 1} | {f"w{number}": number for number in range(2, fields["vocab_size"])}
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "<pad>"))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, eos_token="<end>", pad_token="<pad>"
    )
    tokenizer.save_pretrained(folder)


def draw_weights(folder: Path, device: str) -> None:
    torch.manual_seed(0)
    config = transformers.AutoConfig.from_pretrained(folder)
    with torch.device(device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder, max_shard_size="4GB")


def join_fake_group(task: Task) -> torch.device:
    """Makes this process rank 0 of a group that sends nothing. Memory and arithmetic are those of a real rank."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=task.ranks)
    return torch.device("cuda", 0) if task.device == "cuda" else torch.device("cpu")


def train(task: Task) -> dict[str, Any]:
    model, width = _model(task), max(task.lengths)
    ids = torch.tensor(
        [[*example, *[1] * (width - len(example))] for example in task.examples], device=task.device
    )
    batch = {"input_ids": ids, "labels": ids.masked_fill(ids == 1, -100)}
    if min(task.lengths) < width:
        batch["attention_mask"] = ids != 1
    learning = [value for value in model.parameters() if value.requires_grad]
    optimizer = torch.optim.AdamW(learning, task.rate, weight_decay=0, fused=True)
    losses, began = [], 0.0
    for step in range(task.steps):
        if step == _WARM_STEPS:
            if task.device == "cuda":
                torch.cuda.synchronize()
            began = time.perf_counter()
        with torch.autocast(task.device, torch.bfloat16):
            loss = model(**batch, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learning, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    found = torch.stack(losses).tolist()
    speed = sum(task.lengths) * (task.steps - _WARM_STEPS) / (time.perf_counter() - began)
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    peak = torch.cuda.max_memory_allocated() if task.device == "cuda" else on_host
    return {
        "losses": found,
        "tokens_per_second": speed,
        "peak_gib": peak / 2**30,
        "recomputes": task.recomputes,
    }


def _model(task: Task) -> Any:
    dtype = torch.bfloat16 if task.lora or task.ranks > 1 else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(task.model, dtype=dtype)
    if task.recomputes:
        model.activation_checkpointing_enable()
    if task.lora:
        import peft

        model = peft.get_peft_model(model, peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear"))
    if task.ranks == 1:
        return model.to(task.device).train()
    mesh = torch.distributed.init_device_mesh(join_fake_group(task).type, (task.ranks,))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for unit in (*model.model.layers, model):
        fully_shard(unit.float(), mesh=mesh, mp_policy=policy)
    return model.train()
