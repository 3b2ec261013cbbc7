"""Turns a whole LLMFT or verl recipe into one of ours. Keys of ours that stand beside theirs win."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from launcher.config.hyperpod.translation import llmft, verl, verl_grpo
from launcher.config.hyperpod.translation.ledger import Ledger
from launcher.settings.base import EXTERNAL_KEY
from launcher.settings.dotted import Tree, copy_tree, get, has, merge, pop, put
from launcher.settings.external import TRAINER_CONFIG, uses_ray
from validations.errors import Fault
from validations.types import unspell

_BESIDE_THE_CONFIG = (
    *("display_name", "version", "instance_types", "elastic_policy", "scale_config", "ray_cluster"),
    *("resources", "run.results_dir"),
)
_APPLIED_ALREADY = (EXTERNAL_KEY, "run.model_type", "run.dependency", "pre_script", "post_script")
_DISPLACES = {
    "trainer.max_epochs": "trainer.max_steps",
    "trainer.accumulate_grad_batches": "model.global_batch_size",
}


@dataclass(frozen=True)
class Translation:
    recipe: Tree
    method: str
    """It is `sft`, or the name of the section `dpo` or `grpo`."""
    origins: dict[str, str]
    faults: list[Fault]
    summary: str
    warnings: tuple[str, ...] = ()


def translate(theirs: Tree, trainer: str, section: str, typed: Collection[str]) -> Translation:
    """`typed` has the keys of the command line, within the recipe."""
    given = copy_tree(theirs)
    passed = [key for key in _BESIDE_THE_CONFIG if has(given, key)]
    for key in (*_BESIDE_THE_CONFIG, *_APPLIED_ALREADY):
        pop(given, key)
    config, token = pop(given, TRAINER_CONFIG), pop(given, "run.hf_access_token")
    given = _without_empty_texts(given)
    own = [key.removeprefix(f"{TRAINER_CONFIG}.") for key in typed if key.startswith(f"{TRAINER_CONFIG}.")]
    ledger = Ledger(config if isinstance(config, dict) else {}, section, own, given)
    module = llmft if trainer == "llmft" else verl_grpo if uses_ray(theirs) else verl
    if trainer == "verl" and verl.refuses_megatron(ledger):
        return Translation({}, "", {}, ledger.faults, "")
    method = module.translate(ledger)
    within = ledger.close(module.HARMLESS)
    for winner, loser in _DISPLACES.items():
        if get(given, winner):
            pop(ledger.ours, loser)
    # A length from their file gives way to a smaller model's limit. One that is typed is refused.
    width = ledger.origins.get(f"{section}.model.max_context_width")
    put(ledger.ours, "model.fit_context_width", width is not None and width not in map(ledger.full, own))
    if token not in (None, "", "None"):
        put(ledger.ours, "model.hf_access_token", token)
    recipe = merge(ledger.ours, given)
    if not get(given, "model.train_batch_size"):
        _fit_micro_batch(recipe)
    listed = "; ".join([*passed, *(f"{TRAINER_CONFIG}.{keys}" for keys in within)])
    summary = f"{section} is translated for our own trainer."
    if listed:
        summary += f" These keys have no counterpart, and do not change what is learned: {listed}."
    return Translation(recipe, method, ledger.origins, ledger.faults, summary, _warnings(ledger))


def _warnings(ledger: Ledger) -> tuple[str, ...]:
    if not (keys := ledger.typed_in_vain):
        return ()
    warning = f"{ledger.section}.{TRAINER_CONFIG}: our trainer does not read {', '.join(keys)}."
    if any(".rollout." in key for key in keys):
        warning += f" {ledger.section}.grpo.engine and {ledger.section}.grpo.vllm.* say what samples."
    return (warning,)


def _without_empty_texts(tree: Tree) -> Tree:
    """An unset shell variable leaves empty text, which none of our keys takes."""
    return {
        name: _without_empty_texts(value) if isinstance(value, dict) else value
        for name, value in tree.items()
        if value != ""
    }


def _fit_micro_batch(recipe: Tree) -> None:
    """Lowers a device's batch until the global one divides, which is all that decides what is learned."""
    keys = ("model.global_batch_size", "model.train_batch_size", "trainer.num_nodes", "trainer.devices")
    whole, micro, *shape = (unspell(get(recipe, key)) for key in keys)
    ranks = math.prod(count for count in shape if type(count) is int and count > 0)
    if type(whole) is int and type(micro) is int and min(whole, micro) > 0 and whole % ranks == 0:
        put(recipe, keys[1], math.gcd(micro, whole // ranks))
