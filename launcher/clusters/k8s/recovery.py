"""Finds out how stages ended whose objects were removed before the launcher had seen their end."""

from pathlib import Path

from launcher.agent import records
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from validations.errors import ClusterError


def note_seen(site: Site, stage: str) -> None:
    """Notes that the stage's object was seen as it was cancelled, so that the volume has no news of it."""
    _seen_file(site, stage).touch()


def _seen_file(site: Site, stage: str) -> Path:
    return site.run.folder / stage / f".seen-{records.round_of(site.run.folder / stage)}"


def recover_records(site: Site) -> None:
    """Copies those stages' records from the volume. Without one, a stage that has succeeded would run again."""
    results, folder = Results(site), site.run.folder
    unknown = [
        stage
        for stage in site.run.job_ids()
        if not records.is_final(records.read_record(folder / stage)) and not _seen_file(site, stage).exists()
    ]
    if not unknown or results.are_here or not results.are_on_a_volume or not site.submitted_file.exists():
        return
    present = {item["metadata"]["name"] for item in site.find(site.kind.resource)}
    for stage in (stage for stage in unknown if site.names.of(stage) not in present):
        try:
            record = results.stored_record(stage)
        except ClusterError as error:
            raise ClusterError(
                f"the Job of {stage} is gone, and only the volume says how it ended, but {error} "
                "Nothing was changed."
            ) from error
        if record and records.State(record["state"]).is_over:
            records.write_record(folder / stage, record)
    # A volume that attaches to one node only must be free for the stage's pod.
    results.dismiss_reader()
