"""Carries what tuning on text does not touch from a model's files into every model that is made from them.

That is the towers that read images and sound, the weights that transformers does not load (layers that predict
several tokens), and the processor's files. The tensors keep their names, types and bytes, since they are copied from
file to file, whatever a strategy does to the model in memory.
"""

import hashlib
import json
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open

from launcher.agent.records import warn
from launcher.workloads import transformers_internals
from launcher.workloads.models.safetensors_layout import FileLayout, bytes_of
from launcher.workloads.models.structure import tower_names, unwrap_peft
from validations.errors import abbreviate

PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
)
FOLDER = "untuned"
"""Names the folder in which a checkpoint, or a set of shards, keeps all this."""
SPARE_WEIGHTS = re.compile(r"(^|\.)(pooler|seq_relationship|\w*(vision|visual|audio|multi_modal|mm_)\w*)\.")
"""Published models hold these beside the language model: BERT's second objective, and encoders of images or sound."""

_FILE = "weights.safetensors"
_PLAIN_TYPES = ("F64", "F32", "F16", "BF16", "I64", "BOOL")


@dataclass(frozen=True)
class Untuned:
    towers: Mapping[str, Path] = field(default_factory=dict)
    """Gives the file of each stored tensor that takes the place of the model's own towers."""
    unloaded: Mapping[str, Path] = field(default_factory=dict)
    files: tuple[Path, ...] = ()
    left_out: tuple[str, ...] = ()
    """These are stored quantised, which a model with plain weights cannot describe."""

    def tensors(self) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields them in the order of their names, mapped from their files."""
        places = {**self.towers, **self.unloaded}
        opened = {file: safe_open(file, "pt") for file in set(places.values())}
        return ((name, opened[places[name]].get_tensor(name)) for name in sorted(places))

    @cached_property
    def digest(self) -> str | None:
        """Covers the tensors' names, types, shapes and bytes. It is None if there are no tensors."""
        digest = hashlib.sha256()
        for name, values in self.tensors():
            digest.update(f"{name} {values.dtype} {list(values.shape)}".encode())
            digest.update(bytes_of(values))
        return digest.hexdigest()[:16] if self.towers or self.unloaded else None

    def copy_files(self, folder: Path) -> None:
        for file in self.files:
            shutil.copyfile(file, folder / file.name)

    def warn_of_losses(self, *, keeps_unloaded: bool = True) -> None:
        if lost := [*self.left_out, *(() if keeps_unloaded else self.unloaded)]:
            warn(
                f"the result lacks {abbreviate(lost, 2)}, which transformers does not load and which cannot be "
                "copied from a quantised model. To keep them, start from a copy of the model in bfloat16."
            )

    def keep_in(self, parent: Path) -> None:
        """Writes all of it beside a model that is stored in a form of our own."""
        if self == Untuned():
            return
        (folder := parent / FOLDER).mkdir(parents=True, exist_ok=True)
        self.copy_files(folder)
        tensors, notes = dict(self.tensors()), {"towers": sorted(self.towers), "left_out": self.left_out}
        layout = FileLayout.of(tensors, {"notes": json.dumps(notes)})
        with (folder / _FILE).open("wb") as stream:
            stream.write(layout.header)
            stream.writelines(bytes_of(tensors[name]) for name in layout.offsets)

    @classmethod
    def kept_in(cls, parent: Path) -> "Untuned":
        if not (file := parent / FOLDER / _FILE).exists():
            return cls()
        with safe_open(file, "pt") as stored:
            notes, names = json.loads(stored.metadata()["notes"]), set(stored.keys())
        return cls(
            dict.fromkeys(notes["towers"], file),
            dict.fromkeys(names - set(notes["towers"]), file),
            tuple(one for name in PROCESSOR_FILES if (one := file.with_name(name)).exists()),
            tuple(notes["left_out"]),
        )


def of(model: Any) -> Untuned:
    found: Untuned = getattr(unwrap_peft(model), "untuned", Untuned())
    return found


def attach(model: Any, untuned: Untuned) -> None:
    unwrap_peft(model).untuned = untuned


def find(model: Any, folder: Path, processor_files: tuple[Path, ...]) -> Untuned:
    """Sorts out the tensors in `folder`, from which the causal `model` has just been loaded."""
    own_towers, state = tower_names(model), model.state_dict().keys()
    modules = {name for name, _ in model.named_modules()}
    ignored = [*map(re.compile, transformers_internals.unloaded_patterns(model)), SPARE_WEIGHTS]
    towers, unloaded, covered, quantised = dict[str, Path](), dict[str, Path](), set[str](), set[str]()
    for name, file, dtype in _stored(folder):
        if not (own_towers or any(pattern.search(name) for pattern in ignored)):
            continue
        own = transformers_internals.name_in_memory(model, name, state)
        # A tensor in a layer that the model has is a buffer that older releases saved, such as GPT-2's mask.
        is_foreign = own not in state and not {
            own.rpartition(".")[0],
            f"{model.base_model_prefix}.{own.rpartition('.')[0]}",
        }.intersection(modules)
        if own in own_towers:
            towers[name] = file
            covered.add(own)
        elif is_foreign and model.can_generate() and any(pattern.search(own) for pattern in ignored):
            unloaded[name] = file
        if dtype not in _PLAIN_TYPES:
            quantised.add(name)
    left_out = tuple(sorted(unloaded)) if quantised & unloaded.keys() else ()
    # The state of a layer that was quantised on loading has further entries, which are neither of these.
    held = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    is_copyable = covered >= own_towers & held and not quantised & towers.keys()
    return Untuned(towers if is_copyable else {}, {} if left_out else unloaded, processor_files, left_out)


def _stored(folder: Path) -> Iterator[tuple[str, Path, str]]:
    """Yields the name, the file and the type of each tensor that transformers would read."""
    names, index = ["model.safetensors"], folder / "model.safetensors.index.json"
    if index.exists() and not (folder / names[0]).exists():
        names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
    for file in (folder.absolute() / name for name in names if (folder / name).exists()):
        with safe_open(file, "pt") as stored:
            yield from ((name, file, stored.get_slice(name).get_dtype()) for name in stored.keys())  # noqa: SIM118


def hold(checkpoint: Path, folder: Path) -> None:
    """Gives `folder` what a checkpoint keeps, which a resumed stage needs for longer than that checkpoint lasts."""

    def link(source: str, target: str) -> None:
        try:
            os.link(source, target)
        except OSError:
            shutil.copyfile(source, target)

    with suppress(FileNotFoundError):
        shutil.rmtree(folder / FOLDER)
    if (checkpoint / FOLDER).is_dir():
        shutil.copytree(checkpoint / FOLDER, folder / FOLDER, copy_function=link)


def freeze(model: Any) -> None:
    """Freezes the towers, and the indexers of sparse attention, which get no gradient and could only decay."""
    for module in model.modules():
        if type(module).__name__.endswith("Indexer"):
            module.requires_grad_(False)
    names = tower_names(model)
    for name, weight in model.named_parameters():
        if name in names:
            weight.requires_grad_(False)


def before_merging(model: Any) -> bool:
    """Gives up the stored towers if the adapter changes them, as one that was tuned on images may. Returns whether."""
    if is_adapted := any(f".{model.active_adapter}." in f"{name}." for name in tower_names(model)):
        attach(model, replace(of(model), towers={}))
    return is_adapted
