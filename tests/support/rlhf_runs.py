"""Runs the RLHF stages' workloads as the launcher plans them, and judges what they learned."""

from functools import partial
from statistics import mean

from launcher.settings.builtin_data import BUILTINS, PREFERRED_WORDS
from launcher.workloads.rlhf.__main__ import main
from tests.support.driver import metrics
from tests.support.training_runs import attempt

MOST_KL = 15
"""Nats a completion. Always giving one fixed completion would cost the tiny model over 50."""


def tiny_stage(stage, model, settings):
    """Overrides that run the stage's tiny config alone. `settings` are keys within the stage."""
    own = {"model.hf_model_name_or_path": model, **settings}
    return f"stages=[{stage}]", f"{stage}=tiny/default", *(f"{stage}.{k}={v}" for k, v in own.items())


def run_stage(launcher, stage, model, settings, name="stage", **options):
    """One attempt, in forked processes."""
    (job,) = launcher.plan(*tiny_stage(stage, model, settings), "instance_type=cpu").jobs
    return attempt(launcher.folder / name, job.config, partial(main, job.command[-1]), **options)


def fifths(stage_folder, figure):
    """The figure's mean over the first fifth of the steps, and over the last."""
    by_step = {line["step"]: line[figure] for line in metrics(stage_folder) if figure in line}
    values = [by_step[step] for step in sorted(by_step)]
    return mean(values[: len(values) // 5]), mean(values[-(len(values) // 5) :])


def assert_ppo_learned(stage_folder):
    """The tiny reward model scores the two sides of a pair about four apart."""
    first, last = fifths(stage_folder, "reward")
    lines = metrics(stage_folder)
    print(f"reward {first:.2f} -> {last:.2f}, largest kl {max(line['kl'] for line in lines):.1f}")
    assert last > first + 1
    assert all(line["kl"] < MOST_KL for line in lines)
    assert lines[-1]["step"] == lines[-1]["total_steps"]


def share_preferred(model_folder):
    """How many of the model's completions meet the rule behind the pairs."""
    import torch

    from launcher.workloads import models

    loaded = models.load(model_folder)
    prompts = [record["prompt"] for record in BUILTINS["python_reference_prompts"]()][:128]
    inputs = loaded.tokenizer(prompts, padding=True, padding_side="left", return_tensors="pt")
    torch.manual_seed(0)
    ids = loaded.model.generate(**inputs, do_sample=True, top_k=0, max_new_tokens=12)
    texts = loaded.tokenizer.batch_decode(ids[:, inputs["input_ids"].shape[1] :])
    return mean(bool(PREFERRED_WORDS.search(text)) for text in texts)
