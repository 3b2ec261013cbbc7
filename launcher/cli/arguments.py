"""Argument parsing that the verbs share."""

import argparse
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from launcher.cli.output import PROGRAM
from validations.errors import UsageError


class Parser(argparse.ArgumentParser):
    _finds_runs = False
    _takes_script_arguments = False

    def __init__(self, verb: str, description: str = "") -> None:
        super().__init__(f"{PROGRAM} {verb}".strip(), description=description, allow_abbrev=False)

    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}. See `{self.prog} --help`.")

    def with_json(self) -> "Parser":
        if self.get_default("json") is None:
            self.add_argument("--json", action="store_true", help="print JSON")
        return self

    def with_results_dir(self) -> "Parser":
        text = "where runs are looked up by name (also base_results_dir=DIR); by default where a launch puts them"
        self.add_argument("--results-dir", type=_path, metavar="DIR", help=text)
        self._finds_runs = True
        return self.with_config_folders()

    def with_run(self) -> "Parser":
        self.add_argument("run", metavar="RUN", help="a run's folder, or its name")
        return self.with_results_dir()

    def with_config_folders(self) -> "Parser":
        if self.get_default("config_name"):
            return self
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

    def with_script_arguments(self) -> "Parser":
        """Makes all that follows `--` the script's arguments, as one more of the `overrides`."""
        self._takes_script_arguments = True
        return self

    def read(self, arguments: Sequence[str]) -> argparse.Namespace:
        """Parses the arguments. The keys `json` and `base_results_dir` may be spelled as in a launch."""
        words = list(takewhile("--".__ne__, arguments) if self._takes_script_arguments else arguments)
        if self._finds_runs:
            words = [
                w.replace("base_results_dir=", "--results-dir=", 1) if w.startswith("base_") else w
                for w in words
            ]
            words = ["--json" if word == "json=true" else word for word in words]
        options = self.parse_intermixed_args(words)
        if len(words) < len(arguments):
            from launcher.config.overrides import script_arguments

            options.overrides.append(script_arguments(arguments[len(words) + 1 :], options.overrides))
        if self._finds_runs and options.results_dir is None:
            options.results_dir = _results_dir(options)
        return options


def _results_dir(options: argparse.Namespace) -> Path:
    """Returns the first of the configs' results folders that has the run, or any run if none is named."""
    from launcher.config.results_folder import results_folder, results_folders

    if not (options.config_dir or options.config_path):
        return results_folder()
    from launcher.cli.lookup import has_run
    from launcher.config.compose import Collection

    collection = Collection(options.config_path, tuple(options.config_dir), options.config_name)
    folders = list(results_folders(collection))
    return next((folder for folder in folders if has_run(folder, getattr(options, "run", None))), folders[0])


def _path(text: str) -> Path:
    return Path(text).expanduser().absolute()
