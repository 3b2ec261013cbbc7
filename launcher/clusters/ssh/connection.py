"""Keeps one session open to a login node, and opens it again when it is cut."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from launcher.bootstrap import file_stream
from launcher.bootstrap.ssh import server
from launcher.clusters.machine import Done, Machine
from launcher.runs import stamps
from validations.errors import ClusterError, UsageError

HOME = "/@HOME@"
"""This stands for the home folder there, which a dry run cannot know. It is filled in as the scripts are sent."""

_READY = "recipe-launcher is listening"
_LOADER = f"import json, sys; print('\\n{_READY}', flush=True); exec(json.loads(sys.stdin.buffer.readline()))"
_START = (
    "for python in python3 python3.{14..9}; do "
    """if "$python" -c 'import sys; sys.exit(sys.version_info < (3, 9))' 2>/dev/null; """
    f'then exec "$python" -I -X utf8 -c {shlex.quote(_LOADER)}; fi; done; '
    "echo 'it has no Python 3.9 or newer on the PATH of a login shell' >&2; exit 1\n"
)
_FINAL = re.compile("Permission denied|Host key verification|Too many authentication|no Python 3.9")
"""Trying again cannot help here, and may lock the account."""
_CUT = (EOFError, BrokenPipeError, ConnectionResetError)
_OUTAGE_SECONDS = 120


class _Session:
    """This is one `ssh` process, with the server at its far end."""

    def __init__(self, host: str) -> None:
        pipe = subprocess.PIPE
        # A login shell has the site's modules, and so Slurm, on its PATH.
        command = ["ssh", *_options(host), "--", host, "bash -l -s"]
        self._process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=pipe)
        assert self._process.stdin and self._process.stdout
        self.requests, self.answers = self._process.stdin, self._process.stdout
        self._complaints, self._is_open = deque[str](maxlen=4), False
        self._listener = threading.Thread(target=self._listen, daemon=True)
        self._listener.start()

    def _listen(self) -> None:
        for line in self._process.stderr or ():
            self._complaints.append(text := line.decode(errors="replace").strip())
            # A second factor's instructions come this way.
            if not self._is_open and sys.stderr.isatty():
                print(text, file=sys.stderr)

    def open(self) -> None:
        self.requests.write(_START.encode())
        self.requests.flush()
        # What the login shell prints comes first.
        if not any(line.strip() == _READY.encode() for line in self.answers):
            raise EOFError
        self.requests.write(json.dumps(Path(server.__file__).read_text(encoding="utf-8")).encode() + b"\n")
        self._is_open = True

    def close(self) -> str:
        """Returns the last that ssh has said."""
        with suppress(OSError):
            self.requests.close()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(0.5)
        self._process.kill()
        self._process.wait()
        self._listener.join(0.5)
        return " ".join(filter(None, self._complaints)) or "the connection was closed"


def _options(host: str) -> list[str]:
    """Returns what this use needs, and what the user's config leaves open: a shared connection, and signs of life."""
    if not shutil.which("ssh"):
        raise ClusterError("cluster.ssh needs the program ssh, which is not on the PATH.")
    shown = subprocess.run(["ssh", "-G", "--", host], capture_output=True, text=True, check=False).stdout
    config = dict(line.partition(" ")[::2] for line in shown.splitlines())
    options = ["RemoteCommand=none", "ClearAllForwardings=yes", "ForwardX11=no"]
    if config.get("controlpath", "none") == "none":
        folder = Path(os.environ.get("XDG_RUNTIME_DIR") or Path.home() / ".ssh")
        with suppress(OSError):
            folder.mkdir(mode=0o700, exist_ok=True)
            options += ["ControlMaster=auto", f'ControlPath="{folder}/launcher-%C"', "ControlPersist=10m"]
    if config.get("serveraliveinterval", "0") == "0":
        options.append("ServerAliveInterval=15")
    if config.get("connecttimeout", "none") == "none":
        options.append("ConnectTimeout=30")
    return ["-T", *(word for option in options for word in ("-o", option))]


