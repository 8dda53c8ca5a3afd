"""Waits for a condition, so that no test waits for a fixed time."""

import time


def wait_for(condition, what="the condition", timeout=60):
    """Polls the condition, and returns its first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.01)
    return value
