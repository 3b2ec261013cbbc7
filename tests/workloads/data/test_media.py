"""Records with images, sound or video are refused by name, and no setting for broken lines lets them through."""

import json
from contextlib import chdir

import pyarrow
import pyarrow.parquet
import pytest

from launcher.config.compose import Collection
from launcher.settings.example_data import ExampleSource
from launcher.verbs import launching
from launcher.workloads.data.records import Records
from launcher.workloads.data.shapes import shape_named
from launcher.workloads.stage_run import WorkloadError
from validations.errors import ConfigError

PLAIN = {"prompt": "What is it?", "completion": "A cat."}
PICTURE = {"bytes": b"\x89PNG", "path": None}


def asking(*parts, role="user"):
    return {"messages": [{"role": role, "content": list(parts)}, {"role": "assistant", "content": "A cat."}]}


def written(folder, records, kind="jsonl"):
    file = folder / f"data.{kind}"
    if kind == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file)
    else:
        file.write_text("".join(json.dumps(record) + "\n" for record in records))
    return file


def read(file, shape="example", **settings):
    source = ExampleSource(train_dir=str(file), val_share=0, skip_broken_lines=True, **settings)
    return list(Records.open(source, shape=shape_named(shape)))


@pytest.mark.parametrize(
    ("record", "named"),
    [
        (asking({"type": "image"}, {"type": "text", "text": "What?"}), "type 'image'"),
        (asking({"type": "image_url", "image_url": {"url": "a.png"}}), "type 'image_url'"),
        (asking({"type": "input_audio", "input_audio": {"data": "AA"}}), "type 'input_audio'"),
        (asking({"type": "video", "video": "a.mp4"}, role="tool"), "type 'video'"),
        (asking({"image": {"format": "png"}}, {"text": "What?"}), "type 'image'"),
        ({"messages": [{"role": "user", "content": "What?", "images": ["a.png"]}]}, "'images' holds images"),
        ({**PLAIN, "image": "cats/1.jpg"}, "column 'image' holds images"),
        ({**PLAIN, "Image_URL": "https://example.org/1"}, "column 'image_url' holds images"),
        ({**PLAIN, "audios": ["1.wav"]}, "column 'audios' holds audio"),
    ],
)
def test_one_such_record_among_others_stops_the_reading(tmp_path, record, named):
    with pytest.raises(WorkloadError, match=rf"data.jsonl, line 2: .*{named}.*only text"):
        read(written(tmp_path, [PLAIN, record]))


@pytest.mark.parametrize("column", ["images", "photo"])
def test_pictures_in_parquet_are_refused_under_any_name_unless_they_are_left_out(tmp_path, column):
    record = {"prompt": [{"role": "user", "content": "<image>What?"}], column: [PICTURE]}
    file = written(tmp_path, [{**record, "reward_model": {"ground_truth": "cat"}}], "parquet")
    with pytest.raises(WorkloadError, match=rf"'{column}' holds images.*ignore_columns=\[{column}\]"):
        read(file, "prompt")
    assert len(read(file, "prompt", ignore_columns=[column])) == 1


def test_empty_columns_and_words_about_images_pass(tmp_path):
    records = [{**PLAIN, "images": [], "video": None, "image_id": "7", "audio": "", "file": {"path": "a.py"}}]
    assert read(written(tmp_path, records)) == [PLAIN]
    described = written(tmp_path, [{"image": "A cat on a mat.", "completion": "A cat."}])
    assert read(described, columns={"prompt": "image"})[0]["prompt"] == "A cat on a mat."


@pytest.mark.parametrize(
    "stage", [["recipes=tiny/pretrain"], ["stages=[training,grpo]", "grpo=tiny/default"]]
)
def test_local_data_is_refused_before_the_queue(launcher, stage):
    file = written(launcher.folder, [{**PLAIN, "images": [PICTURE]}], "parquet")
    overrides = [*stage, f"{stage[-1].partition('=')[0]}.model.data.train_dir={file}"]
    with chdir(launcher.folder), pytest.raises(ConfigError, match="the column 'images' holds images"):
        launching.write(launching.draft(overrides, Collection()), overrides)
    assert not launcher.results.exists()
