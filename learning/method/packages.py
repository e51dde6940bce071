"""Code from a package that each silo's operator installs and allows. A study only names it."""

import copy
import sys
from importlib import import_module
from typing import Annotated, Any

from pydantic import AfterValidator, JsonValue, field_validator
from pydantic_core import to_json

from ...core.errors import CosiloError
from ...core.package_version import package_version
from .study import Options

_EVERYWHERE = "at the coordinator, at every silo, and wherever the model predicts"
_IMPORTED: dict[str, str] = {}  # the version of each package that this process runs


def _finite(settings: dict[str, JsonValue]) -> dict[str, JsonValue]:
    if to_json(settings, inf_nan_mode="null") != to_json(settings, inf_nan_mode="constants"):
        raise ValueError("inf and nan cannot be sent to the silos; write a finite number")
    return settings


PackageSettings = Annotated[dict[str, JsonValue], AfterValidator(_finite)]


def installed(package: str) -> str:
    """A package's version and a digest of its source, found without running any of it."""
    version = package_version(package)
    if package in sys.modules and _IMPORTED.get(package, version) != version:
        raise CosiloError(
            f"Package {package!r} has changed since this process imported it. Its operator must "
            "restart it, such as `cosilo silo serve`."
        )
    return version


class PackageOptions(Options):
    package: str
    settings: PackageSettings

    @field_validator("package")
    @classmethod
    def _names_something_public(cls, package: str) -> str:
        module, _, name = package.partition(":")
        if not all(part.isidentifier() and part[0] != "_" for part in [*module.split("."), name]):
            raise ValueError('write "module:function" or "module:Class", with no leading "_"')
        return package

    def code(self) -> str:
        return self.package.partition(":")[0].partition(".")[0]

    def arguments(self) -> dict[str, Any]:
        """A copy of the settings, so that no package can change the study."""
        return copy.deepcopy(self.settings)

    def load(self) -> Any:
        """Imports the function or class. That runs the package, so ask the silo's policy first."""
        module, name = self.package.split(":")
        if self.code() not in sys.modules:
            _IMPORTED[self.code()] = package_version(self.code())
        try:
            found = getattr(imported := import_module(module), name, None)
        except ImportError as error:
            raise CosiloError(
                f"Package {self.code()!r} cannot be imported ({error}). Install it {_EVERYWHERE}."
            ) from None
        if found is None and getattr(imported, "__file__", None) is None:
            raise CosiloError(
                f"Python finds only a folder named {module!r}, and no package. Install it "
                f"{_EVERYWHERE}."
            )
        # Allowing a package does not allow whatever it has imported from elsewhere.
        home = str(getattr(found, "__module__", None)).partition(".")[0]
        if not callable(found) or home != self.code():
            raise CosiloError(
                f"Module {module!r} defines no function or class {name!r}. Correct package."
            )
        return found
