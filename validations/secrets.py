"""Secrets travel by the name of a variable. Their values are never saved."""

import re
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from validations.types import spell

_SECRET_WORDS = {"TOKEN", "KEY", "APIKEY", "SECRET", "PASSWORD", "PASSWD", "PASSPHRASE"}
# Narrower than for variables: `eos_token` and `label_key` are ordinary keys of recipes.
_SECRET_KEY = re.compile(
    r"token|(.*_)?((access|api|auth|bearer|git|hf|hub|session|tracking)_token|api_?key|access_key|secret(_key)?"
    r"|password)",
    re.IGNORECASE,
)


def is_secret_key(name: str) -> bool:
    """For the last part of a config key."""
    return bool(_SECRET_KEY.fullmatch(name))


def is_secret_name(name: str) -> bool:
    """Whole words only: `HF_TOKEN` and `apiKey` are secrets, `TOKENIZERS_PARALLELISM` is not."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+", name)
    return any(word.upper() in _SECRET_WORDS for word in words)


@dataclass(frozen=True)
class Secret:
    variable: str
    value: str = field(repr=False)

    @property
    def is_distinctive(self) -> bool:
        """Whether finding the value in some text means that the secret stands there."""
        return len(self.value) >= 8

    @property
    def reference(self) -> str:
        """What a saved config holds in its place."""
        return f"${{oc.env:{self.variable}}}"


@dataclass(frozen=True)
class PassedAs:
    """Marks a key as a secret that reaches the job in this variable."""

    variable: str

    def __get_pydantic_core_schema__(self, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        return core_schema.no_info_plain_validator_function(
            self._read,
            json_schema_input_schema=core_schema.nullable_schema(core_schema.str_schema()),
            serialization=core_schema.plain_serializer_function_ser_schema(
                lambda secret: secret.reference if secret else None
            ),
        )

    def _read(self, value: object) -> Secret | None:
        return None if value in (None, "") else Secret(self.variable, spell(value))


HubToken = Annotated[Secret | None, PassedAs("HF_TOKEN")]
"""In a job, read `HF_TOKEN` (the hub's libraries do); the key itself holds only a reference there."""

GitToken = Annotated[Secret | None, PassedAs("GIT_TOKEN")]
