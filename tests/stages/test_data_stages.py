import json

import pytest

from launcher.plan import Artifact
from launcher.workloads.data.prepared import PreparedDataset
from tests.support.data_stages import TEXTS, jsonl, report
from tests.support.driver import ROOT
from tests.support.file_server import serve

STAGES = ("data_preparation", "download", "quality_filtering")
CHOICES = [
    (stage, f"{path.parent.name}/{path.stem}")
    for stage in STAGES
    for path in sorted((ROOT / "recipes_collection" / stage).glob("*/*.yaml"))
]
PREPARE = "stages=[data_preparation]"


@pytest.mark.parametrize(("stage", "choice"), CHOICES)
def test_each_config_plans_as_a_cpu_job_that_names_its_packages(launcher, stage, choice):
    own_data = choice in ("generic/custom", "generic/gopher", "generic/web", "generic/deduplicate")
    data = [f"{stage}.data.train_dir={launcher.write('a.txt', 'a')}"] * own_data
    overrides = [f"stages=[{stage}]", f"{stage}={choice}", f"{stage}.run.nodes=3", *data]
    (job,) = launcher.plan(*overrides, "cluster=slurm", "instance_type=p5.48xlarge").jobs
    assert (job.device, job.nodes, job.devices_per_node) == ("cpu", 3, 0)
    assert job.packages and "torch" not in job.packages


def test_later_stages_connect_to_what_was_downloaded(launcher):
    _, filtering, preparation = launcher.plan(
        "stages=[download,quality_filtering,data_preparation]",
        "download.model.source=owner/model",
        "download.dataset.source=owner/data",
    ).jobs
    assert [(given.kind, given.stage) for given in (*filtering.inputs, *preparation.inputs)] == [
        (Artifact.CORPUS, "download"),
        (Artifact.CORPUS, "quality_filtering"),
        (Artifact.MODEL, "download"),
    ]


@pytest.mark.parametrize(("typed", "shards"), [("7", [7]), ("1-3", [1, 2, 3]), ("[0-1,29]", [0, 1, 29])])
def test_pile_shards_are_chosen_by_number_and_range(launcher, typed, shards):
    (job,) = launcher.plan(
        PREPARE, "data_preparation=gpt3/pile", f"data_preparation.pile.shards={typed}"
    ).jobs
    assert job.config["pile"]["shards"] == shards


def test_norwegian_is_a_language_and_not_false(launcher):
    (job,) = launcher.plan(PREPARE, "data_preparation=mt5/mc4", "data_preparation.mc4.languages=[no,de]").jobs
    assert job.config["mc4"]["languages"] == ["no", "de"]


@pytest.mark.parametrize(
    ("stage", "choice", "overrides", "message"),
    [
        ("data_preparation", None, [], "data_preparation.data.train_dir"),
        ("data_preparation", None, ["data.train_dir=builtin:python_refrence"], "builtin:python_reference?"),
        ("data_preparation", None, ["data.train_dir=s3://bucket/a.jsonl"], "SageMaker channel"),
        ("data_preparation", "generic/tiny", ["data.encoding=utf-9"], "not a text encoding"),
        ("data_preparation", "generic/tiny", ["tokenizer.sentinels=800"], "at least 1060"),
        ("data_preparation", "gpt3/pile", ["pile.shards=28-30"], "0 to 29"),
        ("data_preparation", "mt5/mc4", ["mc4.languages=[he]"], "iw"),
        ("data_preparation", "mt5/mc4", ["mc4.weights.de=2"], "does not match mc4.languages"),
        ("download", None, [], "nothing to download"),
        ("download", None, ["model.source=/models/mine"], "neither owner/name"),
        ("download", None, ["model.source=http://127.0.0.1/a.zip", "model.revision=v1"], "only to a name on"),
        ("download", "dataset/wikitext", ["dataset.include=a.csv"], "not both"),
        ("quality_filtering", None, [], "quality_filtering.data.train_dir"),
    ],
)
def test_a_mistake_is_refused_before_submission(launcher, stage, choice, overrides, message):
    chosen = [f"{stage}={choice}"] if choice else []
    assert message in launcher.refused(f"stages=[{stage}]", *chosen, *(f"{stage}.{o}" for o in overrides))


@pytest.mark.slow
def test_a_download_is_filtered_and_prepared_with_no_path_typed(launcher, tmp_path):
    with serve(tmp_path / "site") as server:
        urls = [
            server.put(f"{name}.jsonl", jsonl(TEXTS[start : start + 60]))
            for name, start in [("a", 0), ("b", 40)]
        ]
        server.cuts = [1000]
        run = launcher.launch(
            "stages=[download,quality_filtering,data_preparation]",
            f"download.dataset.source={json.dumps(urls)}",
            "quality_filtering=generic/tiny",
            "quality_filtering.run.workers=2",
            "data_preparation=generic/tiny",
        )
    filtered, prepared = report(run / "quality_filtering/output"), report(run / "data_preparation/output")
    assert filtered["read"] == 120 and filtered["dropped"]["duplicate/exact"] > 0
    assert prepared["train_documents"] + prepared["validation_documents"] == filtered["kept"]
    assert len(PreparedDataset.load(run / "data_preparation/output").split("validation")) > 0
