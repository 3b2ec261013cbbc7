"""Keeps `provenance.json`: where a model came from and what it computes, so that each later load can verify it."""

import hashlib
import importlib.metadata
import json
import sys
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

from launcher import __version__
from launcher.agent.files import write_atomically
from launcher.agent.records import warn
from launcher.workloads.models import probe, untuned
from launcher.workloads.models.structure import unwrap_peft
from launcher.workloads.stage_run import WorkloadError

FILE = "provenance.json"
_LIBRARIES = ("torch", "transformers", "tokenizers", "accelerate", "peft", "trl", "bitsandbytes", "deepspeed")
_MODEL_FILES = ("*config.json", "*.safetensors", "*.bin", "weights/*")
_BLOCK, _BLOCKS_A_FILE = 1 << 14, 256
_NOT_OF_THE_MODEL = ("_name_or_path", "transformers_version", "dtype", "architectures", "use_cache")


@dataclass(frozen=True)
class Base:
    """Describes the model that training started from. Of a folder only the last part of its path is kept."""

    name: str
    commit: str | None = None
    identity: str | None = None

    @classmethod
    def of(cls, source: str | Path, commit: str | None) -> "Base":
        folder = Path(source)
        return cls(folder.name, identity=identity_of(folder)) if folder.is_dir() else cls(str(source), commit)

    def matches(self, other: "Base") -> bool:
        return (self.commit, self.identity) == (other.commit, other.identity)

    def __str__(self) -> str:
        return (
            f"{self.name} (commit {self.commit})"
            if self.commit
            else f"{self.name} (identity {self.identity})"
        )


