"""Defines secrets, which travel by the name of a variable. Their values are never saved."""

from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import GetCoreSchemaHandler
from pydantic_core import CoreSchema, core_schema

from validations.types import spell


@dataclass(frozen=True)
class Secret:
    variable: str
    value: str = field(repr=False)

    @property
    def is_distinctive(self) -> bool:
        """Returns whether the value is long enough that finding it in some text means a leak."""
        return len(self.value) >= 8

    @property
    def reference(self) -> str:
        """Returns what a saved config holds in place of the value."""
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
