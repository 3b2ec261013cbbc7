import time


def until(condition, timeout=240, what=None):
    """Poll until `condition()` is true, and return it."""
    deadline, pause = time.monotonic() + timeout, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what or condition}"
        time.sleep(pause)
        pause = min(0.5, pause * 1.3)
    return result
