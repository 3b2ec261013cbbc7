"""Writes a model's weights as `save_pretrained` would, while holding only a few of them at a time."""

import json
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from launcher.agent.records import warn
from launcher.workloads import transformers_internals
from launcher.workloads.models import untuned
from launcher.workloads.models.safetensors_layout import FileLayout, bytes_of
from launcher.workloads.models.structure import tower_names
from launcher.workloads.stage_run import WorkloadError

FILE_BYTES = 50 * 10**9
"""transformers starts a new file at this size."""

Tensors = dict[str, torch.Tensor]


def write(model: Any, weights: Iterable[tuple[str, torch.Tensor]], folder: Path) -> None:
    """Writes the model's config and `weights`, which are named as in its state. A tied one may have any of its names.

    Only the shapes and types of the model's own weights are read. What is `untuned` is copied from its files.
    """
    model.save_pretrained(folder, state_dict={})
    transformers_internals.fix_stored_form(model)
    state = model.state_dict(keep_vars=True)
    kept = untuned.of(model)
    copied, replaced = dict(kept.tensors()), tower_names(model) if kept.towers else set()
    saved_as = {name: saved for name, saved in _saved_names(model, state).items() if name not in replaced}
    outline = {
        name: torch.empty_like(state[name], device="meta") for name in dict.fromkeys(saved_as.values())
    }
    places = _start_files(model, transformers_internals.in_stored_form(model, outline) | copied, folder)
    _fill(copied, places)
    kept.copy_files(folder)
    kept.warn_of_losses()
    if tower_names(model) and not kept.files:
        warn("the starting model came with no processor files, so the result needs others' to read images")
    if tower_names(model) and not kept.towers:
        warn(
            "the towers are written as they were loaded, in the model's type, and are no copy of the stored ones"
        )
    awaited = _groups(model, outline)
    held: dict[frozenset[str], Tensors] = defaultdict(dict)
    for name, values in weights:
        if (name := saved_as.get(name, "")) not in awaited:
            continue
        group = awaited.pop(name)
        held[group][name] = values.to("cpu", outline[name].dtype)
        if len(held[group]) == len(group):
            _fill(transformers_internals.in_stored_form(model, held.pop(group)), places)
    if places:
        raise WorkloadError(f"the model was written without {next(iter(places))}")


def _saved_names(model: Any, state: Tensors) -> dict[str, str]:
    """Maps each name in the state to the one that is saved for it. Of tied weights, that is the source."""
    left_out, kept = transformers_internals.unsaved_names(model), dict[int, str]()
    for name in sorted(state.keys() - left_out, key=lambda name: (name in model.all_tied_weights_keys, name)):
        kept.setdefault(id(state[name]), name)
    return {name: kept[id(values)] for name, values in state.items() if id(values) in kept}


def _groups(model: Any, outline: Tensors) -> dict[str, frozenset[str]]:
    """Maps each tensor to those that must be converted with it, since a file may hold several of them as one."""

    def shapes(groups: Iterable[Iterable[str]]) -> list[tuple[str, torch.Size]]:
        parts = (transformers_internals.in_stored_form(model, {n: outline[n] for n in one}) for one in groups)
        return sorted((name, values.shape) for part in parts for name, values in part.items())

    whole = shapes([outline])
    # First each tensor alone is tried, then each layer, each sublayer, and so on.
    for levels in range(max(name.count(".") for name in outline) + 1):
        groups = defaultdict(set)
        for name in outline:
            groups[name.rsplit(".", levels)[0]].add(name)
        try:
            if shapes(groups.values()) == whole:
                return {name: group for group in map(frozenset, groups.values()) for name in group}
        except (LookupError, RuntimeError, ValueError):
            continue
    return dict.fromkeys(outline, frozenset(outline))


def _start_files(model: Any, stored: Tensors, folder: Path) -> dict[str, tuple[Path, int]]:
    """Writes the files' headers and any index. Returns where each tensor goes."""
    parts: list[Tensors] = [{}]
    size = 0
    for name, values in stored.items():
        if parts[-1] and size + values.nbytes > FILE_BYTES:
            parts.append({})
            size = 0
        parts[-1][name] = values
        size += values.nbytes
    places: dict[str, tuple[Path, int]] = {}
    for number, part in enumerate(parts, 1):
        suffix = f"-{number:05d}-of-{len(parts):05d}" if len(parts) > 1 else ""
        file, layout = folder / f"model{suffix}.safetensors", FileLayout.of(part, {})
        file.write_bytes(layout.header)
        places |= {name: (file, offset) for name, offset in layout.offsets.items()}
    if len(parts) > 1:
        totals = {
            "total_parameters": model.num_parameters(),
            "total_size": sum(v.nbytes for v in stored.values()),
        }
        index = {"metadata": totals, "weight_map": {name: file.name for name, (file, _) in places.items()}}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")
    return places


def _fill(stored: Mapping[str, torch.Tensor], places: dict[str, tuple[Path, int]]) -> None:
    for name, values in stored.items():
        path, offset = places.pop(name)
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(bytes_of(values))
