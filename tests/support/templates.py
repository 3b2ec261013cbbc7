"""TRL's chat templates, read from the installed package, on a tokenizer of single bytes."""

import importlib.util
import re
from pathlib import Path

FOLDER = Path(importlib.util.find_spec("trl").origin).parent / "chat_templates"
NAMES = sorted(path.stem for path in FOLDER.glob("*.jinja") if not path.stem.endswith("_training"))
_TAG = re.compile(
    r"<[|｜][^\s<>{}'\"]+>|<[^\s<>{}'\"]+[|｜]>|</?(?:think|tool_call|assistant|\w+_of_\w+)>|</s>|\[/?[A-Z_]+\]"
)


def template(name):
    return (FOLDER / f"{name}.jinja").read_text()


def byte_tokenizer(name=None, *, knows_tags=True):
    """Returns a tokenizer with that template, and the tags that it names as tokens, as its model's has."""
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    bytewise = Tokenizer(models.BPE({letter: number for number, letter in enumerate(alphabet)}, []))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bytewise.decoder = decoders.ByteLevel()
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise, bos_token="<BOS>", eos_token="<EOS>", pad_token="<PAD>"
    )
    if name:
        tokenizer.chat_template = template(name)
        tags = sorted(set(_TAG.findall(tokenizer.chat_template))) if knows_tags else []
        tokenizer.add_tokens(
            [transformers.AddedToken(tag, special="|" in tag or "｜" in tag) for tag in tags]
        )
    return tokenizer


def tiny_model(folder, tokenizer, **fields):
    """Saves a random Llama for this tokenizer."""
    import torch
    import transformers

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
    tokens = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(**{"vocab_size": len(tokenizer), **sizes, **tokens, **fields})
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
