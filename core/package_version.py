"""What exactly is installed of a Python package, found without importing it."""

import hashlib
from functools import lru_cache
from importlib.machinery import PathFinder
from importlib.metadata import packages_distributions, version
from importlib.util import find_spec
from pathlib import Path

NOT_INSTALLED = "not installed"


def package_version(package: str) -> str:
    """A package's version and a digest of its source, which may change under the same number."""
    spec = (PathFinder.find_spec(package) or find_spec(package)) if package.isidentifier() else None
    if spec is None:
        return NOT_INSTALLED
    folders = map(Path, spec.submodule_search_locations or ())
    files = [file for folder in folders for file in sorted(folder.rglob("*.py"))]
    files = files or [Path(spec.origin)] * spec.has_location  # type: ignore[arg-type]
    return _described(package, *((f, f.stat().st_ctime_ns) for f in files if f.is_file()))


@lru_cache(maxsize=64)  # each step of a run asks
def _described(package: str, *files: tuple[Path, int]) -> str:
    digest = hashlib.sha256()
    for file, _ in files:
        source = file.read_bytes().replace(b"\r\n", b"\n")
        digest.update(f"{file.name} {len(source)} ".encode() + source)
    numbers = sorted({version(name) for name in packages_distributions().get(package, [])})
    return ", ".join([*(f"version {n}" for n in numbers), f"source {digest.hexdigest()[:20]}"])
