"""Lists the kinds of device that a stage runs on, and the kinds of output that it makes."""

from enum import StrEnum


class Device(StrEnum):
    GPU = "gpu"
    TRAINIUM = "trainium"
    CPU = "cpu"


class Artifact(StrEnum):
    """Says what a stage's `output/` holds."""

    CORPUS = "corpus"
    DATASET = "dataset"
    MODEL = "model"
    ADAPTER = "adapter"
    REWARD_MODEL = "reward model"
