"""The chunked loss and its gradient are those of plain transformers, and it holds few logits and reads nothing back."""

from contextlib import ExitStack

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

from launcher.workloads.models import Kind
from launcher.workloads.training.loss import summed_loss
from launcher.workloads.training.speed import chunked_head
from launcher.workloads.training.speed.speedup import Unsuitable

VOCABULARY, CHUNK = 101, 5
SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.5}
SIZES |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
FAMILIES = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "capped": ("gemma2", {"final_logit_softcapping": 2.0, "head_dim": 8}),
    "divided": ("granite", {"logits_scaling": 4.0}),
    "multiplied": ("cohere", {"logit_scale": 0.3}),
    "biased": ("phi", {}),
    "routed": ("mixtral", {"output_router_logits": True, "router_aux_loss_coef": 2.0}),
}
IDS = torch.randint(3, VOCABULARY, (3, 12), generator=torch.Generator().manual_seed(0))
LABELS = IDS.masked_fill(torch.arange(12) < torch.tensor([[1], [7], [4]]), -100)
BATCH = {"input_ids": IDS, "labels": LABELS, "targets": (LABELS != -100).sum()}


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(chunked_head, "targets_in_a_chunk", lambda vocabulary: CHUNK)


def model_of(family):
    torch.manual_seed(0)
    kind, fields = FAMILIES[family]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(kind, **SIZES, **fields)
    )
    if model.lm_head.bias is not None:
        torch.nn.init.normal_(model.lm_head.bias)
    return model


def head_of(model):
    head = chunked_head.ChunkedHead(model, torch.device("cpu"))
    head.turn_on(ExitStack())
    model.train()
    return head


def with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.detach(), {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same(model, plain, batch=BATCH, **options):
    head = head_of(model)
    ours = summed_loss(model, batch, Kind.CAUSAL, head=head, **options) / batch["targets"]
    torch.testing.assert_close(
        with_gradients(model, ours), with_gradients(model, plain()), rtol=1e-4, atol=1e-5
    )


@pytest.mark.parametrize("family", FAMILIES)
def test_the_loss_and_gradient_are_the_models_own(family):
    model = model_of(family)
    assert_same(model, lambda: model(input_ids=IDS, labels=LABELS).loss)


def test_the_balancing_loss_leaves_out_the_padding_of_packed_rows():
    model, is_token = model_of("routed"), torch.arange(12) < torch.tensor([[12], [9], [6]])
    labels = LABELS.masked_fill(~is_token, -100)
    batch = {"input_ids": IDS, "labels": labels, "is_token": is_token, "targets": (labels != -100).sum()}
    assert_same(model, lambda: model(input_ids=IDS, attention_mask=is_token, labels=labels).loss, batch)


def test_labels_are_smoothed():
    model = model_of("capped")

    def plain():
        logits = model(input_ids=IDS).logits[:, :-1].transpose(1, 2)
        return torch.nn.functional.cross_entropy(logits, LABELS[:, 1:], label_smoothing=0.2)

    assert_same(model, plain, label_smoothing=0.2)


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False),
        peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[5, 7, 9]),
        peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4),
    ],
    ids=["lora on the head", "new tokens", "prompt"],
)
def test_adapters_learn_the_same(config):
    model = peft.get_peft_model(model_of("tied"), config)
    assert_same(model, lambda: model(input_ids=IDS, labels=LABELS).loss)


def test_a_batch_with_no_target_gives_every_weight_a_gradient_of_zero():
    model = model_of("biased")
    batch = BATCH | {"labels": torch.full_like(IDS, -100)}
    loss, gradients = with_gradients(model, summed_loss(model, batch, Kind.CAUSAL, head=head_of(model)))
    assert loss == 0 and len(gradients) == len(list(model.parameters()))
    assert not any(gradient.any() for gradient in gradients.values())


def test_a_model_that_does_more_to_its_logits_is_found_out():
    model = model_of("tied")

    def ban_a_token(_model, _inputs, outputs):
        outputs.logits[..., 50] = -1e4

    model.register_forward_hook(ban_a_token)
    with pytest.raises(Unsuitable, match="does more"):
        head_of(model)


def test_no_tensor_has_the_logits_of_more_than_a_chunk():
    class Watch(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            found = function(*args, **(kwargs or {}))
            is_weight = torch.is_tensor(found) and found.shape == (SIZES["hidden_size"], VOCABULARY)
            if torch.is_tensor(found) and found.shape[-1:] == (VOCABULARY,) and not is_weight:
                self.most = max(self.most, found.numel() // VOCABULARY)
            return found

    model = model_of("capped")
    head = head_of(model)
    with Watch() as watch:
        summed_loss(model, BATCH, Kind.CAUSAL, head=head).backward()
    assert watch.most == CHUNK


def test_the_loss_reads_no_value_from_the_device():
    """A meta tensor has no values, so that reading one, or indexing by a mask of them, fails."""
    model = model_of("tied")
    head = head_of(model)
    head.device = torch.device("meta")
    batch = BATCH | {"input_ids": IDS.to("meta")}
    summed_loss(model.to("meta"), batch, Kind.CAUSAL, head=head).backward()
    with pytest.raises((NotImplementedError, RuntimeError), match="meta"):
        summed_loss(model, batch, Kind.CAUSAL, sparse_logits=True)
