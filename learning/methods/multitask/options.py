"""`[model]` for assays."""

from typing import Self

from pydantic import Field, model_validator

from ...method import Options

MAX_TARGETS = 1000


class MultitaskOptions(Options):
    smiles: str = Field("smiles", description="The column that holds each molecule as SMILES.")
    targets: tuple[str, ...] = Field(
        (),
        max_length=MAX_TARGETS,
        description="The assays whose heads may be shared. A silo may lack any of them, and "
        "may add private ones in its own file.",
        examples=[["y"]],
    )
    measured: tuple[str, ...] = Field(
        (),
        max_length=MAX_TARGETS,
        description="Those of `targets` that hold numbers, such as `6.3` or `<5`, and not 0 or 1.",
    )
    descriptors: bool = Field(
        False, description="Give the network a molecule's weight, logP and the like as well."
    )
    bits: int = Field(4096, ge=64, le=65536, description="The length of a fingerprint.")
    hidden: int = Field(64, ge=1, le=1024, description="The width of the shared layer.")

    @model_validator(mode="after")
    def _distinct(self) -> Self:
        if len({self.smiles, *self.targets}) <= len(self.targets):
            raise ValueError("a column is named twice in smiles and targets; name each once")
        for name in set(self.measured) - set(self.targets):
            raise ValueError(f"measured names {name!r}; add it to targets, or remove it")
        return self
