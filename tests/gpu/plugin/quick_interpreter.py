"""Spares Triton's interpreter two things that take half its time, and that change no result."""

import dataclasses

from triton.runtime import interpreter

_patch, _launch = interpreter._patch_lang, interpreter.GridExecutor.__call__
_patched = set()  # the modules whose view of the language has been patched, in this launch


def _patch_once(function):
    """It would search the whole language for things to patch, at each call of a helper."""
    if function.__module__ in _patched:
        return None
    _patched.add(function.__module__)
    return _patch(function)


def _launch_afresh(*arguments, **options):
    _patched.clear()
    return _launch(*arguments, **options)


interpreter._patch_lang, interpreter.GridExecutor.__call__ = _patch_once, _launch_afresh
# It would redo all integer arithmetic in 64 bits, for an assertion that is off unless debugging.
builder = interpreter.interpreter_builder
builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
