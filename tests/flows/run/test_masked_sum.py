"""Sums through the hub's process, with silos in threads, over real TLS."""

import threading
import tomllib
from contextlib import closing, suppress

import numpy as np
import pytest
from hub_members import control, member
from sites import study_text
from swings import SIZES, update

from cosilo.core.errors import CosiloError
from cosilo.flows.hub.control import Payload
from cosilo.flows.run.masked_sum import MaskedSum
from cosilo.flows.run.members import proposal_for
from cosilo.flows.run.rounds import Rounds
from cosilo.flows.run.sessions import Sessions
from cosilo.flows.state.checkpoint import Checkpoints, Progress
from cosilo.flows.state.runs import Run
from cosilo.learning.method.study import Study
from cosilo.learning.method.sums import Agreement
from cosilo.learning.plan import Plan, pack_models
from cosilo.privacy import fixed_point
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent
from cosilo.silos.network.serve import Server

SEVEN = [f"s{i}" for i in range(7)]
ROWS = {name: 10 + 2**i for i, name in enumerate(SEVEN)}  # so that a total tells who is in it


class Vanishing(Agent):
    """Its thread ends, and with it the connection, at the nth request for a given step."""

    step, nth = None, 1

    def answer(self, request, payload):
        self.nth -= request.op == self.step
        if self.nth == 0:
            raise SystemExit
        return super().answer(request, payload)


def run_with(enrolment, text, work, vanish, nth=1, deadline=30):
    for name in SEVEN:
        membership = member(
            enrolment, name, rows=ROWS[name], extra='[policy]\npackages = ["swings"]'
        )
        agent = Vanishing(membership.config, lambda _: None, rehearsal=True)
        agent.step, agent.nth = vanish.get(name), nth

        def serve(agent=agent, membership=membership):
            with suppress(BaseException), closing(membership.link()) as link:
                Server(agent, membership, lambda _: None)._converse(link)

        threading.Thread(target=serve, daemon=True).start()
    study = Study.model_validate(tomllib.loads(text))
    run = Run(id="r", name="s", study="", silos_folder=None, min_silos=3, min_cell=5)
    run.proposal = proposal_for(enrolment.folder, study)
    (champions := enrolment.folder / "champions").write_bytes(pack_models({}))

    async def begin(hub):
        await hub.online_soon(set(SEVEN), 20)
        sessions = Sessions(hub, run, Payload.whole(champions), deadline, lambda _: None)
        return await work(sessions, Plan(study, Agreement(7, study.training.quorum or 7)))

    return control(enrolment, begin)


def sum_of_rows(enrolment, vanish, deadline=30):
    state = {"two_valued": np.zeros(2, bool), "silos_without_test": np.array(7)}
    state |= {"test_allowed": np.array(False)}
    progress, position = Progress(silos=SEVEN), m.Position(analysis=0, phase=0, step=1)
    payload, pins = (
        Checkpoints(enrolment.folder, 0).save(progress, state),
        enrolment.folder / "pins.json",
    )

    async def work(sessions, plan):
        sum = MaskedSum(sessions, plan, position, payload, progress, pins, lambda _: None)
        return await sum.total(await sum.gather())

    return run_with(
        enrolment, study_text("s", 'strategy = "fedavg"\nquorum = 5'), work, vanish, 1, deadline
    )


@pytest.mark.parametrize("step", ["open", "join", "deal", "contribute", "confirm", "reveal"])
def test_two_of_seven_vanish_and_the_total_is_that_of_the_uploads(enrolment, step):
    total, included = sum_of_rows(enrolment, {"s1": step, "s5": step})
    uploaded = SEVEN if step in ("confirm", "reveal") else ["s0", "s2", "s3", "s4", "s6"]
    assert included == uploaded
    assert total["rows"][0] == sum(ROWS[name] for name in uploaded)


@pytest.mark.parametrize("steps", [["contribute"] * 3, ["deal", "confirm", "reveal"]])
def test_with_three_gone_nothing_is_unmasked(enrolment, steps):
    with pytest.raises(CosiloError, match=r"no answer from silo s.* nothing was unmasked"):
        sum_of_rows(enrolment, dict(zip(SEVEN, steps, strict=False)), deadline=3)


def swing(enrolment, training="", vanish=None, nth=1):
    """For each step of `Swings`: who was included, and the total, if it was not void."""

    async def work(sessions, plan):
        rounds = Rounds(
            sessions, plan, enrolment.folder, Progress(silos=SEVEN), dict, lambda _: None
        )
        included = []
        while not rounds.course.done:
            await rounds.train(round := rounds.next())
            await rounds.aggregate(round)
            included.append(round.silos)
        return [(silos, rounds.course.state.get(f"_{i}")) for i, silos in enumerate(included)]

    text = 'name = "s"\ntable = "patients"\n[model]\nkind = "custom"\npackage = "swings:Swings"\n'
    return run_with(enrolment, f"{text}[training]\n{training}", work, vanish or {}, nth)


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
    assert totals[:2] == [[fixed_point.MAGNITUDES], ["x"]]
