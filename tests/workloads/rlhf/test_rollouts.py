"""Rollouts come from the policy as it is, whatever samples them, and GRPO takes the update that they call for."""

import shutil
from functools import partial

import pytest

from launcher.workloads.rlhf.__main__ import main
from tests.support.driver import metrics
from tests.support.families import publish
from tests.support.rlhf_runs import tiny_stage
from tests.support.rollouts import (
    REAL_VLLM,
    SHAPE,
    assert_same_update,
    replayable,
    replayed,
    vllm_python,
    write_inputs,
)
from tests.support.training_runs import attempt

pytestmark = pytest.mark.slow

FSDP = {"model.strategy": "fsdp", "trainer.devices": 2}
LORA = {"model.peft.peft_type": "lora", "model.peft.rank": 4}
SLEEPING = {} if REAL_VLLM else {"grpo.vllm.args.enable_sleep_mode": True}
only_the_stand_in = pytest.mark.skipif(bool(REAL_VLLM), reason="only the stand-in can be off on purpose")
campaign = partial(pytest.param, marks=pytest.mark.campaign)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_inputs(tmp_path_factory.mktemp("inputs"))


@pytest.fixture
def vllm(folder):
    return {"grpo.vllm.python": vllm_python(folder), **SLEEPING}


@pytest.fixture
def run(launcher, folder):
    def run(settings, model="llama", workload=main, **options):
        overrides = tiny_stage("grpo", folder / model, replayable(folder) | settings)
        (job,) = launcher.plan(*overrides, "instance_type=cpu").jobs
        shutil.copytree(folder / "reward", launcher.folder / "stage/code", dirs_exist_ok=True)
        return attempt(launcher.folder / "stage", job.config, partial(workload, "grpo"), **options)

    return run


def counting_gathers(method):
    """The workload, which prints how many times each rollout gathers."""
    import torch.distributed as dist

    from launcher.workloads.rlhf.sampling.sampler import Sampler

    sample, gather, calls = Sampler.sample, dist.all_gather_single, []

    def counted(*args, **kwargs):
        calls.clear()
        completions = sample(*args, **kwargs)
        print(f"<{len(calls)} gathers>", flush=True)
        return completions

    Sampler.sample, dist.all_gather_single = counted, lambda *a, **k: calls.append(1) or gather(*a, **k)
    main(method)


def sending_the_first_weights(method):
    from launcher.workloads.rlhf.sampling import weights

    trained, first = weights.trained, []

    def stale(*args):
        first.append([(name, value.clone()) for name, value in trained(*args)])
        return iter(first[0])

    weights.trained = stale
    main(method)


def test_sharded_ranks_gather_once_a_rollout_and_take_the_clipped_updates_of_plain_transformers(run, folder):
    settings = {"grpo.updates_per_rollout": 2, "grpo.temperature": 0.7, "grpo.importance_cap": "null", **FSDP}
    trained = run(settings, "gpt2", counting_gathers)

    expected = replayed(folder / "gpt2", trained.folder, updates=2, temperature=0.7)
    assert_same_update(folder / "gpt2", trained.output, expected)
    assert max(trained.figures("sampler_gap")) < 1e-4
    first, second, third = trained.figures("clip_ratio/region_mean")
    assert first == third == 0 < second
    # Two ranks sample twice. The model has two blocks and its outer weights; the first time, ranks compare memory.
    gathers = [int(part.partition(" ")[0]) for part in trained.log.split("<")[1:] if " gathers>" in part]
    assert len(gathers) == 4 and max(gathers) == 3


@pytest.mark.parametrize("settings", [{"grpo.engine": "layerwise", **LORA}, campaign({"grpo.top_p": 0.9})])
def test_padded_sampling_agrees_with_the_trainer(run, settings):
    assert max(run(settings | FSDP).figures("sampler_gap")) < 1e-4


@pytest.mark.campaign
@pytest.mark.skipif(not REAL_VLLM, reason="only the real one has names of its own for the weights")
@pytest.mark.parametrize(("family", "method"), [("gemma3", {}), ("gemma3", LORA), ("glm4_moe", {})])
def test_vllm_takes_a_model_with_a_tower_or_experts(run, vllm, tmp_path, family, method):
    base = publish(tmp_path, family, head_dim=32)
    trained = run({"trainer.max_steps": 2, "model.optim.lr": 0.03, **vllm, **method}, base)

    assert max(trained.figures("sampler_gap")) < 1e-4
    assert "sampling with vLLM" in trained.log


def test_a_resume_within_a_rollout_samples_only_the_rest_of_it(run):
    settings = {"grpo.updates_per_rollout": 3, "trainer.max_steps": 5}
    assert run(settings, warn_at=1).paused
    clipped = run(settings).figures("clip_ratio/region_mean")
    assert [share > 0 for share in clipped] == [False, False, True, False, True]


