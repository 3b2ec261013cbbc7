"""Jinja2 for shell, with one quoting filter for each language; YAML and JSON for data."""

import json
import re
import shlex
from collections.abc import Sequence
from functools import cache

import jinja2
import yaml

from launcher.bundle import TEMPLATES
from launcher.plan import Variable, Word
from validations.errors import UsageError

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def shell_word(word: object) -> str:
    if isinstance(word, Variable):
        return f'"${word.name}"' + (shell_word(word.suffix) if word.suffix else "")
    text = str(word)
    if _CONTROL.search(text):
        # $'...' keeps the word on one line, safe from editors and from indentation.
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        return "$'" + _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", escaped) + "'"
    return shlex.quote(text)


def shell_command(words: Sequence[Word], indent: int = 4) -> str:
    """A long command gets a line for each flag."""
    quoted = [shell_word(word) for word in words]
    if len(" ".join(quoted)) <= 90:
        return " ".join(quoted)
    return quoted[0] + "".join(
        f" \\\n{' ' * indent}{q}" if q.startswith("-") else f" {q}" for q in quoted[1:]
    )


def sbatch_value(value: object) -> str:
    """`#SBATCH` lines are not shell: only double quotes protect, and nothing expands."""
    text = str(value)
    if _CONTROL.search(text) or "\\" in text:
        raise UsageError(f"{text!r} cannot stand in an #SBATCH line, which allows no newline or backslash.")
    return text if re.fullmatch(r"[\w@%+=:,./-]+", text, re.ASCII) else '"' + text.replace('"', '\\"') + '"'


@cache
def _environment(templates_dir: str | None) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader([*filter(None, [templates_dir]), TEMPLATES]),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
        auto_reload=False,
    )
    environment.filters.update(sh=shell_word, command=shell_command, sbatch=sbatch_value)
    return environment


def render_template(name: str, templates_dir: str | None, **values: object) -> str:
    try:
        return _environment(templates_dir).get_template(name).render(values)
    except jinja2.TemplateError as error:
        line = f", line {error.lineno}" if isinstance(error, jinja2.TemplateSyntaxError) else ""
        raise UsageError(f"the template {name}{line} (templates_dir={templates_dir}): {error}") from error


def to_json(data: object) -> str:
    return json.dumps(data, indent=2, ensure_ascii=False) + "\n"


def to_yaml(data: object) -> str:
    dumper = getattr(yaml, "CSafeDumper", yaml.SafeDumper)
    return yaml.dump(data, Dumper=dumper, sort_keys=False, allow_unicode=True, width=1000)
