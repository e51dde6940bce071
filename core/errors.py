"""The errors that users are meant to read."""

NOT_FINITE = (
    "A silo computed a value that is not finite (NaN or infinite) or too large, so the run has "
    "ended and no model was saved. Lower learning_rate, or look for extreme values in the tables."
)


def lacks(package: str | None) -> str:
    if package and package.startswith("cosilo."):
        return "That needs the whole of cosilo. A silo's bundle has only `cosilo silo` commands."
    return (
        f"The package {package} is not installed. A silo's bundle has it only if it was made "
        "`--with` what needs it: trees, parquet, excel or an extra."
    )


class CosiloError(Exception):
    """A failure whose text names the cause and the remedy. It never holds a cell value."""


class DataError(CosiloError):
    """A fault in a silo's table.

    The text may travel to the coordinator, so it names only the column and the kind of fault.
    `detail` adds the file, line and value, for the silo's operator alone.
    """

    def __init__(self, text: str, detail: str = "") -> None:
        super().__init__(text)
        self.detail = detail


def in_full(error: CosiloError) -> str:
    """The error's text with any detail, which may quote a cell and so must stay on this machine."""
    return f"{error} {error.detail if isinstance(error, DataError) else ''}".strip()
