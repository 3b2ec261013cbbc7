"""Continuous batching gives each prompt the answer that it would get alone, or is not used."""

import pytest
import torch

from launcher.workloads import models
from launcher.workloads.generation import continuous, generate
from launcher.workloads.rlhf.sampling.vllm_copy import tensor_degree
from launcher.workloads.vllm_engine.messages import VllmError
from tests.support.finished_models import write_adapter, write_model

pytestmark = pytest.mark.slow

PROMPTS = [[5, 6, 7] * (1 + n % 9) + [10 + n] for n in range(12)]
ENDS = set(range(20, 50))


@pytest.mark.parametrize(
    ("family", "shape", "is_continuous"),
    [
        ("llama", {}, True),
        ("mistral", {"sliding_window": 8}, True),
        ("gpt2", {}, True),
        ("recurrent_gemma", {}, False),
    ],
)
def test_each_answer_is_that_of_plain_transformers_on_one_prompt(tmp_path, family, shape, is_continuous):
    model = models.load(write_model(tmp_path, family, initializer_range=0.3, **shape)).model

    answers = generate(model, PROMPTS, ENDS, at_once=3, max_new_tokens=10)

    assert continuous.suits(model, {"max_new_tokens": 10}, with_log_probs=False) == is_continuous
    for prompt, answer in zip(PROMPTS, answers, strict=True):
        ids = torch.tensor([prompt])
        alone = model.generate(
            ids, attention_mask=torch.ones_like(ids), max_new_tokens=10, eos_token_id=[*ENDS]
        )
        assert answer.ids == alone[0, len(prompt) :].tolist()
        assert answer.stopped == (answer.ids[-1] in ENDS)


@pytest.mark.parametrize(("method", "is_continuous"), [("lora", True), ("prompt", False)])
def test_an_adapter_answers_as_it_does_alone(tmp_path, method, is_continuous):
    base = write_model(tmp_path / "base", initializer_range=0.3)
    model = models.load(write_adapter(tmp_path / "adapter", base, method)).model

    together = generate(model, PROMPTS[:3], ENDS, max_new_tokens=6)

    assert continuous.suits(model, {"max_new_tokens": 6}, with_log_probs=False) == is_continuous
    assert together == [generate(model, [prompt], ENDS, max_new_tokens=6)[0] for prompt in PROMPTS[:3]]
    assert together != generate(models.load(base).model, PROMPTS[:3], ENDS, max_new_tokens=6)


def test_a_layer_that_would_carry_state_from_one_prompt_to_the_next_fails_the_trial(tmp_path):
    model = models.load(write_model(tmp_path, initializer_range=0.3)).model
    model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))

    assert not continuous.suits(model, {"max_new_tokens": 10}, with_log_probs=False)


def test_the_seed_alone_decides_the_draws_and_disturbs_no_other(tmp_path):
    model, state = models.load(write_model(tmp_path)).model, torch.get_rng_state()

    first, again, other = (
        generate(model, PROMPTS, ENDS, seed=seed, at_once=5, do_sample=True, max_new_tokens=6)
        for seed in (1, 1, 2)
    )

    assert first == again != other
    assert torch.equal(torch.get_rng_state(), state)


def test_vllm_takes_the_fewest_gpus_that_leave_room_for_a_cache():
    assert tensor_degree(16, 60, gpus=8, heads=32) == 1
    assert tensor_degree(140, 60, gpus=8, heads=64) == 4
    assert tensor_degree(200, 60, gpus=8, heads=28) == 4
    with pytest.raises(VllmError, match="leave no room"):
        tensor_degree(250, 60, gpus=8, heads=28)
