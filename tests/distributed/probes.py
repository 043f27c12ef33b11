"""Calls that tests make on every worker, which would be slow to import a test's module."""

import time


def pool_bytes(worker):
    """Without the spare page."""
    return sum(part[1:].nbytes for buffer in worker.runner.cache for part in buffer.parts)


def sleep_on_later_stages(worker):
    time.sleep(1.5 * worker.spec.parallel.stage)
