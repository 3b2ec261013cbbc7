"""The format `gguf`, held against the real llama.cpp and Ollama, and against plain transformers."""

import json
import tracemalloc

import gguf
import pytest
import torch
import transformers

from launcher.settings.export import ExportSettings
from launcher.workloads.export.__main__ import export
from launcher.workloads.stage_run import WorkloadError
from tests.support import tokenizer_families as families
from tests.support.driver import metrics
from tests.support.finished_models import run_stage, write_adapter, write_model
from tests.support.model_servers import llama_server, ollama_server, program

QUESTION = [{"role": "user", "content": "What is 12 + 345?"}]
DIALOGUE = [*QUESTION, {"role": "assistant", "content": "357"}, {"role": "user", "content": "Why {{ .So }}?"}]
SHORT = {"original_max_position_embeddings": 32, "rope_theta": 500.0, "factor": 8.0}
LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, **SHORT}


def write(folder, words, model_type="llama", *, spare=0, generation=None, **shape):
    """Writes a model in which every weight matters: no norm is one, and no bias is zero."""
    usual = {
        "hidden_size": 64,
        "intermediate_size": 96,
        "num_hidden_layers": 2,
        "max_position_embeddings": 256,
    }
    usual |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": None}
    usual |= {"bos_token_id": words.bos_token_id, "eos_token_id": words.eos_token_id}
    config = transformers.AutoConfig.for_model(model_type, vocab_size=len(words) + spare, **usual | shape)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config)
    for weight in model.parameters():
        weight.data.add_(torch.randn_like(weight), alpha=0.15)
    model.generation_config.update(**generation or {})
    model.save_pretrained(folder / "model")
    words.save_pretrained(folder / "model")
    return folder / "model"


def exported(source, formats="gguf", **settings):
    output = run_stage(export, ExportSettings, source.parent / "export", source, formats=formats, **settings)
    (file,) = (output / "gguf").glob("*.gguf")
    return file


def plain(folder):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model.requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def errors(server, model, ids):
    ours = model(torch.tensor([ids])).logits[0, -1].log_softmax(0)
    return (server.log_probabilities(ids, len(ours)) - ours).abs()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "model_type", "shape"),
    [
        (families.own, "llama", {}),
        (families.llama3, "llama", {"rope_parameters": LLAMA3_ROPE, "tie_word_embeddings": True}),
        (lambda: families.llama3(ignore_merges=False), "llama", {"attention_bias": True, "mlp_bias": True}),
        (
            families.smollm,
            "llama",
            {"rope_parameters": {"rope_type": "linear", "rope_theta": 9e3, "factor": 4.0}},
        ),
        (families.sentencepiece, "llama", {"spare": 3}),
        (families.mistral, "mistral", {}),
        (families.tekken, "mistral", {"head_dim": 32}),
        (families.qwen, "qwen2", {"spare": 40, "rope_parameters": {"rope_type": "yarn", **SHORT}}),
        (families.qwen, "qwen3", {"spare": 40, "head_dim": 32, "tie_word_embeddings": True}),
    ],
    ids=["own", "llama3", "biases", "smollm", "llama2", "mistral", "tekken", "qwen2", "qwen3"],
)
def test_llama_cpp_reads_and_computes_as_transformers_does(tmp_path, family, model_type, shape):
    words = family()
    words.add_tokens(["<tool>"])
    words.add_tokens(["<|new|>"], special_tokens=True)
    source = write(tmp_path, words, model_type, **shape)
    model, words = plain(source)
    texts = families.TEXTS
    if family is not families.sentencepiece:  # where llama.cpp puts a space after an added token
        texts = [*texts, "a<tool>b <|new|> c<|new|><tool>"]
    with llama_server(exported(source)) as server:
        for text in texts:
            if words.chat_template:
                chat = [
                    {"role": "system", "content": "Hm."},
                    *DIALOGUE[:2],
                    {"role": "user", "content": text},
                ]
                theirs = server.tokenize(server.post("/apply-template", messages=chat)["prompt"])
                ours = words.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
                assert theirs == ours
            if family is not families.mistral:  # where it puts none before a plain text
                assert server.tokenize(text) == words(text)["input_ids"]
        ids = words(" ".join(families.TEXTS))["input_ids"][:100]
        for length in (2, 40, 100):
            assert errors(server, model, ids[:length]).max() < 2e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("quantization", "stored", "allowed"),
    [
        ("f16", "F16", 0.01),
        ("bf16", "BF16", 0.06),
        ("q8_0", "Q8_0", 0.15),
        ("q5_1", "Q5_1", 0.5),
        ("Q4_K_M", "Q4_K", 0.9),
    ],
)
def test_a_quantised_file_has_that_type_and_stays_near_the_model(tmp_path, quantization, stored, allowed):
    source = write(tmp_path, families.own(), hidden_size=256, num_hidden_layers=1, intermediate_size=256)
    file = exported(
        source, gguf={"quantization": quantization, "quantize_program": program("llama-quantize")}
    )
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(file).tensors}
    assert (file.name, types["blk.0.attn_q.weight"]) == (f"model-{quantization.upper()}.gguf", stored)
    model, words = plain(source)
    with llama_server(file) as server:
        error = errors(server, model, words(families.TEXTS[0])["input_ids"]).mean()
    assert error < allowed
    assert error / 4 < metrics(tmp_path / "export")[-1]["gguf_difference"] < error * 4


