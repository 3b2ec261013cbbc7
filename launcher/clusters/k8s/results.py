"""Reads records, logs and outputs from where the pods wrote them."""

import atexit
import json
import os
import posixpath
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from launcher.agent import records
from launcher.agent.files import atomic_file, write_atomically
from launcher.bootstrap.k8s import turns
from launcher.bootstrap.k8s.start import LAID_OUT
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.base import LogChunk
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s import diagnosis, kueue
from launcher.clusters.k8s.names import POD
from launcher.clusters.k8s.pods import reader_source
from launcher.clusters.k8s.site import Site
from launcher.clusters.k8s.storage import ADD_A_CLAIM
from validations.errors import ClusterError, UsageError

_LOG_BYTES = 4 * 2**20
_READER_START_SECONDS = 600
"""A reader pod may take this long to start, since its image may have to be pulled."""
_STATUS_SECONDS = 30
_PATHS_A_REQUEST = 100
"""No request holds more, since the paths travel in its URL."""


_READERS: dict[tuple[object, ...], tuple[str, float]] = {}
"""These are the reader pods of this process, each with its name and when it was made."""


class Results:
    """Reads through a pod of the run while one lives, else through a reader pod that lasts as long as this process."""

    def __init__(self, site: Site) -> None:
        self.site = site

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

    def _reader_pod(self, timeout: float) -> Object:
        api = self.site.api
        name, started = _READERS.get(self._reader_key, ("", 0.0))
        pod = api.get(POD, name) if name else None
        if not pod or pod["status"]["phase"] not in ("Pending", "Running"):
            pod = api.create(self.site.shared("reader")[0])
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

    def _stream(self, pod: Object, verb: str, stage: str, *arguments: object) -> Iterator[bytes]:
        python, folder = self._python_and_folder
        command = [python, "-IS", "-c", reader_source(), verb, f"{folder}/{stage}", *map(str, arguments)]
        return self.site.api.execute(pod, command)

    def _pods_to_try(self, stage: str, timeout: float = _READER_START_SECONDS) -> Iterator[Object]:
        """A stage's pod may end in the middle of a reading."""
        if pod := self._living_pod(stage):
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
                if isinstance(error, RefusalError) and error.status == 403:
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
        """Returns None if only the local run folder can have the log. The cursor is a source and an offset in it."""
        source, start = cursor or (None, 0)
        if not source and self.are_here:
            return None
        if not source and self._is_yet_to_start(stage):
            return LogChunk("", None)
        if self.are_on_a_volume and source in (None, "volume"):
            try:
                data = self._ask("read", stage, records.log_file(Path(), node), start, _LOG_BYTES)
            except ClusterError:
                # Without the right to exec, or a place for a reader, the pod's own output serves.
                if source or not (chunk := self._pod_log(stage, node, None, 0)):
                    raise
                return chunk
            if data or source:
                return _whole_lines(data, "volume", start)
        return self._pod_log(stage, node, source, start)

    def _is_yet_to_start(self, stage: str) -> bool:
        site = self.site
        item = site.api.get(site.kind.resource, site.names.of(stage))
        if not item or turns.ending(item) or (item.get("status") or {}).get("failed"):
            return False
        return all(map(diagnosis.is_yet_to_start, site.pods()[stage]))

    def _pod_log(self, stage: str, node: int, source: str | None, start: int) -> LogChunk | None:
        pods = [pod for pod in self.site.pods()[stage] if self.site.kind.node_of(pod) == node]
        if not pods:
            return None
        name = pods[-1]["metadata"]["name"]
        start = start if name == source else 0
        data = self.site.api.pod_log(pods[-1])[start:]
        return _whole_lines(data, name, start) if data or source else LogChunk("", None)

    def keep_pod_logs(self, stage: str) -> None:
        for node in range(self.site.run.stage(stage).nodes):
            if (chunk := self._pod_log(stage, node, None, 0)) and chunk.text:
                write_atomically(records.log_file(self.site.run.folder / stage, node), chunk.text)

    def fetch(self, stage: str) -> None:
        if self.are_here:
            return
        if not self.are_on_a_volume and not self._living_pod(stage):
            self.keep_pod_logs(stage)
            raise ClusterError(
                f"the run has no volume, so the outputs of {stage} last only while its pod runs. Its record and "
                f"logs are here now. Next time, add {ADD_A_CLAIM}."
            )
        for line in self._ask("results", stage).splitlines():
            name, size, changed = json.loads(line)
            if os.path.isabs(name) or ".." in Path(name).parts:
                raise ClusterError(f"the pod lists {name}, which lies outside the folder of {stage}.")
            target = self.site.run.folder / stage / name
            if name == records.RECORD_FILE and not target.exists():
                continue  # the stage is not over, and a record here is taken for its last
            if (
                not target.exists()
                or target.stat().st_size != size
                or abs(target.stat().st_mtime - changed) > 1e-3
            ):
                self._copy(stage, name, size, target)
                os.utime(target, (changed, changed))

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

    def _copy(self, stage: str, name: str, size: int, target: Path) -> None:
        problem = changed = "it changed on the way"
        try:
            for pod in self._pods_to_try(stage):
                try:
                    with atomic_file(target, parents=True) as file:
                        file.writelines(self._stream(pod, "read", stage, name, 0, size))
                        if file.tell() != size:
                            raise ClusterError(changed)
                    return
                except ClusterError as error:
                    problem = str(error)
        except OSError as error:
            problem = str(error)
        raise ClusterError(f"cannot fetch {stage}/{name}: {problem}. Fetch again; finished files are kept.")


def _whole_lines(data: bytes, source: str, start: int) -> LogChunk:
    end = data.rfind(b"\n") + 1 or (len(data) if len(data) >= _LOG_BYTES else 0)
    return LogChunk(data[:end].decode(errors="replace"), (source, start + end))
