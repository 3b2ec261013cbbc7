"""The verb `preview` shows a stage's first examples, with the trained tokens marked, and their totals."""

import os
import sys
from collections.abc import Sequence
from contextlib import redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.cli.arguments import Parser
from launcher.cli.fit import stages_to_fit
from launcher.cli.launch import collection_of
from launcher.cli.local_models import with_model_libraries
from launcher.cli.output import echo, print_json, printable, short_path, warn
from launcher.verbs import launching
from validations.errors import UsageError, suggest

if TYPE_CHECKING:
    from launcher.verbs.previewing import Preview

_HELP = "Show the first examples as the trainer will get them, and the totals. It needs no weights."
_GREEN, _PLAIN = "\x1b[32m", "\x1b[0m"
_BRACKETS = ("⟦", "⟧")
_LONGEST_PIECE = 2000


def preview(arguments: Sequence[str]) -> int:
    parser = Parser("preview", _HELP).with_config_folders().with_overrides("as for a launch")
    parser.add_argument("--stage", help="by default the first that trains")
    parser.add_argument("--records", type=int, default=3, metavar="N", help="how many records to show (3)")
    options = parser.read(arguments)
    if options.records < 0:
        raise UsageError("--records cannot be negative.")
    drafted = launching.draft([*options.overrides, "skip_checks=memory"], collection_of(options))
    trainers, wants_json = stages_to_fit(drafted)
    stages = {stage.context.name: stage for stage in trainers}
    if not stages:
        raise UsageError(
            "no stage of this run trains with our own workloads, so there are no examples to show."
        )
    if (name := options.stage or next(iter(stages))) not in stages:
        raise UsageError(f"--stage: this run has no stage {name} that trains. {suggest(name, stages)}")
    if token := stages[name].settings.model.hf_access_token:
        os.environ["HF_TOKEN"] = token.value
    with with_model_libraries("preview"), redirect_stdout(sys.stderr):
        from launcher.verbs import previewing

        found = previewing.preview(stages[name], options.records)
    if options.json or wants_json:
        print_json(asdict(found))
    else:
        _show(found, in_colour=sys.stdout.isatty() and not os.environ.get("NO_COLOR"))
    if found.refusal:
        warn(f"a launch would be refused: {found.refusal}")
    return 0


def _show(found: "Preview", *, in_colour: bool) -> None:
    opening, closing = (_GREEN, _PLAIN) if in_colour else _BRACKETS
    print(f"{found.stage}: {opening}this{closing} is trained on, and the rest is only seen.")
    for example in found.examples:
        echo(f"\n--- {_heading(example)}")
        texts = ((_shortened(printable(piece["text"])), piece["trained"]) for piece in example["pieces"])
        shown = "".join(f"{opening}{text}{closing}" if is_trained else text for text, is_trained in texts)
        if "label" in example:
            shown += f"\nlabel: {opening}{printable(example['label'])}{closing}"
        print(shown.removesuffix("\n"))
    totals, lengths = found.totals, found.totals["lengths"]
    about = "about " if totals["sampled"] else ""
    trained = f", {totals['trained_tokens']:,} trained on" if totals["trained_tokens"] else ""
    steps = f"{totals['steps']:,}" if totals["steps"] is not None else "unknown"
    batch = f"{totals['batch']:,} examples"
    if tokens := totals.get("tokens_per_step"):
        steps, batch = f"about {steps}", f"up to {tokens:,} tokens or about {batch}"
    lines = [
        "",
        f"records  {about}{totals['records']:,}: {totals['held_out']:,} held out, "
        f"{totals['dropped']:,} dropped, {totals['cut']:,} cut",
        *(f"         {reason}" for reason in found.reasons),
        f"tokens   {about}{totals['tokens']:,}{trained}",
        f"lengths  {lengths['shortest']:,} to {lengths['longest']:,}, median {lengths['median']:,}, "
        f"95% within {lengths['p95']:,}; the limit is {totals['width']:,}",
        f"steps    {steps}, with {batch} each; an epoch has {about}{totals['examples']:,} examples",
        *dict.fromkeys(found.notes),
    ]
    echo("\n".join(lines))


def _heading(example: dict[str, Any]) -> str:
    file = short_path(Path(example["file"])) if example["file"].startswith("/") else example["file"]
    place = f"{file}, line {example['line']}" if example["line"] else file
    remarks = filter(None, [example.get("side"), example["held_out"] and "held out"])
    return ", ".join([f"record {example['record']} ({place})", *remarks])


def _shortened(text: str) -> str:
    half = _LONGEST_PIECE // 2
    if len(text) <= _LONGEST_PIECE:
        return text
    return f"{text[:half]} [... {len(text) - _LONGEST_PIECE:,} characters ...] {text[-half:]}"
