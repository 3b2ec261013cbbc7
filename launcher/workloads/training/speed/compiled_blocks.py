"""Compiles each block's training pass. Blocks that are alike share one graph, so depth costs no time to compile."""

import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from launcher.settings.speedups import COMPILED
from launcher.workloads import torch_internals, transformers_internals
from launcher.workloads.models.structure import blocks
from launcher.workloads.training.session import Session
from launcher.workloads.training.speed.speedup import Speedup, Unsuitable, replace_forward, summary

CACHE_FILE = "compiled.bin"
BACKEND = "inductor"
_MOST_GRAPHS = 16
"""Each kind of block needs one, and if shapes vary, also one for a lone row and one for rows with no mask."""


@dataclass
class CompiledBlocks(Speedup):
    session: Session
    model: Any
    has_fixed_shapes: bool
    communicate: bool = False
    """A compiled backward pass has other collectives than a plain one, so then no rank may go on without."""
    _is_kept: bool = False

    name = COMPILED
    needs_whole_batch = True

    def turn_on(self, undo: ExitStack) -> None:
        if not (own := list(blocks(self.model))):
            raise Unsuitable("the model has no list of blocks")
        torch_internals.configure_compiler()
        # A cache that is missing, damaged or of another version only costs the time to compile.
        with suppress(Exception):
            torch.compiler.load_cache_artifacts((self.session.run.folder / CACHE_FILE).read_bytes())
        if getattr(self.model.config.get_text_config(), "use_cache", False):
            undo.enter_context(self.model.register_forward_pre_hook(_without_cache, with_kwargs=True))
        if self.communicate:
            undo.enter_context(self.model.register_forward_hook(self._fail_together))
        for block in own:
            compiled = torch.compile(
                block.forward,
                backend=BACKEND,
                fullgraph=True,
                dynamic=not self.has_fixed_shapes,
                recompile_limit=_MOST_GRAPHS,
            )
            replace_forward(block, partial(self._forward, block, block.forward, compiled), undo)

    def keep(self) -> None:
        """Saves the cache as one file. The compiler's own folder stays on the node, since ranks would race for it."""
        self._is_kept = True
        if self.session.world.is_writer and (artifacts := torch.compiler.save_cache_artifacts()):
            draft = self.session.run.folder / f".{CACHE_FILE}"
            with suppress(OSError):
                draft.write_bytes(artifacts[0])
                os.replace(draft, draft.with_name(CACHE_FILE))

    def _fail_together(self, *_: Any) -> None:
        """Ends the trial before its backward pass, if any rank has had to do without the compiler."""
        if not self._is_kept:
            problems = self.session.world.gather(self.failure and summary(self.failure))
            if problem := next(filter(None, problems), None):
                raise Unsuitable(problem)

    def _forward(
        self,
        block: Any,
        plain: Callable[..., Any],
        compiled: Callable[..., Any],
        /,
        *args: Any,
        **kwargs: Any,
    ) -> Any:
        # Validation, generation and the checks have shapes and hooks of their own, and run as the saved model will.
        if block.training and torch.is_grad_enabled() and not self.failure:
            try:
                with transformers_internals.collecting_apart():
                    return compiled(*args, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except Exception as error:
                if self._is_kept and self.communicate:
                    raise
                self.failure = error.with_traceback(None)
                if self._is_kept:
                    print(
                        f"rank {self.session.world.rank} goes on without {self.name}: {summary(error)}",
                        flush=True,
                    )
        return plain(*args, **kwargs)


def _without_cache(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Training needs no cache. Each block would write to its own place there, and so need a graph of its own."""
    return (args, kwargs | {"use_cache": False}) if model.training else None
