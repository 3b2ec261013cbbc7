"""Writes a model for others to use: a Hugging Face folder with a model card, and ONNX."""

from launcher.settings.export import ExportSettings
from launcher.workloads.export import model_card, older_transformers
from launcher.workloads.heartbeats import while_computing
from launcher.workloads.stage_run import StageRun, run_workload
from launcher.workloads.training import input_model


def export(run: StageRun[ExportSettings]) -> None:
    settings, source = run.settings, input_model.location(run)
    with while_computing(run):
        # The graph is float32, so narrowing the weights for it would only lose precision.
        is_folder = "huggingface" in settings.formats
        result = input_model.rewritten(run, dtype=None if is_folder else "float32")
        output = input_model.fresh_output(run)
        (output / "README.md").write_text(model_card.compose(run, result.loaded), encoding="utf-8")
        if is_folder:
            older_transformers.save(result.loaded, output)
        input_model.require_kept(run, result)
        if is_folder:
            del result
            input_model.verify_written(run)
        if "onnx" in settings.formats:
            from launcher.workloads.export import onnx_graph

            loaded = (input_model.rewritten(run, dtype="float32") if is_folder else result).loaded
            difference = onnx_graph.export(loaded, settings.onnx, output / "onnx")
            run.log_metrics(0, onnx_largest_difference=difference)
            print(f"ONNX Runtime's logits are within {difference:.2g} of PyTorch's")
    print(f"exported {source} to {output}")


if __name__ == "__main__":
    run_workload(ExportSettings, export)
