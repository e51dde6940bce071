"""`[tables.NAME]` in a silo's file: where a table is, and how to read it."""

import codecs
import io
import re
from pathlib import PurePath
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from ..core.settings import Settings
from ..learning.cells.columns import Level

Format = Literal["text", "excel", "parquet", "sql"]

_SUFFIXES: dict[str, Format] = {
    **dict.fromkeys((".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"), "excel"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
}
_ONLY_FOR: dict[str, tuple[Format, ...]] = {
    "separator": ("text",),
    "encoding": ("text",),
    "sheet": ("excel",),
    "header_row": ("text", "excel"),
    "footer_rows": ("text", "excel"),
    "query": ("sql",),
    "test_query": ("sql",),
    "password_env": ("sql",),
}


def format_of(file: PurePath) -> Format:
    return _SUFFIXES.get(file.suffix.lower(), "text")


class Budget(Settings):
    """`budget`: the privacy that all studies of a table's patients may spend together."""

    epsilon: float = Field(gt=0, description="The most epsilon, over all runs.")
    delta: float = Field(ge=1e-15, lt=1, description="The delta at which that is measured.")


class Scale(Settings):
    """One entry of `scale`: a factor, or a table of these keys."""

    times: float = Field(1, description="The site's value is multiplied by this.")
    plus: float = Field(0, description="This is then added.")

    @model_validator(mode="before")
    @classmethod
    def _short_form(cls, given: Any) -> Any:
        return given if isinstance(given, dict | Scale) else {"times": given}

    @model_validator(mode="after")
    def _keeps_the_values(self) -> Self:
        if self.times == 0:
            raise ValueError("a factor of 0 would erase the column; correct it")
        return self


class Source(Settings):
    """`[tables.NAME]`: one table on offer."""

    path: str | None = Field(
        None,
        description="A CSV, TSV, Excel or Parquet file, a Parquet folder, or a folder of images "
        "with a subfolder for each class; relative to the silo's file.",
    )
    test_path: str | None = Field(None, description="Held-out rows, in the same form.")
    files: str | None = Field(
        None,
        description="The folder of the images that its cells name. Nothing outside it is read.",
    )
    database: str | None = Field(
        None,
        description="In place of `path`: `postgresql://user@host:port/name`, or an SQLite file.",
    )
    query: str | None = Field(None, description="The SELECT statement that gives the table.")
    test_query: str | None = Field(None, description="The one that gives the held-out rows.")
    password_env: str | None = Field(
        None, description="The environment variable that holds the database's password."
    )
    separator: str | None = Field(
        None, description="The character between cells. Default: comma, semicolon, tab or bar."
    )
    encoding: str | None = Field(
        None, description='The text encoding, such as `"cp1252"` or `"utf-16"`. Default: UTF-8.'
    )
    sheet: str | None = Field(None, description="The name of the sheet in an Excel file.")
    header_row: int | None = Field(
        None, ge=1, le=1000, description="The line or row of the column names. Default: found."
    )
    footer_rows: int | None = Field(
        None, ge=0, le=1000, description="Rows of totals or notes at the end, to be left out."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark. Default: as the numbers show it."
    )
    thousands: Literal[".", ","] | None = Field(
        None, description="The mark between thousands. Spaces and apostrophes need no setting."
    )
    date_order: Literal["dmy", "mdy"] | None = Field(
        None, description="Whether 03/04/2024 has its day or its month first."
    )
    missing: tuple[Level, ...] = Field(
        (), description="Cells that mean missing, besides empty, NA, N/A, NULL and NaN."
    )
    rename: dict[str, str] = Field({}, description="This site's column name to the study's.")
    recode: dict[str, dict[str, Level]] = Field(
        {}, description="For each column, this site's codes to the study's; `\"\"` is missing."
    )
    scale: dict[str, Scale] = Field(
        {}, description="For each column, the factor from this site's unit to the study's."
    )
    unit: str | None = Field(None, description="The column that is the same for one patient.")
    private: tuple[str, ...] = Field(
        (), description="Assays of a `multitask` model whose names and heads stay in the silo."
    )
    measured: tuple[str, ...] = Field(
        (), description="Those of `private` that hold numbers, and not 0 or 1."
    )
    budget: Budget | None = Field(None, description="The privacy budget for all studies together.")
    other_patients: bool = Field(
        False,
        description="No patient here is in another of the silo's tables, however alike they look.",
    )

    @property
    def is_postgres(self) -> bool:
        return (self.database or "").startswith(("postgresql://", "postgres://"))

    @property
    def decimal_mark(self) -> str | None:
        return self.decimal or {".": ",", ",": ".", None: None}[self.thousands]

    @field_validator("separator")
    @classmethod
    def _one_character(cls, given: str | None) -> str | None:
        given = "\t" if given == "\\t" else given
        if given is not None and (len(given.encode()) != 1 or given in '."\r\n' or given.isalnum()):
            raise ValueError('write one character, such as ";" or "\\t"')
        return given

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, given: str | None) -> str | None:
        try:
            io.TextIOWrapper(io.BytesIO(), given or "utf-8")
        except LookupError:
            raise ValueError(f'{given!r} is unknown; write a name such as "cp1252"') from None
        return given and codecs.lookup(given).name

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.path is None) == (self.database is None):
            raise ValueError("set either path, or database and query")
        if self.decimal is not None and self.decimal == self.thousands:
            raise ValueError("decimal and thousands are the same mark; change one")
        for name in set(self.measured) - set(self.private):
            raise ValueError(f"measured names {name!r}; add it to private, or remove it")
        if self.test_path is not None and self.test_query is not None:
            raise ValueError("set either test_path or test_query")
        for test, train in ((self.test_path, self.path), (self.test_query, self.query)):
            if test is not None and test == train:
                raise ValueError("the held-out rows are the training rows; name others")
        formats = {format_of(PurePath(path)) for path in (self.path, self.test_path) if path}
        if self.database is not None:
            formats.add("sql")
            self._check_database(self.database)
        for key, suited in _ONLY_FOR.items():
            if getattr(self, key) is not None and formats.isdisjoint(suited):
                raise ValueError(f"{key} does not apply to this kind of table; remove it")
        return self

    def _check_database(self, database: str) -> None:
        if not self.query:
            raise ValueError('database needs a query, such as "SELECT * FROM patients"')
        if not self.is_postgres and ("://" in database or self.password_env):
            raise ValueError(
                "database is postgresql://user@host:port/name, or the path of an SQLite file, "
                "which has no password"
            )
        if self.is_postgres and re.search(r"://[^/@]*:[^/]*@|[?&]password=", database):
            raise ValueError(
                "database holds a password; move it to an environment variable, and name that "
                "in password_env"
            )
