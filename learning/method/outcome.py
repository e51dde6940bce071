"""What an analysis gives back, as plain data for the command line, MLflow and the report."""

from dataclasses import dataclass, field, replace

from ...core.arrays import Arrays
from ...core.results import Table


@dataclass(frozen=True)
class Line:
    label: str
    x: list[float]
    y: list[float]
    low: list[float] | None = None  # a band around the line
    high: list[float] | None = None
    at_risk: list[int] | None = field(default=None, kw_only=True)  # at each x after the first


@dataclass(frozen=True)
class Curves:
    title: str
    x_label: str
    y_label: str
    lines: list[Line]
    steps: bool = False  # draw as a step function
    diagonal: bool = False  # draw y = x for reference
    ratio: bool = False  # a log axis, around 1


@dataclass(frozen=True)
class ForestPlot:
    """One value for each label, with an interval where there is one."""

    title: str
    x_label: str
    labels: list[str]
    values: list[float]
    low: list[float] | None = None
    high: list[float] | None = None
    ratio: bool = False  # a log axis, around 1


Plot = Curves | ForestPlot


@dataclass(frozen=True)
class Outcome:
    """Keys of `tables` and `plots` become file names: lower case, digits and underscores."""

    rows: int | None = None  # training rows used; noisy under [privacy]
    dropped: int | None = None
    coefficients: dict[str, dict[str, float]] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    tables: dict[str, Table] = field(default_factory=dict)
    plots: dict[str, Plot] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __or__(self, more: "Outcome") -> "Outcome":
        return replace(
            self,
            coefficients=self.coefficients | more.coefficients,
            metrics=self.metrics | more.metrics,
            tables=self.tables | more.tables,
            plots=self.plots | more.plots,
            notes=self.notes + more.notes,
        )


@dataclass(frozen=True)
class Fit:
    """An outcome with its model."""

    outcome: Outcome
    model: Arrays = field(default_factory=dict)
    compared: tuple[float, float] | None = None  # its score and the champion's, on the same rows
    margin: float = 0.0  # the lead over the champion that privacy noise alone could give it

    def __or__(self, more: Outcome) -> "Fit":
        return replace(self, outcome=self.outcome | more)
