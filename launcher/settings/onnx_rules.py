"""Says which models the format `onnx` is known not to hold. For any other, the job tries and checks the graph."""

_FIXED_CHUNKS = "a trace of its recurrent layers holds only for short texts"
_OBSTACLES = {
    **dict.fromkeys(("qwen3_5", "qwen3_5_moe", "nemotron_h"), _FIXED_CHUNKS),
    "llama4": "PyTorch's exporter cannot translate it",
    "glm_moe_dsa": "the graph of its sparse attention gives other logits",
}


def problem_with(model_type: object) -> str | None:
    obstacle = _OBSTACLES.get(str(model_type).removesuffix("_text"))
    return obstacle and f"onnx cannot be written for a {model_type} model: {obstacle}"
