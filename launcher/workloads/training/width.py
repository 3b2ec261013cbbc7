"""Works out how many tokens an example may have, by the settings and by the model."""

from typing import Any

from launcher.settings.training import PROMPT_METHODS, ModelSettings
from launcher.settings.training_rules import DEFAULT_WIDTH, check_context_width, position_limit
from validations.errors import refuse


def width_of(settings: ModelSettings, config: Any, prepared_length: int | None = None) -> int:
    refuse(check_context_width(settings, _fields(config)))
    width, limit = settings.max_context_width or prepared_length or DEFAULT_WIDTH, widest(settings, config)
    return width if limit is None else min(width, limit)


def widest(settings: ModelSettings, config: Any) -> int | None:
    """Returns the most tokens that the model takes, or None if its positions have no end."""
    fields = _fields(config)
    # RoBERTa's positions start at 2, and a learned prompt takes positions too.
    taken = 2 if "roberta" in fields["model_type"] else 0
    if settings.peft.peft_type in PROMPT_METHODS:
        taken += settings.peft.virtual_tokens
    limit = position_limit(fields)
    return None if limit is None else limit - taken


def _fields(config: Any) -> dict[str, Any]:
    fields: dict[str, Any] = config.get_text_config().to_dict()
    if getattr(config, "is_encoder_decoder", False):
        # T5's positions are relative; its n_positions only records how it was trained.
        fields.pop("n_positions", None)
    return fields
