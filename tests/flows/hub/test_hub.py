"""The hub's process over real TLS."""

import http.client
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime

import pytest
from hub_members import control, member

from cosilo.core.errors import CosiloError
from cosilo.flows.hub.enrolment import Enrolment
from cosilo.silos import messages as m
from cosilo.silos.network.link import HubRefusal, Link


def hello(membership):
    with closing(membership.link()) as link:
        return abs(membership.greet(link, ["patients"])) < 60


def test_a_token_works_once(enrolment):
    token = enrolment.invite("a")
    assert hello(member(enrolment, "a", token))
    with pytest.raises(HubRefusal, match="has been used"):
        member(enrolment, "a", token)


def test_an_expired_token_is_refused(enrolment):
    with pytest.raises(HubRefusal, match="expired"):
        member(enrolment, "a", enrolment.invite("a", hours=0))


def test_a_token_is_good_for_its_own_name_alone(enrolment):
    enrolment.invite("b")
    with pytest.raises(HubRefusal, match="invitation"):
        member(enrolment, "b", enrolment.invite("a").model_copy(update={"name": "b"}))


def test_failed_enrolments_are_limited(enrolment):
    wrong = enrolment.invite("a").model_copy(update={"secret": "guess"})
    for _ in range(10):
        with pytest.raises(HubRefusal, match="invitation"):
            member(enrolment, "a", wrong)
    with pytest.raises(HubRefusal, match="Too many"):
        member(enrolment, "a", wrong)


def test_a_silo_trusts_the_pinned_authority_alone(enrolment, tmp_path):
    other = Enrolment(tmp_path / "other")
    other.announce("127.0.0.1", 1)
    token = enrolment.invite("a").model_copy(update={"authority": other.invite("a").authority})
    with pytest.raises(CosiloError, match="not the hub that invited"):
        member(enrolment, "a", token)


def test_nothing_but_enrolment_goes_without_a_certificate(enrolment):
    token = enrolment.invite("a")
    with closing(Link(token.host, token.port, token.authority, None)) as link:
        for path in ("/exchange", "/ask"):
            with pytest.raises(HubRefusal):
                link.post(path, [])


def test_a_version_mismatch_is_named(enrolment, monkeypatch):
    joined = member(enrolment, "a")
    monkeypatch.setattr(m, "PROTOCOLS", ("0",))
    with pytest.raises(HubRefusal, match="Version mismatch"):
        hello(joined)


def test_an_oversized_message_is_refused_before_it_is_sent(enrolment):
    with closing(member(enrolment, "a").link()) as link:
        headers = {m.PROTOCOL_HEADER: m.PROTOCOLS[-1], "Content-Length": str(10**10)}
        link._http.request("POST", "/exchange", None, headers)
        assert link._http.getresponse().status == 413


def test_revoking_cuts_an_open_connection_and_no_other(enrolment):
    revoked, other, ended = member(enrolment, "a"), member(enrolment, "b"), threading.Event()

    def poll():
        with closing(revoked.link()) as link, suppress(OSError, http.client.HTTPException):
            link.exchange([])
        ended.set()

    threading.Thread(target=poll, daemon=True).start()
    assert control(enrolment, lambda hub: hub.online_soon({"a"}, 10)) == {"a"}
    enrolment.revoke("a")
    control(enrolment, lambda hub: hub.forget("a"))
    assert ended.wait(5)
    with pytest.raises(HubRefusal, match="revoked"):
        hello(revoked)
    assert hello(other)


def test_a_silo_cannot_answer_for_another(enrolment):
    honest, impostor = member(enrolment, "a"), member(enrolment, "b")

    def exchange():
        with closing(honest.link()) as link:
            asked, _ = link.exchange([])
        with closing(impostor.link(0.5)) as link, suppress(TimeoutError):
            link.exchange([m.frame(m.Answered(id=asked.id, answer=m.Done()))])

    threading.Thread(target=exchange, daemon=True).start()
    request = m.Close(run="r", finished=False)
    assert control(enrolment, lambda hub: hub.ask({"a": request}, 2, patient=True)) == {
        "a": m.Absent()
    }


def test_a_certificate_is_renewed_and_the_old_one_retired(enrolment):
    joined = member(enrolment, "a")
    assert 29 < (joined.renewal_time() - datetime.now(UTC)).total_seconds() / 86400 < 31
    with closing(joined.link()) as old:
        joined.renew(old)
        assert old.call("/hello", m.Hello(tables=[]))  # in case the new one was lost
        assert hello(joined)
        with pytest.raises(HubRefusal, match="replaced"):
            old.call("/hello", m.Hello(tables=[]))


@pytest.mark.parametrize(
    "proxy", ["http://proxy:port", "socks5://127.0.0.1:1", "http://a:1/c@127.0.0.1"]
)
def test_a_malformed_proxy_is_named(enrolment, monkeypatch, proxy):
    monkeypatch.setenv("https_proxy", proxy)
    with pytest.raises(CosiloError, match="HTTPS_PROXY is not of the form"):
        member(enrolment, "a")
