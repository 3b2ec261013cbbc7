"""Reads the arguments of the verbs that take several runs."""

import argparse

from launcher.cli.arguments import Parser
from launcher.cli.lookup import find_target
from launcher.runs.run import Run
from launcher.runs.sweep import Sweep


def with_runs(parser: Parser) -> Parser:
    parser.add_argument("runs", metavar="RUN", nargs="+", help="the folder or name of a run or a sweep")
    return parser.with_results_dir()


def find_targets(options: argparse.Namespace, *, changes_them: bool = False) -> list[Run | Sweep]:
    each = (argparse.Namespace(**vars(options), run=reference) for reference in options.runs)
    return [find_target(one, changes_it=changes_them) for one in each]
