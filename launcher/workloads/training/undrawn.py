"""Builds a new model without drawing its large tensors, so that each rank can draw only the part that it keeps.

The model's own code initialises it. What that code does to a large tensor is noted, and carried out block by block
when a part is read. Each block has a seed of its own, so the values do not depend on how the tensor is divided.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

LARGE = 2**18
"""A tensor with fewer values is drawn at once, from torch's global generator."""
_BLOCK = 2**16

_aten = torch.ops.aten
_RANDOM = {_aten.normal_.default, _aten.uniform_.default}
_OVERWRITING = {*_RANDOM, _aten.zero_.default, _aten.fill_.Scalar}
_ELEMENTWISE = {*_OVERWRITING, _aten.mul_.Tensor, _aten.div_.Tensor, _aten.add_.Tensor}


@dataclass
class _Seeds:
    """Hands out each seed once. torch's generator reads only 32 bits, so random seeds would repeat in a large model."""

    next: int

    def take(self, count: int) -> int:
        self.next += count
        return self.next - count


@dataclass(frozen=True)
class _Write:
    operation: Any
    arguments: tuple[Any, ...]
    options: dict[str, Any]
    span: range
    first_seed: int


@dataclass
class _Storage:
    """Holds what has been written to one tensor, which all its views share."""

    size: int
    dtype: torch.dtype
    seeds: _Seeds
    writes: list[_Write] = field(default_factory=list)
    values: torch.Tensor | None = None
    """A write that cannot be divided into blocks makes the tensor real."""

    def note(self, operation: Any, arguments: tuple[Any, ...], options: dict[str, Any], span: range) -> None:
        if operation in _OVERWRITING and len(span) == self.size:
            self.writes.clear()
        seed = self.seeds.take(math.ceil(self.size / _BLOCK))
        self.writes.append(_Write(operation, arguments, options, span, seed))

    def draw(self, start: int, stop: int) -> torch.Tensor:
        blocks, generator = range(start // _BLOCK, math.ceil(stop / _BLOCK)), torch.Generator()
        offset = blocks.start * _BLOCK
        values = torch.zeros(min(blocks.stop * _BLOCK, self.size) - offset, dtype=self.dtype)
        for write in self.writes:
            options = write.options | ({"generator": generator} if write.operation in _RANDOM else {})
            for block in blocks:
                first, last = (
                    max(write.span.start, block * _BLOCK),
                    min(write.span.stop, (block + 1) * _BLOCK),
                )
                if first < last:
                    generator.manual_seed((write.first_seed + block) % 2**32)
                    write.operation(values[first - offset : last - offset], *write.arguments, **options)
        return values[start - offset :]

    def read(self, view: torch.Tensor) -> torch.Tensor:
        start = view.storage_offset()
        if self.values is not None:
            return self.values.as_strided(view.shape, view.stride(), start)
        if not view.numel():
            return torch.empty(view.shape, dtype=self.dtype)
        if view.dim() > 2 and not view.is_contiguous():
            # These are some rows of every expert, with long gaps between them.
            return torch.stack([self.read(one) for one in view])
        length = 1 + sum((size - 1) * step for size, step in zip(view.shape, view.stride(), strict=True))
        return self.draw(start, start + length).as_strided(view.shape, view.stride())


class Undrawn(torch.Tensor):
    """Acts as a tensor on the CPU, but holds no values. Reading a slice of it draws that slice.

    A tensor on the meta device would not do, since some of torch's initialisers skip those.
    """

    _view: torch.Tensor
    _storage: _Storage

    def __new__(cls, view: torch.Tensor, storage: _Storage) -> "Undrawn":
        made: Undrawn = torch.Tensor._make_wrapper_subclass(
            cls, view.shape, view.stride(), view.storage_offset(), dtype=view.dtype, device="cpu"
        )
        made._view, made._storage = view, storage
        return made

    def drawn(self) -> torch.Tensor:
        return self._storage.read(self._view)

    @classmethod
    def __torch_dispatch__(cls, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, own = kwargs or {}, args[0]
        if isinstance(own, Undrawn):
            view, storage = own._view, own._storage
            if operation.is_view and operation is not _aten.view.dtype:
                views = operation(view, *args[1:], **kwargs)
                return tree_map_only(torch.Tensor, lambda one: Undrawn(one, storage), views)
            has_only_numbers = not any(map(torch.is_tensor, tree_leaves((args[1:], kwargs))))
            if (
                operation in _ELEMENTWISE
                and has_only_numbers
                and storage.values is None
                and view.is_contiguous()
            ):
                start = view.storage_offset()
                storage.note(operation, args[1:], kwargs, range(start, start + view.numel()))
                return own
        changed = [own] if operation.name().partition(".")[0].endswith("_") or operation.is_view else []
        for target in tree_leaves([changed, kwargs.get("out")]):
            if isinstance(target, Undrawn) and target._storage.values is None:
                target._storage.values = target._storage.draw(0, target._storage.size)
        args, kwargs = tree_map_only(Undrawn, Undrawn.drawn, (args, kwargs))
        result = operation(*args, **kwargs)
        return own if changed and not operation.is_view else result


class _LeavingUndrawn(TorchDispatchMode):
    def __init__(self, seeds: _Seeds) -> None:
        super().__init__()
        self._seeds = seeds

    def __torch_dispatch__(self, operation: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_blank = operation in (_aten.empty.memory_format, _aten.zeros.default)
        if is_blank and math.prod(args[0]) >= LARGE and str(kwargs.get("device", "cpu")) == "cpu":
            view = torch.empty(args[0], dtype=kwargs.get("dtype"), device="meta")
            return Undrawn(view, _Storage(view.numel(), view.dtype, self._seeds))
        return operation(*args, **kwargs)


def new_model(auto_class: Any, config: Any, **options: Any) -> Any:
    """Builds a model whose large parameters are `Undrawn`. The seed of torch's global generator decides them."""
    # An odd factor sends the neighbouring seeds of two runs far apart.
    with _LeavingUndrawn(_Seeds((torch.initial_seed() + 1) * 0x9E3779B1)):
        model = auto_class.from_config(config, **options)
    for module in model.modules():
        for name, value in [*module.named_buffers(recurse=False), *vars(module).items()]:
            if isinstance(value, Undrawn):
                setattr(module, name, value.drawn())
    return model


def drawn(value: torch.Tensor) -> torch.Tensor:
    """Returns any tensor as a plain one."""
    return value.drawn().contiguous() if isinstance(value, Undrawn) else value
