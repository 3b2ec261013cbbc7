"""Fills `output/gguf/`: chooses who writes and who quantises the file, and measures what quantising cost."""

import shutil
from dataclasses import dataclass
from pathlib import Path

import torch

from launcher.agent.records import warn
from launcher.settings import gguf_rules
from launcher.settings.base import config_key
from launcher.settings.export import ExportSettings
from launcher.workloads.export import older_transformers
from launcher.workloads.export.llama_cpp import modelfile, programs, vocabulary, weights
from launcher.workloads.heartbeats import while_growing
from launcher.workloads.models import Kind, Loaded, probe
from launcher.workloads.stage_run import StageRun, WorkloadError

_TYPES = {torch.float32: "f32", torch.float16: "f16", torch.bfloat16: "bf16"}


@dataclass(frozen=True)
class GgufExport:
    """Holds a model that has been found fit for the format."""

    run: StageRun[ExportSettings]
    loaded: Loaded
    own_vocabulary: vocabulary.Vocabulary | None
    """It is None if llama.cpp's converter writes the file."""
    stop_roles: dict[str, int]

    @classmethod
    def checked(cls, run: StageRun[ExportSettings], loaded: Loaded) -> "GgufExport":
        settings, key = run.settings.gguf, config_key(run.folder.name)
        config = loaded.model.config.to_dict()
        if loaded.kind is Kind.MASKED:
            config["architectures"] = [*(config["architectures"] or ()), "ForMaskedLM"]
        if found := gguf_rules.problem_with(config, settings, key):
            raise WorkloadError(f"{found[0]}. {found[1]}.")
        words = None if settings.converter else vocabulary.describe(loaded, key)
        return cls(run, loaded, words, vocabulary.stop_roles(loaded))

    @property
    def file_name(self) -> str:
        # The hub and Ollama read the type from the name, in capitals.
        return f"model-{self._type.upper()}.gguf"

    @property
    def _exact_type(self) -> str:
        return _TYPES[self.loaded.model.dtype]

    @property
    def _type(self) -> str:
        chosen = self.run.settings.gguf.quantization
        return self._exact_type if chosen == "auto" else chosen

    def write(self, title: str) -> None:
        """Writes the folder. It appears in `output/` only once it is whole."""
        scratch = self.run.folder / "gguf-unfinished"
        shutil.rmtree(scratch, ignore_errors=True)
        folder = scratch / "gguf"
        folder.mkdir(parents=True)
        try:
            with while_growing(self.run, scratch):
                file = self._write_file(title, scratch).rename(folder / self.file_name)
            if self.own_vocabulary and self._type not in ("f32", self._exact_type):
                self._measure(file)
            (folder / "Modelfile").write_text(modelfile.compose(self.loaded, file.name), encoding="utf-8")
            if self.loaded.provenance:
                self.loaded.provenance.write(folder)
            shutil.move(folder, self.run.output_dir / folder.name)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _write_file(self, title: str, scratch: Path) -> Path:
        settings, file = self.run.settings.gguf, scratch / "written.gguf"
        is_two_steps = gguf_rules.needs_quantize_program(settings)
        first_type = self._exact_type if is_two_steps else self._type
        if self.own_vocabulary:
            weights.write(self.loaded, self.own_vocabulary, first_type, title, file)
        else:
            self._convert(first_type, title, file)
        if not is_two_steps:
            return file
        programs.quantize(
            settings.quantize_program, file, self._type, quantised := scratch / "quantised.gguf"
        )
        return quantised

    def _convert(self, type_: str, title: str, file: Path) -> None:
        model = self.run.output_dir
        if "huggingface" not in self.run.settings.formats:
            older_transformers.save(self.loaded, model := file.with_name("model"))
        programs.convert(str(self.run.settings.gguf.converter), model, type_, title, file)
        if len(self.stop_roles) > 1:
            # The converter takes one stop token, and does not read the others from the generation config.
            programs.name_tokens(file.rename(file.with_name("converted.gguf")), self.stop_roles, file)

    def _measure(self, file: Path) -> None:
        """Runs the test rows with the weights that the file holds."""
        model, provenance = self.loaded.model, self.loaded.provenance
        assert provenance, "a rewritten model has one"
        with weights.taken_from(file, model) as types:
            outputs = probe.own_outputs(model, provenance.rows)
        difference = probe.distance(outputs, provenance.outputs)
        if not torch.tensor(outputs).isfinite().all():
            raise WorkloadError(f"in {self._type} the outputs are not finite. Use gguf.quantization=auto.")
        self.run.log_metrics(0, gguf_difference=difference)
        counts = ", ".join(f"{count} in {name}" for name, count in types.most_common())
        print(f"{self._type} moves the log-probabilities by {difference:.2g}; of the matrices, {counts}")
        if provenance.change and difference > provenance.change:
            warn(
                f"{self._type} moves the model's outputs by {difference:.2g}, and tuning moved them by only "
                f"{provenance.change:.2g}. Check its answers, or choose a wider {self.run.key('gguf.quantization')}."
            )
