"""Drawing a made-up table in which every analysis of a study has enough rows, and a signal."""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import polars as pl
from scipy.special import ndtr

from ..core.errors import CosiloError
from ..learning.cells.filters import passing
from ..learning.cells.reader import Cells
from ..learning.method import Method
from ..learning.method.study import Study
from .domains import domain, is_time
from .inputs import input_domains

MAX_CELLS = 100_000_000
_CORRELATION = 0.5  # of each outcome with a weighted sum of the other columns, before both are cut
Domains = Mapping[str, pl.Series]


def _rows_needed(method: Method, domains: Domains) -> int:
    """Enough for each term, and for each level within an interaction or a group."""
    features = method.analysis.features
    sizes = {name: features[name].knot_count + 1 for name in features}
    for column in (column for column in method.columns() if column.levels):
        own = domains.get(column.name)
        sizes[column.name] = len(column.levels) if own is None else own.n_unique()
    crossed = method.options.crossed(list(features)) if hasattr(method.options, "crossed") else []
    by = getattr(method.options, "by", None)
    crossed += [(name,) for name in sizes] + [(by, name) for name in sizes if by and name != by]
    cells = [math.prod(sizes[name] for name in names) for names in crossed]
    return max(1500, 15 * sum(cells), 120 * max(cells, default=0))


def _cohort_size(study: Study, needed: int, silos: int) -> int:
    rows = max(needed, 100 * silos)
    if study.holdout:
        rows = math.ceil(max(rows / (1 - study.holdout), min(400 / study.holdout, 100_000)))
    if study.privacy and study.privacy.protect == "patient":  # for the signal to outlast the noise
        rows = max(rows, min(int(6000 * len(study.parts()) / study.privacy.epsilon), 100_000))
    return rows


def _cohorts(method: Method, domains: Domains) -> Iterator[tuple[Domains, float]]:
    """The analysis's own rows and those that each filter alone removes, with their shares."""
    meets = {}
    for name, condition in method.analysis.where.items():
        if name in method.derivation.terms:
            continue
        cells = Cells({name: domains[name]}, len(domains[name]))
        meets[name] = passing(cells, {name: condition}, method.columns())[0]
        if not meets[name].any():
            raise CosiloError(
                f"No value of {name!r} that the study declares meets its filter, "
                f"{condition.stated()}. Correct the filter, or the levels."
            )
    kept = {name: domains[name].filter(meet) for name, meet in meets.items()}
    yield kept, 1
    for name in (name for name, meet in meets.items() if not meet.all()):
        yield kept | {name: domains[name].filter(~meets[name])}, 0.5


def _drawn(
    domains: Domains, signs: Mapping[str, int], rows: int, rng: np.random.Generator
) -> pl.DataFrame:
    """A Gaussian copula: each cell is the quantile of its domain that a normal draw points to."""
    normals = {name: rng.standard_normal(rows) for name in domains}
    weights = {
        name: (-1) ** i / (i + 1) for i, name in enumerate(n for n in domains if n not in signs)
    }
    if weights:
        score = sum(weight * normals[name] for name, weight in weights.items())
        score *= _CORRELATION / math.hypot(*weights.values())
        for name, sign in signs.items():
            normals[name] = sign * score + math.sqrt(1 - _CORRELATION**2) * normals[name]
    return pl.DataFrame(
        cells.gather((ndtr(normals.pop(name)) * len(cells)).astype(int).clip(max=len(cells) - 1))
        for name, cells in domains.items()
    )


def made_up_table(
    study: Study, methods: Sequence[Method], silos: int, assays: Sequence[str] = ()
) -> pl.DataFrame:
    """The rows of all silos, in random order. `assays` are 0/1 outcomes that no study names."""
    columns = [column for method in methods for column in method.columns()]
    names = [column.name for column in columns] + [n for m in methods for n in m.analysis.where]
    derived = {name for method in methods for name in method.derivation.terms}
    domains = {name: domain(name, methods) for name in dict.fromkeys(names) if name not in derived}
    domains |= input_domains(methods, domains)
    domains |= {name: pl.Series(name, [0, 1]) for name in assays}
    outcomes = [(m, column) for m in methods for column in m.columns() if column.outcome]
    signs = {
        source.name: -1 if is_time(column.name, methods) else 1
        for method, column in outcomes
        for source in method.derivation.sources([column])[:1]
    }
    signs |= dict.fromkeys(assays, 1)
    size = _cohort_size(study, max(_rows_needed(method, domains) for method in methods), silos)
    size *= 3 if derived else 1  # its rows are not drawn to fill each derived level or filter
    by_filter = {repr(method.analysis.where): method for method in methods}
    cohorts = [cohort for method in by_filter.values() for cohort in _cohorts(method, domains)]
    if (cells := size * sum(share for _, share in cohorts) * len(domains)) > MAX_CELLS:
        raise CosiloError(
            f"This study would need {cells:,.0f} made-up cells, and the limit is {MAX_CELLS:,}. "
            "Rehearse one with fewer features, levels or filters."
        )
    rng = np.random.default_rng(study.training.seed)
    table = pl.concat(
        _drawn({**domains, **own}, signs, int(size * share), rng) for own, share in cohorts
    )
    return table[rng.permutation(table.height)]
