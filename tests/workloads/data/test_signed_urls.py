"""Data at a signed URL is read, and the signature stands in no file."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.config.test_secrets import files_holding

SIGNATURE = "5ecre7%2Bsig"
SOURCE = "download.dataset.source"


class Bucket(BaseHTTPRequestHandler):
    def do_GET(self):
        login = "Basic " + base64.b64encode(b"me:5ecre7+sig").decode()
        is_signed = self.path == f"/a.jsonl?X-Amz-Date=2&X-Amz-Signature={SIGNATURE}"
        if not is_signed and self.headers["Authorization"] != login:
            return self.send_error(403)
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'{"text": "for a few"}\n')
        return None


@pytest.fixture
def bucket():
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def download(url):
    return "stages=[download]", f"{SOURCE}={url}", "max_restarts=0"


def test_a_dry_run_stores_no_signature_and_names_the_variable_to_export(launcher):
    run = launcher.dry_run("recipes.model.data.train_dir=https://host/a.jsonl?X-Amz-Signature=5ecre7")
    (variable,) = json.loads((run / "run.json").read_text())["secrets"]
    assert files_holding(run, "5ecre7") == [] and run.stat().st_mode & 0o077 == 0
    assert f"export it as {variable}" in launcher.refused(config_path=run)


@pytest.mark.slow
def test_a_signature_that_has_expired_is_renewed_at_a_resume(launcher, bucket):
    run = launcher.launch(*download(f"http://{bucket}/a.jsonl?X-Amz-Date=1&X-Amz-Signature=0ld5ig"), expect=1)
    launcher.cli("resume", run, f"{SOURCE}=http://{bucket}/a.jsonl?X-Amz-Date=2&X-Amz-Signature={SIGNATURE}")
    launcher.cli("report", run)
    assert files_holding(run / "download/output", "for a few")
    assert files_holding(run, "0ld5ig") == files_holding(run, "5ecre7") == []


@pytest.mark.slow
def test_a_password_in_the_address_is_sent_as_a_login(launcher, bucket):
    url = f"http://me:{SIGNATURE}@{bucket}/a.jsonl"
    run = launcher.dry_run(*download(url))
    (variable,) = json.loads((run / "run.json").read_text())["secrets"]
    launcher.cli("submit", run, env={variable: url})
    assert files_holding(run / "download/output", "for a few") and files_holding(run, "5ecre7") == []
