"""The verb `schema` prints the JSON Schema of a group of config files."""

from collections.abc import Sequence

from launcher.cli.arguments import Parser
from launcher.reference.json_schema import WHOLE_CONFIG, json_schema
from launcher.rendering import to_json


def schema(arguments: Sequence[str]) -> int:
    parser = Parser("schema", "Print the JSON Schema of config files, for an editor.").with_json()
    text = f"recipes (the default), cluster, a stage, or {WHOLE_CONFIG} for a primary config or a pipeline"
    parser.add_argument("group", metavar="GROUP", nargs="?", default="recipes", help=text)
    print(to_json(json_schema(parser.read(arguments).group)), end="")
    return 0
