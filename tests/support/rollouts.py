"""Runs GRPO with a reward that records its completions, and repeats the updates on plain transformers."""

import json
import os
import shlex
import sys
from pathlib import Path

from tests.support.finished_models import write_lines, write_model

REAL_VLLM = os.environ.get("VLLM_PYTHON")
"""With this interpreter the tests use the real vLLM. Without it they use a stand-in."""

RATE, GROUP, CLIP = 0.3, 4, 0.05
SHAPE = {"initializer_range": 0.1, "max_position_embeddings": 256, "hidden_size": 64, "head_dim": 32}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2}
RECORDS = [{"prompt": "Name" + " the loop" * (n % 4) + f" {n}:"} for n in range(24)]

_REWARD = """
import json, os
import psutil

def mine(prompts, completion_ids, trainer_state, **_):
    step = trainer_state.global_step + 1
    rewards = [float(sum(ids) % 5) for ids in completion_ids]
    with open(os.path.join(os.environ["LAUNCHER_STAGE_DIR"], "seen.jsonl"), "a") as file:
        file.write(json.dumps([step, int(os.environ["RANK"]), prompts, completion_ids, rewards]) + "\\n")
    if str(step) == os.environ.get("KILL_VLLM_AT"):
        for child in psutil.Process().children():
            if "vllm" in " ".join(child.cmdline()).lower():
                child.kill()
    return rewards
"""


def vllm_python(folder):
    if REAL_VLLM:
        return REAL_VLLM
    stand_in, script = Path(__file__).parent / "vllm_stand_in", folder / "python-with-vllm"
    path, python = shlex.quote(str(stand_in)), shlex.quote(sys.executable)
    script.write_text(f'#!/bin/sh\nPYTHONPATH={path}:$PYTHONPATH exec {python} "$@"\n')
    script.chmod(0o755)
    return script


def write_inputs(folder):
    import transformers

    write_model(folder / "llama", **SHAPE)
    write_model(folder / "gpt2", **SHAPE)
    tokens = transformers.AutoConfig.from_pretrained(folder / "llama").to_dict()
    same = {name: tokens[name] for name in ("vocab_size", "bos_token_id", "eos_token_id")}
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=2, initializer_range=0.1, **same)
    transformers.GPT2LMHeadModel(config).save_pretrained(folder / "gpt2")
    write_lines(folder / "records.jsonl", RECORDS)
    (folder / "reward").mkdir()
    (folder / "reward/mine.py").write_text(_REWARD)
    return folder


def replayable(folder):
    """Settings under which an update is plain gradient descent on the clipped loss."""
    return {
        "trainer.max_steps": 3,
        "trainer.gradient_clip_val": 0,
        "trainer.limit_val_batches": 0,
        "trainer.accumulate_grad_batches": 2,
        "model.train_batch_size": 4,
        "model.max_context_width": 48,
        "model.data.train_dir": folder / "records.jsonl",
        "model.optim.name": "sgd",
        "model.optim.lr": RATE,
        "model.optim.weight_decay": 0,
        "grpo.num_generations": GROUP,
        "grpo.max_new_tokens": 6,
        "grpo.kl_coef": 0,
        "grpo.clip_range": CLIP,
        "grpo.rewards": "[function]",
        "grpo.function": f"{folder / 'reward/mine.py'}:mine",
    }


def replayed(model_folder, stage_folder, updates=1, temperature=1.0, weight=lambda tokens: 1.0):
    """Returns the weights after the recorded steps, taken one completion at a time with no padding."""
    import torch
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(model_folder).eval()
    tokenizer, steps = transformers.AutoTokenizer.from_pretrained(model_folder), {}
    for step, _, *columns in sorted(map(json.loads, (stage_folder / "seen.jsonl").read_text().splitlines())):
        steps.setdefault(step, []).extend(zip(*columns, strict=True))

    def log_probs(prompt, completion):
        logits = model(torch.tensor([tokenizer(prompt)["input_ids"] + completion])).logits[0] / temperature
        return logits[-len(completion) - 1 : -1].log_softmax(1)[range(len(completion)), completion]

    for step, rows in steps.items():
        if (step - 1) % updates == 0:
            later = (n for n in range(step, step + updates) if n in steps)
            old = {n: [log_probs(prompt, ids).detach() for prompt, ids, _ in steps[n]] for n in later}
        rewards = torch.tensor([reward for *_, reward in rows]).view(-1, GROUP)
        advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
        loss = 0
        for (prompt, ids, _), advantage, before in zip(rows, advantages.flatten(), old[step], strict=True):
            ratio = (log_probs(prompt, ids) - before).exp()
            gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
            loss -= (gain * weight(torch.tensor(ids))).sum()
        (loss / sum(len(ids) for _, ids, _ in rows)).backward()
        with torch.no_grad():
            for value in model.parameters():
                value -= RATE * value.grad
        model.zero_grad()
    return model.state_dict()


def assert_same_update(model_folder, output, expected):
    import transformers

    start, found = (
        transformers.AutoModelForCausalLM.from_pretrained(f).state_dict() for f in (model_folder, output)
    )
    moved, off = (sum(float((expected[n] - other[n]).abs().sum()) for n in start) for other in (start, found))
    assert off < moved / 500
