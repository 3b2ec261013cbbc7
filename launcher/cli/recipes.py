"""The verb `recipes` lists the recipes, each with its size, hardware and memory."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from typing import Any

from launcher.cli.arguments import Parser
from launcher.cli.fit import stages_to_fit
from launcher.cli.launch import collection_of
from launcher.cli.output import print_result, table
from launcher.config.compose import Collection, Composed
from launcher.config.overrides import Override
from launcher.config.validate import Draft
from validations.errors import UsageError
from validations.memory.verdict import format_bytes, format_count

_FIGURES = ("parameters", "instance_type", "nodes", "bytes_per_device")


def recipes(arguments: Sequence[str]) -> int:
    parser = Parser("recipes", "List the recipes.").with_config_folders()
    parser.add_argument("words", metavar="WORDS", nargs="*", help="only those that have all these words")
    options = parser.read(arguments)
    collection = collection_of(options)
    described = {name: _description(collection, name) for name in collection.choices("recipes")}
    rows = [
        {"name": name, "description": text, **_figures(collection, name)}
        for name, text in described.items()
        if all(word.lower() in f"{name} {text}".lower() for word in options.words)
    ]
    text = table(("recipe", "size", "hardware", "memory", ""), list(map(_cells, rows)))
    print_result(rows, text if rows else "No recipe has all these words.", options.json)
    return 0


def _cells(row: dict[str, Any]) -> tuple[str, ...]:
    return (
        row["name"],
        format_count(row["parameters"]) if row["parameters"] else "-",
        f"{row['nodes']} x {row['instance_type']}" if row["nodes"] else "-",
        format_bytes(row["bytes_per_device"]) if row["bytes_per_device"] else "-",
        row["description"],
    )


def _figures(collection: Collection, name: str) -> dict[str, Any]:
    """Returns a recipe's figures on its default hardware. One that is incomplete or not ours has none."""
    source = collection.source_of(f"recipes/{name}")
    served = source and source.catalogued(f"recipes/{name}")
    try:
        if served:
            # Composing each of several hundred would take Hydra half a minute.
            composed = Composed({"recipes": served[1]}, {"recipes": name})
        else:
            composed = replace(collection.compose([Override("", "recipes", name)]), site=None)
        stages, _ = stages_to_fit(Draft(composed, [Override.parse("skip_checks=memory")]))
    except UsageError:
        stages = []
    if not stages or not (estimate := stages[0].fit.estimate):
        return dict.fromkeys(_FIGURES)
    figures = (estimate.parameters, stages[0].context.instance.name, stages[0].layout.nodes, estimate.total)
    return dict(zip(_FIGURES, figures, strict=True))


def _description(collection: Collection, name: str) -> str:
    """Returns the catalogue's description, or the first sentence of the comment at the top of the file."""
    source = collection.source_of(f"recipes/{name}")
    if source and (served := source.catalogued(f"recipes/{name}")):
        return served[0]
    lines = source.text(f"recipes/{name}").splitlines() if source else []
    comment = [
        line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines) if "@" not in line
    ]
    return " ".join(comment).partition(". ")[0].rstrip(".")
