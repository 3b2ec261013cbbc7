"""Refuses records with images, sound or video. Their text alone would teach a model to answer without looking."""

import re
from collections.abc import Collection, Mapping, Sequence

from launcher.workloads.stage_run import WorkloadError

_KINDS = {"image": "images", "img": "images", "pixel_value": "images", "audio": "audio", "video": "video"}
_NAME = re.compile(
    rf"(?:input_|output_|decoded_)?({'|'.join(_KINDS)})s?(?:_?(?:url|path|file|bytes|base64|\d+)s?)?"
)
_FILE = re.compile(r".*\.(jpe?g|png|gif|webp|bmp|tiff?|wav|mp3|flac|ogg|mp4|webm|mov|avi)", re.IGNORECASE)
_ONLY_TEXT = "and only text can be trained on or scored, also with a model that can see"


def require_text_columns(record: Mapping[str, object], mapped: Collection[str]) -> None:
    """Text in a column that the settings have `mapped` to one of ours is text, whatever the column's name."""
    for name, value in record.items():
        if (kind := _kind_of_cell(name, value)) and not (name in mapped and isinstance(value, str)):
            raise WorkloadError(
                f"the column {name!r} holds {kind}, {_ONLY_TEXT}. If the text stands without it, "
                f"data.ignore_columns=[{name}] leaves it out."
            )


def require_no_attachments(turn: Mapping[str, object]) -> None:
    """Looks beside a message's content, where Ollama has its `images`."""
    for name, value in turn.items():
        if name != "content" and (kind := _kind_of_cell(name, value)):
            raise WorkloadError(f"a message's {name!r} holds {kind}, {_ONLY_TEXT}. Remove such records.")


def require_text_parts(parts: Sequence[object]) -> None:
    """Looks at a message's content. Bedrock's parts have no `type`, and a key that names it."""
    for part in parts:
        if isinstance(part, dict) and part:
            name = part.get("type") or (next(iter(part)) if len(part) == 1 else None)
            if isinstance(name, str) and _NAME.fullmatch(name):
                raise WorkloadError(
                    f"a message has a part of the type {name!r}, {_ONLY_TEXT}. Remove such records."
                )


def _kind_of_cell(name: str, value: object) -> str | None:
    first = value[0] if isinstance(value, list) and value else value
    is_filled = (
        first.strip() not in ("", "[]") if isinstance(first, str) else isinstance(first, bytes | dict | list)
    )
    if is_filled and first and (named := _NAME.fullmatch(name)):
        return _KINDS[named[1]]
    # This is how the library datasets stores its features Image, Audio and Video.
    feature = first if isinstance(first, dict) and first.keys() <= {"bytes", "path"} else {}
    if isinstance(feature.get("bytes"), bytes | str) or _FILE.fullmatch(str(feature.get("path"))):
        return "images, audio or video"
    return None
