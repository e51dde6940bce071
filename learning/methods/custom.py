"""A method from an installed package."""

from typing import cast

from pydantic import Field

from ...core.errors import CosiloError
from ...core.settings import validate
from ..method import Agreement, AnalysisSettings, Method, Options
from ..method.packages import PackageOptions, PackageSettings


class CustomOptions(PackageOptions):
    package: str = Field(
        description="A subclass of `Method`, as `module:Class`.", examples=["weighted:Weighted"]
    )
    settings: PackageSettings = Field(
        {},
        description="Its own settings.",
        examples=[{"treatment": "treated", "observed": "seen", "target": "y"}],
    )

    def read_as(self, kind: type[Options]) -> Options:
        given = self.arguments() | {"kind": self.kind}
        return self if isinstance(self, kind) else validate(kind, given, "model.settings")


class Custom(Method[CustomOptions]):
    """Stands for the package's class until a method is built, so parsing imports nothing."""

    fits = True

    def __new__(cls, analysis: AnalysisSettings, agreed: Agreement) -> Method:  # type: ignore[misc]
        options = cast(CustomOptions, analysis.model)
        if not (isinstance(found := options.load(), type) and issubclass(found, Method)):
            raise CosiloError(f"{options.package} is not a subclass of Method. Correct package.")
        method = found(analysis, agreed)
        if analysis.privacy is None:
            _ = method.listed  # its parts, which a stored model needs too
        return method
