"""Waits for as long as a server that answers 429 asks."""

import os
import re
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from email.utils import parsedate_to_datetime
from typing import Any

from launcher.agent import contract

_MOST_SECONDS = 900
"""One request waits this long in all. The hub counts requests in windows of five minutes."""
_HEARTBEAT_SECONDS = 5


def seconds_asked(headers: Any) -> float | None:
    """Reads the hub's `RateLimit: "api";r=0;t=240`, and `Retry-After` as seconds or a date. The longest counts."""
    waits = [float(found) for found in re.findall(r";\s*r=0\s*;\s*t=(\d+)", headers.get("RateLimit") or "")]
    after = (headers.get("Retry-After") or "").strip()
    with suppress(ValueError, OverflowError):
        waits.append(
            int(after) if after.isdigit() else parsedate_to_datetime(after).timestamp() - time.time()
        )
    return max(0, *waits) if waits else None


@dataclass
class RateLimit:
    """Counts the time that one request has waited."""

    waited: float = 0

    def wait(self, url: str, headers: Any) -> bool:
        """Waits as the headers of a 429 say. Returns False at once if they name no time, or too long a one."""
        asked = seconds_asked(headers)
        # The server rounds its figure down.
        if asked is None or self.waited + (left := asked + 1) > _MOST_SECONDS:
            return False
        self.waited += left
        print(f"{url.partition('?')[0]} is rate limited; waiting {left:.0f} s", file=sys.stderr, flush=True)
        while left > 0:
            # A first heartbeat would start the search for hangs, so only a file that exists is touched.
            with suppress(OSError):
                os.utime(os.environ.get(contract.HEARTBEAT_FILE, ""))
            time.sleep(min(left, _HEARTBEAT_SECONDS))
            left -= _HEARTBEAT_SECONDS
        return True
