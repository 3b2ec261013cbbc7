"""Measures the error of the rough estimate, and prints the figures in docs/benchmarks.md.

    python benchmarks/rough_sizes.py [MODEL_TYPE ...]    # by default, every causal type that has no reader

Parameters are held against transformers' count for each type's default config, on the meta device.
Memory is held against the exact estimate, for the catalogue's models as if their types had no reader.
"""

import copy
import statistics
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from launcher.config import catalogue
from validations.memory.estimate import estimate
from validations.memory.load import Load
from validations.memory.model_types import READERS, UnknownArchitectureError, read_architecture
from validations.memory.rough import rough_architecture


def parameter_errors(kinds: Iterable[str]) -> tuple[dict[str, float], list[str], list[str]]:
    """Returns the errors, the types whose config gives no estimate, and those that transformers cannot build."""
    import torch
    import transformers

    errors, unsized, unbuilt = {}, [], []
    for kind in kinds:
        try:
            config = transformers.AutoConfig.for_model(kind)
            with torch.device("meta"):
                model = transformers.AutoModelForCausalLM.from_config(config)
        except Exception:  # Some defaults are incomplete, or need another package.
            unbuilt.append(kind)
            continue
        try:
            # This is the config.json that would be saved with the model.
            errors[kind] = (
                rough_architecture(model.config.to_diff_dict()).parameters / model.num_parameters() - 1
            )
        except UnknownArchitectureError:
            unsized.append(kind)
    return errors, unsized, unbuilt


def memory_errors(*, knows_weights: bool) -> dict[str, float]:
    import transformers

    errors = {}
    for family in catalogue.families():
        for size, model in catalogue.models_of(family).items():
            exact = read_architecture(model["architecture"])
            saved = transformers.AutoConfig.for_model(**copy.deepcopy(model["architecture"])).to_diff_dict()
            rough = rough_architecture(saved, exact.parameters if knows_weights else None)
            if exact.is_causal:
                loads = (
                    Load(one, 1, 2048, strategy="fsdp", ranks=8, shard_degree=8, checkpointing=True)
                    for one in (rough, exact)
                )
                ours, theirs = (estimate(load).total for load in loads)
                errors[f"{family}/{size}"] = ours / theirs - 1
    return errors


def row(title: str, errors: Mapping[str, float]) -> str:
    sizes = [abs(error) for error in errors.values()]
    within = (sum(size <= limit for size in sizes) for limit in (0.1, 0.25))
    ends = (
        f"{errors[name]:+.0%} (`{name}`)"
        for name in (end(errors, key=errors.__getitem__) for end in (min, max))
    )
    return " | ".join(
        map(str, ("", title, len(sizes), f"{statistics.median(sizes):.1%}", *within, *ends, ""))
    ).strip()


def main(kinds: Sequence[str]) -> None:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    errors, unsized, unbuilt = parameter_errors(
        kinds or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES - READERS.keys())
    )
    print("| Estimate | Models | Median error | Within 10% | Within 25% | Lowest | Highest |")
    print("| --- | --: | --: | --: | --: | --: | --: |")
    print(row("Parameters, from the config", errors))
    print(row("Memory, from the config", memory_errors(knows_weights=False)))
    print(row("Memory, with the count of the weights", memory_errors(knows_weights=True)))
    print(
        f"\nBeyond 25%: {', '.join(f'{kind} {error:+.0%}' for kind, error in errors.items() if abs(error) > 0.25)}"
    )
    print(
        f"No estimate from the config: {', '.join(unsized)}\nNot built from its defaults: {', '.join(unbuilt)}"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
