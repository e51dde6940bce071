"""`[search]`: the values to try for some keys of `[model]` and `[training]`."""

import math
from itertools import product
from typing import Annotated, Any, Self

from pydantic import Field, JsonValue, model_validator

from ...core.settings import Settings, suggestion

MAX_CANDIDATES = 50
Values = dict[str, Annotated[tuple[JsonValue, ...], Field(min_length=1)]]
# Any other key could change the rows, the terms or the risks, which are cleared once for all.
_SEARCHED = {
    "model": (
        "ridge",
        "hidden",
        "l2",
        "depth",
        "leaves",
        "min_leaf",
        "pruning",
        "bins",
        "settings",
    ),
    "training": (
        *("rounds", "learning_rate", "server_learning_rate", "local_epochs", "batch_size"),
        *("momentum", "mu", "seed"),
    ),
}


class Grid(Settings):
    """`[search]`: every combination is cross-validated, and the best one is the model."""

    model: Values = Field(
        {}, description=f"Lists of values for any of: `{'`, `'.join(_SEARCHED['model'])}`."
    )
    training: Values = Field(
        {}, description=f"Lists of values for any of: `{'`, `'.join(_SEARCHED['training'])}`."
    )

    def _values(self) -> dict[str, tuple[Any, ...]]:
        return {f"{t}.{key}": own for t in _SEARCHED for key, own in getattr(self, t).items()}

    @model_validator(mode="after")
    def _within_limits(self) -> Self:
        for name, values in self._values().items():
            table, _, key = name.partition(".")
            if key not in _SEARCHED[table]:
                raise ValueError(f"{name} cannot be searched; {suggestion(key, _SEARCHED[table])}")
            if any(values.count(value) > 1 for value in values):
                raise ValueError(f"{name} lists a value twice; list each once")
        if not 2 <= (count := math.prod(map(len, self._values().values()))) <= MAX_CANDIDATES:
            raise ValueError(
                f"it has {count} combination(s); list values for 2 to {MAX_CANDIDATES}, as in "
                "model.depth = [3, 6]"
            )
        return self

    def combinations(self) -> list[dict[str, Any]]:
        """Every combination of the values, each as settings under keys such as "model.depth"."""
        values = self._values()
        return [dict(zip(values, each, strict=True)) for each in product(*values.values())]
