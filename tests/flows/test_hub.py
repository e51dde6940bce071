"""The hub's process, with silos in threads, over real TLS."""

import asyncio
import http.client
import os
import threading
import time
import tomllib
from contextlib import closing, suppress
from datetime import UTC, datetime

import numpy as np
import pytest
from sites import patients, study_text, write_silo

from cosilo.flows.assembly import proposal_for
from cosilo.flows.checkpoint import Checkpoints, Progress
from cosilo.flows.control import Control, Payload
from cosilo.flows.masked_sum import MaskedSum
from cosilo.flows.roll import Roll
from cosilo.flows.runs import Run
from cosilo.flows.sessions import Sessions
from cosilo.learning.phase import Terms
from cosilo.learning.plan import Plan, pack_models
from cosilo.learning.study import Study
from cosilo.privacy.errors import CosiloError
from cosilo.processes import Child, listen
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent
from cosilo.silos.config import SiloConfig
from cosilo.silos.link import HubRefusal, Link
from cosilo.silos.membership import Membership
from cosilo.silos.serve import Server

SEVEN = [f"s{i}" for i in range(7)]
ROWS = {name: 10 + 2**i for i, name in enumerate(SEVEN)}  # so that a total tells who is in it


@pytest.fixture
def roll(tmp_path):
    roll = Roll(tmp_path / "hub")
    with listen("127.0.0.1", 0) as listener:
        roll.announce("127.0.0.1", listener.getsockname()[1])
        hub = Child("cosilo.flows.hub_server", roll.folder, listener, log=tmp_path / "hub.log")
    with hub:
        yield roll


def member(roll, name, token=None, rows=50):
    file = write_silo(roll.folder.parent / os.urandom(4).hex(), name, patients(0, rows))
    membership = Membership(SiloConfig.load(file))
    membership.join(token or roll.invite(name))
    return membership


def hello(membership):
    with closing(membership.link()) as link:
        return link.call("/hello", m.Hello(tables=["patients"]))


def control(roll, work):
    async def run():
        async with Control(roll.folder) as control:
            return await work(control)

    return asyncio.run(run())


def test_a_token_works_once(roll):
    token = roll.invite("a")
    assert hello(member(roll, "a", token)) == ""
    with pytest.raises(HubRefusal, match="has been used"):
        member(roll, "a", token)


def test_an_expired_token_is_refused(roll):
    with pytest.raises(HubRefusal, match="expired"):
        member(roll, "a", roll.invite("a", hours=0))


def test_a_token_is_good_for_its_own_name_alone(roll):
    roll.invite("b")
    with pytest.raises(HubRefusal, match="invitation"):
        member(roll, "b", roll.invite("a").model_copy(update={"name": "b"}))


def test_failed_enrolments_are_limited(roll):
    wrong = roll.invite("a").model_copy(update={"secret": "guess"})
    for _ in range(10):
        with pytest.raises(HubRefusal, match="invitation"):
            member(roll, "a", wrong)
    with pytest.raises(HubRefusal, match="Too many"):
        member(roll, "a", wrong)


def test_a_silo_trusts_the_pinned_authority_alone(roll, tmp_path):
    other = Roll(tmp_path / "other")
    other.announce("127.0.0.1", 1)
    token = roll.invite("a").model_copy(update={"authority": other.invite("a").authority})
    with pytest.raises(CosiloError, match="not the hub that invited"):
        member(roll, "a", token)


def test_nothing_but_enrolment_goes_without_a_certificate(roll):
    token = roll.invite("a")
    with closing(Link(token.host, token.port, token.authority, None)) as link:
        for path in ("/exchange", "/ask"):
            with pytest.raises(HubRefusal):
                link.post(path, [])


def test_a_version_mismatch_is_named(roll, monkeypatch):
    joined = member(roll, "a")
    monkeypatch.setattr(m, "PROTOCOL", "0")
    with pytest.raises(HubRefusal, match="Version mismatch"):
        hello(joined)


def test_an_oversized_message_is_refused_before_it_is_sent(roll):
    with closing(member(roll, "a").link()) as link:
        headers = {m.PROTOCOL_HEADER: m.PROTOCOL, "Content-Length": str(10**10)}
        link._http.request("POST", "/exchange", None, headers)
        assert link._http.getresponse().status == 413


