"""Writes a model for others to use: a Hugging Face folder with a model card, ONNX and GGUF. It may upload them."""

from launcher.settings.base import config_key
from launcher.settings.export import ExportSettings
from launcher.workloads.export import hub_upload, model_card, older_transformers, prompting
from launcher.workloads.export.llama_cpp import programs
from launcher.workloads.heartbeats import while_computing
from launcher.workloads.models import scratch
from launcher.workloads.models.rewriting import Rewritten
from launcher.workloads.stage_run import StageRun, run_workload
from launcher.workloads.training import input_model


def export(run: StageRun[ExportSettings]) -> None:
    settings, source = run.settings, input_model.location(run)
    if "gguf" in settings.formats:
        programs.require_installed(settings.gguf, config_key(run.folder.name))
    if settings.push_to_hub:
        hub_upload.prepare(run)
    scratch.return_freed_memory()
    with while_computing(run), scratch.in_folder(run.folder):
        # The graph is float32, so narrowing the weights for it would only lose precision.
        is_graph_alone = set(settings.formats) == {"onnx"}
        result = input_model.rewritten(run, dtype="float32" if is_graph_alone else None)
        _write_card_and_weights(run, result)
        if not is_graph_alone:
            del result
        if "huggingface" in settings.formats:
            input_model.verify_written(run)
        if "onnx" in settings.formats:
            _write_graph(run, result if is_graph_alone else input_model.rewritten(run, dtype="float32"))
        print(f"exported {source} to {run.output_dir}")
        if settings.push_to_hub:
            print(f"uploaded to {hub_upload.upload(run, source)}")


def _write_card_and_weights(run: StageRun[ExportSettings], result: Rewritten) -> None:
    gguf = None
    prompting.default_to_system_prompt(result.loaded.tokenizer)
    if "gguf" in run.settings.formats:
        from launcher.workloads.export.llama_cpp.folder import GgufExport

        gguf = GgufExport.checked(run, result.loaded)
    output = input_model.fresh_output(run)
    card = model_card.compose(run, result.loaded, gguf.file_name if gguf else None)
    (output / "README.md").write_text(card, encoding="utf-8")
    if "huggingface" in run.settings.formats:
        older_transformers.save(result.loaded, output)
    input_model.require_kept(run, result)
    if gguf:
        gguf.write(model_card.title_of(run))


def _write_graph(run: StageRun[ExportSettings], result: Rewritten) -> None:
    from launcher.workloads.export import onnx_graph

    difference = onnx_graph.export(result.loaded, run.settings.onnx, run.output_dir / "onnx")
    run.log_metrics(0, onnx_largest_difference=difference)
    print(f"ONNX Runtime's logits are within {difference:.2g} of PyTorch's")


if __name__ == "__main__":
    run_workload(ExportSettings, export)
