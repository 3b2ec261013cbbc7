"""Builds the recipes that have no file, named `<family>/<size>_<method>`, from a model's data and a method's."""

from collections.abc import Iterator, Mapping
from functools import cache, reduce
from typing import Any

from launcher.bundle import CATALOGUE
from launcher.config.yaml_files import parse_yaml, read_text
from launcher.settings.dotted import Tree, get, merge, put
from validations.memory.model_types import read_architecture

METHODS = ("pretrain", "finetune", "lora", "qlora", "dpo", "grpo")
GENERIC = "generic"
"""This family has no model of its own: `generic/lora` takes any hub name or folder."""

_MOST_ON_A_CPU = 2e9
_ROW_KEYS = {
    "instance": "run.default_instance_type",
    "nodes": "trainer.num_nodes",
    "batch": "model.train_batch_size",
    "tokens": "model.tokens_per_step",
    "strategy": "model.strategy",
    "tensor_degree": "model.tensor_model_parallel_degree",
}


@cache
def _data(name: str) -> Tree:
    file = CATALOGUE / f"{name}.yaml"
    return parse_yaml(read_text(file), file)


@cache
def families() -> tuple[str, ...]:
    return tuple(sorted(file.stem for file in (CATALOGUE / "models").glob("*.yaml")))


def models_of(family: str) -> dict[str, Tree]:
    """Returns the family's models by size, each merged with what the family shares."""
    shared = dict(_data(f"models/{family}"))
    return {size: merge(shared, model) for size, model in shared.pop("models").items()}


def _traits(model: Tree) -> list[Tree]:
    return [_data("traits")[name] for name in model.get("traits", ())]


def _methods_of(model: Tree) -> list[str]:
    without = {name for trait in _traits(model) for name in trait.get("without", ())}
    return [*(name for name in METHODS if name not in without), *model.get("also", ())]


def _method(name: str) -> Tree:
    method = _data(f"methods/{name}")
    return merge(_method(method["like"]), method) if "like" in method else method


def names() -> Iterator[str]:
    for family in families():
        for size, model in models_of(family).items():
            yield from (f"{family}/{size}_{method}" for method in _methods_of(model))
    yield from (f"{GENERIC}/{method}" for method in METHODS)


@cache
def recipe(name: str) -> tuple[str, Tree] | None:
    """Returns a recipe's description and config. The config is cached, so the caller must not change it."""
    family, _, rest = name.partition("/")
    if family == GENERIC and rest in METHODS:
        method = _method(rest)
        return f"{method['title']}, for any model", _with_one_batch(
            merge({"run": {"name": rest}}, method["recipe"])
        )
    size, _, method_name = rest.partition("_")
    model = models_of(family).get(size) if family in families() else None
    if model is None or method_name not in _methods_of(model):
        return None
    method = _method(method_name)
    hub = model.get("instruct", model["hub"]) if method.get("instruct") else model["hub"]
    identity = {
        "run": {"name": name.replace("/", "-").replace("_", "-")},
        "model": {
            "fallback": hub,
            "gated_models": [hub] if model.get("gated") else [],
            "architecture": {"name_or_path": hub, **model["architecture"]},
        },
    }
    is_adapted = get(method, "recipe.model.peft.peft_type")
    layers = [identity, method["recipe"], _hardware(model, method_name)]
    for part in (*_traits(model), model):
        layers += [part.get("recipe", {}), part.get("adapted", {}) if is_adapted else {}]
    return f"{method['title']}: {hub} ({model['title']})", _with_one_batch(reduce(merge, layers))


def _with_one_batch(recipe: Tree) -> Tree:
    """Gives a pass of rows the size of the recipe's batch of examples, or drops the count of tokens."""
    model = dict(recipe["model"])
    if model.get("fit_tokens_per_step"):
        model["tokens_per_pass"] = model["train_batch_size"] * model["max_context_width"]
    else:
        model.pop("tokens_per_step", None)
        model.pop("fit_tokens_per_step", None)
    return {**recipe, "model": model}


def _hardware(model: Tree, method_name: str) -> Tree:
    """Takes the method's row for the model's size, with any changes that the model lists for that method."""
    method, parameters = _method(method_name), read_architecture(model["architecture"]).parameters
    row = next(row for row in method["hardware"] if parameters <= row["billions"] * 1e9)
    row = row | model.get("hardware", {}).get(method_name, {})
    devices = ["gpu", "cpu"] if parameters <= _MOST_ON_A_CPU else ["gpu"]
    lines: Tree = {"run": {"runs_on": [method["device"]] if "device" in method else devices}}
    for column in filter(row.__contains__, _ROW_KEYS):
        put(lines, _ROW_KEYS[column], row[column])
    return lines


def model_named(hub_name: str) -> Mapping[str, Any] | None:
    return _by_hub_name().get(hub_name.lower())


@cache
def _by_hub_name() -> Mapping[str, Tree]:
    every = (model for family in families() for model in models_of(family).values())
    return {model[key].lower(): model for model in every for key in ("hub", "instruct") if key in model}
