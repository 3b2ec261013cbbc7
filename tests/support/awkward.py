"""Text that shells, schedulers and config languages like to damage, and a script that reports what arrived."""

import json
import re
import subprocess
import sys
from pathlib import Path

VALUES = [
    *(
        "",
        " ",
        "a b",
        "it's",
        '"quoted"',
        "$HOME",
        "${HOME}",
        "$$",
        "$(id)",
        "`id`",
        "100%",
        "%j",
        "#1",
        "a\\b",
        "\\",
    ),
    *(
        "1.10",
        "007",
        "*",
        "~",
        "a;b|c&d",
        "line\nbreak",
        "tab\t",
        "日本語",
        "“smart”",
        "--n",
        "--",
        "$local_rank",
    ),
]

REPORTS = """
import json, os, sys
seen = {"arguments": sys.argv[1:], "variables": {k: v for k, v in os.environ.items() if k.startswith("AWKWARD_")}}
with open(os.path.join(os.environ["LAUNCHER_OUTPUT_DIR"], f"seen-{os.environ['NODE_RANK']}.json"), "w") as file:
    json.dump(seen, file)
"""


def quoted(text):
    """As a user must type it for Hydra: in quotes, with `${` escaped."""
    text = re.sub(r"(\\*)\$\{", r"\1\1\\${", text)
    return "'" + re.sub(r"(\\*)('|\Z)", lambda m: m[1] * 2 + ("\\'" if m[2] else ""), text) + "'"


def overrides(values=VALUES):
    variables = [f"env_vars.AWKWARD_{index}={quoted(value)}" for index, value in enumerate(values)]
    return [f"training_cfg.script_args=[{','.join(map(quoted, values))}]", *variables]


def assert_arrived(run, values=VALUES, node=0):
    seen = json.loads((run / f"training/output/seen-{node}.json").read_text())
    assert seen == {"arguments": list(values), "variables": {f"AWKWARD_{i}": v for i, v in enumerate(values)}}


def shellcheck(*runs):
    scripts = [
        path for run in runs for pattern in ("*.sh", "*/*.sh", "*/*.sbatch") for path in run.glob(pattern)
    ]
    done = subprocess.run(
        [Path(sys.executable).with_name("shellcheck"), *scripts], capture_output=True, text=True
    )
    assert (len(scripts) > 1, done.returncode) == (True, 0), done.stdout + done.stderr
