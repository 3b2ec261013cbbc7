"""Stores a model as one safetensors file for each rank, cut where transformers' tensor parallelism cuts it.

tensor_parallel.json     {"format": 1, "size", "files": [...], "cuts": {tensor: {"dim", "blocks"}}}
rank-00-of-02.safetensors   every tensor: this rank's piece if it is in `cuts`, else all of it
"""

import json
import re
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

from launcher.agent.files import write_json
from launcher.workloads import models, transformers_internals
from launcher.workloads.models import scratch, untuned
from launcher.workloads.models.provenance import Provenance
from launcher.workloads.models.safetensors_layout import FileLayout, bytes_of
from launcher.workloads.stage_run import WorkloadError
from validations.parallelism import divisors

INDEX = "tensor_parallel.json"

Cut = dict[str, int]
"""Cuts a tensor along `dim`. A packed one has two `blocks` (gate and up), and each rank gets its share of both."""


def _cut(plan: dict[str, str], name: str, tensor: torch.Tensor) -> Cut | None:
    pattern = re.sub(r"\.\d+(?=\.)", ".*", name)
    style = plan.get(pattern) or plan.get(pattern.rpartition(".")[0], "")
    blocks = 2 if style.startswith("packed") else 1
    if style.startswith("embedding"):
        return {"dim": 0 if "rowwise" in style else 1, "blocks": 1}
    if "colwise" in style:
        return {"dim": max(0, tensor.ndim - 2), "blocks": blocks}
    if "rowwise" in style and tensor.ndim > 1:
        return {"dim": tensor.ndim - 1, "blocks": blocks}
    return None


def _piece(tensor: torch.Tensor, cut: Cut, rank: int, size: int) -> torch.Tensor:
    """Returns a rank's piece. As in DTensor, the last ranks get less where the size does not divide."""
    dim, parts = cut["dim"], []
    for block in tensor.chunk(cut["blocks"], dim):
        share = -(-block.shape[dim] // size)
        parts.append(block[(slice(None),) * dim + (slice(rank * share, (rank + 1) * share),)])
    return torch.cat(parts, dim)


def _whole(pieces: list[torch.Tensor], cut: Cut) -> torch.Tensor:
    blocks = [piece.tensor_split(cut["blocks"], cut["dim"]) for piece in pieces]
    return torch.cat([part for block in zip(*blocks, strict=True) for part in block], cut["dim"])


def _require_divisible(model: Any, size: int) -> None:
    config = model.config.get_text_config()
    if not config.base_model_tp_plan:
        raise WorkloadError(
            f"transformers has no tensor-parallel plan for {config.model_type} models. "
            "Set tensor_parallel_size=1."
        )
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if heads % size:
        fitting = ", ".join(map(str, divisors(heads)))
        raise WorkloadError(
            f"tensor_parallel_size={size} does not divide the model's {heads} key-value heads. "
            f"Use one of {fitting}."
        )


def split(loaded: models.Loaded, size: int, folder: Path) -> None:
    from launcher.workloads.training import saved_model

    model = loaded.model
    _require_divisible(model, size)
    tensors = {name: tensor.detach() for name, tensor in saved_model.trained_tensors(model).items()}
    cuts = {name: cut for name, tensor in tensors.items() if (cut := _cut(model.tp_plan, name, tensor))}
    files = [f"rank-{rank:02d}-of-{size:02d}.safetensors" for rank in range(size)]
    saved_model.describe(model, loaded.tokenizer, folder)
    untuned.of(model).keep_in(folder)
    if loaded.provenance:
        loaded.provenance.write(folder)

    def own_piece(name: str, tensor: torch.Tensor, rank: int) -> torch.Tensor:
        return _piece(tensor, cuts[name], rank, size) if name in cuts else tensor

    for rank, file in enumerate(files):
        outline = {name: own_piece(name, tensor.to("meta"), rank) for name, tensor in tensors.items()}
        layout = FileLayout.of(outline, {})
        with (folder / file).open("wb") as stream:
            stream.write(layout.header)
            stream.writelines(bytes_of(own_piece(name, tensors[name], rank)) for name in layout.offsets)
    models.share_per_umask(folder)
    write_json(folder / INDEX, {"size": size, "files": files, "cuts": cuts})


def join(folder: Path, *, trust_remote_code: bool = False) -> models.Loaded:
    index = json.loads((folder / INDEX).read_text(encoding="utf-8"))
    if index.get("format") != 1:
        raise WorkloadError(f"{folder} is in a format that this release cannot read.")
    with ExitStack() as stack:
        shards = []
        for file in index["files"]:
            try:
                shards.append(stack.enter_context(safe_open(folder / file, "pt")))
            except (OSError, SafetensorError) as error:
                raise WorkloadError(
                    f"cannot read the shard {folder / file}: {error}. Copy it again."
                ) from error
        tensors = {}
        for name in shards[0].keys():  # noqa: SIM118 (not a dict)
            cut = index["cuts"].get(name)
            tensors[name] = (
                _whole([s.get_tensor(name) for s in shards], cut) if cut else shards[0].get_tensor(name)
            )
            scratch.put_away(tensors[name])
    config = models.load_config(folder, trust_remote_code=trust_remote_code)
    with torch.device("meta"):
        empty = models.auto_class_of(config).from_config(config, trust_remote_code=trust_remote_code)
    model, report = type(empty).from_pretrained(
        None, config=config, state_dict=tensors, output_loading_info=True
    )
    if wrong := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise WorkloadError(f"the shards in {folder} do not fit its config.json: {', '.join(wrong[:3])}")
    transformers_internals.save_with_hub_names(model)
    untuned.attach(model, untuned.Untuned.kept_in(folder))
    if (folder / "generation_config.json").exists():
        model.generation_config = type(model.generation_config).from_pretrained(folder)
    tokenizer = models.load_tokenizer(folder, trust_remote_code=trust_remote_code)
    saved = Provenance.read(folder)
    verified = saved and saved.verify(folder, model.eval(), tokenizer)
    return models.Loaded(model.eval(), tokenizer, models.Kind.of(config), verified)
