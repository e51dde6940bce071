"""What every kind in the list must do. A study of each is made from its options' examples."""

from contextlib import suppress
from dataclasses import asdict
from importlib.util import find_spec
from itertools import count

import numpy as np
import polars as pl
import pytest
from federation import recorded, rows_of, typed
from hub_members import control, member, serve_in_thread, sessions_of

from cosilo.core.errors import CosiloError
from cosilo.flows.run.rounds import Rounds
from cosilo.flows.state.checkpoint import Progress
from cosilo.learning.driver import fit_here
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.interface import Predictor
from cosilo.learning.method.kinds import KINDS, PRIVATE_KINDS, method_class
from cosilo.learning.method.rules import LeftOutIfRare, Suppressed
from cosilo.learning.method.study import Study
from cosilo.learning.model import Model
from cosilo.learning.plan import Plan
from cosilo.learning.predict import predict
from cosilo.privacy import noise
from cosilo.registry.report.methods import paragraphs
from cosilo.registry.report.results import printed_tables
from cosilo.registry.summary import AnalysisSummary
from cosilo.silos.agent import Agent
from cosilo.silos.records import keys
from cosilo.silos.tables.rows import load_rows

FEATURES = {"age": "number", "arm": ["a", "b", "c"]}
SIZES = {"north": 150, "south": 90, "west": 60, "empty": 0}
AGREED = Agreement(len(SIZES), len(SIZES))
TEXTS = ["CCO.CCN ", "CCN.CC.CCO ", "CCC.CO ", "CCCl.CBr "]  # molecules, and words too
# These need files and a base, or a PyTorch recipe. They run on the engine of `torch`, and have
# their own tests in methods/neural.
WITH_FILES = ("image", "text")
PLAIN = [pytest.param(kind, False, id=kind) for kind in KINDS if kind not in WITH_FILES]
PRIVATE = [kind for kind in PRIVATE_KINDS if kind not in (*WITH_FILES, "recipe")]
ALL = PLAIN + [pytest.param(kind, True, id=f"private-{kind}") for kind in PRIVATE]


def first_valid(given, *choices):
    """The study with the first of these additions that its kind accepts, and its method."""
    for more in choices:
        study = Study.model_validate(given | more)
        with suppress(CosiloError):
            return given | more, Plan(study, AGREED).methods[study.name]
    raise AssertionError(f"no study of {given['model']} is valid")


def study_of(kind, private):
    fields = method_class(kind).Options.model_fields
    model = {"kind": kind} | {key: f.examples[0] for key, f in fields.items() if f.examples}
    given = {"name": "s", "table": "patients", "holdout": 0.3, "model": model}
    given, method = first_valid(given, {"features": FEATURES}, {})
    given, method = first_valid(given, {"training": {"rounds": 8}}, {})
    if private:
        cost = {"epsilon": 500, "delta": 1e-5}
        bounds = {c.name: [0, 20] for c in method.columns() if c.kind == "number"}
        choices = {"bounds": bounds}, {"protect": "silo"}
        given, method = first_valid(given, *({"privacy": cost | more} for more in choices))
    for package in getattr(method, "requirements", ()):
        if find_spec(package) is None:
            pytest.skip(f"{package} is not installed")
    return Study.model_validate(given), method


def table(method, size, seed):
    """Every column follows one hidden value, so that there is something to learn."""
    rng, columns = np.random.default_rng(seed), {}
    hidden = rng.normal(size=size)
    for column in method.columns():
        values = hidden + rng.normal(size=size)
        words = np.array(column.levels or TEXTS)
        columns[column.name] = {
            "number": np.round(np.exp(1 + values / 3), 2),
            "binary": (values > 0).astype(int),
        }.get(column.kind, words[(values * 2).astype(int) % len(words)])
    return pl.DataFrame(columns)


def tables(method, sizes=SIZES):
    return [table(method, size, seed) for seed, size in enumerate(sizes.values())]


class Crash(Exception):
    pass


async def masked_fit(hub, study, run):
    """A run through the hub. After a crash, all that the coordinator had in memory is gone."""
    (folder := hub.folder / run).mkdir()
    await hub.online_soon(set(SIZES), 20)
    sessions = sessions_of(hub, study, run)
    for crashes in count():
        with suppress(Crash):
            plan, progress = Plan(study, AGREED), Progress(silos=sorted(SIZES))
            for place in range(len(plan.procedures)):
                progress = progress.model_copy(update={"analysis": place})
                rounds = Rounds(sessions, plan, folder, progress, dict, lambda _: None)
                rounds.begin()
                while rounds.driver.fit is None:
                    await rounds.train(round := rounds.next())
                    await rounds.aggregate(round)
                progress = rounds.progress
            return rounds.driver.fit, crashes


