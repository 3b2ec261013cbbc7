"""Makes a published generation config one that transformers will save again."""

from typing import Any


def make_savable(model: Any) -> None:
    """Drops settings without effect, such as a temperature with no sampling, which transformers refuses to save."""
    if (config := getattr(model, "generation_config", None)) is None or _is_consistent(config):
        return
    fields = config.to_diff_dict()
    model.generation_config = settled = type(config)()
    for name in sorted(
        fields, key=lambda name: name not in ("do_sample", "num_beams", "return_dict_in_generate")
    ):
        usual = getattr(settled, name, None)
        setattr(settled, name, getattr(config, name))
        if not _is_consistent(settled):
            setattr(settled, name, usual)


def _is_consistent(generation_config: Any) -> bool:
    try:
        generation_config.validate(strict=True)
    except ValueError:
        return False
    return True
