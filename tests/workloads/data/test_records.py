import bz2
import gzip
import json
import lzma
import subprocess
import sys
from pathlib import Path

import pytest
import zstandard

from launcher.settings.builtin_data import BUILTINS
from launcher.settings.data_source import DataSource
from launcher.workloads.data.records import Records, as_text
from launcher.workloads.data.shapes import as_example
from launcher.workloads.stage_run import WorkloadError
from tests.support.data_stages import TEXTS, jsonl, records_at, write_texts
from tests.support.file_server import serve

PAIRS = [{"prompt": "Café, then?", "completion": 'Say "hi"\nagain'}, {"prompt": "007", "completion": "1.10"}]
LINES = "".join(json.dumps(pair, ensure_ascii=False) + "\n" for pair in PAIRS)
TABLE = 'prompt,completion\n"Café, then?","Say ""hi""\nagain"\n007,1.10\n'
SEMICOLONS = 'prompt;completion\nCafé, then?;"Say ""hi""\nagain"\n007;1.10\n'


def opened(path, content=None, shape=None, **options):
    if content is not None:
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    return Records.open(DataSource(train_dir=str(path), **{"val_share": 0, **options}), shape=shape)


def texts(records):
    return [record["text"] for record in records]


def with_long_window(content):
    """Compresses as `zstd --long=31` does."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    stream = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return stream.compress(content) + stream.flush()


AWKWARD = {
    "clean.jsonl": LINES,
    "windows.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "capitals.JSONL": LINES.replace('"prompt"', '" Prompt"'),
    "joined.jsonl": LINES.replace("\n{", "\n\ufeff{"),
    "utf16.jsonl": LINES.encode("utf-16"),
    "lines.json": LINES,
    "list.json": json.dumps(PAIRS, indent=2),
    "wrapped.json": json.dumps({"version": 2, "data": PAIRS}),
    "pretty.jsonl": "".join(json.dumps(pair, indent=2) for pair in PAIRS),
    "packed.jsonl.gz": gzip.compress(LINES.encode()),
    "packed.jsonl.bz2": bz2.compress(LINES.encode()),
    "packed.jsonl.xz": lzma.compress(LINES.encode()),
    "frames.jsonl.zst": b"".join(zstandard.compress(line) for line in LINES.encode().splitlines(True)),
    "long.jsonl.zst": with_long_window(LINES.encode()),
    "unpacked.jsonl.gz": LINES,
    "clean.csv": TABLE,
    "excel.csv": "\ufeff" + SEMICOLONS.replace("prompt", "Prompt").replace("\n", "\r\n") + ";\r\n\r\n",
    "hint.csv": "sep=;\n" + SEMICOLONS,
    "title.csv": "Exported, today\n\n" + TABLE,
    "titles.csv": "Pairs;\nExported, today;\n;\n" + SEMICOLONS,
    "joined.csv": TABLE.replace("007", "prompt,completion\n007"),
    "tabs.tsv": SEMICOLONS.replace(";", "\t"),
}


@pytest.mark.parametrize("name", AWKWARD)
def test_an_awkward_file_reads_as_the_clean_one(tmp_path, name):
    assert list(opened(tmp_path / name, AWKWARD[name])) == PAIRS


def test_parquet_reads_from_a_file_and_from_a_server(tmp_path):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    with serve(tmp_path) as server:
        assert list(opened(f"{server.url}/a.parquet")) == list(opened(tmp_path / "a.parquet")) == PAIRS


@pytest.mark.parametrize(("suffix", "compress"), [("gz", gzip.compress), ("zst", zstandard.compress)])
def test_compressed_parquet_reads_from_a_server(tmp_path, suffix, compress):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(PAIRS), tmp_path / "a.parquet")
    with serve(tmp_path) as server:
        url = server.put(f"a.parquet.{suffix}", compress((tmp_path / "a.parquet").read_bytes()))
        assert list(opened(url)) == PAIRS


def test_a_json_list_reads_whole_wherever_its_blocks_end(tmp_path):
    for padding in [*range(2**16 - 50, 2**16), 300_000]:
        records = [{"text": "x" * padding}, {"text": 'é"],\n', "n": 12}, {"text": ""}]
        assert list(opened(tmp_path / "a.json", json.dumps(records))) == records


@pytest.mark.parametrize(
    ("unit", "expected"),
    [("line", ["a", " b", "c"]), ("paragraph", ["a\n b", "c"]), ("file", ["a\n b\n\nc"])],
)
def test_plain_text_is_cut_into_the_chosen_unit(tmp_path, unit, expected):
    assert texts(opened(tmp_path / "a.txt", "\ufeff\r\na\r\n b\r\n\r\nc", text_unit=unit)) == expected


def test_columns_are_renamed_and_may_swap(tmp_path):
    table = "Question,prompt\nwhy,text\nhow,so\n"
    records = opened(tmp_path / "a.csv", table, columns={"prompt": "QUESTION", "completion": "prompt"})
    assert list(records) == [{"prompt": "why", "completion": "text"}, {"prompt": "how", "completion": "so"}]


def test_a_cell_that_says_text_is_not_taken_for_the_header(tmp_path):
    assert len(list(opened(tmp_path / "a.csv", "name,kind\na,image\nb,text\nc,sound\n"))) == 3


def test_lines_that_can_be_data_are_never_passed_over_as_a_title(tmp_path):
    lines = ["body", "first doc", "second doc", "text", "third doc", "body"]
    with pytest.raises(
        WorkloadError, match=r"line 1 has no column 'text', only 'body'. Line 4 .* may be data"
    ):
        list(opened(tmp_path / "a.csv", "\n".join(lines[:5]), as_text))
    assert texts(opened(tmp_path / "a.csv", "\n".join(lines), columns={"text": "body"})) == lines[1:]


@pytest.mark.parametrize(
    "table",
    [
        "q,a\nwhy,so\nprompt,completion\nhow,thus\n",
        "Exported, today\n\nid,text\n1,a\n",
        ",body\n0,text\n1,b\n",
        'body\n"a list of\nimage,text\nsound,film"\n',
    ],
)
def test_a_header_that_is_in_doubt_is_an_error(tmp_path, table):
    with pytest.raises(WorkloadError, match="no column"):
        list(opened(tmp_path / "a.csv", table, as_text))


def test_one_record_that_holds_a_list_is_not_taken_for_a_wrapper(tmp_path):
    record = json.dumps({"body": "the post", "comments": [{"text": "a comment"}]})
    assert texts(opened(tmp_path / "a.json", record, columns={"text": "body"})) == ["the post"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", '{"text": "a"}\n\n{"text": \n{"text": "b"}\n', "line 3: not JSON"),
        ("a.jsonl", '{"text": "a"}\n7\n{"text": "b"}\n', "line 2: not an object"),
        ("a.jsonl", '{"text": "a"}\n{"body": "x"}\n{"text": "b"}\n', "line 2: no column 'text', only 'body'"),
        ("a.jsonl", '{"text": "a"}\n{"text": null}\n{"text": "b"}\n', "line 2: 'text' is null"),
        ("a.jsonl", '{"text": "a"}\n{"text": "\\ud800"}\n{"text": "b"}\n', "line 2: .* surrogate"),
        ("a.csv", "text\na\nx,y\nb\n", "line 3: 2 cells under 1"),
        ("a.csv", "text\na\nDear Sir,\nb\n", "line 3: 2 cells under 1"),
        ("a.jsonl", '{"text": "a"}\n{"text": NaN}\n{"text": "b"}\n', "line 2: 'text' is null"),
        ("a.jsonl", '{"text": "a"}\n{"text": "x", "text": "y"}\n{"text": "b"}\n', "line 2: .*'text' twice"),
        ("a.txt", b"a\ncaf\xe9\nb\n", "line 2: .*`encoding`"),
    ],
)
def test_a_broken_line_is_named_or_skipped_and_counted(tmp_path, name, content, message):
    with pytest.raises(WorkloadError, match=f"{name}, {message}.*skip_broken_lines"):
        list(opened(tmp_path / name, content, as_text))
    records = opened(tmp_path / name, content, as_text, skip_broken_lines=True)
    assert texts(records.train()) == texts(records.train()) == ["a", "b"]
    assert records.skipped == {str(tmp_path / name): 1}


UNREADABLE = {
    "cut.jsonl.gz": (gzip.compress(jsonl(TEXTS[:9]))[:-20], "to its end"),
    "cut.jsonl.zst": (zstandard.compress(jsonl(TEXTS[:9]))[:-20], "to its end"),
    "cut-frame.jsonl.zst": ((zstandard.compress(jsonl(TEXTS[:9])) * 2)[:-1], "to its end"),
    "damaged.jsonl.zst": (zstandard.compress(jsonl(TEXTS[:9])) + b"not a frame", "to its end"),
    "cut.json": ('[{"text": "a"},\n{"text": "b"}', "line 2: .*no closing"),
    "cut.parquet": (b"PAR1 and no more", "not a whole Parquet"),
    "quote.csv": ('text\n"a\nb\nc\n', "line 2: a quote"),
    "twice.csv": ("text,Text\na,b\n", "two columns"),
    "twice.json": ('[{"text": "a"},\n{"text": "b", "text": "c"}]', "line 2: .*'text' twice"),
    "pointer.txt": ("version https://git-lfs.github.com/spec/v1\noid sha256:0f\nsize 9\n", "git lfs pull"),
    "all.jsonl": ("a\nb\n", "every line"),
    "empty.jsonl": ("", "no records"),
    "sheet.xlsx": ("", "Save its sheet as CSV"),
    "sheet.pdf": ("", "does not tell its format"),
    "missing.jsonl": (None, "matches no file"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_a_file_that_cannot_be_read_whole_is_an_error_even_when_skipping(tmp_path, name):
    content, message = UNREADABLE[name]
    with pytest.raises(WorkloadError, match=message):
        list(opened(tmp_path / name, content, skip_broken_lines=True).train())


def test_another_encoding_reads_when_named(tmp_path):
    assert texts(opened(tmp_path / "a.txt", b"caf\xe9", encoding="cp1252")) == ["café"]


@pytest.mark.parametrize(
    ("count", "share", "held_out"), [(1, 0.5, 0), (2, 0.05, 1), (10, 0.01, 1), (100, 0.1, 10)]
)
def test_small_data_gets_its_exact_share_of_validation(tmp_path, count, share, held_out):
    records = opened(write_texts(tmp_path / "a.jsonl", map(str, range(count))), val_share=share)
    assert (len(list(records.train())), len(list(records.validation()))) == (count - held_out, held_out)


def test_content_decides_the_side_whatever_the_order_or_the_files(tmp_path):
    words = [f"word {number}" for number in range(2000)]
    whole = opened(write_texts(tmp_path / "whole.jsonl", words), val_share=0.1)
    write_texts(tmp_path / "parts/a.jsonl", words[::-2])
    write_texts(tmp_path / "parts/b.jsonl.gz", words)
    parts = opened(tmp_path / "parts/*.jsonl*", val_share=0.1)
    held_out = set(texts(whole.validation()))
    assert 150 < len(held_out) < 250
    assert set(texts(parts.validation())) == held_out == set(words) - set(texts(parts.train()))


@pytest.mark.parametrize("layout", ["{}.jsonl", "{}/part.jsonl", "data/wiki-{}-00.jsonl"])
def test_a_divided_folder_keeps_its_splits(tmp_path, layout):
    for split in ("train", "validation", "test"):
        write_texts(tmp_path / layout.format(split), [split])
    (tmp_path / "README.md").write_text("about")
    records = opened(tmp_path, val_share=0.5)
    assert (texts(records.train()), texts(records.validation())) == (["train"], ["validation"])


def test_own_data_wins_over_an_earlier_stage_which_wins_over_the_fallback(tmp_path):
    own, val, corpus, fallback = (write_texts(tmp_path / f"{name}.jsonl", [name]) for name in "abcd")
    source = DataSource(fallback=str(fallback), val_dir=str(val))
    assert texts(Records.open(source)) == ["d", "b"]
    assert texts(Records.open(source, corpus).train()) == ["c"]
    assert texts(Records.open(source.model_copy(update={"train_dir": str(own)}), corpus).train()) == ["a"]


@pytest.mark.parametrize("name", BUILTINS)
def test_builtin_data_has_two_sides_that_share_nothing(name):
    records = opened(f"builtin:{name}", val_share=0.05)
    train, validation = ({json.dumps(r) for r in side} for side in (records.train(), records.validation()))
    assert len(train) > 100 and len(validation) > 5 and not train & validation


def test_reading_text_formats_imports_no_training_stack(tmp_path):
    for name in ("clean.jsonl", "clean.csv"):
        (tmp_path / name).write_text(AWKWARD[name], encoding="utf-8")
    program = (
        "import sys; from tests.support.data_stages import records_at; list(records_at(sys.argv[1]));"
        "print({'numpy', 'pyarrow', 'datasets', 'torch', 'xopen', 'huggingface_hub'} & set(sys.modules))"
    )
    root = Path(__file__).parents[3]
    assert (
        subprocess.check_output([sys.executable, "-c", program, tmp_path], cwd=root, text=True) == "set()\n"
    )


def test_chats_are_read_from_a_sheet_and_from_sharegpt_and_other_files_are_passed_by(tmp_path):
    turns = [{"role": "User", "content": "Hi"}, {"role": "Assistant", "content": "Hello"}]
    cell = json.dumps(turns).replace('"', '""')
    for name in ("Train.csv", "Testing.csv"):
        (tmp_path / name).write_text(f'Messages\r\n"{cell}"\r\n')
    (tmp_path / "~$Train.csv").write_bytes(b"\x05owner\0\0")
    shared = [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]
    (tmp_path / "train.jsonl").write_text(json.dumps({"messages": shared}))

    chat = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    assert list(records_at(str(tmp_path), shape=as_example)) == [{"messages": chat}] * 2
