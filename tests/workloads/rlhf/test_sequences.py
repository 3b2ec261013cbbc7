"""Padding, and tokens after the end, change nothing."""

import pytest

pytestmark = pytest.mark.slow

PROMPTS = [[3, 4, 5, 6, 7], [2], [0, 5, 0], [6, 6]] * 2
END = 1


@pytest.fixture(params=["gpt2", "bloom", "opt", "llama"])
def model(request):
    import torch
    import transformers

    sizes = {"vocab_size": 8, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    spread = {"init_std" if request.param == "opt" else "initializer_range": 0.1}
    config = transformers.AutoConfig.for_model(
        request.param, bos_token_id=2, eos_token_id=END, **sizes, **spread
    )
    torch.manual_seed(0)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def sampled(model, **options):
    from launcher.workloads.generation import generate

    found = generate(model, PROMPTS, {END}, with_log_probs=True, do_sample=True, max_new_tokens=8, **options)
    return [(completion.ids, completion.log_probs) for completion in found]


@pytest.mark.parametrize("has_cudnn", [False, True])
def test_a_padded_batch_gives_the_probabilities_and_values_of_each_sequence_alone(
    model, monkeypatch, has_cudnn
):
    import torch

    monkeypatch.setattr("launcher.workloads.widths.prefers_cudnn", lambda device: has_cudnn)

    from launcher.workloads.rlhf.ppo.critic import Critic
    from launcher.workloads.rlhf.ppo.sequences import Batch, log_probs

    completions, chances = zip(*sampled(model, temperature=0.8), strict=True)
    assert len(set(map(len, completions))) > 1
    assert all(END not in ids[:-1] and (ids[-1] == END or len(ids) == 8) for ids in completions)
    batch, critic = (
        Batch.of(PROMPTS, completions, model.device),
        Critic(model.base_model, torch.nn.Linear(16, 1)),
    )
    assert (batch.ids.shape[1] == 64) == has_cudnn
    together, values = log_probs(model, batch, 0.8), critic(batch)
    for row, (prompt, completion) in enumerate(zip(PROMPTS, completions, strict=True)):
        ids, before, length = torch.tensor([prompt + completion]), slice(len(prompt) - 1, -1), len(completion)
        alone = (model(ids).logits[0, before] / 0.8).log_softmax(1)[range(length), completion].tolist()
        assert chances[row] == pytest.approx(alone, abs=1e-4)
        assert together[row, :length].tolist() == pytest.approx(alone, abs=1e-4)
        value = critic.head(model.base_model(ids).last_hidden_state)[0, before, 0]
        assert values[row, :length].tolist() == pytest.approx(value.tolist(), abs=1e-4)


@pytest.mark.parametrize("narrowed", [{"top_k": 1}, {"top_p": 0.01}])
def test_narrow_sampling_takes_the_likeliest_token(model, narrowed):
    import torch

    for prompt, (completion, _) in zip(PROMPTS, sampled(model, **narrowed), strict=True):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        assert completion == logits.argmax(1).tolist()
