"""Code from a package that each silo's operator installs and allows. A study only names it."""

from importlib import import_module
from typing import Any

from pydantic import field_validator

from ...core.errors import CosiloError
from .study import Options

_EVERYWHERE = "at the coordinator, at every silo, and wherever the model predicts"


class PackageOptions(Options):
    package: str
    settings: dict[str, str | int | float | bool]

    @field_validator("package")
    @classmethod
    def _names_something_public(cls, package: str) -> str:
        module, _, name = package.partition(":")
        if not all(part.isidentifier() and part[0] != "_" for part in [*module.split("."), name]):
            raise ValueError('write "module:function" or "module:Class", with no leading "_"')
        return package

    def code(self) -> str:
        return self.package.partition(":")[0].partition(".")[0]

    def load(self) -> Any:
        """Only once a silo's policy has been asked, since importing runs the package."""
        module, name = self.package.split(":")
        try:
            found = getattr(import_module(module), name, None)
        except ImportError as error:
            raise CosiloError(
                f"Package {self.code()!r} cannot be imported ({error}). Install it {_EVERYWHERE}."
            ) from None
        # Allowing a package does not allow whatever it has imported from elsewhere.
        home = str(getattr(found, "__module__", None)).partition(".")[0]
        if not callable(found) or home != self.code():
            raise CosiloError(
                f"Module {module!r} defines no function or class {name!r}. Correct package."
            )
        return found