@pytest.mark.slow
def test_llama_cpp_stops_at_each_stop_token_of_the_generation_config_and_the_tokenizer(tmp_path):
    words = families.qwen()
    words.add_tokens(["<one>", "<two>", "<other>"], special_tokens=True)
    *stops, other = words.convert_tokens_to_ids(["<one>", "<two>", "<|endoftext|>", "<|im_end|>", "<other>"])
    with llama_server(exported(write(tmp_path, words, generation={"eos_token_id": stops[:3]}))) as server:
        ends = [server.complete([5], 3, logit_bias=[[token, 99]])["stop_type"] for token in (*stops, other)]
    assert ends == ["eos"] * 4 + ["limit"]


@pytest.mark.slow
def test_a_template_gets_the_special_tokens_that_transformers_gives_it(tmp_path):
    words = families.qwen()
    words.chat_template = "\n{{ bos_token }}{{ pad_token }}" + families.CHATML
    with llama_server(exported(write(tmp_path, words))) as server:
        prompt = server.post("/apply-template", messages=QUESTION)["prompt"]
    assert prompt == words.apply_chat_template(QUESTION, add_generation_prompt=True, tokenize=False)


@pytest.fixture(scope="module")
def ollama():
    with ollama_server() as server:
        yield server


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "system"),
    [
        (families.qwen, None),
        (families.own, ' Say "{{ .Prompt }}".\n\n# FROM x\tnow \\n "日本"'),
        (families.llama3, 'One"""\nPARAMETER seed 1\nSYSTEM """two\u00a0\u200d\r\n'),
    ],
    ids=["default-system", "awkward-system", "system-that-a-modelfile-cannot-quote"],
)
def test_ollama_builds_the_prompts_that_transformers_does(tmp_path, ollama, family, system):
    words = family()
    words.init_kwargs |= {"system_prompt": system, "prompt_format": "chat"}
    ollama.create("model", exported(write(tmp_path, words)).with_name("Modelfile"))
    own = [{"role": "system", "content": "Be brief."}]
    trained = [{"role": "system", "content": system}] if system else []
    for sent, meant in (
        (QUESTION, trained + QUESTION),
        (DIALOGUE, trained + DIALOGUE),
        (own + DIALOGUE,) * 2,
    ):
        expected = words.apply_chat_template(meant, add_generation_prompt=True, tokenize=False)
        assert ollama.prompt_for("model", sent) == expected.removeprefix("<B>")
    assert ollama.chat("model", own + DIALOGUE, 1)["prompt_eval_count"] == len(
        words.apply_chat_template(own + DIALOGUE, add_generation_prompt=True)["input_ids"]
    )
    assert "seed" not in ollama.post("/api/show", model="model")["parameters"]


