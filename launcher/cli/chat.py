"""The verb `chat` talks to a run's model, adapter or checkpoint."""

import argparse
import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from launcher.cli.arguments import Parser
from launcher.cli.local_models import with_model_libraries
from launcher.cli.lookup import find_target
from launcher.cli.output import echo_stderr, print_json, printable, short_path
from launcher.runs.run import Run
from launcher.settings.example_data import NO_TEMPLATE, PromptFormat
from launcher.settings.model_source import ModelSource
from launcher.verbs.run_models import Origin, holds_a_model, model_of
from launcher.workloads.data.chats import tools_in
from launcher.workloads.stage_run import WorkloadError
from validations.errors import UsageError

if TYPE_CHECKING:
    from launcher.workloads.conversation import Conversation

_HELP = (
    "Talk to a run's model, in the form that it was trained with. RUN may also be a model's or checkpoint's folder. "
    "/new starts again, and /exit ends."
)
_NEW, _EXIT = "/new", "/exit"


def chat(arguments: Sequence[str]) -> int:
    options = _read(arguments)
    folder, tools = _model_folder(options), _tools(options.tools)
    with with_model_libraries("chat"):
        with redirect_stdout(sys.stderr):
            conversations = _start(folder, options, tools)
        if options.prompt is not None:
            _answer(conversations, options.prompt, options)
            return 0
        for line in _lines(short_path(folder)):
            if line == _NEW:
                for conversation in conversations:
                    conversation.turns = []
                continue
            try:
                _answer(conversations, line, options)
            except KeyboardInterrupt:
                print()
            except WorkloadError as error:
                echo_stderr(f"error: {error} {_NEW} starts again.")
    return 0


def _read(arguments: Sequence[str]) -> argparse.Namespace:
    parser = Parser("chat", _HELP).with_run()
    parser.add_argument("--prompt", metavar="TEXT", help="answer this and end")
    parser.add_argument("--base", action="store_true", help="show the starting model's answer too")
    parser.add_argument("--stage", help="by default the last that made a model")
    parser.add_argument("--checkpoint", metavar="STEP", help="a checkpoint's step, `last` or `best`")
    parser.add_argument("--system", metavar="TEXT", help="in place of the system prompt of training")
    parser.add_argument("--tools", type=Path, metavar="FILE", help="a JSON list of the schemas of tools")
    parser.add_argument("--no-template", action="store_true", help="give the text to the model as it stands")
    parser.add_argument(
        "--max-new-tokens", type=int, default=512, metavar="N", help="the longest answer (512)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="0, the default, is greedy"
    )
    parser.add_argument("stray", nargs="*", help=argparse.SUPPRESS)
    options = parser.read(arguments)
    if options.stray:
        raise UsageError(f"{options.stray[0]!r} is no option of `chat`. A question goes after --prompt.")
    if options.max_new_tokens < 1 or not 0 <= options.temperature < 100:
        raise UsageError("--max-new-tokens must be at least 1, and --temperature from 0 to below 100.")
    if options.prompt is not None and not options.prompt.strip():
        raise UsageError("--prompt is empty. Leave it out for an interactive chat.")
    return options


def _model_folder(options: argparse.Namespace) -> Path:
    if holds_a_model(folder := Path(options.run).expanduser().absolute()):
        if options.stage or options.checkpoint:
            raise UsageError(f"{options.run} is a model's folder already. Remove --stage and --checkpoint.")
        return folder
    inside = next((one for one in (folder / "output", *folder.parents[:2]) if holds_a_model(one)), None)
    if inside and folder.exists():
        raise UsageError(f"{options.run} is no model's folder, but {short_path(inside)} is. Name that.")
    if not isinstance(run := find_target(options, builds_on_it=True), Run):
        raise UsageError(
            f"{options.run} is a sweep. Name the folder of one of its runs; `status` lists them."
        )
    return model_of(run, options.stage, options.checkpoint)


def _tools(file: Path | None) -> list[dict[str, Any]]:
    try:
        return tools_in(json.loads(file.read_bytes())) if file else []
    except (OSError, ValueError) as error:
        raise UsageError(f"--tools: cannot read {file}: {error}") from None


def _start(folder: Path, options: argparse.Namespace, tools: list[dict[str, Any]]) -> list["Conversation"]:
    from launcher.workloads.conversation import Conversation, base_of, load

    origin = Origin.of(folder)
    reading = ModelSource(trust_remote_code=origin.trust_remote_code)
    form = PromptFormat(
        system_prompt=options.system, chat_template=NO_TEMPLATE if options.no_template else None
    )
    trained = Conversation.start(load(str(folder), reading, origin.parent), form, tools, None)
    if not options.base:
        return [trained]
    base, revision = base_of(trained.loaded, folder, origin.first, origin.revision)
    loaded = load(base, reading.model_copy(update={"revision": revision}))
    return [trained, Conversation.start(loaded, form, tools, trained)]


def _lines(model: str) -> Iterator[str]:
    """Yields what the user types, or each line of a pipe."""
    if is_typed := sys.stdin.isatty():
        with suppress(ImportError):
            import readline  # noqa: F401  It gives `input` editing and a history.
        echo_stderr(f"Talking to {model}. {_NEW} starts again, and {_EXIT} or Ctrl-D ends.")
    with suppress(EOFError):
        while (line := input("> " if is_typed else "").strip()) not in (_EXIT, "/quit"):
            if line:
                yield line


def _answer(conversations: list["Conversation"], text: str, options: argparse.Namespace) -> None:
    show: Callable[[str], None] = (lambda piece: None) if options.json else _stream
    answers = []
    for name, conversation in zip(("tuned: ", "base:  "), conversations, strict=False):
        show(name if options.base else "")
        answers.append(answer := conversation.ask(text, options.max_new_tokens, options.temperature, show))
        show("\n")
        if not (answer.stopped or options.json):
            echo_stderr("(cut off: the model had not stopped. See --max-new-tokens.)")
    if options.json:
        print_json(asdict(answers[0]) | ({"base": asdict(answers[1])} if options.base else {}))


def _stream(piece: str) -> None:
    print(printable(piece), end="", flush=True)
