"""The model, the examples and the held-out loss that all contestants of training.py share."""

import json
import random
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from contestant import ROOT

sys.path.insert(0, str(ROOT))

from launcher.settings.builtin_data import BUILTINS
from launcher.workloads.data.tokenizer import train_tokenizer

WIDTH, ROWS = 192, 5
"""A packed step has this shape. Narrow rows suit the peers, whose attention pays for a row's whole width."""

_HELD_OUT, _FEWEST_WORDS = 100, 8
_FILL = 0.98
"""The examples fill at most this share of the steps' rows, so that a good packer needs no further step."""
_SIZES = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "num_attention_heads": 4}


class Task:
    """Writes a model and a file of examples that makes `steps` steps, in rows or in batches of `batch_size`."""

    def __init__(self, folder: Path, steps: int) -> None:
        sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]
        torch.set_num_threads(1)
        transformers.logging.disable_progress_bar()
        self.folder, self.data = folder, folder / "examples.jsonl"
        texts = [record["text"] for record in BUILTINS["python_reference"]()]
        self.model = train_tokenizer(texts, 4096, folder / "model")
        self._tokenizer: Any = transformers.AutoTokenizer.from_pretrained(self.model)
        self._write_model()
        pairs = self._pairs(texts)
        self._held_out, pairs = pairs[:_HELD_OUT], pairs[_HELD_OUT:]
        lengths, room = [len(self._tokens(pair)[0]) for pair in pairs], _FILL * steps * ROWS * WIDTH
        if sum(lengths) < room:
            sys.exit(f"there is text for only {sum(lengths) // (ROWS * WIDTH)} steps")
        self.batch_size = max(size for size in range(ROWS * WIDTH) if sum(lengths[: size * steps]) <= room)
        self.lengths = lengths[: self.batch_size * steps]
        self.data.write_text("".join(json.dumps(pair) + "\n" for pair in pairs[: len(self.lengths)]))

    def held_out_loss(self, folder: Path) -> float:
        """Returns the mean loss on the held-out completions, by plain transformers and one example at a time."""
        model = transformers.AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
        losses = []
        for ids, prompt in map(self._tokens, self._held_out):
            logits = model(torch.tensor([ids])).logits[0, prompt - 1 : -1]
            losses.append(
                torch.nn.functional.cross_entropy(logits, torch.tensor(ids[prompt:]), reduction="none")
            )
        return float(torch.cat(losses).mean())

    def _write_model(self) -> None:
        special = {
            name: getattr(self._tokenizer, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")
        }
        config = transformers.AutoConfig.for_model(
            "llama", vocab_size=len(self._tokenizer), tie_word_embeddings=True, **_SIZES, **special
        )
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(self.model)

    def _pairs(self, texts: Sequence[str]) -> list[dict[str, str]]:
        # The reference repeats some paragraphs, and none may be both trained on and held out.
        paragraphs = dict.fromkeys(tuple(part.split()) for text in texts for part in text.split("\n\n"))
        pairs = [_pair(words) for words in paragraphs if len(words) >= _FEWEST_WORDS]
        random.Random(0).shuffle(pairs)
        # LLaMA-Factory keeps a row's last position for padding.
        return [pair for pair in pairs if len(self._tokens(pair)[0]) < WIDTH]

    def _tokens(self, pair: Mapping[str, str]) -> tuple[list[int], int]:
        """Returns an example's tokens, and how many of them are the prompt's."""
        prompt, whole = self._tokenizer([pair["prompt"], pair["prompt"] + pair["completion"]])["input_ids"]
        return [*whole, self._tokenizer.eos_token_id], len(prompt)


def _pair(words: Sequence[str]) -> dict[str, str]:
    cut = len(words) // 4
    return {"prompt": " ".join(words[:cut]), "completion": " " + " ".join(words[cut:])}
