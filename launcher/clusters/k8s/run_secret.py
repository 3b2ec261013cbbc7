"""Notes which Secret a submission has made, so that it can be deleted when the run is over.

It is known by its uid: after `resume`, another of the same name holds the secrets of a run that is going.
"""

from contextlib import suppress
from pathlib import Path

from launcher.agent.files import write_atomically
from launcher.bootstrap.k8s.turns import Object
from launcher.clusters.errors import RefusalError
from launcher.clusters.k8s.names import SECRET
from launcher.clusters.k8s.site import Site


def _file(site: Site) -> Path:
    return site.run.folder / "k8s" / "secret-uid"


def note(site: Site, stored: Object) -> None:
    write_atomically(_file(site), stored["metadata"]["uid"])


def noted(site: Site) -> Object | None:
    """Returns the Secret as bootstrap/k8s/chains.py takes it, unless the run is known to have none."""
    name = site.names.of_part("secrets")
    with suppress(OSError):
        return {"name": name, "path": SECRET.path(name), "uid": _file(site).read_text()}
    return None


def delete(site: Site, secret: Object) -> None:
    with suppress(RefusalError, OSError):  # somebody else's run can be looked at too
        site.api.delete(SECRET, secret["name"], uid=secret["uid"])
        if noted(site) == secret:
            _file(site).unlink()
