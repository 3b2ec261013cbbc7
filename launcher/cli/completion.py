"""The verb `completion` prints scripts for tab completion. Hydra spells it `-sc install=bash`."""

import os
import re
import sys
from collections.abc import Sequence

from launcher.cli.arguments import Parser
from launcher.cli.output import PROGRAM
from launcher.cli.registry import VERBS
from launcher.reference.completions import completions
from launcher.rendering import render_template, shell_word
from validations.errors import UsageError

_SHELLS = ("bash", "fish", "zsh")


def completion(arguments: Sequence[str]) -> int:
    parser = Parser("completion", f'Print the script for tab completion: eval "$({PROGRAM} completion bash)"')
    parser.add_argument("shell", choices=_SHELLS)
    parser.add_argument("--uninstall", action="store_true", help="print the script that undoes it")
    parser.add_argument("--query", action="store_true", help="print what can follow $COMP_LINE")
    options = parser.read(arguments)
    if options.query:
        line = re.sub(r"^\s*(\S*python\S*\s+)?\S*\s*", "", os.environ.get("COMP_LINE", ""))
        print("\n".join(completions(line, VERBS.names())))
        return 0
    script = shell_word(os.path.realpath(sys.argv[0])) if PROGRAM.startswith("python ") else ""
    commands = ["python", "python3"] if script else [PROGRAM]
    values = {"commands": commands, "script": script, "uninstall": options.uninstall}
    print(render_template(f"completion/{options.shell}.j2", None, **values), end="")
    return 0


def hydra_completion(arguments: Sequence[str]) -> int:
    action, _, shell = (arguments[0] if len(arguments) == 1 else "").partition("=")
    if action not in ("install", "uninstall", "query"):
        raise UsageError("-sc takes install=SHELL or uninstall=SHELL, and nothing else.")
    return completion([shell] if action == "install" else [shell, f"--{action}"])
