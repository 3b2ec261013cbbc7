"""Turns a model in any form into plain weights, in the narrowest precision that keeps what tuning changed."""

import gc
import warnings
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from launcher.workloads import models
from launcher.workloads.models import Loaded, probe, scratch, untuned
from launcher.workloads.models.provenance import Provenance, config_fields, head_of, versions
from launcher.workloads.stage_run import WorkloadError

LEAST_KEPT_SHARE = 0.9


@dataclass(frozen=True)
class Rewritten:
    loaded: Loaded
    """Its provenance describes the rewritten model."""
    kept_share: float | None
    """Equals 1 - (the result's distance from the trained model) / (the trained model's distance from its base)."""

    @property
    def dtype(self) -> str:
        return str(self.loaded.model.dtype).removeprefix("torch.")


def rewrite(
    load: Callable[[], Loaded],
    source: str,
    dtype: str = "auto",
    *,
    merge: bool = True,
    least_kept: float = LEAST_KEPT_SHARE,
) -> Rewritten:
    """Merges and casts the model that `load` gives. `load` is called again if 16 bits turn out to be too few."""
    loaded = load()
    if merge:
        _require_mergeable(loaded.model, source)
    trained = loaded.provenance or measured(loaded)
    if not merge:
        return Rewritten(replace(loaded, provenance=trained), None)
    if dtype != "auto" or trained.change is None:
        return _in_dtype(loaded, trained, dtype, source)
    # float16 overflows in many models that were trained in bfloat16, so it is only kept, never chosen.
    narrow = "float16" if loaded.model.dtype is torch.float16 else "bfloat16"
    was_wide = loaded.model.dtype is torch.float32
    result = _in_dtype(loaded, trained, narrow, source)
    kept = result.kept_share or 0.0
    if was_wide and kept >= least_kept:
        # Whoever loads the result will also compute in 16 bits, which some models of fp32 do not bear.
        kept = _kept_share(trained, probe.own_outputs(result.loaded.model, trained.rows))
    if kept >= least_kept:
        return result
    print(f"{narrow} would keep {kept:.0%} of what tuning changed, so the weights are float32")
    del loaded, result
    gc.collect()
    return _in_dtype(load(), trained, "float32", source)


def measured(loaded: Loaded) -> Provenance:
    """Measures a provenance for a model that has none. An adapter's change shows when it is turned off."""
    model, rows = loaded.model, probe.probe_rows(loaded.tokenizer)
    outputs, change = probe.exact_outputs(model, rows), None
    if hasattr(model, "peft_config") and not model.active_peft_config.is_prompt_learning:
        with model.disable_adapter():
            change = probe.distance(outputs, probe.exact_outputs(model, rows))
    fields, digest = config_fields(model.config), untuned.of(model).digest
    return Provenance(head_of(model), fields, rows, outputs, change=change, untuned=digest)


def _require_mergeable(model: Any, source: str) -> None:
    adapter = getattr(model, "peft_config", {}).get("default")
    if hasattr(model, "bottleneck_config") or (adapter and adapter.is_prompt_learning):
        kind = "a learned prompt" if adapter else "a bottleneck adapter"
        raise WorkloadError(
            f"{source} is {kind}, which cannot be merged into a model's weights. "
            "Use it as an adapter; conversion keeps it one with merge_adapter=false."
        )


def _in_dtype(loaded: Loaded, trained: Provenance, dtype: str, source: str) -> Rewritten:
    model = loaded.model
    if hasattr(model, "peft_config"):
        if dtype == "float32":
            models.set_dtype(model, dtype)
        _untie_adapted_embeddings(model)
        if untuned.before_merging(model):
            trained = replace(trained, untuned=None)
        model = _merged(model)
    models.set_dtype(model, dtype)
    outputs, kept = probe.exact_outputs(model, trained.rows), None
    if not torch.tensor(outputs).isfinite().all():
        raise WorkloadError(f"{source} gives outputs that are not finite. Take an earlier checkpoint.")
    if trained.change is not None:
        kept = _kept_share(trained, outputs)
        # Where tuning changed next to nothing, even fp32's own rounding is more than a tenth of it.
        if model.dtype is torch.float32 and not probe.mismatch(
            trained.outputs, outputs, "fp32", model, lambda: probe.exact_outputs(model, trained.rows)
        ):
            kept = 1.0
    result = replace(
        trained,
        outputs=outputs,
        precision="fp32",
        config=config_fields(model.config),
        quantised=None,
        untuned=trained.untuned or untuned.of(model).digest,
        versions=trained.versions | versions(),
    )
    return Rewritten(replace(loaded, model=model, provenance=result), kept)


def _merged(model: Any) -> Any:
    # Merging gives a layer new weights, so each is put away before the next is made.
    for layer in [one for one in model.modules() if hasattr(one, "lora_A") or hasattr(one, "ia3_l")]:
        before = {weight: weight.data_ptr() for weight in layer.parameters()}
        layer.merge(safe_merge=True)
        for weight in (weight for weight, place in before.items() if weight.data_ptr() != place):
            scratch.put_away(weight)
    with warnings.catch_warnings():
        warnings.filterwarnings(
            "ignore", "All adapters are already merged|Already following adapters were merged"
        )
        return model.merge_and_unload(safe_merge=True)


def _kept_share(trained: Provenance, outputs: probe.Outputs) -> float:
    share = 1 - probe.distance(outputs, trained.outputs) / max(trained.change or 0, 1e-30)
    return share if share > 0 else 0.0


def _untie_adapted_embeddings(model: Any) -> None:
    """Gives the head a tensor of its own, so that merging an update into it or into the embedding spares the other."""
    layers = [model.get_input_embeddings(), model.get_output_embeddings()]
    # Rows that were trained for new tokens are the same in both.
    adapted = [layer for layer in layers if hasattr(layer, "get_base_layer") and hasattr(layer, "lora_A")]
    if layers[1] is None or not adapted:
        return
    embedding, head = (
        layer.get_base_layer() if hasattr(layer, "get_base_layer") else layer for layer in layers
    )
    if head.weight.data_ptr() == embedding.weight.data_ptr():
        head.weight = torch.nn.Parameter(head.weight.detach().clone(), requires_grad=False)
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
