"""Trains a tokenizer that transformers can load, without importing transformers."""

import json
import tempfile
from collections.abc import Iterable
from pathlib import Path

from launcher.agent.files import write_atomically
from launcher.workloads.stage_run import WorkloadError

SPECIAL_TOKENS = {"pad_token": "<pad>", "eos_token": "</s>", "bos_token": "<s>", "mask_token": "<mask>"}
"""The special tokens are listed in the order of their ids."""
END_OF_TEXT_ID = list(SPECIAL_TOKENS).index("eos_token")

CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message['role'] + ':\\n' }}"
    "{% if message['role'] == 'assistant' %}"
    "{% generation %}{{ message['content'] + eos_token }}{% endgeneration %}"
    "{% else %}{{ message['content'] + '\\n' }}{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}{{ 'assistant:\\n' }}{% endif %}"
)


def train_tokenizer(texts: Iterable[str], vocab_size: int, folder: Path, *, sentinels: int = 0) -> Path:
    """Writes a byte-level BPE tokenizer into `folder`, for `AutoTokenizer.from_pretrained`.

    It encodes any text, adds no token by itself, and has a plain chat template. Little text may give fewer
    than `vocab_size` tokens. `sentinels` is the number of T5's `<extra_id_N>` tokens among them.
    """
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size - sentinels,
        special_tokens=list(SPECIAL_TOKENS.values()),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(texts, trainer)
    # T5 counts its sentinels down from the end of the vocabulary.
    tokenizer.add_special_tokens([f"<extra_id_{number}>" for number in reversed(range(sentinels))])
    config = {"tokenizer_class": "PreTrainedTokenizerFast", **SPECIAL_TOKENS, "chat_template": CHAT_TEMPLATE}
    write_atomically(folder / "tokenizer_config.json", json.dumps(config, indent=2), parents=True)
    write_atomically(folder / "tokenizer.json", tokenizer.to_str())
    return folder


def copy_tokenizer(name_or_path: str, folder: Path, revision: str | None, *, trust_remote_code: bool) -> int:
    """Saves an existing tokenizer into `folder`, with a tokenizer.json. Returns its end-of-text id."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name_or_path, revision=revision, trust_remote_code=trust_remote_code
        )
    except (OSError, ValueError) as error:
        raise WorkloadError(
            f"no tokenizer could be loaded from {name_or_path} ({' '.join(str(error).split())[:400]}). "
            "Check tokenizer.name_or_path; for a gated one, set hf_access_token."
        ) from None
    end_id = tokenizer.sep_token_id if tokenizer.eos_token_id is None else tokenizer.eos_token_id
    # From a model's folder that has no tokenizer files, transformers builds one of special tokens alone.
    if end_id is None or not tokenizer.is_fast or len(tokenizer) <= len(tokenizer.all_special_ids) + 1:
        raise WorkloadError(
            f"{name_or_path} has no tokenizer with a vocabulary, a tokenizer.json and an end token. "
            "Choose another tokenizer.name_or_path, or set tokenizer.vocab_size to train one."
        )
    with tempfile.TemporaryDirectory() as scratch:
        tokenizer.save_pretrained(scratch)
        for path in filter(Path.is_file, Path(scratch).rglob("*")):
            write_atomically(folder / path.relative_to(scratch), path.read_bytes(), parents=True)
    return int(end_id)
