"""What a study implies for a given set of silos. Each silo works this out for itself."""

from collections.abc import Callable, Mapping

import numpy as np

from ..core.arrays import pack, unpack
from ..core.errors import CosiloError
from ..privacy.accounting import Release
from ..privacy.dropouts import least_threshold
from .folds.cross_validation import CrossValidation, Validated
from .folds.search import Search
from .method import Agreement, Method, Predictor, Sum
from .method.interface import method_for
from .method.study import Study
from .methods.validate.validate import Validate
from .model import Model
from .procedure import Clearing, Procedure

FEWEST_SILOS = 2  # with one there would be no mask
PARENT = "{} parent"  # beside an analysis's champion, another model that it starts from
SCORED = "{} scored"  # the registered model that an analysis validates


def agreement_for(study: Study, silos: int, min_silos: int, min_cell: int) -> Agreement:
    min_silos = max(min_silos, FEWEST_SILOS)
    quorum = study.training.quorum or silos
    if silos < min_silos:
        raise CosiloError(
            f"The study has {silos} silo(s), but a sum needs at least {min_silos} (min_silos), "
            "so that it gives none of them away. Add silos."
        )
    least = max(least_threshold(silos), min_silos)
    if not least <= quorum <= silos:
        raise CosiloError(
            f"With {silos} silos, quorum must be from {least} to {silos}: above two thirds of "
            f"them, and at least min_silos. It is {quorum}; change or remove it."
        )
    return Agreement(silos, quorum, min_silos, min_cell)


def pack_models(models: Mapping[str, Model]) -> bytes:
    return pack({f"model {n}": np.frombuffer(m.to_bytes(), np.uint8) for n, m in models.items()})


def unpack_models(content: bytes | memoryview) -> dict[str, Model]:
    arrays, _ = unpack(content)
    return {n.removeprefix("model "): Model.from_bytes(a.tobytes()) for n, a in arrays.items()}


def comparable(champion: Model, method: Method) -> bool:
    """Whether a champion predicts the same outcome, and runs no other code to do it."""

    def outcomes(of: Method) -> list[tuple[object, ...]]:
        derived = of.derivation.terms
        return [(c.name, c.kind, c.levels, c.positive, derived.get(c.name)) for c in of.outcomes()]

    options = champion.analysis.model
    if options.code() is not None and options != method.analysis.model:
        return False
    return outcomes(champion.method) == outcomes(method)


def procedures_of(
    study: Study, method: Method, members: Callable[[], list[str]] = list
) -> list[Procedure]:
    """The parts of one analysis, after the study's clearance. `members` names a run's silos."""
    if study.search:
        return Search(method, study.candidates(), members).procedures
    if method.analysis.validation is None:
        return [Procedure(method, cleared=True)]
    return [validation := CrossValidation(method, members), Validated(validation)]


class Plan:
    """The methods of a study's analyses, in order, and every sum that they may ask for."""

    def __init__(
        self, study: Study, agreed: Agreement, champions: Mapping[str, Model] = {}
    ) -> None:
        self.study, self.agreed = study, agreed
        self.methods: dict[str, Method] = {}
        for name, analysis in study.parts().items():
            self.methods[name] = method = method_for(analysis, agreed)
            if isinstance(method, Predictor) and name in champions:
                if not comparable(champions[name], method):
                    raise CosiloError("The champion is no model of this study's outcome.")
                method.champion = champions[name].method, champions[name].arrays
            if isinstance(method, Validate) and (scored := champions.get(SCORED.format(name))):
                method.take(scored.arrays)
        self.parents = {n: m.arrays for n in self.methods if (m := champions.get(PARENT.format(n)))}
        parts = {name: procedures_of(study, m, self._members) for name, m in self.methods.items()}
        self.names = [name for name in parts for _ in parts[name]]  # of each procedure's analysis
        self.procedures = [procedure for own in parts.values() for procedure in own]
        self.clearing: Clearing | None = None
        if study.privacy is None:
            exact = any(sum.exact for procedure in self.procedures for sum in procedure.sums)
            self.clearing = Clearing(study, self.methods, exact)
            self.names.insert(0, self.names[0])
            self.procedures.insert(0, self.clearing)
        self.sums = [sum for procedure in self.procedures for sum in procedure.sums]
        self.always_everyone = all(self.fewest(sum) == agreed.silos for sum in self.sums)

    def _members(self) -> list[str]:
        assert self.clearing is not None
        return sorted(self.clearing.clearance.recall())

    def releases(self) -> list[Release]:
        """The privacy cost of a whole run."""
        return [cost for sum in self.sums for cost in sum.costs(sum.times)]

    def sums_of(self, name: str) -> list[Sum]:
        """The sums of one analysis. The first has those of the clearance too."""
        own = (p for p, whose in zip(self.procedures, self.names, strict=True) if whose == name)
        return [sum for procedure in own for sum in procedure.sums]

    def columns(self) -> list[str]:
        """Every column of the table that the study reads, filters included."""
        names = (column.name for method in self.methods.values() for column in method.sources())
        return list(dict.fromkeys(names))

    def survives_dropouts(self, sum: Sum) -> bool:
        return self.agreed.quorum < self.agreed.silos and not sum.exact

    def fewest(self, sum: Sum) -> int:
        return self.agreed.silos if sum.exact else self.agreed.fewest(sum.sample)