class Connection(Machine):
    def __init__(self, host: str) -> None:
        self.host, self.where = host, f"on {host}"
        self._session: _Session | None = None
        self._has_answered = False
        self._lock = threading.Lock()

    def call(
        self, do: str, data: bytes = b"", say: Callable[[str], object] | None = None, **arguments: object
    ) -> tuple[Any, bytes]:
        """Returns the result and the bytes of a request to the server. If the line is cut, it asks again."""
        deadline, pause = None, 0.25
        with self._lock:
            while True:
                try:
                    answer, received = self._exchange({"do": do, **arguments}, data, say)
                    break
                except _CUT:
                    reason = self._close()
                except BaseException:
                    self._close()  # The next answer would be taken for that of another request.
                    raise
                deadline = deadline or time.monotonic() + _OUTAGE_SECONDS
                if not self._has_answered or _FINAL.search(reason) or time.monotonic() > deadline:
                    raise ClusterError(
                        f"cannot work on {self.host}: {reason.rstrip('.')}. "
                        f"Check cluster.ssh, and that `ssh {self.host}` logs you in."
                    )
                time.sleep(pause := min(2 * pause, 10))
        if "error" in answer:
            raise ClusterError(f"on {self.host}: {answer['error']}.")
        return answer["result"], received

    def _exchange(
        self, request: Mapping[str, object], data: bytes, say: Callable[[str], object] | None
    ) -> tuple[dict[str, Any], bytes]:
        if not self._session:
            self._session = _Session(self.host)
            self._session.open()
            self._has_answered = True
        server.send(self._session.requests, request, data)
        while "say" in (answer := server.receive(self._session.answers))[0]:
            if say:
                say(answer[0]["say"])
        return answer

    def stream_files(self, arguments: Sequence[str], request: bytes) -> Iterator[bytes]:
        """This is the far end of a `file_stream.Download`."""
        self.call("home")  # This opens the line, and waits out an outage.
        program, is_whole = Path(file_stream.__file__).read_text(encoding="utf-8"), False
        # Until the stream has been read to its end, the session can serve nothing else.
        with self._lock:
            session, self._session = self._session, None
        assert session
        try:
            server.send(session.requests, {"do": "pipe", "program": program, "arguments": arguments}, request)
            while "block" in (answer := server.receive(session.answers))[0]:
                yield answer[1]
            is_whole = True
        except _CUT as error:
            raise file_stream.CutError("the connection was cut") from error
        finally:
            if is_whole and not self._session:
                self._session = session
            else:
                session.close()

    def _close(self) -> str:
        session, self._session = self._session, None
        return session.close() if session else ""

    def run(
        self,
        command: Sequence[str],
        env: Mapping[str, str] | None = None,
        say: Callable[[str], object] | None = None,
    ) -> Done:
        words, variables = list(map(self.path, command)), {k: self.path(v) for k, v in (env or {}).items()}
        return Done(*self.call("run", say=say, command=words, env=variables, relays=bool(say))[0])

    def has(self, program: str) -> bool:
        return bool(self.call("has", program=program)[0])

    def exists(self, path: str) -> bool:
        return bool(self.call("exists", pattern=self.path(path))[0])

    def can_make(self, folder: str) -> bool:
        return bool(self.call("can_make", folder=self.path(folder))[0])

    def stats_of(self, path: str) -> stamps.Stats:
        """Does there what `stamps.stats_of` does here."""
        (found, _), _ = self.call("listing", patterns=[path], most=stamps.MOST_FILES + 1)
        is_whole = all(found.values())
        return sorted((name, facts[0], facts[1]) for name, facts in found.items()) if is_whole else []

    @property
    def python(self) -> str:
        return str(self.call("python")[0])

    def path(self, written: str) -> str:
        """Returns a path, or any text, with the home folder filled in."""
        return written.replace(HOME, self._home) if HOME in written else written

    @cached_property
    def _home(self) -> str:
        home: str = self.call("home")[0]
        # It goes into scripts that were quoted without it.
        if not re.fullmatch(r"[A-Za-z0-9_./@+-]+", home):
            raise UsageError(
                f"cluster.results_dir: the home folder on {self.host}, {home}, has an unusual name. "
                "Give an absolute path."
            )
        return home.rstrip("/")


connection_to = cache(Connection)
