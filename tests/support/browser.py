"""Headless Chromium with no network, driven over its DevTools pipe."""

import base64
import json
import os
import shutil
import subprocess
from contextlib import contextmanager

from tests.support.testbeds import unavailable
from tests.support.waiting import until

FLAGS = [
    *("--headless", "--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync", "--host-resolver-rules=MAP * ~NOTFOUND"),
    *("--hide-scrollbars", "--remote-debugging-pipe"),
]


class Browser:
    def __init__(self, process):
        self._process, self._unread, self._calls, self._session = process, b"", 0, {}
        self._events = []
        target = self.call("Target.createTarget", url="about:blank")
        self._session = self.call("Target.attachToTarget", **target, flatten=True)
        for domain in ("Runtime", "Log", "Network"):
            self.call(f"{domain}.enable")

    def call(self, method, **params):
        self._calls += 1
        request = {"id": self._calls, "method": method, "params": params, **self._session}
        self._process.stdin.write(json.dumps(request).encode() + b"\0")
        self._process.stdin.flush()
        while (message := self._receive()).get("id") != self._calls:
            self._events.append(message)
        assert "error" not in message, message
        return message["result"]

    def _receive(self):
        while b"\0" not in self._unread:
            data = self._process.stdout.read1()
            assert data, "Chromium has gone"
            self._unread += data
        message, _, self._unread = self._unread.partition(b"\0")
        return json.loads(message)

    def open(self, file, width=1240, height=900):
        self._events.clear()
        size = {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": False}
        self.call("Emulation.setDeviceMetricsOverride", **size)
        self.call("Page.navigate", url=file.as_uri())
        until(lambda: self.value("[location.href, document.readyState]") == [file.as_uri(), "complete"])

    def value(self, expression):
        answer = self.call("Runtime.evaluate", expression=expression, returnByValue=True)
        assert "exceptionDetails" not in answer, answer
        return answer["result"].get("value")

    def each(self, selector, expression="e.textContent"):
        return self.value(f"[...document.querySelectorAll({json.dumps(selector)})].map(e => {expression})")

    def complaints(self):
        """Since the page was opened: exceptions, logged errors, and requests for anything but the page."""
        return [
            event
            for event in self._events
            if event["method"] == "Runtime.exceptionThrown"
            or event["params"].get("entry", {}).get("level") == "error"
            or (event["method"] == "Network.requestWillBeSent" and event["params"]["type"] != "Document")
        ]

    def screenshot(self, file):
        file.write_bytes(base64.b64decode(self.call("Page.captureScreenshot")["data"]))


@contextmanager
def chromium(profile):
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        unavailable("chromium is not on PATH")
    # Chromium will not start as root with its sandbox.
    command = [program, *FLAGS, f"--user-data-dir={profile}", *["--no-sandbox"] * (os.geteuid() == 0)]
    # It reads descriptor 3 and writes to 4, and ends when 3 is closed.
    wired = ["sh", "-c", 'exec "$@" 3<&0 4>&1 </dev/null >/dev/null 2>&1', "sh", *command]
    with subprocess.Popen(wired, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield Browser(process)
        finally:
            process.terminate()
