"""Argument parsing that the verbs share."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from launcher.cli.output import PROGRAM
from validations.errors import UsageError


class Parser(argparse.ArgumentParser):
    def __init__(self, verb: str, description: str = "") -> None:
        super().__init__(f"{PROGRAM} {verb}".strip(), description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def with_json(self) -> "Parser":
        self.add_argument("--json", action="store_true", help="print JSON")
        return self

    def with_results_dir(self) -> "Parser":
        text = "where runs are looked up by name (also base_results_dir=DIR)"
        self.add_argument(
            "--results-dir", type=_path, default=Path("results").absolute(), metavar="DIR", help=text
        )
        return self.with_json()

    def with_run(self) -> "Parser":
        self.add_argument("run", metavar="RUN", help="a run's folder, or its name")
        return self.with_results_dir()

    def with_config_folders(self) -> "Parser":
        text = "a folder of configs, searched before ours"
        self.add_argument(
            "--config-dir", "-cd", type=_path, action="append", default=[], metavar="DIR", help=text
        )
        self.add_argument(
            "--config-path", "-cp", type=_path, metavar="DIR", help="the primary config's folder"
        )
        self.add_argument("--config-name", "-cn", default="config", metavar="NAME", help="the primary config")
        return self.with_json()

    def with_overrides(self, text: str) -> "Parser":
        self.add_argument("overrides", metavar="KEY=VALUE", nargs="*", help=text)
        return self

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parses the arguments. The keys `json` and `base_results_dir` may be spelled as in a launch."""
        words = list(arguments)
        if self.get_default("results_dir"):
            words = [
                w.replace("base_results_dir=", "--results-dir=", 1) if w.startswith("base_") else w
                for w in words
            ]
            words = ["--json" if word == "json=true" else word for word in words]
        return self.parse_intermixed_args(words)


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()
