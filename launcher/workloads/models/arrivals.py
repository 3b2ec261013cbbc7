"""Hands over each weight as transformers loads it, before the next one is read."""

import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook

from launcher.workloads import transformers_internals

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


@contextmanager
def on_each_built_weight(take: Callable[[nn.Parameter], None]) -> Iterator[None]:
    """Calls `take` with each weight that loading builds in memory. It may replace the weight's `data`.

    Most weights are only mapped from their files. Experts are joined or widened, and QLoRA's weights are quantised.
    """

    def watch(_module: nn.Module, _name: str, value: nn.Parameter) -> None:
        is_built = value.dim() == 3 or hasattr(value, "quant_state")
        if is_built and transformers_internals.is_loaded(value) and not is_mapped(value):
            take(value)

    with ExitStack() as undo:
        if _ONE_AT_A_TIME not in os.environ:
            os.environ[_ONE_AT_A_TIME] = "1"
            undo.callback(os.environ.pop, _ONE_AT_A_TIME)
        undo.enter_context(register_module_parameter_registration_hook(watch))
        yield


def is_mapped(value: Tensor) -> bool:
    """Returns whether a tensor's values lie in a file. torch can resize only the memory that it has allocated."""
    return not value.untyped_storage().resizable()
