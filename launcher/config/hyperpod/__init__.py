"""Reads the setups of SageMaker HyperPod recipes. No other part of the config knows their spellings."""

from launcher.config.hyperpod.recipes import trainer_of
from launcher.config.hyperpod.rewriter import Rewriter
from launcher.config.hyperpod.spellings import (
    CLUSTER_TYPE,
    RECIPE_OVERRIDES,
    TYPE_KEYS,
    back_end,
    cluster_to_select,
    is_their_key,
    our_path,
)

__all__ = [
    "CLUSTER_TYPE",
    "RECIPE_OVERRIDES",
    "TYPE_KEYS",
    "Rewriter",
    "back_end",
    "cluster_to_select",
    "is_their_key",
    "our_path",
    "trainer_of",
]
