"""Picks the strategy that a stage's settings ask for."""

from launcher.settings.training import ModelSettings, Precision
from launcher.workloads.training.strategies import FullySharded, Strategy, TensorParallel
from launcher.workloads.training.world import World


def choose_strategy(settings: ModelSettings, world: World, precision: Precision) -> Strategy:
    if settings.uses_deepspeed:
        from launcher.workloads.training.zero import Zero

        return Zero(settings, world, precision)
    if settings.tensor_model_parallel_degree > 1:
        return TensorParallel(settings, world, precision)
    return (FullySharded if settings.strategy == "fsdp" else Strategy)(settings, world, precision)
