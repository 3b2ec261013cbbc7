"""The readers of model types against transformers' own models, and against published counts."""

import copy

import pytest

from launcher.config import catalogue
from validations.flops import training_flops, wasted_flops
from validations.memory.estimate import estimate
from validations.memory.load import Adapter, Load
from validations.memory.model_types import READERS, UnknownArchitectureError, read_architecture
from validations.model_config import with_overrides

SIZES = {"vocab_size": 101, "hidden_size": 48, "num_hidden_layers": 3, "num_attention_heads": 4}
DECODER = {**SIZES, "intermediate_size": 80, "num_key_value_heads": 2, "pad_token_id": 0}
EXPERTS = {"moe_intermediate_size": 24, "num_experts_per_tok": 2}
ROUTED = {**EXPERTS, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
LATENT = {**DECODER, **ROUTED, "num_key_value_heads": 4, "kv_lora_rank": 16, "q_lora_rank": 20}
LATENT |= {"qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 12, "first_k_dense_replace": 1}
DELTA = {**DECODER, "head_dim": 16, "full_attention_interval": 3, "linear_num_key_heads": 2}
DELTA |= {"linear_num_value_heads": 4, "linear_key_head_dim": 32, "linear_value_head_dim": 48}
GEMMA4 = {**DECODER, "head_dim": 8, "global_head_dim": 16, "sliding_window": 32, "num_hidden_layers": 6}
GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 3, "vocab_size_per_layer_input": 101}
MAMBA = {**DECODER, **ROUTED, "head_dim": 16, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2}
MAMBA |= {"ssm_state_size": 32, "chunk_size": 64, "moe_shared_expert_intermediate_size": 40}
LLAMA4 = {**DECODER, "head_dim": 8, "num_local_experts": 4, "intermediate_size_mlp": 96}

MECHANISMS = {
    "linear attention": {"model_type": "qwen3_5_text", **DELTA},
    "mamba": {"model_type": "nemotron_h", **MAMBA, "hybrid_override_pattern": "M-*EM", "moe_latent_size": 16},
    "latent attention": {"model_type": "deepseek_v3", **LATENT},
    "shared keys": {
        "model_type": "gemma4_text",
        **GEMMA4,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
    },
    "all experts": {"model_type": "llama4_text", **LLAMA4, "interleave_moe_layer_step": 2},
}
SIGLIP = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
GEMMA3 = {"text_config": DECODER, "vision_config": {**SIGLIP, "image_size": 64, "patch_size": 4}}
INDEXER = {"index_n_heads": 2, "index_head_dim": 16, "index_topk_freq": 2}
OUTSIDE_THE_CATALOGUE = [
    *MECHANISMS.values(),
    {"model_type": "llama", **DECODER, "attention_bias": True, "mlp_bias": True, "head_dim": 10},
    *({"model_type": kind, **DECODER} for kind in ("glm", "granite", "phi3", "smollm3")),
    {"model_type": "gpt_neox", **SIZES, "intermediate_size": 80},
    {"model_type": "bloom", "vocab_size": 101, "hidden_size": 48, "n_layer": 3, "n_head": 4},
    {"model_type": "falcon", **SIZES, "parallel_attn": False, "multi_query": False, "bias": True},
    {"model_type": "bert", **SIZES, "intermediate_size": 80, "tie_word_embeddings": False},
    {"model_type": "gemma3", **GEMMA3, "tie_word_embeddings": False},
    {
        "model_type": "gemma3",
        **GEMMA3,
        "text_config": {"hidden_size": 64, "intermediate_size": 8, "num_hidden_layers": 2},
    },
    {"model_type": "gemma4", "text_config": {**GEMMA4, "attention_bias": True}, "vision_config": None},
    {
        "model_type": "deepseek_v3",
        **LATENT,
        "q_lora_rank": None,
        "n_shared_experts": 2,
        "attention_bias": True,
    },
    {"model_type": "glm_moe_dsa", **LATENT, **INDEXER, "num_hidden_layers": 5},
    {"model_type": "nemotron", **DECODER, "attention_bias": True, "mlp_bias": True},
    {**MECHANISMS["mamba"], "use_bias": True, "mlp_bias": True, "use_conv_bias": False},
    {
        "model_type": "qwen3_5_moe_text",
        **DELTA,
        **EXPERTS,
        "num_experts": 4,
        "shared_expert_intermediate_size": 8,
    },
]

PUBLISHED = {
    # The presets of KerasHub give these.
    "qwen3.5/0.8b": 852_985_920,
    "qwen3.5/2b": 2_213_241_664,
    "qwen3.5/4b": 4_539_265_536,
    "qwen3.5/9b": 9_409_813_744,
    "qwen3.5/27b": 27_356_728_560,
    "qwen3.5/35b-a3b": 35_107_181_936,
    "qwen3.6/27b": 27_356_728_560,
    "qwen3.6/35b-a3b": 35_107_181_936,
    "gemma3/270m": 268_098_176,
    "gemma3/1b": 999_885_952,
    # Public repositories report these, of the hub's files or of the loaded model.
    "gemma3/4b": 4_300_079_472,
    "gemma3/12b": 12_187_325_040,
    "gemma4/e2b": 5_104_297_504,
    "gemma4/e4b": 7_941_100_832,
    "gemma4/26b-a4b": 25_805_933_872,
    "gemma4/31b": 31_273_086_512,
    "llama4/scout": 108_641_793_536,
    "llama4/maverick": 401_583_781_376,
    "nemotron/9b": 8_888_227_328,
    "nemotron3/30b-a3b": 31_577_937_344,
    "olmo3/7b": 7_298_011_136,
    "phi4/mini": 3_836_021_760,
    "glm/4-9b": 9_400_279_040,
    "glm/4.7-flash": 29_943_390_976,
    "deepseek_v3/671b": 671_026_404_352,
}


def listed(name):
    family, size = name.split("/")
    return catalogue.models_of(family)[size]["architecture"]


def built(fields, device="meta", **options):
    import torch
    import transformers

    from launcher.workloads.models import Kind

    config = transformers.AutoConfig.for_model(**copy.deepcopy(fields))
    whole = (
        transformers.AutoModelForImageTextToText if "text_config" in fields else Kind.of(config).auto_class
    )
    with torch.device(device):
        return whole.from_config(config, **options)


def test_parameter_counts_equal_the_published_ones():
    assert {name: read_architecture(listed(name)).parameters for name in PUBLISHED} == PUBLISHED


@pytest.mark.slow
def test_parameter_counts_equal_those_of_transformers():
    """A saved config spells some fields otherwise than the published one, and must give the same count."""
    every = [
        m["architecture"] for family in catalogue.families() for m in catalogue.models_of(family).values()
    ]
    configs = {repr(fields): fields for fields in (*every, *OUTSIDE_THE_CATALOGUE)}
    assert {fields["model_type"] for fields in configs.values()} == set(READERS)
    for fields in configs.values():
        model = built(fields)
        saved = model.config.to_diff_dict()
        counts = [read_architecture(one).parameters for one in (fields, saved)]
        assert counts == [model.num_parameters()] * 2, fields


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fields", "targets"),
    [
        ({"model_type": "llama", **DECODER}, ()),
        ({"model_type": "llama", **DECODER}, ("q_proj", "v_proj")),
        (MECHANISMS["linear attention"], ()),
        (MECHANISMS["shared keys"], ()),
        (MECHANISMS["latent attention"], ("q_a_proj", "kv_a_proj_with_mqa", "kv_b_proj")),
        (MECHANISMS["mamba"], ("in_proj", "q_proj")),
    ],
)
def test_lora_has_as_many_parameters_as_peft_gives_it(fields, targets):
    import peft

    config = peft.LoraConfig(r=8, target_modules=list(targets) or "all-linear")
    theirs = peft.get_peft_model(built(fields), config).get_nb_trainable_parameters()[0]
    assert Adapter("lora", 8, targets).parameters(read_architecture(fields)) == theirs


