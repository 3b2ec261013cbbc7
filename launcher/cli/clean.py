"""The command line of the verb `clean`."""

import sys
from collections.abc import Sequence
from functools import partial
from typing import Any

from launcher.cli.arguments import Parser
from launcher.cli.output import echo, print_json, table
from launcher.cli.several import find_targets, with_runs
from launcher.runs.disk_use import size_text
from launcher.verbs import cleaning
from launcher.verbs.cleaning import Cleaning
from launcher.verbs.cleaning_parts import Kind
from validations.errors import UsageError

_WORDS = {
    Kind.OPTIMIZER: "optimiser states",
    Kind.TOKENS: "token caches",
    Kind.CHECKPOINTS: "checkpoints",
    Kind.WEIGHTS: "a losing point's weights",
}


def clean(arguments: Sequence[str]) -> int:
    parser = with_runs(Parser("clean", "Free what finished runs no longer need."))
    parser.add_argument("--checkpoints", action="store_true", help="delete whole checkpoints too")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    options = parser.read(arguments)
    targets = find_targets(options, changes_them=True)
    survey = partial(cleaning.survey, targets, options.checkpoints, [options.results_dir])
    say, found = partial(echo, file=sys.stderr if options.json else None), survey()
    has_work, can_ask = bool(found.parts or found.objects), bool(sys.stdin and sys.stdin.isatty())
    say(_describe(found))
    is_agreed = has_work and (options.yes or (can_ask and _asks()))
    if is_agreed:
        # While the question stood, a new run may have come to depend on these.
        found = found if options.yes else survey().within(found)
        cleaning.carry_out(found)
        say(f"Freed {size_text(found.freed_bytes)}.")
    elif has_work and can_ask:
        say("Nothing was deleted.")
    if options.json:
        print_json(_as_json(found) | {"deleted": is_agreed})
    problems = [f"kept of {kept.folder.name}: {kept.why}." for kept in found.kept if kept.is_refusal]
    if has_work and not (options.yes or can_ask):
        problems.append("nothing was deleted, since there is no terminal to ask on. Add --yes.")
    if problems:
        raise UsageError("\n       ".join(problems))
    return 0


def _asks() -> bool:
    print("Delete these? This cannot be undone. [y/N] ", end="", file=sys.stderr, flush=True)
    return sys.stdin.readline().strip().lower() in ("y", "yes")


def _describe(found: Cleaning) -> str:
    rows = [
        (
            part.run.folder.name,
            part.stage,
            _WORDS[part.kind] + (f" on {part.run.record.cluster}" if part.stored else ""),
            size_text(freed),
            f"{size_text(shared)} stay, as hard links of other runs" if shared else "",
        )
        for part, (freed, shared) in zip(found.parts, found.sizes(), strict=True)
    ]
    rows += [
        (run.folder.name, "-", f"objects on {run.record.cluster}", "-", ", ".join(names))
        for run, names in found.objects
    ]
    kept = [f"Kept of {kept.folder.name}: {kept.why}." for kept in found.kept if not kept.is_refusal]
    if not rows:
        return "\n".join([*kept, "There is nothing to free."])
    total = f"In all, this frees {size_text(found.freed_bytes)}."
    return "\n".join([table(("run", "stage", "what", "frees", ""), rows), "", *kept, total])


def _as_json(found: Cleaning) -> dict[str, Any]:
    return {
        "freed_bytes": found.freed_bytes,
        "files": [
            {"run_dir": str(part.run.folder), "stage": part.stage, "kind": part.kind}
            | {"in_cluster": bool(part.stored), "freed_bytes": freed, "shared_bytes": shared}
            for part, (freed, shared) in zip(found.parts, found.sizes(), strict=True)
        ],
        "objects": [{"run_dir": str(run.folder), "names": names} for run, names in found.objects],
        "kept": [{"run_dir": str(k.folder), "why": k.why, "refused": k.is_refusal} for k in found.kept],
    }