def identity_of(folder: Path) -> str:
    """Returns a digest of the configs and of blocks from all over each weight file. Copying a folder keeps it."""
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _MODEL_FILES for path in folder.glob(pattern) if path.is_file()):
        size = path.stat().st_size
        digest.update(f"{path.name} {size}".encode(errors="surrogateescape"))
        with path.open("rb") as file:
            for start in range(0, size, max(_BLOCK, size // _BLOCKS_A_FILE)):
                file.seek(start)
                digest.update(file.read(_BLOCK))
    return digest.hexdigest()[:16]


def versions() -> dict[str, str]:
    """Returns the versions of the launcher, and of the libraries that this process has imported."""
    used = (name for name in _LIBRARIES if sys.modules.get(name))
    return {"recipe-launcher": __version__, **{name: importlib.metadata.version(name) for name in used}}


def head_of(model: Any) -> str:
    return type(unwrap_peft(model)).__name__.removeprefix("FSDP")


def config_fields(config: Any) -> dict[str, Any]:
    fields: dict[str, Any] = json.loads(config.to_json_string())
    return _of_the_model(fields)


def _of_the_model(fields: dict[str, Any]) -> dict[str, Any]:
    return {
        name: _of_the_model(value) if isinstance(value, dict) and "model_type" in value else value
        for name, value in fields.items()
        if name not in _NOT_OF_THE_MODEL
    }


def vocabulary_of(tokenizer: Any) -> str:
    """Returns a digest of the tokens and their ids. Added tokens are left out, since a user may name spare ones."""
    added = tokenizer.get_added_vocab()
    own = sorted(pair for pair in tokenizer.get_vocab().items() if pair[0] not in added)
    return hashlib.sha256(json.dumps(own).encode()).hexdigest()[:16]


@dataclass(frozen=True)
class Provenance:
    head: str
    config: dict[str, Any]
    rows: probe.Rows
    outputs: probe.Outputs
    precision: str = "fp32"
    """This is the precision in which `outputs` were computed."""
    base: Base | None = None
    """It is None after pre-training, and where the origin is not known."""
    pretrained: bool = False
    change: float | None = None
    """Says how far tuning moved the outputs. It is None if the model was not tuned."""
    quantised: dict[str, Any] | None = None
    """Holds QLoRA's `method`, and the `layers` of the base model that it was applied to."""
    data: str | None = None
    vocabulary: str | None = None
    versions: dict[str, str] = field(default_factory=versions)
    untuned: str | None = None
    """This is the digest of the towers and of the unloaded weights, as the starting model's files have them."""

    @classmethod
    def read(cls, folder: Path) -> "Provenance | None":
        file = folder / FILE
        if not file.exists():
            return None
        try:
            saved = json.loads(file.read_bytes())
            if saved.pop("format") != 1:
                raise WorkloadError(f"{file} is from a newer release. Upgrade the launcher.")
            return cls(**{**saved, "base": saved["base"] and Base(**saved["base"])})
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise WorkloadError(
                f"{file} is damaged ({error}). Copy it again, or delete it to load the model unchecked."
            ) from None

    def write(self, folder: Path) -> None:
        saved = {"format": 1, **asdict(self)}
        lines = (f" {json.dumps(name)}: {json.dumps(value)}" for name, value in saved.items())
        write_atomically(folder / FILE, "{\n" + ",\n".join(lines) + "\n}\n")

    def verify(self, source: object, model: Any, tokenizer: Any, base: Base | None = None) -> "Provenance":
        """Checks the outputs of a model that was loaded from `source`, on the CPU. An adapter's base model is `base`.

        The answer has the outputs in fp32 arithmetic, which later loads can hold to a closer tolerance.
        """
        if self.untuned and self.untuned != untuned.of(model).digest:
            raise WorkloadError(
                f"{source} does not have the towers and unloaded weights that its training began with. Put them "
                f"back; if the change is on purpose, delete {FILE} from the folder."
            )
        try:
            found = probe.exact_outputs(model, self.rows)
        except (RuntimeError, ImportError) as error:
            # Some architectures have kernels for GPUs alone, which says nothing against the weights.
            warn(f"{source} does not run on a CPU, so it was not held against its {FILE}: {error}")
            return self
        problem = probe.mismatch(
            self.outputs, found, self.precision, model, lambda: probe.exact_outputs(model, self.rows)
        )
        if problem or self._tokenizes_differently(tokenizer):
            raise WorkloadError(
                f"{source} is not the model that was trained: {problem or 'it reads text otherwise'}. "
                f"What differs: {self.differences(model, tokenizer, base)}. Put that back; "
                f"if the change is on purpose, delete {FILE} from the folder."
            )
        # Part of a change that was measured in a narrow precision is that precision's noise.
        noise = 3 * probe.distance(self.outputs, found) if self.precision != "fp32" else 0.0
        change = None if self.change is None else max(0.0, self.change - noise)
        return replace(self, outputs=found, precision="fp32", change=change)

    def differences(self, model: Any, tokenizer: Any, base: Base | None) -> str:
        found = "; ".join(self._differences(model, tokenizer, base))
        others = [f"{name} {own}" for name, own in self.versions.items() if versions().get(name, own) != own]
        return found or "the weights" + (
            f", or a library (it was made with {', '.join(others)})" if others else ""
        )

    def _differences(self, model: Any, tokenizer: Any, base: Base | None) -> Iterator[str]:
        if base and self.base and not base.matches(self.base):
            yield f"the base model is {base}, but it was trained on {self.base}"
        if head_of(model) != self.head:
            yield f"it is a {head_of(model)}, but was trained as a {self.head}"
        fields, trained = (
            {**one, **(one.get("text_config") or {}), "text_config": None}
            for one in (config_fields(model.config), self.config)
        )
        for name in sorted(fields.keys() & trained.keys()):
            if fields[name] != trained[name] and not name.endswith("_token_id"):
                yield f"the config's {name} is {fields[name]}, but was {trained[name]}"
        if self._tokenizes_differently(tokenizer):
            yield "the tokenizer gives other ids"

    def _tokenizes_differently(self, tokenizer: Any) -> bool:
        is_other = self.vocabulary is not None and self.vocabulary != vocabulary_of(tokenizer)
        return is_other or probe.probe_rows(tokenizer) != self.rows