def test_vllm_follows_sharded_weights_and_is_replaced_when_it_dies(run, folder, vllm):
    trained = run(vllm | FSDP | {"grpo.temperature": 0.7}, env={"KILL_VLLM_AT": "2"})

    assert_same_update(folder / "llama", trained.output, replayed(folder / "llama", trained.folder, 1, 0.7))
    assert len(gaps := trained.figures("sampler_gap")) == 3 and max(gaps) < 1e-4
    assert "vLLM failed, and is started again: its process has ended" in trained.log
    assert REAL_VLLM or trained.log.count("sleeps at level 2") == 3


@pytest.mark.parametrize("settings", [LORA, campaign(LORA | FSDP | {"trainer.limit_val_batches": 1})])
def test_vllm_follows_an_adapter(run, vllm, settings):
    trained = run(vllm | settings | {"grpo.kl_coef": 0.01})

    assert max(trained.figures("sampler_gap")) < 1e-4
    assert trained.figures("kl")[-1] > 1e-4
    assert "sampling with vLLM" in trained.log


def test_a_copy_that_misses_an_update_stops_the_run_before_it_is_learned_from(run, vllm):
    failed = run(vllm, workload=sending_the_first_weights, fails=True)

    assert "vLLM failed: its copy differs from the policy by" in failed.log
    assert [line["step"] for line in metrics(failed.folder)] == [1]


@pytest.mark.campaign
@only_the_stand_in
def test_a_vllm_that_reloads_only_some_weights_is_started_anew_for_each_rollout(run, vllm):
    trained = run(vllm | {"model.optim.lr": 0.03}, env={"STAND_IN_KEEPS_HEAD": "1"})

    assert max(trained.figures("sampler_gap")) < 1e-5
    assert trained.log.count("so it starts anew for each rollout") == 1


@only_the_stand_in
@pytest.mark.parametrize("cap", [1.2, campaign(None)])
def test_a_token_is_weighted_by_the_trainer_over_the_sampler_up_to_the_cap(run, folder, vllm, cap):
    settings = {"grpo.importance_cap": cap or "null", "grpo.start_tolerance": 1, "trainer.max_steps": 1}
    trained = run(vllm | settings, env={"STAND_IN_ERROR": "0.5"})

    def weight(tokens):
        return (0.5 * (1 - tokens % 3)).exp().clamp(max=cap) if cap else 1.0

    expected = replayed(folder / "llama", trained.folder, weight=weight)
    assert_same_update(folder / "llama", trained.output, expected)


def test_a_python_without_vllm_is_named(run):
    failed = run({"grpo.vllm.python": "/nowhere/python"}, fails=True)
    assert "vLLM failed: /nowhere/python cannot be run" in failed.log
    assert "Traceback" not in failed.log


@pytest.mark.campaign
@pytest.mark.parametrize("decoding", [{}, {"ppo.temperature": 0.7, "ppo.top_p": 0.9}])
def test_ppo_samples_with_vllm(launcher, folder, decoding):
    from tests.support.finished_models import write_reward_model

    settings = {
        "ppo.reward_model.hf_model_name_or_path": write_reward_model(launcher.folder / "reward", **SHAPE),
        "ppo.vllm.python": vllm_python(folder),
        "ppo.rollout_size": 16,
        "ppo.episodes": 48,
        "ppo.epochs": 1,
        "model.global_batch_size": 16,
        "model.train_batch_size": 8,
        "model.max_context_width": 48,
        "model.data.train_dir": folder / "records.jsonl",
        "ppo.clip_range": 0.001,
        **FSDP,
        **decoding,
    }
    (job,) = launcher.plan(*tiny_stage("rlhf_ppo", folder / "llama", settings), "instance_type=cpu").jobs
    trained = attempt(launcher.folder / "stage", job.config, partial(main, "ppo"))

    assert trained.figures("clipped") == [0, 0, 0]
    assert abs(trained.figures("kl")[0]) < 1e-3 < abs(trained.figures("kl")[-1])
    assert "sampling with vLLM" in trained.log


def test_detached_trainers_send_only_what_they_train_in_the_makers_precision(folder):
    from types import SimpleNamespace

    import peft
    import safetensors.torch
    import torch
    import transformers

    from launcher.workloads.rlhf.ppo.remote_maker import pack_weights, take_weights

    def policy():
        return transformers.AutoModelForCausalLM.from_pretrained(folder / "llama")

    session = SimpleNamespace(world=SimpleNamespace(rank=0), strategy=SimpleNamespace(reshard=lambda _: None))
    trainer, maker = policy(), policy().bfloat16()
    trainer.model.layers[0].requires_grad_(False)
    trainer.model.norm.weight.data += 1
    packed = pack_weights(session, trainer, torch.bfloat16)
    take_weights(maker, packed)

    learning = sum(value.numel() for value in trainer.parameters() if value.requires_grad)
    assert sum(value.nbytes for value in safetensors.torch.load(packed).values()) == 2 * learning
    assert maker.model.norm.weight.tolist() == trainer.model.norm.weight.tolist()
    adapted = peft.get_peft_model(policy(), peft.LoraConfig())
    assert all(
        "lora_" in name for name in safetensors.torch.load(pack_weights(session, adapted, torch.bfloat16))
    )
