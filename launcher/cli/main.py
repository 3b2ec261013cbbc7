"""The command line: picks the verb, and turns errors into messages and exit statuses."""

import gc
import io
import os
import sys
from collections.abc import Sequence
from itertools import takewhile
from typing import NoReturn

from launcher import __version__
from launcher.cli import startup
from launcher.cli.output import PROGRAM, echo_stderr
from launcher.cli.registry import VERBS
from validations.errors import LauncherError, UsageError, suggest

HELP = f"""\
Turns a recipe into a checked chain of training jobs.

Launch:  {PROGRAM} [KEY=VALUE ...]
  pipeline=tiny                                   prepare data, train and evaluate, here
  recipes=llama/7b_finetune cluster=slurm         a recipe on a cluster: local, slurm, k8s, sm_jobs, ray
  training_cfg.entry_script=train.py cluster=k8s  a script of your own
  -- ARGUMENT...  all that follows is for that script
  dry_run=true    write the run and show the plan, but submit nothing
  json=true       print the run's record as JSON
  -m KEY=A,B      a sweep: a run for each point
  --cfg job       print the composed config (--resolve fills in ${{...}})
  --config-dir DIR, --config-path DIR, --config-name NAME    configs of your own
  --version       print the version

Verbs:  {PROGRAM} VERB [--help]       RUN is a run's folder or name
  submit RUN          submit what a dry run wrote
  status RUN          each stage's state, and the error if one failed
  wait RUN            block until the run is over
  logs RUN [STAGE]    print the logs (-f follows, --node N)
  fetch RUN [STAGE]   bring results from a remote cluster
  cancel RUN          end all its jobs, after a last checkpoint (--now: without one)
  resume RUN [K=V...] run again what did not succeed, from its checkpoints
  rerun RUN [K=V...]  a new run with these changes; unchanged stages are reused
  compare RUN RUN...  the keys that differ, and the results side by side
  clean RUN...        free what finished runs no longer need; it asks first
  report RUN...       write one HTML page: the chain, curves, results, config; several are overlaid
  chat RUN            talk to the model that it made (--prompt TEXT, --base)
  runs                list runs, each with its size and headline figure
  recipes [WORDS]     search the recipes, with size, hardware and memory
  preview KEY=VALUE.. the first examples as the trainer will get them, and totals
  fit KEY=VALUE...    the memory of that launch, and the smallest settings that fit
  doctor KEY=VALUE... check what that launch will need
  on-nodes STEP ...   do a node set-up step now, on every node
  schema [GROUP]      print the JSON Schema of recipes, for an editor
  completion SHELL    print the script for tab completion in bash, zsh or fish

Exit status: 0 done, 1 a job failed, 2 wrong config or call, 3 the cluster is unreachable or refused.
Every key is in docs/keys.md.
"""


def main(arguments: Sequence[str]) -> int:
    try:
        return _dispatch(arguments)
    except LauncherError as error:
        echo_stderr(f"error: {error}")
        return error.exit_status
    except UnicodeEncodeError as error:
        echo_stderr(
            f"error: {error.object[:200]!a} is not text in this locale's encoding ({sys.getfilesystemencoding()}). "
            "Export PYTHONUTF8=1; a path whose name is not UTF-8 has to be renamed."
        )
        return UsageError.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader, such as `head`, has had enough. Python would complain again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _dispatch(arguments: Sequence[str]) -> int:
    first = arguments[0] if arguments else "-"
    if "=" not in first and not first.startswith(("-", "~", "+")) and first != "help":
        if first not in VERBS:
            raise UsageError(f"{first} is neither a verb nor a key=value. {suggest(first, VERBS.names())}")
        return VERBS[first](arguments[1:])
    if first == "help" or {"-h", "--help"} & set(takewhile("--".__ne__, arguments)):
        print(HELP, end="")
        return 0
    if first == "--version":
        print(f"recipe-launcher {__version__}")
        return 0
    if first in ("-sc", "--shell-completion"):
        from launcher.cli.completion import hydra_completion

        return hydra_completion(arguments[1:])
    startup.skip_plugins()
    from launcher.cli.launch import launch

    return launch(arguments)


def run() -> NoReturn:
    # Start-up makes many objects and frees few, so the collector's usual rounds cost much and find nothing.
    gc.set_threshold(200_000)
    if isinstance(sys.stdout, io.TextIOWrapper) and sys.stdout.encoding.lower() != "utf-8":
        sys.stdout.reconfigure(errors="backslashreplace")  # a name that the locale cannot show is no failure
    status = main(sys.argv[1:])
    gc.freeze()  # nor does its last one, on the way out
    sys.exit(status)
