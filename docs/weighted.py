"""A treatment's effect on an outcome that is sometimes missing, by inverse probability weights."""

import numpy as np
import polars as pl

from cosilo.plugin import Column, Group, Method, Options, Outcome, Sum, logistic, nested, under


class WeightedOptions(Options):
    treatment: str
    observed: str  # 1 where the target was measured
    target: str


class Weighted(Method[WeightedOptions]):
    def outcomes(self):
        return [Column(self.options.target, "number", required=False, outcome=True)]

    def rules(self):  # the subsets that `_weigh` sums; the engine checks their sizes
        t, seen = pl.col(self.options.treatment), pl.col(self.options.observed) == 1
        known = seen & pl.col(self.options.target).is_not_null()
        return [Group(f"Arm {arm}, with an outcome,", known & (t == arm)) for arm in (0, 1)]

    def sums(self):  # what silos approve and keep to, in order
        features = [column.name for column in self.features()]
        self.treated = logistic(self, self.options.treatment, features)
        self.seen = logistic(self, self.options.observed, [*features, self.options.treatment])
        self.weigh = Sum(self._weigh, reveals="each arm's weights and weighted outcomes")
        return [*self.treated.sums, *self.seen.sums, self.weigh]

    def _weigh(self, shown, rows):  # at each silo
        frame, options = rows.train, self.options
        p = self.treated.predict(under("treated", shown), frame)
        q = self.seen.predict(under("seen", shown), frame)
        t, seen = frame[options.treatment].to_numpy(), frame[options.observed].to_numpy()
        w = np.array([(1 - t) / (1 - p), t / p]) * seen / q
        return {"w": w.sum(axis=1), "wy": w @ frame[options.target].fill_null(0).to_numpy()}

    def run(self):  # at the coordinator
        treated = yield from self.treated.run()
        seen = yield from self.seen.run()
        total = yield from self.weigh(nested("treated", treated.model) | nested("seen", seen.model))
        without, with_it = total["wy"] / total["w"]
        return Outcome(self.counts.rows, metrics={"effect": with_it - without})
