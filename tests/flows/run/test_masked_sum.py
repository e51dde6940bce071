"""Sums through the hub's process, with silos in threads, over real TLS."""

import tomllib
from functools import partial

import numpy as np
import pytest
from drift import PARAMETERS, SWINGS, change
from hub_members import control, member, serve_in_thread, sessions_of
from sites import patients, study_text
from swings import SIZES, update

from cosilo.core.arrays import pack
from cosilo.core.errors import CosiloError
from cosilo.flows.run.masked_sum import MaskedSum
from cosilo.flows.run.members import in_words
from cosilo.flows.run.rounds import Rounds
from cosilo.flows.state.checkpoint import Progress
from cosilo.learning.method.agreement import Agreement
from cosilo.learning.method.study import Study
from cosilo.learning.plan import Plan
from cosilo.privacy import fixed_point
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent

SEVEN = [f"s{i}" for i in range(7)]
ROWS = {name: 10 + 2**i for i, name in enumerate(SEVEN)}  # so that a total tells who is in it


class Vanishing(Agent):
    """Its thread ends, and with it the connection, at the nth request for a given step."""

    step, nth, analysis, first, last = None, 1, 0, 0, ""

    def answer(self, request, payload):
        position = getattr(getattr(request, "attempt", None), "position", None)
        self.analysis = position.analysis if position else self.analysis
        if self.step == f"refuses to {request.op}":
            return m.Refused(reason="Its operator has rejected this study."), None
        was_dealt_ahead = request.op == "contribute" and self.last == "reveal"
        steps, self.last = [request.op, *["deal"] * was_dealt_ahead], request.op
        self.nth -= self.step in steps and self.analysis >= self.first
        if self.nth == 0:
            raise SystemExit
        return super().answer(request, payload)


def run_with(enrolment, text, work, vanish, nth=1, deadline=30, first=0):
    for name in SEVEN:
        membership = member(
            enrolment, name, rows=ROWS[name], extra='[policy]\npackages = ["swings", "drift"]'
        )
        agent = Vanishing(membership.config, lambda _: None, rehearsal=True)
        agent.step, agent.nth, agent.first = vanish.get(name), nth, first
        serve_in_thread(membership, agent)
    study = Study.model_validate(tomllib.loads(text))

    async def begin(hub):
        await hub.online_soon(set(SEVEN), 20)
        sessions = sessions_of(hub, study, deadline=deadline)
        return await work(sessions, Plan(study, Agreement(7, study.training.quorum or 7)))

    return control(enrolment, begin)


def sum_of_flags(enrolment, vanish, deadline=30):
    progress, pins = Progress(silos=SEVEN), enrolment.folder / "pins.json"
    payload = pack({"parts": np.array([0])})

    async def work(sessions, plan):
        sum = MaskedSum(sessions, plan, payload, progress, pins)
        return await sum.total(await sum.gather())

    return run_with(
        enrolment, study_text("s", 'strategy = "fedavg"\nquorum = 5'), work, vanish, 1, deadline
    )


@pytest.mark.parametrize("step", ["open", "join", "deal", "contribute", "confirm", "reveal"])
def test_two_of_seven_vanish_and_the_total_is_that_of_the_uploads(enrolment, step):
    total, included = sum_of_flags(enrolment, {"s1": step, "s5": step})
    uploaded = SEVEN if step in ("confirm", "reveal") else ["s0", "s2", "s3", "s4", "s6"]
    assert included == uploaded
    died = [patients(0, ROWS[name])["died"].sum() for name in uploaded]
    assert total["0.without_test"] == len(uploaded)
    assert total["0.in_cell"][-1] == np.minimum(died, 5).sum()


@pytest.mark.parametrize("step", ["open", "contribute"])
def test_with_a_quorum_the_others_go_on_without_those_that_refuse(enrolment, step):
    total, included = sum_of_flags(enrolment, dict.fromkeys(("s1", "s5"), f"refuses to {step}"))
    assert included == ["s0", "s2", "s3", "s4", "s6"] and total["0.without_test"] == 5


def test_refusals_beyond_the_quorum_end_the_sum_at_once(enrolment):
    steps = {"s1": "refuses to open", "s2": "refuses to deal", "s3": "refuses to contribute"}
    with pytest.raises(CosiloError, match="s3 cannot take part: Its operator has rejected"):
        sum_of_flags(enrolment, steps)


def test_silos_that_refuse_alike_are_named_together():
    reasons = {"a": "Full.", "b": "Closed.", "c": "Full."}
    said = in_words({name: m.Refused(reason=reason) for name, reason in reasons.items()})
    assert said == "Silos a, c cannot take part: Full.\nSilo b cannot take part: Closed."


