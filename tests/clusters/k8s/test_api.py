"""The connection to an API that is away, refuses, or is not configured."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from launcher.clusters.k8s.api import Api
from validations.errors import ClusterError

pytestmark = pytest.mark.slow


@pytest.fixture
def answers(tmp_path, monkeypatch):
    """The statuses that the server will give, in order. None drops the connection."""
    statuses = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if status := statuses.pop(0):
                self.send_response(status)
                self.end_headers()
                self.wfile.write(json.dumps({"message": self.headers["Authorization"]}).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        config = {
            "current-context": "mine",
            "contexts": [{"name": "mine", "context": {"cluster": "c", "user": "u", "namespace": "team"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "u", "user": {"token": "abc"}}],
        }
        (tmp_path / "config").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setattr(Api, "retry_pauses", (0, 0, 0))
        yield statuses
        server.shutdown()


def test_an_api_that_is_briefly_away_is_asked_again(answers):
    answers += [None, 503, 429, 200]
    api = Api(None, None)
    assert api.call("GET", "/version") == {"message": "Bearer abc"}
    assert (api.context, api.namespace) == ("mine", "team")


@pytest.mark.parametrize(("statuses", "words"), [([None] * 4, "does not answer"), ([401], "Log in again")])
def test_one_that_stays_away_or_refuses_gets_a_cure(answers, statuses, words):
    answers += statuses
    with pytest.raises(ClusterError, match=words):
        Api(None, None).call("GET", "/version")


@pytest.mark.parametrize("text", [None, "", "just text", "[1]", "users: [token: abc", "contexts: []"])
def test_a_missing_or_broken_kubeconfig_gets_a_cure(tmp_path, monkeypatch, text):
    if text is not None:
        (tmp_path / "config").write_text(text)
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    with pytest.raises(ClusterError, match="Set KUBECONFIG") as refusal:
        Api(None, None)
    assert "token: abc" not in str(refusal.value)
