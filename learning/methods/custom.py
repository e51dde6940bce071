"""A method from an installed package, which each silo's policy must allow."""

from importlib import import_module

from pydantic import Field

from ...core.errors import CosiloError
from ..method import study
from ..method.interface import Method
from ..method.sums import Agreement


class CustomOptions(study.Options):
    package: str = Field(
        pattern=r"^[^\W_]\w*(\.[^\W_]\w*)*:[^\W_]\w*$",
        description="A subclass of `Method`, as `module:Class`.",
    )
    settings: dict[str, str | int | float | bool] = Field({}, description="Its own settings.")

    def code(self) -> str:
        return self.package.partition(":")[0].partition(".")[0]


class Custom(Method):
    """Stands for the package's class until a method is built, so parsing imports nothing."""

    Options = CustomOptions

    def __new__(cls, analysis: study.AnalysisSettings, agreed: Agreement) -> Method:  # type: ignore[misc]
        assert isinstance(analysis.model, CustomOptions)
        module, name = analysis.model.package.split(":")
        try:
            found = getattr(import_module(module), name)
        except (ImportError, AttributeError):
            found = None
        if not (isinstance(found, type) and issubclass(found, Method)):
            raise CosiloError(
                f"{analysis.model.package} is not an installed subclass of Method. Install its "
                "package at the coordinator and at every silo."
            )
        return found(analysis, agreed)
