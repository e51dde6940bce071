"""A silo's own installation, as wheels with their hashes, for a machine with no internet."""

import csv
import hashlib
import json
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import zipfile
from collections.abc import Collection
from email.parser import BytesHeaderParser
from importlib.metadata import distributions, metadata
from pathlib import Path
from typing import NamedTuple

from .core.errors import CosiloError
from .core.settings import suggestion

_COORDINATORS = {"aiohttp", "certifi", "flask", "httpx", "jinja2", "matplotlib", "mlflow", "pandas"}
_COORDINATORS |= {"pip", "platformdirs", "prefect", "prometheus-client", "sqlalchemy", "uvicorn"}
_COORDINATORS |= {"uvloop", "yarl"}
# Numba and Arrow would each add a third to its size.
_ONLY_WITH = {"trees": ["numba"], "parquet": ["pyarrow"], "excel": ["fastexcel", "pyarrow", "xlrd"]}
_PROJECT = """
[build-system]
requires = ["setuptools>=77"]
build-backend = "setuptools.build_meta"
[project]
name = "cosilo"
version = "{Version}"
description = "What a silo needs of cosilo."
license = "{License-Expression}"
requires-python = "{Requires-Python}"
scripts.cosilo = "cosilo.cli:main"
"""


class Wheel(NamedTuple):
    name: str
    version: str
    licence: str
    bytes: int
    sha256: str
    file: str


def silo_requirements(extras: Collection[str]) -> list[str]:
    about, needs = metadata("cosilo"), []
    known = [*_ONLY_WITH, *about.get_all("Provides-Extra", [])]
    for word in set(extras).difference(known):
        raise CosiloError(f"A bundle cannot be made with {word!r}; {suggestion(word, known)}")
    for line in about.get_all("Requires-Dist", []):
        name = re.split(r"[^\w.-]", line)[0].lower()
        marked = re.fullmatch(r"(.*); extra == .(.*).", line)
        uses = {marked[2]} if marked else {use for use, of in _ONLY_WITH.items() if name in of}
        if uses.intersection(extras) or not (uses or name in _COORDINATORS):
            needs.append(marked[1] if marked else line)
    return needs


def _described(file: Path) -> Wheel:
    with zipfile.ZipFile(file) as wheel:
        (inner,) = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+\.dist-info/METADATA", n))
        about = BytesHeaderParser().parsebytes(wheel.read(inner))
    classes = [c.rpartition(":: ")[2] for c in about.get_all("Classifier", []) if "License ::" in c]
    stated = about["License-Expression"] or ", ".join(classes) or about["License"] or ""
    with file.open("rb") as stream:
        digest = hashlib.file_digest(stream, "sha256").hexdigest()
    licence = str(stated).partition("\n")[0]
    return Wheel(about["Name"], about["Version"], licence, file.stat().st_size, digest, file.name)


def _fetch_wheels(needs: list[str], scratch: Path) -> None:
    """cosilo's own, from the code that is running, and the others in the versions beside it."""
    unneeded = shutil.ignore_patterns("__pycache__", "examples", "flows", "services", "report")
    shutil.copytree(Path(__file__).parent, scratch / "source" / "cosilo", ignore=unneeded)
    project = _PROJECT.format_map(metadata("cosilo")) + f"dependencies = {json.dumps(needs)}\n"
    (scratch / "source" / "pyproject.toml").write_text(project)
    here = {d.name: d.version.partition("+")[0] for d in reversed(list(distributions()))}
    pins = (f"{name}=={version}\n" for name, version in here.items() if name != "cosilo")
    (scratch / "versions.txt").write_text("".join(pins))
    pip = [sys.executable, "-m", "pip", "wheel", "--quiet", "--constraint", "versions.txt"]
    done = subprocess.run(
        [*pip, "--wheel-dir", "wheels", "./source"], cwd=scratch, capture_output=True, text=True
    )
    if done.returncode:
        cause = "\n".join(done.stderr.strip().splitlines()[-5:])
        raise CosiloError(f"pip could not fetch the packages. It needs to reach an index.\n{cause}")


def write_bundle(folder: Path, extras: Collection[str]) -> list[Wheel]:
    if folder.exists() and any(folder.iterdir()):
        raise CosiloError(f"{folder} is not empty. Choose a new folder.")
    with tempfile.TemporaryDirectory(prefix="cosilo-") as scratch:
        _fetch_wheels(silo_requirements(extras), Path(scratch))
        shutil.copytree(Path(scratch, "wheels"), folder / "wheels")
    wheels = [_described(file) for file in sorted((folder / "wheels").iterdir())]
    lines = [
        f"# For Python {sysconfig.get_python_version()} on {sysconfig.get_platform()}.",
        "--no-index\n--find-links wheels\n--require-hashes",
        *(f"{w.name}=={w.version} --hash=sha256:{w.sha256}" for w in wheels),
    ]
    (folder / "requirements.txt").write_text("\n".join(lines) + "\n")
    with (folder / "packages.csv").open("w", newline="") as listed:
        csv.writer(listed).writerows([Wheel._fields, *wheels])
    return wheels
