"""`[tables.NAME]` in a silo's file: where a table is, and how to read it."""

from pydantic import Field

from ...learning.settings import Settings


class Budget(Settings):
    """`budget`: the privacy that all studies of a table may spend together."""

    epsilon: float = Field(gt=0, description="The most epsilon, over all runs.")
    delta: float = Field(gt=0, lt=1, description="The delta at which that is measured.")


class Source(Settings):
    """`[tables.NAME]`: one table on offer."""

    path: str | None = Field(None, description="The file, relative to the silo's file.")
    test_path: str | None = Field(None, description="Held-out rows, in the same form.")
    missing: tuple[str, ...] = Field(
        (), description="Cells that mean missing, besides empty, NA, NULL and NaN."
    )
    rename: dict[str, str] = Field({}, description="This site's column name to the study's.")
    unit: str | None = Field(None, description="The column that is the same for one patient.")
    private: tuple[str, ...] = Field(
        (), description="Assays of a `multitask` model whose names and heads stay in the silo."
    )
    budget: Budget | None = Field(None, description="The privacy budget for all studies together.")
