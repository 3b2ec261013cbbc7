"""Runs the hub's mirror in a pod of the test bed, whose pods reach nothing outside the cluster."""

from pathlib import Path

from tests.support import hub_mirror
from tests.support.kubernetes import submit
from tests.support.waiting import until

_SERVING = """
import os, socket, time

output = Path(os.environ["LAUNCHER_OUTPUT_DIR"])
(model := output / "model").mkdir()
(model / "config.json").write_text("{}")
(model / "model.safetensors").write_text("the weights")
answer = Mirror.answer

def answer_when_let(self, method, path, token):
    while token == APPROVED and path.endswith(".safetensors") and not (output / "go").exists():
        time.sleep(0.1)
    return answer(self, method, path, token)

Mirror.answer = answer_when_let
models = {"lab/gated": model, "lab/open": model}
with mirroring(models, ("lab/gated",), socket.gethostbyname(socket.gethostname())) as hub:
    (output / "draft").write_text(hub.url)
    (output / "draft").rename(output / "url")
    threading.Event().wait()
"""


class PodHub:
    """Serves the models lab/gated and lab/open, and holds their weights back from an approved token until `let_go`."""

    def __init__(self, k8s, write):
        source = Path(hub_mirror.__file__).read_text() + _SERVING
        self.run = submit(write(source, "training_cfg.run.nodes=1"))
        self._output = k8s.volume / "results" / self.run.name / "training/output"

    @property
    def url(self):
        until((self._output / "url").exists)
        return (self._output / "url").read_text()

    def let_go(self):
        (self._output / "go").touch()