@pytest.mark.parametrize(("kind", "private"), ALL)
def test_through_the_masks_and_resumed_after_every_sum(kind, private, enrolment, monkeypatch):
    study, method = study_of(kind, private)
    monkeypatch.setattr(noise, "standard_normal", np.zeros)  # so that runs can be compared
    if private and kind == "torch":
        pytest.skip("its samples and dropout are the operating system's, so no two runs agree")
    monkeypatch.setattr(keys, "row_key", lambda config: bytes(32))
    package, silos = study.model.code(), []
    policy = f"[policy]\nmin_rows = 0\nmax_epsilon = 500\npackages = {[package] if package else []}"
    for name, frame in zip(SIZES, tables(method), strict=True):
        membership = member(enrolment, name, extra=policy, frame=frame)
        config = membership.config
        serve_in_thread(membership, Agent(config, lambda _: None, rehearsal=True))
        silos.append(load_rows(config, study, {"s": method}, bytes(32))["s"])
    masked, _ = control(enrolment, lambda hub: masked_fit(hub, study, "whole"))
    plain = fit_here(method, silos)[0]
    assert masked.outcome.rows == plain.outcome.rows
    assert masked.outcome.metrics or masked.outcome.tables
    assert masked.outcome.metrics == pytest.approx(plain.outcome.metrics, rel=2e-3, abs=1e-6)
    assert masked.outcome.tables.keys() == plain.outcome.tables.keys()
    got = AnalysisSummary(kind, 1, masked.outcome, [])
    assert printed_tables(got.outcome.tables, got.outcome.metrics, method.analysis.features)
    assert paragraphs({kind: (method.analysis, got)})[kind].endswith(".")

    save = Rounds._save

    def save_and_crash(rounds):
        """What keeps its totals in memory begins again, so it crashes at first and at its end."""
        save(rounds)
        driver = rounds.driver
        if not driver.procedure.restarts or driver.fit or (driver.restart, driver.phase) == (0, 1):
            raise Crash

    monkeypatch.setattr(Rounds, "_save", save_and_crash)
    resumed, crashes = control(enrolment, lambda hub: masked_fit(hub, study, "resumed"))
    assert crashes > 2
    np.testing.assert_equal(asdict(resumed), asdict(masked))


@pytest.mark.parametrize(("kind", "private"), ALL)
def test_shapes_do_not_depend_on_the_rows_and_a_stored_model_predicts_the_same(kind, private):
    _, method = study_of(kind, private)
    frames = tables(method)
    result, sums = recorded(method, rows_of(method, frames, frames))
    for made in sums:
        forms = [{name: (a.shape, a.dtype) for name, a in given.items()} for given in made.given]
        assert all(form == forms[0] for form in forms), made.sum.name
    assert bool(result.model) == isinstance(method, Predictor)
    if result.model:
        stored = Model.from_bytes(Model(method.analysis, result.model).to_bytes())
        expected = method.predict(result.model, typed(method, frames[0]))
        assert predict(stored, frames[0]).equals(expected)
        assert expected["prediction"].null_count() < expected.height


@pytest.mark.parametrize(("kind", "private"), PLAIN)
def test_a_silo_without_rows_changes_no_count_and_is_no_cover(kind, private):
    _, method = study_of(kind, private)
    north, south, _, empty = frames = tables(method)
    assert fit_here(method, rows_of(method, frames))[0].outcome.rows == sum(SIZES.values())
    with pytest.raises(CosiloError, match="min_silos"):
        fit_here(method, rows_of(method, [north, south, empty, empty]))


@pytest.mark.parametrize(("kind", "private"), PLAIN)
def test_a_small_cell_is_refused_or_hidden(kind, private):
    _, method = study_of(kind, private)
    with pytest.raises(CosiloError, match=r"min_cell|min_silos"):
        fit_here(method, rows_of(method, [table(method, 40, 0).head(1)] * 4))
    for column in (c for c in method.columns() if c.kind in ("level", "binary")):
        common, rare = column.levels[:2] or (0, 1)
        frames = [f.with_columns(pl.col(column.name).replace(rare, common)) for f in tables(method)]
        for frame in frames[:3]:
            frame[0, column.name] = rare
        try:
            outcome = fit_here(method, rows_of(method, frames))[0].outcome
        except CosiloError as error:
            assert "min_cell" in str(error) or "min_silos" in str(error)
        else:
            assert any(isinstance(rule, Suppressed | LeftOutIfRare) for rule in method.rules())
            assert any(column.name in note and "min_cell" in note for note in outcome.notes)
            rows = [row for table in outcome.tables.values() for row in table]
            assert not any(3 in row.values() for row in rows if column.name in row.values())
