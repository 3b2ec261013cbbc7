"""Makes the JSON Schema for editors. It accepts files as users write them: partial, with `${...}` and short forms."""

from typing import Any

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from launcher.planning.schema import LaunchSettings
from launcher.reference.descriptions import description_of
from launcher.reference.sections import section_keys, selector_of, variants_of
from launcher.settings.base import INHERITS_KEY, SCRIPT_KEY
from validations.errors import UsageError, suggest
from validations.types import Settings, parse_duration

WHOLE_CONFIG = "config"

_NULL = {"type": "null"}
_SCALAR = {"type": ["string", "number", "boolean"]}
_INTERPOLATION = {"type": "string", "pattern": r"\$\{"}
_DURATION = {"type": "string", "pattern": r"^((\d+-)?\d+:[0-5]?\d:[0-5]?\d|(\d+(\.\d+)?\s*[dhmsDHMS]\s*)+)$"}
# YAML's versions differ on whether `1e-5`, `10_000` and `yes` are text.
_NUMBER = {"type": "string", "pattern": r"^[-+]?([\d_]+\.?\d*|\.\d+)([eE][-+]?\d+)?$"}
_FLAG = {"type": "string", "pattern": "^([Yy]es|YES|[Nn]o|NO|[Oo]n|ON|[Oo]ff|OFF)$"}
_DEFAULTS = {"type": "array", "description": "Hydra's defaults list: the configs that this one builds on."}
_INHERITS = {
    "type": "boolean",
    "description": "If false, the stage takes no keys from the section of its class.",
}
_NAMED = {"type": "string", "pattern": "@"}
_NAMES_A_STAGE = {"anyOf": [_NAMED, {"type": "array", "contains": _NAMED}]}


def _any_of(*schemas: JsonSchemaValue) -> JsonSchemaValue:
    members = [m for schema in schemas for m in (schema["anyOf"] if set(schema) == {"anyOf"} else [schema])]
    return {"anyOf": [member for index, member in enumerate(members) if member not in members[:index]]}


class _AsWritten(GenerateJsonSchema):
    def field_title_should_be_set(self, schema: Any) -> bool:
        return False

    def int_schema(self, schema: core_schema.IntSchema) -> JsonSchemaValue:
        return _any_of(super().int_schema(schema), _NUMBER, _INTERPOLATION)

    def float_schema(self, schema: core_schema.FloatSchema) -> JsonSchemaValue:
        return _any_of(super().float_schema(schema), _NUMBER, _INTERPOLATION)

    def bool_schema(self, schema: core_schema.BoolSchema) -> JsonSchemaValue:
        return _any_of(super().bool_schema(schema), _FLAG)

    def tagged_union_schema(self, schema: core_schema.TaggedUnionSchema) -> JsonSchemaValue:
        return _any_of(*map(self.generate_inner, schema["choices"].values()))

    def function_before_schema(self, schema: core_schema.BeforeValidatorFunctionSchema) -> JsonSchemaValue:
        """Also accepts the short spelling that such a validator turns into the full one."""
        full = super().function_before_schema(schema)
        if schema["function"]["function"] is parse_duration:
            return dict(_DURATION)
        if schema["schema"]["type"] in ("model", "model-fields", "dict"):
            return full
        if full.get("type") == "array" and (item := full.get("items")):
            is_ours = schema["function"]["function"].__module__ == parse_duration.__module__
            item = _any_of(item, _NULL, _INTERPOLATION if is_ours else _SCALAR)
            return _any_of({"type": "array", "items": item}, item)
        is_text = full.get("type") == "string" and "enum" not in full
        return dict(_SCALAR) if is_text else _any_of(full, _SCALAR)

    def function_plain_schema(self, schema: core_schema.PlainValidatorFunctionSchema) -> JsonSchemaValue:
        return _any_of(_SCALAR, _NULL)

    def model_schema(self, schema: core_schema.ModelSchema) -> JsonSchemaValue:
        described = super().model_schema(schema)
        model: type[Settings] = schema["cls"]
        # Another file, or the command line, may give what this one leaves out.
        for keyword in ("required", "title", "description"):
            described.pop(keyword, None)
        for name, field in model.model_fields.items():
            own = described["properties"][field.alias or name]
            default = {"default": own.pop("default")} if "default" in own else {}
            may_be_empty = field.default_factory or isinstance(field.default, tuple | dict | Settings)
            described["properties"][field.alias or name] = {
                **({"description": text} if (text := description_of(model, name)) else {}),
                **_any_of(own, _INTERPOLATION, *([_NULL] if may_be_empty else [])),
                **({} if may_be_empty else default),
            }
        return described


def json_schema(group: str) -> JsonSchemaValue:
    """Returns the schema for the files of one config group, or for a whole config."""
    if group not in (known := [WHOLE_CONFIG, *section_keys()]):
        raise UsageError(f"there is no schema for {group}. {suggest(group, known, most=100)}")
    keys = section_keys() if group == WHOLE_CONFIG else [group]
    models: list[type[Settings]] = [
        *([LaunchSettings] if group == WHOLE_CONFIG else []),
        *(model for key in keys for model in variants_of(key)),
    ]
    for model in models:
        model.model_rebuild()  # settings put off building their schemas until they are first used
    references, definitions = _AsWritten().generate_definitions(
        [(model, "validation", TypeAdapter(model).core_schema) for model in dict.fromkeys(models)]
    )

    def opened(model: type[Settings], more: JsonSchemaValue) -> JsonSchemaValue:
        own = definitions[references[model, "validation"]["$ref"].rpartition("/")[2]]
        return own | {"properties": own["properties"] | more}

    def section(key: str, more: JsonSchemaValue) -> JsonSchemaValue:
        selector = selector_of(key)
        variants = (
            opened(model, more | ({selector: {"enum": names}} if selector else {}))
            for model, names in variants_of(key).items()
        )
        return _any_of(*variants)

    if group == WHOLE_CONFIG:
        sections = {key: _any_of(section(key, {}), _NULL, {"type": "string"}) for key in keys}
        top = opened(LaunchSettings, {"defaults": _DEFAULTS, "hydra": {}, **sections})
        # Any other key is a named stage's section, if `stages` names one.
        named = (
            section(key, {INHERITS_KEY: _INHERITS}) for key in keys if key not in ("cluster", SCRIPT_KEY)
        )
        top |= {
            "additionalProperties": _any_of(*named, _NULL),
            "if": {"required": ["stages"], "properties": {"stages": _NAMES_A_STAGE}},
            "else": {"properties": dict.fromkeys(top["properties"], True), "additionalProperties": False},
        }
    else:
        top = section(group, {"defaults": _DEFAULTS})
    dialect = {"$schema": _AsWritten.schema_dialect, "title": f"recipe-launcher: {group}"}
    return {**dialect, **top, "$defs": definitions}
