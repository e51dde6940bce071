"""Metrics by round, written off the round's path."""

import logging
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, TypeVar

from .text import key

if TYPE_CHECKING:
    from mlflow import MlflowClient

T = TypeVar("T")

_INTERVAL = 1.0  # seconds
_MOST_METRICS = 1000  # MLflow's limit for one batch
_log = logging.getLogger(__name__)


def chunks(items: Sequence[T], size: int) -> Iterator[Sequence[T]]:
    return (items[start : start + size] for start in range(0, len(items), size))


class Batches:
    """Writes each metric once for each step, however often it is given."""

    def __init__(self, client: "MlflowClient", run_id: str) -> None:
        self._client, self._run_id = client, run_id
        self._waiting: deque[tuple[int, int, dict[str, float]]] = deque()
        self._written: dict[str, dict[int, float]] = {}
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._work, name="mlflow-metrics", daemon=True)

    def recall(self) -> None:
        """Learns what an earlier process wrote."""
        for name in self._client.get_run(self._run_id).data.metrics:
            history = self._client.get_metric_history(self._run_id, name)
            self._written[name] = {metric.step: metric.value for metric in history}

    def start(self) -> None:
        self._thread.start()

    def add(self, step: int, metrics: dict[str, float]) -> None:
        self._waiting.append((step, time.time_ns() // 1_000_000, dict(metrics)))

    def close(self, final: dict[str, float]) -> None:
        """Writes what is left, and then `final`, one step on: MLflow shows the highest step."""
        self._closed.set()
        self._thread.join()
        self._flush()
        for name, value in final.items():
            curve = self._written.get(key(name), {})
            last = max(curve, default=-1)
            if curve.get(last) != value:
                self.add(last + 1, {name: value})
        self._flush()

    def _work(self) -> None:
        while not self._closed.wait(_INTERVAL):
            try:
                self._flush()
            except Exception as error:  # the rounds stay queued, and `close` raises if it lasts
                _log.debug("MLflow did not take the latest metrics: %s", error)

    def _flush(self) -> None:
        from mlflow.entities import Metric

        rounds = self._waiting.copy()
        keys = {name: key(name) for name in {name for *_, metrics in rounds for name in metrics}}
        fresh = {
            (keys[name], step): Metric(keys[name], float(value), when, step)
            for step, when, metrics in rounds
            for name, value in metrics.items()
            if step not in self._written.get(keys[name], ())
        }
        for batch in chunks(list(fresh.values()), _MOST_METRICS):
            self._client.log_batch(self._run_id, batch, synchronous=True)
            for metric in batch:
                self._written.setdefault(metric.key, {})[metric.step] = metric.value
        for _ in rounds:
            self._waiting.popleft()
