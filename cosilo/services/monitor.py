"""For a monitoring system: `/health`, and `/metrics` in Prometheus's format."""

import shutil
import socket
import threading
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import datetime
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ..flows.state.home import Home
from ..flows.state.runs import all_runs
from .status import status_of_home


def _gauge(name: str, words: str, labels: str, values: Mapping[Any, float]) -> GaugeMetricFamily:
    gauge = GaugeMetricFamily(f"cosilo_{name}", words, labels=labels.split())
    for key, value in values.items():
        gauge.add_metric(key, value)
    return gauge


class HomeCollector(Collector):
    def __init__(self, home: Home) -> None:
        self._home = home

    def collect(self) -> Iterator[GaugeMetricFamily]:
        found, runs = status_of_home(self._home), all_runs(self._home)
        silos = [silo for silo in found.silos if silo.status != "revoked"]
        for name, words, value in (
            ("hub_up", "Whether the hub answers.", found.hub.startswith("up")),
            ("faults", "Faults that stop every study.", len(found.faults)),
            ("warnings", "Other things that need attention.", len(found.warnings)),
            ("disk_free_bytes", "On the home's disk.", shutil.disk_usage(self._home.path).free),
        ):
            yield _gauge(name, words, "", {(): value})
        online = {(silo.name,): silo.status == "online" for silo in silos}
        yield _gauge("silo_online", "Whether a silo is connected.", "silo", online)
        versions = {(silo.name, silo.version): 1 for silo in silos if silo.version}
        yield _gauge("silo_info", "A silo's release of cosilo.", "silo version", versions)
        for name, words in (("last_seen", "Its last call."), ("certificate_ends", "Its expiry.")):
            times = {
                (silo.name,): datetime.fromisoformat(time).timestamp()
                for silo in silos
                if (time := getattr(silo, name))
            }
            yield _gauge(f"silo_{name}_timestamp_seconds", words, "silo", times)
        counts = Counter((run.name, run.status) for run in runs)
        yield _gauge("runs", "The runs on record.", "study status", counts)
        last = {(run.name,): run.started for run in runs if run.status == "finished"}
        words = "When the latest run that finished began."
        yield _gauge("last_success_timestamp_seconds", words, "study", last)


def start_monitor(home: Home, listener: socket.socket) -> None:
    (registry := CollectorRegistry()).register(HomeCollector(home))

    class Handler(BaseHTTPRequestHandler):
        timeout = 30

        def do_GET(self) -> None:
            code, kind, body = 404, "text/plain", b"Try /health or /metrics.\n"
            if self.path == "/metrics":
                code, kind, body = 200, CONTENT_TYPE_LATEST, generate_latest(registry)
            elif self.path == "/health":
                failing = status_of_home(home).faults
                code, body = (503, b"failing: see `cosilo status`\n") if failing else (200, b"ok\n")
            self.send_response(code)
            self.send_header("Content-Type", kind)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, format: str, *args: object) -> None:
            """A scrape is no news."""

    server = ThreadingHTTPServer(("", 0), Handler, bind_and_activate=False)
    server.socket.close()
    server.socket = listener
    threading.Thread(target=server.serve_forever, daemon=True).start()
