"""Gathers values from all ranks as numbers or JSON. torch's object collectives would unpickle what a peer sends."""

import json
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist


def gather_rows(row: torch.Tensor) -> list[torch.Tensor]:
    """Gathers every rank's one-dimensional tensor onto the CPU of every rank. Their lengths may differ."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return [row]
    size = dist.get_world_size()
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else row.device
    counts = torch.zeros(size, dtype=torch.int64, device=device)
    counts[dist.get_rank()] = len(row)
    dist.all_reduce(counts)
    lengths = counts.tolist()
    rows = torch.zeros(size, max(1, *lengths), dtype=row.dtype, device=device)
    own = torch.zeros_like(rows[0])
    own[: len(row)] = row
    dist.all_gather(list(rows.unbind()), own)
    return [padded[:length] for padded, length in zip(rows.cpu(), lengths, strict=True)]


def gather_json(value: object) -> list[Any]:
    """Gathers every rank's value through JSON, so tuples become lists, and keys become text."""
    text = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
    return [json.loads(row.numpy().tobytes()) for row in gather_rows(text)]


def exchange_json(messages: Mapping[int, object]) -> dict[int, Any]:
    """Sends each message to the rank that is its key, and returns those for this rank by their sender, in order."""
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return {rank: json.loads(json.dumps(message)) for rank, message in messages.items()}
    device = torch.device("cuda", torch.cuda.current_device()) if dist.get_backend() == "nccl" else "cpu"
    ranks = range(dist.get_world_size())
    texts = [json.dumps(messages[rank]).encode() if rank in messages else b"" for rank in ranks]
    sizes = torch.tensor(list(map(len, texts)), device=device)
    dist.all_to_all_single(counts := torch.empty_like(sizes), sizes)
    # torch makes no tensor of an empty buffer.
    sent = torch.frombuffer(bytearray(b"".join([*texts, b" "])), dtype=torch.uint8)[:-1].to(device)
    received = sent.new_empty(int(counts.sum()))
    dist.all_to_all_single(received, sent, counts.tolist(), sizes.tolist())
    parts = received.cpu().split(counts.tolist())
    return {rank: json.loads(part.numpy().tobytes()) for rank, part in enumerate(parts) if len(part)}
