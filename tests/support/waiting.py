import time

PATIENCE = 120.0


def wait_for(condition, what, timeout=PATIENCE):
    """Returns the first true value of `condition()`. `what` is text, or a function giving it."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise AssertionError(f"gave up waiting for {what() if callable(what) else what}")
        time.sleep(0.05)
    return value