def test_revoking_cuts_an_open_connection_and_no_other(roll):
    revoked, other, ended = member(roll, "a"), member(roll, "b"), threading.Event()

    def poll():
        with closing(revoked.link()) as link, suppress(OSError, http.client.HTTPException):
            link.exchange([])
        ended.set()

    threading.Thread(target=poll, daemon=True).start()
    assert control(roll, lambda hub: hub.online_soon({"a"}, 10)) == {"a"}
    roll.revoke("a")
    control(roll, lambda hub: hub.forget("a"))
    assert ended.wait(5)
    with pytest.raises(HubRefusal, match="revoked"):
        hello(revoked)
    assert hello(other) == ""


def test_a_silo_cannot_answer_for_another(roll):
    honest, impostor = member(roll, "a"), member(roll, "b")

    def exchange():
        with closing(honest.link()) as link:
            asked, _ = link.exchange([])
        with closing(impostor.link(0.5)) as link, suppress(TimeoutError):
            link.exchange([m.frame(m.Answered(id=asked.id, answer=m.Done()))])

    threading.Thread(target=exchange, daemon=True).start()
    request = m.Close(run="r", finished=False)
    assert control(roll, lambda hub: hub.ask({"a": request}, 2, patient=True)) == {"a": m.Absent()}


def test_a_certificate_is_renewed_and_the_old_one_retired(roll):
    joined = member(roll, "a")
    assert 29 < (joined.renewal_time() - datetime.now(UTC)).total_seconds() / 86400 < 31
    with closing(joined.link()) as old:
        joined.renew(old)
        assert old.call("/hello", m.Hello(tables=[])) == ""  # in case the new one was lost
        assert hello(joined) == ""
        with pytest.raises(HubRefusal, match="replaced"):
            old.call("/hello", m.Hello(tables=[]))


class Vanishing(Agent):
    """Its thread ends, and with it the connection, when it is asked for a given step."""

    step = None

    def answer(self, request, payload):
        if request.op == self.step:
            raise SystemExit
        return super().answer(request, payload)


def sum_of_rows(roll, vanish, deadline=30):
    for name in SEVEN:
        membership = member(roll, name, rows=ROWS[name])
        agent = Vanishing(membership.config, lambda _: None, rehearsal=True)
        agent.step = vanish.get(name)

        def serve(agent=agent, membership=membership):
            with suppress(BaseException), closing(membership.link()) as link:
                Server(agent, membership, lambda _: None)._converse(link)

        threading.Thread(target=serve, daemon=True).start()
    study = Study.model_validate(tomllib.loads(study_text("s", 'strategy = "fedavg"\nquorum = 5')))
    run = Run(id="r", name="s", study="", silos_folder=None, min_silos=3, min_cell=5)
    run.proposal = proposal_for(roll.folder, study)
    (champions := roll.folder / "champions").write_bytes(pack_models({}))
    state = {"two_valued": np.zeros(2, bool), "silos_without_test": np.array(7)}
    state |= {"test_allowed": np.array(False)}
    progress = Progress(silos=SEVEN)
    payload = Checkpoints(roll.folder, 0).save(progress, state)

    async def work(hub):
        await hub.online_soon(set(SEVEN), 20)
        sessions = Sessions(hub, run, Payload.whole(champions), deadline, lambda _: None)
        position, plan = m.Position(analysis=0, phase=0, step=1), Plan(study, Terms(7, 5))
        pins = roll.folder / "pins.json"
        sum = MaskedSum(sessions, plan, position, payload, progress, pins, lambda _: None)
        return await sum.total(await sum.gather())

    return control(roll, work)


@pytest.mark.parametrize("step", ["open", "join", "deal", "contribute", "confirm", "reveal"])
def test_two_of_seven_vanish_and_the_total_is_that_of_the_uploads(roll, step):
    total, included = sum_of_rows(roll, {"s1": step, "s5": step})
    uploaded = SEVEN if step in ("confirm", "reveal") else ["s0", "s2", "s3", "s4", "s6"]
    assert included == uploaded
    assert total["rows"][0] == sum(ROWS[name] for name in uploaded)


@pytest.mark.parametrize("steps", [["contribute"] * 3, ["deal", "confirm", "reveal"]])
def test_with_three_gone_nothing_is_unmasked(roll, steps):
    began = time.monotonic()
    with pytest.raises(CosiloError, match=r"no answer from silo s.* nothing was unmasked"):
        sum_of_rows(roll, dict(zip(SEVEN, steps, strict=False)), deadline=3)
    assert time.monotonic() > began + 3
