"""Where cuDNN would build a graph for each shape, attention sees few. The GPU is played by a CPU that says so."""

import pytest
import torch

from launcher.workloads import models, widths
from launcher.workloads.generation import generate
from tests.support.finished_models import write_model
from tests.support.trained_here import distance, tune


@pytest.fixture
def lengths(monkeypatch):
    """The lengths of the keys in each call of attention that cuDNN could take, and whether it trained."""
    seen, attend = [], torch.nn.functional.scaled_dot_product_attention

    def note(query, key, *rest, **options):
        if torch.backends.cuda.cudnn_sdp_enabled():
            seen.append(key.shape[2])
        return attend(query, key, *rest, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", note)
    return seen


def test_lengths_up_to_4096_take_32_widths_and_stay_within_the_limit():
    found = {length: widths.Widths(True)(length) for length in range(1, 4097)}
    assert len(set(found.values())) == 32
    assert all(length <= width <= max(length + 63, 1.125 * length) for length, width in found.items())
    assert widths.Widths(True, 1004)(1000) == 1004


@pytest.mark.slow
@pytest.mark.parametrize(("packing", "reward"), [(True, False), (False, False), (False, True)])
def test_training_gives_the_same_model_on_few_widths(tmp_path, monkeypatch, lengths, packing, reward):
    base = write_model(tmp_path / "base", max_position_embeddings=512)
    settings = {"model.max_context_width": 512, "model.train_batch_size": 2, "model.optim.name": "sgd"}
    settings |= {} if reward else {"model.data.packing": packing}

    def trained(name):
        lengths.clear()
        # The checks of the model run on at most 16 tokens.
        return tune(tmp_path / name, base, settings=settings, reward=reward), {n for n in lengths if n > 16}

    exact, any_widths = trained("exact")
    monkeypatch.setattr(widths, "prefers_cudnn", lambda device: True)
    padded, few = trained("padded")
    assert any(width % 64 for width in any_widths) and few and not any(width % 64 for width in few)
    assert distance(padded.after, exact.after) < 1e-3 * distance(exact.before, exact.after)


def test_generation_whose_keys_grow_with_each_token_is_kept_from_cudnn(tmp_path, lengths):
    (answer,) = generate(models.load(write_model(tmp_path)).model, [[5, 6]], [], max_new_tokens=4)
    assert (len(answer.ids), lengths, torch.backends.cuda.cudnn_sdp_enabled()) == (4, [], True)