@pytest.mark.parametrize("steps", [["contribute"] * 3, ["deal", "confirm", "reveal"]])
def test_with_three_gone_nothing_is_unmasked(enrolment, steps):
    with pytest.raises(CosiloError, match=r"no answer from silos? s.* nothing was unmasked"):
        sum_of_flags(enrolment, dict(zip(SEVEN, steps, strict=False)), deadline=3)


def swing(enrolment, training="", vanish=None, nth=1):
    """For each step of `Swings`: who was included, and the total, if it was not void."""

    async def work(sessions, plan):
        progress, included = Progress(silos=SEVEN), []
        for place in (0, 1):
            progress = progress.model_copy(update={"analysis": place})
            rounds = Rounds(sessions, plan, enrolment.folder, progress, dict, lambda _: None)
            rounds.begin()
            while rounds.driver.fit is None:
                await rounds.train(round := rounds.next())
                await rounds.aggregate(round)
                included += [round.silos] if round.number else []
        return [(silos, rounds.driver.fit.model.get(f"_{i}")) for i, silos in enumerate(included)]

    text = 'name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "swings:Swings"\n'
    return run_with(enrolment, f"{text}[training]\n{training}", work, vanish or {}, nth, first=1)


def assert_accurate(step, silos, total):
    plain = sum(update(ROWS[name], step).astype(np.float64) for name in silos)
    assert np.abs(total - plain).max() <= 1e-6 * np.abs(plain).max()


@pytest.mark.parametrize("training", ["", "quorum = 5", "sample = 0.5", "sample = 0.8\nquorum = 5"])
def test_float32_totals_stay_accurate_however_their_size_swings(enrolment, training):
    steps = swing(enrolment, training)
    assert len(steps) == len(SIZES)
    for step, (silos, total) in enumerate(steps):
        assert_accurate(step, silos, total)
    assert (len({tuple(silos) for silos, _ in steps}) > 1) == ("sample" in training)


@pytest.mark.parametrize(("step", "nth"), [("reveal", 4), ("deal", 5), ("contribute", 6)])
def test_a_void_sum_is_not_repeated_without_a_silo_that_was_in_it(enrolment, step, nth):
    steps = swing(enrolment, "quorum = 5", {"s6": step}, nth)  # the fourth sum overflows
    assert steps[2] == ([], None)
    assert steps[3][0] == SEVEN[:6]
    assert_accurate(3, *steps[3])


def test_magnitudes_are_not_summed_again_without_a_silo_that_has_left(enrolment, monkeypatch):
    totals, decode = [], fixed_point.decode
    monkeypatch.setattr(
        fixed_point, "decode", lambda *a: totals.append([n for n, *_ in a[0].layout]) or decode(*a)
    )
    assert swing(enrolment, "quorum = 5", {"s6": "deal"}, nth=2)[0][0] == SEVEN[:6]
    assert totals[3:5] == [[fixed_point.MAGNITUDES], ["x"]]


@pytest.mark.parametrize(("training", "resumes"), [("", False), ("", True), ("quorum = 5", False)])
def test_8_bits_go_both_ways_and_survive_a_resume(enrolment, training, resumes, monkeypatch):
    sizes, answer = [], Vanishing.answer

    def measured(agent, request, payload):
        if payload and agent.config.name == "s0" and request.op in ("deal", "contribute"):
            sizes.append(round(len(payload) / PARAMETERS))
        return answer(agent, request, payload)

    async def work(sessions, plan):
        for place in (0, 1):
            start = partial(Rounds, sessions, plan, enrolment.folder)
            rounds = start(Progress(silos=SEVEN, analysis=place), dict, lambda _: None)
            rounds.begin()
            while rounds.driver.fit is None:
                await rounds.train(round := rounds.next())
                await rounds.aggregate(round)
                if resumes and round.number == 3:
                    (rounds := start(rounds.progress, dict, lambda _: None)).begin()
        return rounds.driver.fit.model["weights"]

    monkeypatch.setattr(Vanishing, "answer", measured)
    text = 'name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "drift:Drift"\n'
    text += f"[training]\nbits = 8\nrounds = {len(SWINGS)}\n{training}"
    changes = (n * change(n, i).astype(float) for n in ROWS.values() for i in range(len(SWINGS)))
    by_hand = sum(changes) / sum(ROWS.values())
    assert run_with(enrolment, text, work, {}) == pytest.approx(by_hand, abs=1e-4)
    assert sizes[-len(SWINGS) :] == [4, 1, 1, 5 if resumes else 1, 1, 1]
