"""The verb `recipes`."""

from collections.abc import Sequence
from itertools import takewhile

from launcher.cli.arguments import Parser
from launcher.cli.launch import collection_of
from launcher.cli.output import print_json, say, table
from launcher.config.compose import Collection


def recipes(arguments: Sequence[str]) -> int:
    parser = Parser("recipes", "List the recipes.").with_config_folders().with_json()
    parser.add_argument("words", metavar="WORDS", nargs="*", help="only those that have all these words")
    options = parser.read(arguments)
    collection = collection_of(options)
    rows = [(name, _description(collection, name)) for name in collection.choices("recipes")]
    rows = [row for row in rows if all(word.lower() in " ".join(row).lower() for word in options.words)]
    if options.json:
        print_json([{"name": name, "description": description} for name, description in rows])
    else:
        say(table(("recipe", ""), rows) if rows else "No recipe has all these words.")
    return 0


def _description(collection: Collection, name: str) -> str:
    """The first sentence of the comment at the top of its file."""
    source = collection.source_of(f"recipes/{name}")
    lines = source.text(f"recipes/{name}").splitlines() if source else []
    comment = [
        line.lstrip("# ") for line in takewhile(lambda line: line.startswith("#"), lines) if "@" not in line
    ]
    return " ".join(comment).partition(". ")[0].rstrip(".")
