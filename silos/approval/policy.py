"""What a silo's policy makes of a study, whatever its operator has approved."""

from collections.abc import Iterable, Mapping

from ...core.errors import CosiloError
from ...learning.method import AnalysisSettings
from ...learning.method.study import Privacy, Study
from ...learning.model import Model
from ...learning.plan import Plan, agreement_for
from ...privacy.accounting import epsilon
from ...privacy.identity import Violation
from ..config import Policy, SiloConfig
from ..records.ledger import DEFAULT_DELTA


def _check_kind(policy: Policy, analysis: AnalysisSettings) -> None:
    if policy.kinds is not None and analysis.model.kind not in policy.kinds:
        raise CosiloError(
            f"Its policy does not allow the kind {analysis.model.kind!r}. "
            "Its operator can add that to [policy] kinds."
        )
    if (package := analysis.model.code()) is not None and package not in policy.packages:
        raise CosiloError(
            f"Its policy does not allow the package {package!r}. "
            "Its operator can install it and add it to [policy] packages."
        )


def _check_cost(policy: Policy, privacy: Privacy, plan: Plan) -> None:
    if epsilon(plan.releases(), privacy.delta) > privacy.epsilon:
        raise Violation("The noise that this study implies is too little for its epsilon.")
    # A large delta buys as little noise as a large epsilon does.
    measured = epsilon(plan.releases(), min(privacy.delta, DEFAULT_DELTA))
    if privacy.epsilon > policy.max_epsilon:
        asked = f"{privacy.epsilon:g}. Lower epsilon"
    elif measured > policy.max_epsilon:
        asked = f"{measured:.4g} when measured at delta {DEFAULT_DELTA:g}. Lower epsilon or delta"
    else:
        return
    raise CosiloError(
        f"Its policy allows an epsilon of at most {policy.max_epsilon:g} for a run, and this "
        f"study's is {asked}, or ask the operator to raise [policy] max_epsilon."
    )


def barred_columns(policy: Policy, names: Iterable[str]) -> list[str]:
    if policy.columns is None:
        return []
    allowed = {name.strip().casefold() for name in policy.columns}
    return [name for name in names if name.strip().casefold() not in allowed]


def allowed_plan(
    config: SiloConfig,
    study: Study,
    silos: int,
    min_silos: int = 0,
    min_cell: int | None = None,
    champions: Mapping[str, Model] = {},
) -> Plan:
    """The study's plan under these limits (by default the silo's own), or a refusal."""
    policy = config.policy
    if min_cell is None:
        min_silos, min_cell = policy.min_silos, policy.min_cell
    if min_silos < policy.min_silos or min_cell < policy.min_cell:
        raise Violation("The run's min_silos or min_cell is below this silo's policy.")
    if study.table not in config.tables:
        raise CosiloError(
            f"It has no table {study.table!r}. Add [tables.{study.table}] to its file, or leave "
            "it out of the study's silos."
        )
    # Building a plan may import a package, so those are checked first.
    for analysis in study.parts().values():
        _check_kind(policy, analysis)
    plan = Plan(study, agreement_for(study, silos, min_silos, min_cell), champions)
    study.check_protocol({name: method.columns() for name, method in plan.methods.items()})
    if barred := barred_columns(policy, plan.columns()):
        raise CosiloError(
            f"Its policy does not allow the column {barred[0]!r}. Leave it out of the study, or "
            "ask the operator to add it to [policy] columns."
        )
    if study.privacy:
        _check_cost(policy, study.privacy, plan)
    return plan