def held_bytes(value, seen):
    """Adds up the floating-point tensors that an object holds, however it nests them."""
    import torch

    if id(value) in seen:
        return 0
    seen.add(id(value))
    if torch.is_tensor(value):
        return value.nbytes * value.is_floating_point()
    inner = value if isinstance(value, list | tuple | dict) else getattr(value, "__dict__", ())
    return sum(held_bytes(one, seen) for one in (inner.values() if isinstance(inner, dict) else inner))


@pytest.mark.slow
@pytest.mark.parametrize("name", MECHANISMS)
def test_flops_and_cache_are_those_that_pytorch_counts(name):
    """The counter leaves out the delta rule's triangular solving, and we the convolutions' few cached tokens."""
    import torch
    from torch.utils.flop_counter import FlopCounterMode

    width, ours = 128, read_architecture(MECHANISMS[name])
    options = {"attn_implementation": "eager", "experts_implementation": "eager"}
    model = built(MECHANISMS[name], "cpu", **options).eval().requires_grad_(False)
    with FlopCounterMode(display=False) as counter:
        result = model(input_ids=torch.arange(1, width + 1)[None] % 100 + 1, use_cache=True)
    step = training_flops(ours, width, width, width, is_frozen=False) + wasted_flops(
        ours, width, is_frozen=False
    )
    assert step / 3 == pytest.approx(counter.get_total_flops(), rel=0.13 if "linear" in name else 0.01)
    (cache,) = (value for value in result.values() if hasattr(value, "layers"))
    held = held_bytes(cache.layers, set())
    assert ours.cache_bytes(width, 4) == pytest.approx(held, rel=0.12 if ours.is_recurrent else 0.01)


def test_an_override_reaches_the_language_model_of_a_composite():
    whole = listed("qwen3.5/9b")
    changes = ({"num_hidden_layers": 8}, {"text_config": {"num_hidden_layers": 8}})
    plain, nested = (read_architecture(with_overrides(whole, change)) for change in changes)
    assert plain == nested
    assert (plain.layers, plain.positions, plain.towers) == (8, 262144, read_architecture(whole).towers)


@pytest.mark.parametrize("wrong", [None, 0, -1, "x", [], [[]], {}, {"x": 1}, 2.5, True, 2**39])
def test_a_broken_field_is_refused_or_ignored_and_never_crashes(wrong):
    composites = map(listed, ("qwen3.5/9b", "gemma4/e2b", "llama4/scout", "gemma3/4b"))
    for fields in (*composites, *OUTSIDE_THE_CATALOGUE):
        changes = [{name: wrong} for name in (*fields, *fields.get("text_config", ()), "per_layer_config")]
        for change in changes:
            try:
                model = read_architecture(with_overrides(fields, change))
            except UnknownArchitectureError:
                continue
            assert estimate(Load(model, 1, 64)).total > 0, change
