"""Writes a model for others to use: a Hugging Face folder with a model card, and ONNX."""

from launcher.stages.export import ExportSettings
from launcher.workloads import model_card, taken_model
from launcher.workloads.heartbeats import while_computing
from launcher.workloads.stage_run import StageRun, run_workload


def export(run: StageRun[ExportSettings]) -> None:
    settings, source = run.settings, taken_model.location(run)
    with while_computing(run):
        loaded = taken_model.load_for_writing(run)
        output = taken_model.fresh_output(run)
        (output / "README.md").write_text(model_card.compose(run, loaded), encoding="utf-8")
        if "huggingface" in settings.formats:
            taken_model.save(loaded, output)
        if "onnx" in settings.formats:
            from launcher.workloads import onnx_graph

            difference = onnx_graph.export(loaded, settings.onnx, output / "onnx")
            run.log_metrics(0, onnx_largest_difference=difference)
            print(f"ONNX Runtime's logits are within {difference:.2g} of PyTorch's")
    print(f"exported {source} to {output}")


if __name__ == "__main__":
    run_workload(ExportSettings, export)
