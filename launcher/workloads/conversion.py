"""Rewrites a checkpoint, an adapter, shards or a model as one safetensors model, an adapter, or shards."""

from launcher.settings.export import ConversionSettings
from launcher.workloads.heartbeats import while_computing
from launcher.workloads.models import scratch
from launcher.workloads.stage_run import StageRun, WorkloadError, run_workload
from launcher.workloads.training import input_model, tensor_parallel_shards
from launcher.workloads.training.saved_model import is_adapted


def convert(run: StageRun[ConversionSettings]) -> None:
    settings, source = run.settings, input_model.location(run)
    scratch.return_freed_memory()
    with while_computing(run), scratch.in_folder(run.folder):
        result = input_model.rewritten(run, merge=settings.merge_adapter)
        if not (settings.merge_adapter or is_adapted(result.loaded.model)):
            raise WorkloadError(f"{source} is a whole model and no adapter. Set merge_adapter=true.")
        output = input_model.fresh_output(run)
        if settings.tensor_parallel_size > 1:
            tensor_parallel_shards.split(result.loaded, settings.tensor_parallel_size, output)
        else:
            input_model.save(result.loaded, output)
        input_model.require_kept(run, result)
        del result
        input_model.verify_written(run)
    print(f"converted {source} to {output}")


if __name__ == "__main__":
    run_workload(ConversionSettings, convert)
