"""Showing a run's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..flows.state.events import Event, EventLines, RoundEnded
from ..terminal import printable


def _lines() -> Callable[[Event], None]:
    lines = EventLines()

    def show(event: Event) -> None:
        if text := lines.of(event):
            print(printable(text), file=sys.stderr)

    return show


@contextmanager
def progress(quiet: bool) -> Iterator[Callable[[Event], None]]:
    if quiet or not sys.stderr.isatty():
        yield (lambda _: None) if quiet else _lines()
        return
    from rich.console import Console
    from rich.progress import BarColumn, Progress, SpinnerColumn, TextColumn, TimeElapsedColumn

    columns = SpinnerColumn(), TextColumn("{task.description}"), BarColumn(20), TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task, lines = bar.add_task("Starting", total=None), _lines()

        def show(event: Event) -> None:
            lines(event)
            if isinstance(event, RoundEnded):
                most = event.most if event.number else None
                bar.update(task, description=event.title, completed=event.number, total=most)

        yield show
