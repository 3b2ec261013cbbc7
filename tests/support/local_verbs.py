"""Calls `preview` and `chat` in this process, which has paid for the imports."""

import io
import json
import sys
from contextlib import chdir, redirect_stderr, redirect_stdout
from unittest import mock

from launcher.cli.main import main


def verb(folder, *arguments, expect=0, typed=""):
    """Returns what the verb prints, or its message if it is expected to fail."""
    out, errors = io.StringIO(), io.StringIO()
    with (
        chdir(folder),
        redirect_stdout(out),
        redirect_stderr(errors),
        mock.patch.object(sys, "stdin", io.StringIO(typed)),
        mock.patch("launcher.cli.local_models.hide_unused_deepspeed"),
    ):
        status = main(list(map(str, arguments)))
    assert status == expect, out.getvalue() + errors.getvalue()
    return errors.getvalue() if expect else out.getvalue()


def asked(model, prompt, *options):
    return json.loads(verb(model, "chat", model, "--prompt", prompt, "--json", *options))


def marked(example):
    """Returns a previewed example as text, with what is trained on in brackets."""
    return "".join(f"[{piece['text']}]" if piece["trained"] else piece["text"] for piece in example["pieces"])
