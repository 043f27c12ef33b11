"""What a command shows while it runs."""

import os
import tempfile
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress

from rich.console import Console
from rich.markup import escape
from rich.progress import Progress


@contextmanager
def progress_bar(label: str) -> Iterator[Callable[[float], None]]:
    """On standard error, if that is a terminal. Yields a function of the share done, 0 to 1."""
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task(escape(label), total=None)
        yield lambda share: bar.update(task, total=1, completed=share)


def aligned(rows: Sequence[Sequence[str]]) -> str:
    """A table with its first column to the left, and the rest to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ([row[0].ljust(first), *map(str.rjust, row[1:], widths)] for row in rows)
    return "\n".join("  ".join(line).rstrip() for line in lines)


@contextmanager
def pipe_to_standard_output() -> Iterator[str]:
    """Yields a path. What other processes write to it is printed here."""
    with tempfile.TemporaryDirectory(prefix="shoal-") as folder:
        os.mkfifo(path := os.path.join(folder, "output"))
        copying = threading.Thread(target=_print_all, args=[path], daemon=True)
        copying.start()
        with open(path, "wb"):  # so that the pipe doesn't end between two writers
            yield path
        copying.join(timeout=1)


def _print_all(path: str) -> None:
    with open(path, "rb") as pipe:
        for line in pipe:
            with suppress(OSError):  # nobody is reading, which mustn't block the writers
                while line:
                    line = line[os.write(1, line) :]
