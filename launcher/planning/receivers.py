"""Defines the values of `notify`: webhooks, which are secrets, and addresses for Slurm's mail."""

import re
from typing import Annotated
from urllib.parse import urlsplit

from pydantic import AfterValidator, GetPydanticSchema, PlainSerializer

from launcher.agent import webhooks
from validations.secrets import Secret
from validations.types import Items, Text

_VARIABLE = "NOTIFY_URL"
_ADDRESS = re.compile(r"(?:mailto:)?(\w[\w.+-]*@[\w.-]+)", re.ASCII)


def is_address(text: str) -> bool:
    return bool(_ADDRESS.fullmatch(text))


def _check_webhook(text: str) -> None:
    """Raises a ValueError that does not quote the URL."""
    if re.search(r",\s*((\w+\+)?https?:|mailto:|[\w.+-]+@)", text):
        raise ValueError("holds several receivers in one text. List them: notify=['URL','URL']")
    try:
        parts = urlsplit(webhooks.form_of(text)[1])
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or not re.fullmatch(r"[!-~]+", text):
        prefixes = ", ".join(f"{form}+" for form in webhooks.FORMS)
        raise ValueError(
            f"is neither a mail address nor an http(s) URL in ASCII with no spaces. A URL may follow {prefixes}"
        )
    if parts.username is not None:
        raise ValueError(
            "has a user or password before its host. Use a URL with a token in its path or query"
        )


def _read(items: tuple[str, ...]) -> tuple[Secret | str, ...]:
    receivers: list[Secret | str] = []
    for text in dict.fromkeys(filter(None, map(str.strip, items))):
        if address := _ADDRESS.fullmatch(text):
            receivers.append(address[1])
        else:
            _check_webhook(text)
            number = 1 + sum(isinstance(earlier, Secret) for earlier in receivers)
            receivers.append(Secret(_VARIABLE if number == 1 else f"{_VARIABLE}_{number}", text))
    return tuple(receivers)


def _saved(receivers: tuple[Secret | str, ...]) -> list[str]:
    return [one.reference if isinstance(one, Secret) else one for one in receivers]


Receivers = Annotated[
    tuple[Secret | str, ...],
    GetPydanticSchema(lambda _, handler: handler.generate_schema(Items[Text])),
    AfterValidator(_read),
    PlainSerializer(_saved),
]
"""Takes one receiver or a list. The webhooks reach the jobs as NOTIFY_URL, NOTIFY_URL_2 and so on."""
