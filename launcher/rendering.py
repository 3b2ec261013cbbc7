"""Renders shell scripts from Jinja2 templates, with a quoting filter for each language, and data as YAML or JSON."""

import json
import re
import shlex
from collections.abc import Sequence
from functools import cache
from itertools import groupby
from typing import TYPE_CHECKING

import jinja2
import pydantic_core
import yaml

from launcher.bundle import TEMPLATES
from launcher.plan import Variable, Word
from validations.errors import UsageError

_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def shell_word(word: object) -> str:
    if isinstance(word, Variable):
        before, after = (shell_word(part) if part else "" for part in (word.prefix, word.suffix))
        return f'{before}"${word.name}"{after}'
    text = str(word)
    if _CONTROL.search(text):
        # $'...' keeps the word on one line, safe from editors and from indentation.
        escaped = text.replace("\\", "\\\\").replace("'", "\\'")
        return "$'" + _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", escaped) + "'"
    return shlex.quote(text)


def shell_command(words: Sequence[Word], indent: int = 4) -> str:
    """Returns the words as a quoted command. A long command gets a line for each flag."""
    quoted = [shell_word(word) for word in words]
    if len(" ".join(quoted)) <= 90:
        return " ".join(quoted)
    line_break = f" \\\n{' ' * indent}"
    return quoted[0] + "".join((line_break if word.startswith("-") else " ") + word for word in quoted[1:])


def sbatch_value(value: object) -> str:
    """Quotes a value for an `#SBATCH` line, where only double quotes protect and nothing expands."""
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
        optimized=False,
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
    try:
        return pydantic_core.to_json(data, indent=2).decode() + "\n"
    except pydantic_core.PydanticSerializationError:  # a path whose bytes are not UTF-8
        return json.dumps(data, indent=2) + "\n"


if TYPE_CHECKING or not yaml.__with_libyaml__:  # noqa: SIM108 (mypy needs the statement)
    FastDumper = yaml.SafeDumper
else:
    FastDumper = yaml.CSafeDumper


class PlainDumper(FastDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


_dumped: dict[str, str] = {}
_MOST_DUMPED = 2000


def to_yaml(data: object) -> str:
    """Returns the data as YAML. Sections are cached, since dumping is slow and a sweep's points share most."""
    known_as = repr(data)
    if known_as not in _dumped:
        if isinstance(data, dict) and any(map(_is_section, data.values())):
            text = _sections(data)
        else:
            text = yaml.dump(data, Dumper=PlainDumper, sort_keys=False, allow_unicode=True, width=1000)
        if len(_dumped) > _MOST_DUMPED:
            _dumped.clear()
        _dumped[known_as] = text
    return _dumped[known_as]


def _is_section(value: object) -> bool:
    return isinstance(value, dict) and bool(value)


def _sections(data: dict[object, object]) -> str:
    parts = []
    for are_sections, items in groupby(data.items(), key=lambda item: _is_section(item[1])):
        if not are_sections:
            parts.append(to_yaml(dict(items)))
        for key, section in items if are_sections else ():
            body = to_yaml(section).removesuffix("\n").replace("\n", "\n  ")
            parts.append(to_yaml({key: 0}).removesuffix(" 0\n") + f"\n  {body}\n")
    return "".join(parts)
