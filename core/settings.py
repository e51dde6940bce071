"""The base of everything that users write in TOML, and its error messages."""

import difflib
from collections.abc import Collection, Iterable
from typing import Annotated, Any, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import to_jsonable_python

from .errors import CosiloError
from .spelled_out import SPELLED_OUT

MAX_NAME = 64


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about a word that is not among the known ones."""
    by_fold = {option.casefold(): option for option in known}
    if close := difflib.get_close_matches(word.casefold(), by_fold, n=1):
        return f"did you mean {by_fold[close[0]]!r}?"
    return f"choose from: {', '.join(by_fold.values())}" if by_fold else "remove it"


def check_name(name: str) -> str:
    """Names become folders, certificates and MLflow models, so they are kept plain."""
    plain = all(c.isascii() and (c.isalnum() or c in "_-.") for c in name)
    if not (plain and 0 < len(name) <= MAX_NAME and name[0].isalnum()):
        raise ValueError(
            f"{name[:80]!r} is not a valid name: use 1 to {MAX_NAME} letters (a-z), digits, "
            "'_', '-' or '.', starting with a letter or digit"
        )
    return name


Name = Annotated[str, AfterValidator(check_name)]


def without_defaults(model: BaseModel, dumped: dict[str, Any], but: Collection[str]) -> Any:
    """Leave out the keys at their defaults, so that a release that lacks one can read the rest."""
    fields = type(model).model_fields
    return {
        key: value
        for key, value in dumped.items()
        if key in but or getattr(model, key) != fields[key].get_default(call_default_factory=True)
    }


class Settings(BaseModel):
    """A table of settings, which refuses unknown keys."""

    model_config = ConfigDict(
        frozen=True,
        extra="forbid",
        allow_inf_nan=False,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, given: Any) -> Any:
        if isinstance(given, dict):
            for key in given:
                if key not in cls.model_fields:
                    raise ValueError(f"unknown key {key!r}; {suggestion(key, cls.model_fields)}")
        return given

    @model_serializer(mode="wrap", when_used="json")
    def _as_approved(self, dump: SerializerFunctionWrapHandler) -> Any:
        table = getattr(self, "kind", None) or type(self).__name__
        return without_defaults(self, dump(self), but=SPELLED_OUT.get(table, ()))

    def stated(self) -> dict[str, Any]:
        """The keys that differ from their defaults, as a user writes them."""
        plain: dict[str, Any] = to_jsonable_python(self.model_dump(exclude_defaults=True))
        return plain


S = TypeVar("S", bound=BaseModel)


def explain(error: ValidationError) -> str:
    """Each fault on a line of its own, with the key that it concerns."""
    faults = []
    for fault in error.errors(include_url=False, include_input=False)[:10]:
        key = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
        text = fault["msg"].removeprefix("Value error, ")
        if fault["type"] == "missing":
            text = "this key is required; add it"
        faults.append(f"{key}: {text}" if key else text)
    return "\n  ".join(dict.fromkeys(faults))


def validate(kind: type[S], given: Any, source: str) -> S:
    """`given` is what a user wrote, or as text the JSON in which it was stored."""
    try:
        if isinstance(given, str):
            return kind.model_validate_json(given)
        return kind.model_validate(given)
    except ValidationError as error:
        raise CosiloError(f"{source}: {explain(error)}") from None


def listed(names: Iterable[str]) -> str:
    quoted = [repr(name) for name in names]
    return ", ".join(quoted[:12]) + (f" and {len(quoted) - 12} more" if len(quoted) > 12 else "")
