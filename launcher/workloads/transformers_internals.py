"""Holds every use of transformers' private names, for the needs that have no public way.

tests/workloads/test_internals.py fails when a release drops one of them. The module imports transformers late,
since Trainium's environment has an older release.
"""

from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object


class ExternallyManaged(Trainer):
    """Keeps a Trainer from moving, wrapping and restoring a model whose owner does that. It is a mix-in."""

    def __init__(self, *args: Any, is_sharded: bool, **kwargs: Any) -> None:
        self._is_sharded = is_sharded
        super().__init__(*args, **kwargs)
        # Trainer's word for a model that it must neither move nor wrap.
        self.is_distributed_loading_by_transformers = is_sharded

    def _move_model_to_device(self, model: Any, device: Any) -> None:
        if not self._is_sharded:
            super()._move_model_to_device(model, device)

    def _build_accelerator_args(self, **kwargs: Any) -> dict[str, Any]:
        arguments: dict[str, Any] = super()._build_accelerator_args(**kwargs)
        if self.args.use_cpu:
            # accelerate refuses tensor parallelism on a CPU.
            arguments.pop("parallelism_config", None)
        return arguments

    def after_validation(self) -> None:
        """Runs after each validation that the loop has scheduled, also one that was broken off."""

    def _evaluate(self, *args: Any, **kwargs: Any) -> dict[str, float]:
        figures: dict[str, float] = super()._evaluate(*args, **kwargs)
        self.after_validation()
        return figures

    # To resume, Trainer is left to read only its step from the checkpoint.

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        return super()._prepare_for_training(max_steps, train_dataloader, None)

    def _load_from_checkpoint(self, *args: Any, **kwargs: Any) -> None:
        pass

    def _load_rng_state(self, checkpoint: Any) -> None:
        pass


class MovesOwnBatches(Trainer):
    """Lets a trainer send its batches to the device itself. Trainer would send all parts, and wait for each."""

    def move_batch(self, batch: dict[str, Any]) -> dict[str, Any]:
        raise NotImplementedError

    def _prepare_inputs(self, inputs: dict[str, Any]) -> dict[str, Any]:
        return self.move_batch(inputs)


def use_one_gpu(arguments: Any) -> None:
    """Keeps a single process that sees several GPUs from taking them all, in nn.DataParallel and with no autocast."""
    arguments._n_gpu = min(arguments.n_gpu, 1)


def optional_hub_file(repository: str, name: str, revision: str | None) -> Path | None:
    """Returns the cached file, or None if the repository lacks it or the hub cannot be reached."""
    from transformers.utils import cached_file

    found = cached_file(
        repository,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def attention_implementation(model: Any) -> str:
    return model.config.get_text_config()._attn_implementation or ""


def takes_unmasked_attention(model: Any) -> bool:
    """Returns whether the model tells its attention all that it needs without a mask, as flash attention requires."""
    language = model.get_decoder() if getattr(model.config, "text_config", None) else model
    return bool(getattr(language, "_supports_flash_attn", False))


def float32_modules(model: Any, dtype: str) -> set[str]:
    """Returns the names of the layers that the model keeps in float32 when the rest is in `dtype`."""
    kept = set(getattr(model, "_keep_in_fp32_modules_strict", None) or ())
    if dtype == "float16":
        kept.update(getattr(model, "_keep_in_fp32_modules", None) or ())
    return kept


def unsplittable_modules(model: Any) -> list[str]:
    """Returns the names of the classes whose layers must each stay on one device."""
    return list(model._no_split_modules or ())


def unmoved_inputs(model: Any) -> Any:
    """Returns the names of the arguments that must not follow a layer to its device."""
    return model._skip_keys_device_placement


def save_with_hub_names(model: Any) -> None:
    """Makes `save_pretrained` use the hub's tensor names for a model that was loaded by its names in memory."""
    model._weight_conversions = None


def without_zero3() -> AbstractContextManager[None]:
    """Lets a model be built whole although ZeRO-3 is set up."""
    from transformers.modeling_utils import set_zero3_state

    context: AbstractContextManager[None] = set_zero3_state()
    return context


@contextmanager
def collecting_apart() -> Iterator[None]:
    """Lets one compiled block hand over outputs from its inside, such as its router's logits.

    transformers appends them to lists in a context variable. The compiler cannot read that, and would make a graph
    for each length of the lists. So the block gets empty ones, in the place that transformers has for the compiler.
    """
    from transformers.utils.output_capturing import _active_collector as collector

    wanted = collector.get() or {}
    own: dict[str, Any] = {name: [] if isinstance(found, list) else found for name, found in wanted.items()}
    before = collector.global_var, collector.compiling
    collector.global_var, collector.compiling = own, True
    try:
        yield
    finally:
        collector.global_var, collector.compiling = before
    for name, found in own.items():
        if isinstance(found, list):
            wanted[name] += found


def save_from_this_rank(model: Any, folder: Path) -> None:
    """Saves a whole model, which `save_pretrained` would leave to rank 0."""
    model.should_save_on_this_rank = lambda is_main_process: True
    model.save_pretrained(folder)


def is_loaded(weight: Any) -> bool:
    """Returns whether `from_pretrained` has filled this weight from a file."""
    return getattr(weight, "_is_hf_initialized", False)


def in_stored_form(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    """Renames, splits and joins some of a model's tensors as `save_pretrained` does with all of them."""
    from transformers.core_model_loading import revert_weight_conversion

    stored: dict[str, Any] = revert_weight_conversion(model, tensors)
    return stored


def unsaved_names(model: Any) -> set[str]:
    return set(model._keys_to_ignore_on_save or ())


def fix_stored_form(model: Any) -> None:
    """Works out once how a model that was not loaded is stored. transformers would do so for every tensor."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import PrefixChange

    if getattr(model, "_weight_conversions", None) is None:
        changes = get_model_conversion_mapping(model, add_legacy=False)
        model._weight_conversions = [one for one in changes if not isinstance(one, PrefixChange)]


def unloaded_patterns(model: Any) -> list[str]:
    """Returns the patterns of the stored tensors that `from_pretrained` passes over without a word."""
    return list(model._keys_to_ignore_on_load_unexpected or ())


def name_in_memory(model: Any, stored: str, state: Collection[str]) -> str:
    """Returns the name that `from_pretrained` has given to a stored tensor. `state` has the model's names."""
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    changes = getattr(model, "_weight_conversions", None) or ()
    renamings = [one for one in changes if isinstance(one, WeightRenaming)]
    name: str = rename_source_key(
        stored, renamings, [one for one in changes if isinstance(one, WeightConverter)]
    )[0]
    prefix = f"{model.base_model_prefix}."
    return next(
        (one for one in (name, prefix + name, name.removeprefix(prefix), stored) if one in state), name
    )


def config_from_json(kind: Any, fields: dict[str, Any]) -> Any:
    """Makes a config of fields as JSON holds them, where an infinite number is an object."""
    return kind.from_dict(kind._decode_special_floats(fields))
