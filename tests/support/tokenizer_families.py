"""Small tokenizers that are built as those of the published model families are."""

import inspect
import io
import tempfile
from functools import cache
from pathlib import Path

import tokenizers
import transformers
from tokenizers import pre_tokenizers

from launcher.settings.builtin_data import BUILTINS
from tests.support import finished_models

TEXTS = [
    "Hello, world! It's 2024, and I'M not sure we'LL pay $1234567.89 (or 100%).",
    "def f(x):\n\treturn  x**2   # twice\n\n\n    pass \r\n",
    "naïve café, Ünïcode: 日本語のテキスト, привет 🙂",
    "camelCaseName a/b/c.py:/\n/ 12 345",
]
CHATML = (
    '{% if messages[0].role != \'system\' %}<|im_start|>system\nBe {{ \'{{\' }} """kind""" \\ }}<|im_end|>\n{% endif %}'
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
HEADERS = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}]\n\n{{ m.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]\n\n{% endif %}"
)
SYSTEM_LAST = (
    "{{ bos_token }}{% for m in messages %}{% if m.role == 'user' %}[INST] "
    "{% if loop.last and messages[0].role == 'system' %}{{ messages[0].content }} {% endif %}{{ m.content }}[/INST]"
    "{% elif m.role == 'assistant' %} {{ m.content + eos_token }}{% endif %}{% endfor %}"
)
_TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|[^\r\n\p{L}\p{N}]?"
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+"
    r"|\s+(?!\S)|\s+"
)


def _corpus():
    return [record["text"] for record in BUILTINS["python_reference"]()][:10] + TEXTS * 30


@cache
def _merges_across_words():
    """Returns a vocabulary and merges that were learned with no splitting, so that a wrong split gives other ids."""
    learner = tokenizers.Tokenizer(tokenizers.models.BPE())
    learner.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=700, initial_alphabet=alphabet, show_progress=False)
    learner.train_from_iterator(_corpus(), trainer)
    with tempfile.TemporaryDirectory() as folder:
        return tokenizers.models.BPE.read_file(*learner.model.save(folder))


def _byte_level(*steps, ignore_merges=False, **options):
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE(*_merges_across_words(), ignore_merges=ignore_merges)
    )
    backend.pre_tokenizer = pre_tokenizers.Sequence(list(steps))
    backend.decoder = tokenizers.decoders.ByteLevel()
    words = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<B>", eos_token="<E>", **options
    )
    if ignore_merges:
        words.backend_tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
            single="<B> $A", special_tokens=[("<B>", words.bos_token_id)]
        )
    return words


def _by_pattern(pattern, **options):
    split = pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated")
    return _byte_level(split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False), **options)


def llama3(ignore_merges=True):
    from transformers.convert_slow_tokenizer import TikTokenConverter

    pattern = inspect.signature(TikTokenConverter).parameters["pattern"].default
    return _by_pattern(pattern, ignore_merges=ignore_merges, chat_template=HEADERS)


def tekken():
    return _by_pattern(_TEKKEN, ignore_merges=True)


def smollm():
    digits = pre_tokenizers.Digits(individual_digits=True)
    return _byte_level(digits, pre_tokenizers.ByteLevel(add_prefix_space=False))


def unknown():
    return _by_pattern(r"\w+")


def qwen():
    vocabulary, merges = _merges_across_words()
    words = transformers.Qwen2Tokenizer(dict(vocabulary), list(merges), chat_template=CHATML)
    words.add_special_tokens({"eos_token": "<|im_end|>", "extra_special_tokens": ["<|im_start|>"]})
    return words


def sentencepiece(**options):
    from sentencepiece import SentencePieceTrainer

    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_corpus()).splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=700,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model.getvalue())
        return transformers.LlamaTokenizer.from_pretrained(folder, add_bos_token=True, **options)


def mistral():
    words = sentencepiece(chat_template=SYSTEM_LAST)
    words.add_special_tokens({"extra_special_tokens": ["[INST]", "[/INST]"]})
    return words


def own():
    """Returns a copy of the tokenizer that the launcher trains."""
    with tempfile.TemporaryDirectory() as folder:
        finished_models.tokenizer().save_pretrained(folder)
        return transformers.AutoTokenizer.from_pretrained(folder)
