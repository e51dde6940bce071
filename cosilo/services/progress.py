"""Showing a run's progress on standard error: a bar on a terminal, and plain lines elsewhere."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ..flows.state.events import Event, Note, RoundEnded, Started
from ..terminal import printable

_SHOWN = ("loss", "auroc", "accuracy", "rmse", "c_index", "epsilon")
_EVERY_LINE_UP_TO = 50  # rounds; longer runs print about a line a second


def _scores(event: RoundEnded) -> str:
    metrics, shown = event.scores | event.facts, []
    for name in _SHOWN:
        if key := next((k for k in (f"test_{name}", f"train_{name}", name) if k in metrics), None):
            shown.append(f"{key} {metrics[key]:.4g}")
    shown += (f"{key} {metrics[key]:.4g}" for key in ("validation_loss",) if key in metrics)
    return "  ".join(shown)


def _lines() -> Callable[[Event], None]:
    last = 0.0

    def show(event: Event) -> None:
        nonlocal last
        if isinstance(event, Note):
            print(printable(event.text), file=sys.stderr)
        elif isinstance(event, Started):
            print(f"Run {event.run_id}", file=sys.stderr)
        elif not isinstance(event, RoundEnded):
            return
        elif event.number is None:
            print(f"{event.title}: done", file=sys.stderr)
        elif event.most <= _EVERY_LINE_UP_TO or time.monotonic() - last > 1:
            last = time.monotonic()
            print(f"{event.title}/{event.most}  {_scores(event)}", file=sys.stderr)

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
