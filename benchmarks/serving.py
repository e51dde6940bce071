"""Serves a registered model from a clean environment, and compares it with `cosilo predict`.

python benchmarks/serving.py MODEL FILE.csv    (needs uv; uses the store under COSILO_HOME)
"""

import argparse
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx
import polars as pl

from cosilo.flows.state.home import Home
from cosilo.registry.models.lookup import load
from cosilo.registry.store import Store


def served(store, uri, rows, folder):
    from mlflow.artifacts import download_artifacts

    files, venv = folder / "model", folder / "venv"
    source = store.client().get_model_version_download_uri(*uri.split("/")[1:])
    model = download_artifacts(source, dst_path=files, tracking_uri=store.uri)
    subprocess.run(["uv", "venv", "-q", "--python", sys.executable, venv], check=True)
    install = ["uv", "pip", "install", "-q", "--python", venv, "-r", f"{model}/requirements.txt"]
    subprocess.run(install, check=True)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    environment = os.environ | {
        "PATH": f"{venv}/bin:{os.defpath}",
        "PYTHONPATH": "",
        "MLFLOW_TRACKING_URI": store.uri,
    }
    command = ["mlflow", "models", "serve", "-m", uri, "--env-manager", "local", "-p", str(port)]
    server = subprocess.Popen(
        command, env=environment, cwd=folder, stdout=sys.stderr, start_new_session=True
    )
    url, body = f"http://127.0.0.1:{port}/invocations", {"dataframe_records": rows.to_dicts()}
    try:
        while server.poll() is None:
            try:
                answer = httpx.post(url, json=body, timeout=120, trust_env=False)
                return pl.DataFrame(answer.raise_for_status().json()["predictions"])
            except httpx.ConnectError:
                time.sleep(0.5)
        sys.exit("The server ended before it answered.")
    finally:
        if server.poll() is None:
            os.killpg(server.pid, signal.SIGTERM)
        server.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("file", type=Path)
    given = parser.parse_args()
    store = Store(Home.default().path)
    _, uri = load(store, given.model)
    with tempfile.TemporaryDirectory() as scratch:
        out = Path(scratch, "predicted.csv")
        cosilo = Path(sys.executable).with_name("cosilo")
        subprocess.run([cosilo, "predict", uri, given.file, "--out", out], check=True)
        ours = pl.read_csv(out, infer_schema_length=None)["prediction"]
        rows = pl.read_csv(given.file, infer_schema_length=None)
        theirs = served(store, uri, rows, Path(scratch))["prediction"]
    differing = int(ours.ne_missing(theirs).sum())
    print(json.dumps({"model": uri, "rows": len(ours), "differing": differing}))
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
