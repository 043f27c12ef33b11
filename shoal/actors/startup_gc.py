"""Garbage collection around an actor's start."""

import gc

_STARTING_THRESHOLD, _USUAL_THRESHOLD = 20_000, 700


def begin_startup() -> None:
    """Collections would take a fifth of the time to import torch and Serve, and find little."""
    gc.set_threshold(_STARTING_THRESHOLD)


def finish_startup() -> None:
    """What exists by now is never gone through again, as that would stall every stream."""
    gc.freeze()
    gc.set_threshold(_USUAL_THRESHOLD)
