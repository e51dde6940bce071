"""A fitted model, and the one file in which it is stored and sent."""

import json
from dataclasses import dataclass
from functools import cached_property

from ..core.arrays import Arrays, pack, unpack
from ..core.errors import CosiloError
from ..core.settings import validate
from .cells.derived.derivation import Derivation
from .method import AnalysisSettings, Predictor
from .method.interface import method_for

FORMAT = 1


@dataclass(frozen=True)
class Model:
    analysis: AnalysisSettings
    arrays: Arrays

    @cached_property
    def method(self) -> Predictor:
        method = method_for(self.analysis)
        if not isinstance(method, Predictor):
            raise CosiloError(f"Kind {self.analysis.model.kind!r} gives tables, not a model.")
        return method

    @cached_property
    def derivation(self) -> Derivation:
        """How its features are derived. A prediction needs no outcome, and applies no filter."""
        features = [column for column in self.method.columns() if column.predicts]
        return self.analysis.model_copy(update={"where": {}}).derivation(features)

    def to_bytes(self) -> bytes:
        about = {"format": FORMAT, "analysis": self.analysis.model_dump(mode="json")}
        return pack(self.arrays, about)

    @classmethod
    def from_bytes(cls, content: bytes | memoryview) -> "Model":
        arrays, about = unpack(content)
        if not isinstance(about, dict) or about.get("format") != FORMAT:
            raise CosiloError("This model was written by a newer cosilo; upgrade to open it.")
        stored = json.dumps(about.get("analysis"))
        return cls(validate(AnalysisSettings, stored, "The model's study"), arrays)