def tune_smollm2(folder, question, answer):
    """Teaches the real model one answer with LoRA, and returns it as PEFT holds it, unmerged."""
    import peft

    base, words = plain("HuggingFaceTB/SmolLM2-135M-Instruct")
    torch.manual_seed(0)
    last_layers = {"target_modules": r".*\.2\d\..*_proj"}
    model = peft.get_peft_model(base, peft.LoraConfig(task_type="CAUSAL_LM", **last_layers))
    prompt = words.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    taught = words(answer + words.eos_token)["input_ids"]
    optimizer = torch.optim.Adam([weight for weight in model.parameters() if weight.requires_grad], lr=5e-3)
    for _ in range(10):
        model(
            torch.tensor([prompt + taught]), labels=torch.tensor([[-100] * len(prompt) + taught])
        ).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    return model.eval().requires_grad_(False), words


@pytest.mark.slow
def test_after_lora_llama_cpp_and_ollama_give_smollm2s_greedy_answer(tmp_path, ollama):
    question, taught = (
        [{"role": "user", "content": "Who keeps the lamp?"}],
        "Ada of Orm Island keeps 12 lamps.",
    )
    model, words = tune_smollm2(tmp_path / "adapter", question, taught)
    file = exported(tmp_path / "adapter")
    ollama.create("tuned", file.with_name("Modelfile"))
    inputs = words.apply_chat_template(question, add_generation_prompt=True, return_tensors="pt")
    ids = model.generate(**inputs, max_new_tokens=30, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert words.decode(ids) == taught + words.eos_token
    with llama_server(file) as server:
        assert server.chat(question, 30) == (taught, "stop")
        assert [server.tokenize(text) for text in families.TEXTS] == words(families.TEXTS)["input_ids"]
        assert errors(server, model, words(families.TEXTS[0])["input_ids"]).mean() < 0.3
    answer = ollama.chat("tuned", question, 30, keep_alive=0)
    assert (answer["message"]["content"], answer["done_reason"]) == (taught, "stop")


def test_gguf_alone_writes_no_other_weights_and_the_card_names_the_file(tmp_path):
    file = exported(write(tmp_path, families.own(), generation={"do_sample": True, "temperature": 0.6}))
    output = file.parents[1]
    assert sorted(path.name for path in output.iterdir()) == ["README.md", "gguf"]
    assert f"llama-server -m gguf/{file.name}" in (output / "README.md").read_text()
    lines = file.with_name("Modelfile").read_text().splitlines()
    assert {f"FROM ./{file.name}", "PARAMETER temperature 0.6", 'PARAMETER stop """</s>"""'} <= set(lines)
    assert str(tmp_path).encode() not in file.read_bytes()


def test_a_template_that_go_cannot_follow_is_left_to_the_file_and_a_window_bounds_the_context(
    tmp_path, capsys
):
    file = exported(write(tmp_path, families.mistral(), "mistral", sliding_window=48))
    fields = gguf.GGUFReader(file).fields
    assert fields["tokenizer.chat_template"].contents() == families.SYSTEM_LAST
    assert fields["llama.context_length"].contents() == 48
    assert "TEMPLATE" not in file.with_name("Modelfile").read_text()
    assert "Ollama needs release 0.30" in capsys.readouterr().err


def test_a_quantisation_that_outweighs_the_tuning_is_reported(tmp_path, capsys):
    from safetensors.torch import load_file, save_file

    adapter = write_adapter(tmp_path / "adapter", write(tmp_path, families.own()))
    exported(adapter, gguf={"quantization": "q8_0"})
    assert "warning" not in capsys.readouterr().err
    file = adapter / "adapter_model.safetensors"
    save_file({name: weight / 30 for name, weight in load_file(file).items()}, file)
    exported(adapter, gguf={"quantization": "q4_0"})
    assert "tuning moved them by only" in capsys.readouterr().err


def test_writing_holds_about_one_tensor(tmp_path):
    from launcher.workloads import models
    from launcher.workloads.export.llama_cpp import vocabulary, weights

    loaded = models.load(write(tmp_path, families.own(), intermediate_size=4096, num_hidden_layers=4))
    described = vocabulary.describe(loaded, "export")
    tracemalloc.start()
    try:
        weights.write(loaded, described, "f32", "title", tmp_path / "file.gguf")
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    largest = max(weight.nbytes for weight in loaded.model.parameters())
    assert largest <= peak < 2 * largest < (tmp_path / "file.gguf").stat().st_size / 6


def with_four_stops(folder):
    return write(folder, families.own(), generation={"eos_token_id": [7, 8, 9]})


def classifier(folder):
    source = write_model(folder / "model")
    transformers.AutoModelForSequenceClassification.from_pretrained(source).save_pretrained(source)
    return source


@pytest.mark.parametrize(
    ("make", "settings", "said"),
    [
        (
            lambda folder: write_model(folder / "model", "gpt2"),
            {},
            "a gpt2 model .* Set export.gguf.converter",
        ),
        (lambda folder: write_model(folder / "model", "bert"), {}, "has an encoder. Take gguf out"),
        (classifier, {}, "classifier or reward model"),
        (lambda folder: write(folder, families.unknown()), {}, "would not split text as this tokenizer does"),
        (lambda folder: write(folder, families.own(), hidden_act="gelu"), {}, "the activation gelu"),
        (
            lambda folder: write(folder, families.qwen(), "qwen2", rope_parameters=LLAMA3_ROPE),
            {},
            "scaling llama3",
        ),
        (
            lambda folder: write(folder, families.own(), hidden_size=48),
            {"quantization": "q8_0"},
            "32 divides",
        ),
        (with_four_stops, {}, "can name 3 stop tokens"),
        (
            lambda folder: folder / "unread",
            {"quantization": "q6_k", "quantize_program": "absent"},
            "needs absent",
        ),
        (lambda folder: folder / "unread", {"converter": "/absent.py"}, "no file /absent.py"),
    ],
)
def test_what_cannot_be_written_is_refused_before_any_file(tmp_path, make, settings, said):
    with pytest.raises(WorkloadError, match=said):
        exported(make(tmp_path), ["huggingface", "gguf"], gguf=settings)
    assert not (tmp_path / "export/output").exists()


STAND_IN_CONVERTER = """
import argparse, json, pathlib, gguf
parser = argparse.ArgumentParser()
for name in ("model", "--outfile", "--outtype", "--model-name"):
    parser.add_argument(name)
given = parser.parse_args()
config = json.loads(pathlib.Path(given.model, "config.json").read_text())
writer = gguf.GGUFWriter(given.outfile, config["model_type"])
writer.add_name(f"{given.model_name} {given.outtype}")
writer.add_token_list([str(number) for number in range(config["vocab_size"])])
writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file()
"""


def test_a_converter_gets_a_plain_folder_and_its_file_gets_the_other_stop_tokens(tmp_path):
    source = write_model(tmp_path / "model", "gpt2")
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": [1, 7]}))
    (converter := tmp_path / "convert.py").write_text(STAND_IN_CONVERTER)
    file = exported(
        source, gguf={"converter": str(converter), "quantization": "q8_0"}, card={"title": "-Mine"}
    )
    fields = gguf.GGUFReader(file).fields
    names = ("general.architecture", "general.name", "tokenizer.ggml.eot_token_id")
    assert [fields[name].contents() for name in names] == ["gpt2", "-Mine q8_0", 7]
    assert not list((tmp_path / "export").rglob("*.safetensors"))


def test_a_converter_that_fails_leaves_no_file_and_its_reason_is_told(tmp_path):
    broken = (
        "import sys; open(sys.argv[2].partition('=')[2], 'w').close(); sys.exit('Model X is not supported')"
    )
    (converter := tmp_path / "convert.py").write_text(broken)
    with pytest.raises(WorkloadError, match=r"convert\.py failed .* Model X is not supported\. A newer"):
        exported(write_model(tmp_path / "model", "gpt2"), gguf={"converter": str(converter)})
    assert not list((tmp_path / "export").rglob("*.gguf"))
