"""Exports a model's forward pass to ONNX, and checks that ONNX Runtime gives PyTorch's logits."""

import shutil
from pathlib import Path
from typing import Any

import onnx
import onnxruntime
import torch
from transformers.exporters import OnnxConfig, OnnxExporter

from launcher.agent.files import write_json
from launcher.settings import onnx_rules
from launcher.settings.export import OnnxSettings
from launcher.settings.training_rules import position_limit
from launcher.workloads.models import Kind, Loaded
from launcher.workloads.stage_run import WorkloadError

# Batch and length. The checks use other sizes than the trace, so that a size fixed in the graph shows.
_TRACED = (2, 7)
_CHECKED = ((1, 5), (3, 16))
_LONG = 300
"""Recurrent layers loop over chunks of up to 256 tokens, and a trace may fix their number."""


def _checked_shapes(loaded: Loaded) -> list[tuple[int, int]]:
    # RoBERTa's positions start at 2.
    limit = position_limit(loaded.model.config.get_text_config().to_dict()) or _LONG + 2
    return [*_CHECKED, (1, min(_LONG, limit - 2))]


def _inputs(loaded: Loaded, batch: int, length: int) -> dict[str, Any]:
    random = torch.Generator().manual_seed(length)

    def tokens(count: int) -> torch.Tensor:
        return torch.randint(
            loaded.model.config.get_text_config().vocab_size, (batch, count), generator=random
        )

    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[1:, -2:] = 0
    decoder = {"decoder_input_ids": tokens(length - 2)} if loaded.kind is Kind.SEQ2SEQ else {}
    return {"input_ids": tokens(length), "attention_mask": mask, **decoder}


def _drop_debug_notes(file: Path) -> None:
    """Removes the exporter's notes on each node. They hold stack traces, and so the paths of this machine."""
    model = onnx.load(file, load_external_data=False)
    graphs = [model.graph, *model.functions]
    while graphs:
        for node in graphs.pop().node:
            del node.metadata_props[:]
            graphs += (attribute.g for attribute in node.attribute if attribute.HasField("g"))
    onnx.save(model, file)


def _differences(loaded: Loaded, graph: Path) -> tuple[float, float]:
    """Returns the largest difference between the two runtimes' logits, and the largest logit."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = torch.get_num_threads()
    # The runtime maps the weights from their file, and would otherwise copy each into a layout of its own.
    options.add_session_config_entry("session.disable_prepacking", "1")
    session = onnxruntime.InferenceSession(str(graph), options, providers=["CPUExecutionProvider"])
    differences, sizes = [], []
    for shape in _checked_shapes(loaded):
        inputs = _inputs(loaded, *shape)
        (theirs,) = session.run(
            ["logits"], {put.name: inputs[put.name].numpy() for put in session.get_inputs()}
        )
        ours = loaded.model(**inputs).logits
        differences.append((torch.from_numpy(theirs) - ours).abs().max())
        sizes.append(ours.abs().max())
    return float(torch.stack(differences).max()), float(torch.stack(sizes).max())


@torch.no_grad()
def export(loaded: Loaded, settings: OnnxSettings, folder: Path) -> float:
    """Writes the graph and returns the largest difference in a logit. The model is left in float32, with no cache."""
    if problem := onnx_rules.problem_with(loaded.model.config.model_type):
        raise WorkloadError(f"{problem}. Set formats=[huggingface] to do without.")
    model = loaded.model.float()
    model.config.dtype = torch.float32
    model.config.use_cache = False
    onnxruntime.disable_telemetry_events()
    try:
        config = OnnxConfig(dynamic=True, opset_version=settings.opset)
        OnnxExporter().export(model, _inputs(loaded, *_TRACED), config=config).save_pretrained(folder)
        _drop_debug_notes(folder / "model.onnx")
        difference, largest = _differences(loaded, folder / "model.onnx")
    except Exception as error:  # The tracer, the translator and the runtime share no base class.
        shutil.rmtree(folder, ignore_errors=True)
        reason = next(iter(str(error).strip().splitlines()), "")
        raise WorkloadError(
            f"cannot export this {model.config.model_type} model to ONNX: {type(error).__name__}: {reason} "
            "Set formats=[huggingface] to do without."
        ) from error
    allowed = settings.tolerance * max(1.0, largest)
    if not difference <= allowed:
        rejected = folder.rename(folder.with_name(f"{folder.name}-rejected"))
        raise WorkloadError(
            f"ONNX Runtime's logits differ from PyTorch's by {difference:.2g}, and onnx.tolerance allows "
            f"{allowed:.2g}. The graph is in {rejected}; raise onnx.tolerance if that difference will do."
        )
    loaded.tokenizer.save_pretrained(folder)
    if loaded.provenance:
        loaded.provenance.write(folder)
    write_json(
        folder / "check.json",
        {"largest_difference": difference, "largest_logit": largest, "shapes": _checked_shapes(loaded)},
    )
    return difference
