"""Many runs at once. Each kind of object is listed once, and the usual look at a run is answered from the lists."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import cast

from launcher.agent import records
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.k8s.api import Api, RefusalError
from launcher.clusters.k8s.diagnosis import is_running
from launcher.clusters.k8s.names import EVENT, RUN_LABEL, Resource
from launcher.clusters.k8s.observing import Look, Record
from launcher.clusters.k8s.results import Results
from launcher.clusters.k8s.site import Site
from launcher.runs.status import Observation
from validations.errors import ClusterError

_NAMES_A_REQUEST = 200
"""They travel in the URL."""


def observe(sites: Sequence[Site]) -> list[Mapping[str, Observation]]:
    seen: dict[Site, Mapping[str, Observation]] = {site: {} for site in sites}
    by_place: dict[Api, list[Site]] = defaultdict(list)
    for site in filter(lambda site: site.was_sent, sites):
        if site.submitted_file.exists():
            by_place[site.api].append(site)
        else:
            # Its objects may come into being while the lists are read.
            seen[site] = Look(site, Results(site)).stages()
    for api, group in by_place.items():
        lists = _Lists(api, group)
        volumes = _Volumes(group, lists)
        for site in group:
            seen[site] = Look(lists.seen_from(site), _ListedResults(site, volumes)).stages()
    return [seen[site] for site in sites]


class _Lists:
    """Stands in for the API, as far as a look uses it."""

    def __init__(self, api: Api, sites: Sequence[Site]) -> None:
        self._api = api
        named = f"{RUN_LABEL} in ({','.join(site.names.run for site in sites)})"
        self._selector = named if len(sites) <= _NAMES_A_REQUEST else RUN_LABEL
        self._found: dict[Resource, dict[str, list[Object]]] = {}

    def seen_from(self, site: Site) -> Site:
        listed = Site(site.settings, site.run)
        listed.api = cast(Api, self)
        return listed

    def find(self, resource: Resource, **query: str) -> list[Object]:
        [selector] = query.values()
        return self._index(resource).get(selector, [])

    def get(self, resource: Resource, name: str) -> Object | None:
        return next(iter(self._index(resource).get(name, ())), None)

    def _index(self, resource: Resource) -> dict[str, list[Object]]:
        """By name, and by the selector that a look at one run would send."""
        if resource not in self._found:
            index = self._found[resource] = defaultdict(list)
            if resource == EVENT:
                with suppress(RefusalError):
                    for event in self._api.find(EVENT, fieldSelector="type=Warning"):
                        index[f"involvedObject.uid={event['involvedObject'].get('uid')},type=Warning"] += [
                            event
                        ]
            else:
                for item in self._api.find(resource, labelSelector=self._selector):
                    index[item["metadata"]["name"]] += [item]
                    index[f"{RUN_LABEL}={item['metadata']['labels'][RUN_LABEL]}"] += [item]
        return self._found[resource]


class _ListedResults(Results):
    def __init__(self, site: Site, volumes: "_Volumes") -> None:
        super().__init__(site)
        self._volumes = volumes

    def record(self, stage: str, through: Object | None = None) -> Record | None:
        if self._are_here:
            return super().record(stage)
        return self._volumes.record(self, self._site, stage, bool(through)) if self.are_on_a_volume else None


class _Volumes:
    """When one record is needed, those of the whole sweep are read along with it."""

    def __init__(self, sites: Sequence[Site], lists: _Lists) -> None:
        self._sites, self._lists = sites, lists
        self._read: dict[str, dict[str, Record]] = {}
        self._tried_a_stage_pod: set[str] = set()

    def record(self, results: Results, site: Site, stage: str, is_going: bool) -> Record | None:
        """Through any point's pod. A reader pod is made only for a stage that is over."""
        family = site.family
        if family not in self._tried_a_stage_pod:
            self._tried_a_stage_pod.add(family)
            with suppress(ClusterError):  # it may just have ended
                if pod := next(self._living_pods(family), None):
                    self._read[family] = self._read_all(results, family, stage, pod)
        if family not in self._read and not is_going:
            self._read[family] = {}
            with suppress(ClusterError):
                self._read[family] = self._read_all(results, family, stage, None)
        return self._read.get(family, {}).get(results.folder_of(stage))

    def _living_pods(self, family: str) -> Iterator[Object]:
        for site in (site for site in self._sites if site.family == family):
            pods = self._lists.seen_from(site).pods()
            yield from (pod for stage in site.run.stage_names for pod in pods[stage] if is_running(pod))

    def _read_all(
        self, results: Results, family: str, stage: str, through: Object | None
    ) -> dict[str, Record]:
        folders = [
            Results(site).folder_of(name)
            for site in self._sites
            for name in site.run.stage_names
            if site.family == family and not records.is_final(records.read_record(site.run.folder / name))
        ]
        found: dict[str, Record] = {}
        for start in range(0, len(folders), _NAMES_A_REQUEST):
            found |= results.records_in(folders[start : start + _NAMES_A_REQUEST], stage, through)
        return found
