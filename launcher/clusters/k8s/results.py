"""Reads records, logs and outputs from where the pods wrote them."""

import atexit
import json
import os
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import write_atomically
from launcher.bootstrap import file_stream
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.start import LAID_OUT
from launcher.bootstrap.k8s.turns import Object
from launcher.bundle import PACKAGE
from launcher.clusters.base import LogChunk
from launcher.clusters.download import download_stage
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import diagnosis, kueue, pod_logs
from launcher.clusters.k8s.names import POD
from launcher.clusters.k8s.pod_logs import CHUNK_BYTES
from launcher.clusters.k8s.pods import reader_source, with_small_resources
from launcher.clusters.k8s.sending import explained, lacks_resources
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.storage import ADD_A_CLAIM
from validations.errors import ClusterError, UsageError

_RESULTS = ["metrics.jsonl", records.SAMPLES_FILE, records.ROLLBACKS_FILE, "logs", "output"]
_READER_START_SECONDS = 600
"""A reader pod may take this long to start, since its image may have to be pulled."""
_STATUS_SECONDS = 30
_PATHS_A_REQUEST = 100
"""No request holds more, since the paths travel in its URL."""


_READERS: dict[tuple[object, ...], tuple[str, float]] = {}
"""These are the reader pods of this process, each with its name and when it was made."""


@dataclass(frozen=True)
class _OnTheVolume:
    offset: int


