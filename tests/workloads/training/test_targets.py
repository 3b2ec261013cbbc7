"""What masked, translating and mixture-of-experts models are taught."""

import json

import pytest

from tests.support.data_stages import TEXTS, run_stage, write_texts

pytestmark = pytest.mark.slow

SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
HALF = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
EXPERTS = {**SIZES, "num_key_value_heads": 2, "num_local_experts": 4, "vocab_size": 300}


def test_bert_on_prepared_data_has_one_first_token_and_no_special_target(tmp_path):
    import transformers

    from launcher.settings.data_preparation import DataPreparationSettings
    from launcher.workloads.data.prepared import PreparedDataset
    from launcher.workloads.data_preparation import prepare
    from launcher.workloads.models import Kind
    from launcher.workloads.training.batches import Collator

    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "one", "two", "three"]
    tokenizer = transformers.BertTokenizer(vocab={word: number for number, word in enumerate(words)})
    tokenizer.save_pretrained(tmp_path / "bert")
    data = write_texts(tmp_path / "a.jsonl", ["one two three unknown " * (1 + n % 3) for n in range(300)])
    config = {
        "data": {"train_dir": str(data), "val_share": 0},
        "tokenizer": {"name_or_path": str(tmp_path / "bert")},
        "sequence_length": 30,
    }
    output = run_stage(prepare, DataPreparationSettings, tmp_path / "stage", config)
    sequences = list(PreparedDataset.load(output).split("train"))

    batch = Collator(tokenizer, Kind.MASKED)(sequences, range(len(sequences)))

    assert {words[label] for label in batch["labels"].flatten() if label >= 0} == {"one", "two", "three"}
    for row in tokenizer.batch_decode(batch["input_ids"]):
        assert row.startswith("[CLS]") and row.count("[CLS]") == 1 and "[SEP] [SEP]" not in row


def translator(folder, family, **languages):
    import transformers

    letters = ["▁", *"abcdefghijklmnopqrstuvwxyz"]
    if family == "nllb":
        vocabulary = {piece: n for n, piece in enumerate(["<s>", "<pad>", "</s>", "<unk>", *letters])}
        tokenizer = transformers.NllbTokenizer(vocab=vocabulary, merges=[], **languages)
    else:
        pieces = [(piece, -1.0) for piece in ("<unk>", "<s>", "</s>", *letters)]
        tokenizer = transformers.MBart50Tokenizer(vocab=pieces, **languages)
    sizes = {f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in HALF.items()}
    config = transformers.AutoConfig.for_model(
        "m2m_100" if family == "nllb" else "mbart", vocab_size=len(tokenizer), d_model=16, **sizes
    )
    transformers.AutoModelForSeq2SeqLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def translating(tmp_path, model, fails=False, **keys):
    from tests.support.training_runs import train

    data = tmp_path / "pairs.jsonl"
    data.write_text(json.dumps({"prompt": "the house", "completion": "das haus"}) + "\n")
    settings = {"model.hf_model_name_or_path": str(model), "model.data.train_dir": str(data)}
    settings |= {"trainer.max_steps": 2, **{f"model.data.{key}": value for key, value in keys.items()}}
    return train(tmp_path / "stage", settings, fails=fails)


def first_pair(trained):
    import pyarrow as pa
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(trained.output)
    (row,) = pa.ipc.open_file(max(trained.folder.glob("tokens/*/train.arrow"))).read_all().to_pylist()
    return tokenizer, [tokenizer.convert_ids_to_tokens(row[name]) for name in ("input_ids", "labels")]


@pytest.mark.parametrize(
    ("family", "english", "german"), [("mbart50", "en_XX", "de_DE"), ("nllb", "eng_Latn", "deu_Latn")]
)
def test_a_target_starts_with_the_language_that_the_tokenizer_was_saved_with(
    tmp_path, family, english, german
):
    model = translator(tmp_path / "model", family, src_lang=english, tgt_lang=german)

    _, (source, target) = first_pair(translating(tmp_path, model))

    assert (source[0], source[-1], target[0], target[-1]) == (english, "</s>", german, "</s>")


def test_unknown_languages_are_refused_and_given_ones_stay_with_the_model(tmp_path):
    import transformers

    model = translator(tmp_path / "model", "mbart50")
    assert "model.data.target_language" in translating(tmp_path, model, fails=True).log
    assert (
        "no code 'de'"
        in translating(tmp_path, model, True, source_language="fr_XX", target_language="de").log
    )

    trained = translating(tmp_path, model, source_language="fr_XX", target_language="de_DE")

    tokenizer, (source, target) = first_pair(trained)
    assert (source[0], target[0]) == (tokenizer.src_lang, tokenizer.tgt_lang) == ("fr_XX", "de_DE")
    forced = transformers.GenerationConfig.from_pretrained(trained.output).forced_bos_token_id
    assert tokenizer.convert_ids_to_tokens(forced) == "de_DE"


@pytest.mark.parametrize("pack", [False, True])
def test_the_balancing_loss_is_that_of_transformers_and_ignores_padding(pack):
    from types import SimpleNamespace

    import torch
    import transformers

    from launcher.workloads.models import Kind
    from launcher.workloads.training.batches import Collator
    from launcher.workloads.training.loss import summed_loss

    torch.manual_seed(0)
    options = {"output_router_logits": True, "router_aux_loss_coef": 0.7, "initializer_range": 0.5}
    model = transformers.MixtralForCausalLM(transformers.MixtralConfig(**EXPERTS, **options)).train()
    model.gradient_checkpointing_enable({"use_reentrant": False})
    examples = [{"input_ids": torch.randint(1, 300, (length,)).tolist()} for length in (1500, 1100, 20, 9)]
    tokenizer = SimpleNamespace(pad_token_id=0)
    padded, batch = (Collator(tokenizer, Kind.CAUSAL, packs)(examples) for packs in (False, pack))
    assert batch["input_ids"].numel() > batch["tokens"]
    router = model.model.layers[0].mlp.gate.weight

    theirs = model(**{name: padded[name] for name in ("input_ids", "attention_mask", "labels")}).loss
    ours = summed_loss(model, batch, Kind.CAUSAL) / batch["targets"]

    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    torch.testing.assert_close(*(torch.autograd.grad(loss, router)[0] for loss in (ours, theirs)))


def test_pre_training_mixtral_applies_the_configs_coefficient(tmp_path):
    from tests.support.training_runs import train

    def first_loss(coefficient):
        settings = {
            "model.architecture": {"model_type": "mixtral", **EXPERTS, "router_aux_loss_coef": coefficient},
            "model.data.train_dir": str(write_texts(tmp_path / "a.jsonl", TEXTS[:10])),
            "trainer": {"max_steps": 2, "log_every_n_steps": 1, "limit_val_batches": 0},
        }
        return train(tmp_path / str(coefficient), settings).figures("loss")[0]

    # New routers choose about evenly, for which the loss is the number of experts that a token takes.
    assert first_loss(0.5) - first_loss(0.0) == pytest.approx(0.5 * 2, rel=0.05)