class Results:
    """Reads through a pod of the run while one lives, else through a reader pod that lasts as long as this process."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._cut: set[str] = set()
        """A stream from each of these pods was cut. One that has ended looks alive for a moment."""

    @cached_property
    def _reader_key(self) -> tuple[object, ...]:
        """The runs of a sweep share a reader where they have the same volumes."""
        spec = next((pod["spec"] for pod in self.site.shared("reader")), None)
        mounts = spec and json.dumps([spec["volumes"], spec["containers"][0]["volumeMounts"]])
        return self.site.family, self.site.api.context, self.site.api.namespace, mounts

    @cached_property
    def are_on_a_volume(self) -> bool:
        return bool(self.site.shared("reader"))

    @property
    def are_here(self) -> bool:
        """Returns whether the pods write to this very run folder, where a copy would replace their open files."""
        return any(self.site.run.folder.glob(f"{LAID_OUT}*"))

    @cached_property
    def _python_and_folder(self) -> tuple[str, str]:
        own = next(stage for stage in self.site.run.record.stages if not stage.reused_from)
        stage = self.site.stage(own.name)[-1]
        command = self.site.kind.pod_template(stage)["spec"]["containers"][0]["command"]
        return command[0].replace("$$", "$"), posixpath.dirname(command[-1].replace("$$", "$"))

    def _living_pod(self, stage: str) -> Object | None:
        pods = self.site.pods()
        if self.are_on_a_volume:
            able = [pod for name in (stage, *self.site.run.stage_names) for pod in pods[name]]
        else:
            able = [pod for pod in pods[stage] if self.site.kind.node_of(pod) == 0]
        return next(filter(diagnosis.is_running, able), None)

    def _create_reader(self) -> Object:
        """Gives the pod CPUs and memory of its own if a quota, which may be newer than the run, insists."""
        [reader] = self.site.shared("reader")
        try:
            try:
                return self.site.api.create(reader)
            except RefusalError as refusal:
                if not lacks_resources(refusal):
                    raise
            return self.site.api.create(with_small_resources(reader))
        except RefusalError as refusal:
            raise explained(reader, refusal) from refusal

    def _reader_pod(self, timeout: float) -> Object:
        api = self.site.api
        name, started = _READERS.get(self._reader_key, ("", 0.0))
        pod = api.get(POD, name) if name else None
        if not pod or pod["status"]["phase"] not in ("Pending", "Running"):
            pod = self._create_reader()
            name, started = _READERS[self._reader_key] = pod["metadata"]["name"], time.monotonic()
            atexit.register(self._leave)
        while pod and not diagnosis.is_running(pod):
            waited = time.monotonic() - started
            why = diagnosis.diagnose_pending(api.warnings, pod) or diagnosis.diagnose_failure(pod)
            if waited > timeout or (why and waited > _STATUS_SECONDS / 2):
                if kueue.is_queued(pod):
                    why = f"it {kueue.why_queued(pod, kueue.workloads(api, pod))}"
                raise ClusterError(
                    f"the pod that reads the results volume does not start: {why or 'timed out'}"
                )
            time.sleep(0.2)
            pod = api.get(POD, name)
        if not pod:
            raise ClusterError("the pod that reads the results volume was deleted. Try again.")
        return pod

    def dismiss_reader(self) -> None:
        if _READERS and (reader := _READERS.pop(self._reader_key, None)):
            with suppress(ClusterError):  # it also ends by itself
                self.site.api.delete(POD, reader[0])

    def _leave(self) -> None:
        self.site.api.retry_pauses = ()
        self.dismiss_reader()

    def _command(self, verb: str, stage: str, *arguments: object) -> list[str]:
        python, folder = self._python_and_folder
        return [python, "-IS", "-c", reader_source(), verb, f"{folder}/{stage}", *map(str, arguments)]

    def _stream(self, pod: Object, verb: str, stage: str, *arguments: object) -> Iterator[bytes]:
        return self.site.api.execute(pod, self._command(verb, stage, *arguments))

    def _pods_to_try(self, stage: str, timeout: float = _READER_START_SECONDS) -> Iterator[Object]:
        """A stage's pod may end in the middle of a reading."""
        pod = self._living_pod(stage)
        if pod and not (self.are_on_a_volume and pod["metadata"]["name"] in self._cut):
            yield pod
        if self.are_on_a_volume:
            yield self._reader_pod(timeout)

    def _ask(
        self, verb: str, stage: str, *arguments: object, timeout: float = _READER_START_SECONDS
    ) -> bytes:
        failure = None
        for pod in self._pods_to_try(stage, timeout):
            try:
                return b"".join(self._stream(pod, verb, stage, *arguments))
            except ClusterError as error:
                if isinstance(error, RefusalError) and error.is_denial:
                    raise
                failure = error
        if failure:
            raise failure
        return b""

    def record(self, stage: str, through: Object | None = None) -> dict[str, Any] | None:
        """Returns the stage's record, or None if there is none or it cannot be had soon."""
        if self.are_here:
            return records.read_record(self.site.run.folder / stage)
        try:
            return self.stored_record(stage, through)
        except ClusterError:
            return None

    def stored_record(self, stage: str, through: Object | None = None) -> dict[str, Any] | None:
        """Returns the record as the pods have it, or raises ClusterError if that cannot be read soon."""
        if through:
            answer = b"".join(self._stream(through, "record", stage))
        else:
            answer = self._ask("record", stage, timeout=_STATUS_SECONDS)
        record: dict[str, Any] | None = json.loads(answer or "null")
        return record

    def cancel(self, stage: str, grace: int) -> dict[str, Any] | None:
        """Tells the stage's first agent that the run is cancelled. Returns its record, if it has a living pod."""
        if self.are_here:
            return self.record(stage)
        pod = self._living_pod(stage)
        record: dict[str, Any] | None = pod and json.loads(
            b"".join(self._stream(pod, "cancel", stage, grace))
        )
        return record

    def folder_of(self, stage: str) -> str:
        """Returns the stage's folder as the pods see it."""
        return f"{self._python_and_folder[1]}/{stage}"

    def records_in(self, folders: Sequence[str], stage: str, through: Object | None) -> dict[str, Any]:
        """Returns the records in these stage folders, which may belong to any runs on this volume."""
        pod = through or self._reader_pod(_STATUS_SECONDS)
        return dict(json.loads(b"".join(self._stream(pod, "records_in", stage, *folders))))

    def log(self, stage: str, node: int, cursor: Any) -> LogChunk | None:
        """Returns None if only the local run folder can have the log."""
        if not cursor and self.are_here:
            return None
        if not cursor and self._is_yet_to_start(stage):
            return LogChunk("", None)
        if self.are_on_a_volume and not isinstance(cursor, pod_logs.Cursor):
            start = cursor.offset if cursor else 0
            try:
                data = self._ask("read", stage, records.log_file(Path(), node), start, CHUNK_BYTES)
            except ClusterError:
                # Without the right to exec, or a place for a reader, the pod's own output serves.
                if cursor or not (chunk := self._pod_log(stage, node, None)):
                    raise
                return chunk
            if data or cursor:
                data = pod_logs.whole_lines(data)
                return LogChunk(data.decode(errors="replace"), _OnTheVolume(start + len(data)))
            if any(map(diagnosis.is_running, self._pods_of(stage, node))):
                return LogChunk("", None)  # it is about to write the file
        return self._pod_log(stage, node, cursor)

    def _is_yet_to_start(self, stage: str) -> bool:
        site = self.site
        item = site.api.get(site.kind.resource, site.names.of(stage))
        if not item or turns.ending(item) or (item.get("status") or {}).get("failed"):
            return False
        return all(map(diagnosis.is_yet_to_start, site.pods()[stage]))

    def _pods_of(self, stage: str, node: int) -> list[Object]:
        return [pod for pod in self.site.pods()[stage] if self.site.kind.node_of(pod) == node]

    def _pod_log(self, stage: str, node: int, cursor: pod_logs.Cursor | None) -> LogChunk | None:
        def read_file(pod: Object, start: int) -> bytes:
            return b"".join(
                self._stream(pod, "read", stage, records.log_file(Path(), node), start, CHUNK_BYTES)
            )

        if not (pods := self._pods_of(stage, node)) and not cursor:
            return None
        return pod_logs.read(self.site.api, pods, cursor, None if self.are_on_a_volume else read_file)

    def keep_pod_logs(self, stage: str) -> None:
        """Copies the pods' output here, unless `fetch` has brought more of the log while they lived."""
        for node in range(self.site.run.stage(stage).nodes):
            outputs = (pod_logs.read(self.site.api, [pod], None, None) for pod in self._pods_of(stage, node))
            text = "".join(output.text for output in outputs).encode()
            file = records.log_file(self.site.run.folder / stage, node)
            if len(text) > (file.stat().st_size if file.exists() else 0):
                write_atomically(file, text, parents=True)

    def fetch(self, stage: str) -> None:
        if self.are_here:
            return
        if not self.are_on_a_volume and not self._living_pod(stage):
            self.keep_pod_logs(stage)
            raise ClusterError(
                f"the run has no volume, so the outputs of {stage} last only while its pod runs. Its record and "
                f"logs are here now. Next time, add {ADD_A_CLAIM}."
            )
        folder = self.site.run.folder / stage
        # Until the stage is over it has no record here, since one would be taken for its last.
        tops = [*_RESULTS, records.RECORD_FILE] if (folder / records.RECORD_FILE).exists() else _RESULTS
        download_stage(partial(self._far_end, stage), self.folder_of(stage), tops, folder)

    def _far_end(self, stage: str, arguments: Sequence[str], request: bytes) -> Iterator[bytes]:
        pod = next(self._pods_to_try(stage), None)
        if not pod:
            raise file_stream.CutError("its pod has ended, and the run has no volume")
        program, (verb, _, *tops) = (PACKAGE / "bootstrap/file_stream.py").read_bytes(), arguments
        try:
            command = self._command("run", stage, len(program), verb, *tops)
            yield from self.site.api.execute(pod, command, program + request)
        except ClusterError as error:
            if isinstance(error, RefusalError) and error.is_denial:
                raise
            self._cut.add(pod["metadata"]["name"])
            raise file_stream.CutError(str(error)) from error

    def sizes(self, patterns: Sequence[str]) -> dict[str, int]:
        """Returns the bytes of what matches in the run's folder, unless the launcher sees that folder itself."""
        if self.are_here or not self.are_on_a_volume:
            return {}
        return dict(json.loads(self._in_the_run_folder("sizes", patterns)))

    def remove(self, paths: Sequence[str]) -> None:
        for start in range(0, len(paths) if self.are_on_a_volume else 0, _PATHS_A_REQUEST):
            self._in_the_run_folder("remove", paths[start : start + _PATHS_A_REQUEST])

    def _in_the_run_folder(self, verb: str, paths: Sequence[str]) -> bytes:
        for path in paths:
            if os.path.isabs(path) or ".." in Path(path).parts or not Path(path).parts:
                raise UsageError(f"{path!r} is no path inside the folder of {self.site.run.folder.name}.")
        return b"".join(self._stream(self._reader_pod(_READER_START_SECONDS), verb, ".", *paths))
