"""What time does to a hub and its silos: certificates end, clocks drift, releases and addresses
change."""

import errno
import socket
import threading
import time
import tomllib
from contextlib import closing, contextmanager, nullcontext, suppress
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from deployment import wait_for
from forked_hub import hub_in
from hub_members import control, member, serve_in_thread
from sites import study_text

from cosilo.core.errors import CosiloError
from cosilo.flows.hub import authority
from cosilo.flows.hub.control import Control
from cosilo.flows.hub.enrolment import Enrolment
from cosilo.flows.run.members import assemble, proposal_for
from cosilo.flows.state.home import Home
from cosilo.learning.method.study import Study
from cosilo.services.status import status_of_home
from cosilo.silos import messages as m
from cosilo.silos.agent import Agent
from cosilo.silos.diagnosis import diagnose
from cosilo.silos.network import membership as membership_module
from cosilo.silos.network import serve
from cosilo.silos.network.link import HubRefusal

STUDY = Study.model_validate(tomllib.loads(study_text("s")))


def faults(joined):
    return " ".join(text for _, passed, text in diagnose(joined.config, []) if not passed)


@contextmanager
def serving(joined):
    """Gives what the silo tells its operator. It ends at its next line after the block."""
    told, over = [], threading.Event()

    def tell(text):
        if over.is_set():
            raise SystemExit
        told.append(text)

    def run():
        with suppress(SystemExit):
            serve.Server(Agent(joined.config, tell), joined, tell).forever()

    threading.Thread(target=run, daemon=True).start()
    try:
        yield told
    finally:
        over.set()


@contextmanager
def issuing(days_ago):
    class Then(datetime):
        @classmethod
        def now(cls, tz=None):
            return datetime.now(tz) - timedelta(days=days_ago)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(authority, "datetime", Then)
        yield


def aged(enrolment, name, days):
    """A member whose certificate was issued so long ago."""
    joined, (key, request) = member(enrolment, name), membership_module._new_key()
    with issuing(days):
        old = authority.Authority(enrolment.folder).certify(name, request)
    joined._certificate.write_bytes(key + old.public_bytes(membership_module.Encoding.PEM))
    enrolment.save(enrolment.member(name).model_copy(update={"certificates": [old.serial_number]}))
    return joined


def test_an_expired_certificate_is_named(enrolment):
    assert "this silo's certificate expired on" in faults(aged(enrolment, "a", 91))


def test_a_certificate_renews_by_the_hubs_clock_and_a_wrong_one_is_named(enrolment, monkeypatch):
    due, fresh, now = aged(enrolment, "a", 31), member(enrolment, "b"), time.time
    ends = fresh.expiry()
    monkeypatch.setattr(time, "time", lambda: now() + 31 * 86400)
    assert "clock is 31 days ahead of the hub's" in faults(fresh)
    with serving(due), serving(fresh) as told:
        assert control(enrolment, lambda hub: hub.online_soon({"a", "b"}, 20)) == {"a", "b"}
    assert "31 days ahead" in told[0] and fresh.expiry() == ends <= due.expiry()
    log = [(joined.config.home / "audit.jsonl").read_text() for joined in (due, fresh)]
    assert [text.count("renewed the certificate") for text in log] == [1, 0]


def test_the_authority_renews_and_silos_take_it_over_without_joining_again(tmp_path):
    with issuing(19 * 365):
        (enrolment := Enrolment(tmp_path / "hub")).announce("127.0.0.1", 1)
        context = (old := authority.Authority(enrolment.folder)).server_context()
    authority.Authority(enrolment.folder).equip(context)  # as a running hub does each hour
    far = datetime.now(UTC) + timedelta(days=19 * 365)
    for file in ("authority.pem", "server.pem"):
        held = x509.load_pem_x509_certificate((enrolment.folder / file).read_bytes())
        assert held.not_valid_after_utc > far
    with hub_in(tmp_path):
        token = enrolment.invite("a")
        joined = member(enrolment, "a", token.model_copy(update={"authority": old.certificate}))
        assert not faults(joined)
        assert joined.address().authority == token.authority != old.certificate
        assert not faults(joined)


def test_a_lost_authority_is_not_replaced_under_its_members(enrolment):
    member(enrolment, "a")
    (enrolment.folder / "authority.pem").unlink()
    with pytest.raises(CosiloError, match=r"authority\.pem is lost"):
        enrolment.invite("b")


def test_silos_follow_a_hub_that_moves(tmp_path):
    with hub_in(tmp_path) as enrolment:
        told_in_time, away = member(enrolment, "a"), member(enrolment, "b")
        listener = socket.create_server(("127.0.0.1", 0))
        enrolment.move(*(there := listener.getsockname()))
        assert not faults(told_in_time)
    with hub_in(tmp_path, listener), serving(told_in_time) as told:
        wait_for(lambda: f"Connected to the hub at {m.address(*there)}." in told, 20)
        assert "Cannot reach" in faults(away)
        with (
            hub_in(tmp_path / "stranger") as other,
            pytest.raises(CosiloError, match="not the hub"),
        ):
            away.move("127.0.0.1", other.address().port)
        away.move(*there)
        assert not faults(away)


def test_a_hub_on_ipv6_is_reached(tmp_path):
    try:
        listener = socket.create_server(("::1", 0), family=socket.AF_INET6)
    except OSError:
        pytest.skip("this machine has no IPv6")
    with hub_in(tmp_path, listener) as enrolment:
        found = diagnose(member(enrolment, "a").config, [])
        assert any("reached [::1]:" in text for *_, text in found)


@pytest.mark.parametrize(
    ("text", "found"),
    [
        ("hub.example.org", ("hub.example.org", 8443)),
        ("hub.example.org:443", ("hub.example.org", 443)),
        ("2001:db8::1", ("2001:db8::1", 8443)),
        ("[2001:db8::1]", ("2001:db8::1", 8443)),
        ("[2001:db8::1]:443", ("2001:db8::1", 443)),
        *((text, None) for text in ("", ":443", "hub:0", "hub:70000", "https://hub", "a b:1")),
    ],
)
def test_addresses(text, found):
    with nullcontext() if found else pytest.raises(CosiloError, match="is no address"):
        assert m.parse_address(text, 8443) == found


@pytest.mark.parametrize(("protocol", "behind"), [("1", "silo"), ("99", "hub")])
def test_a_silo_of_another_protocol_is_named(enrolment, monkeypatch, protocol, behind):
    joined = [member(enrolment, name) for name in "abc"][0]  # noqa: RUF015
    with monkeypatch.context() as patch:
        patch.setattr(m, "PROTOCOLS", (*m.PROTOCOLS, "99"))  # a later release, which keeps ours
        assert not faults(joined)
        patch.setattr(m, "PROTOCOLS", (protocol,))
        with (
            closing(joined.link()) as link,
            pytest.raises(HubRefusal, match=f"{behind} is too old"),
        ):
            joined.greet(link, [])
    shown = status_of_home(Home(enrolment.folder.parent)).silos[0]
    assert shown.status == {"silo": "too old", "hub": "too new"}[behind]
    assert f"protocol {protocol}" in shown.version and shown.last_seen < shown.certificate_ends

    async def begin(hub):
        monkeypatch.setattr(hub, "online_soon", lambda *_: hub.online())
        await assemble(hub, STUDY, proposal_for(hub.folder, STUDY), print, True)

    with pytest.raises(CosiloError, match=f"Silo a cannot take part: .* the {behind} is too old"):
        control(enrolment, begin)


def test_a_member_whose_record_is_damaged_does_not_drop_out_unnoticed(enrolment):
    for name in "abcd":
        member(enrolment, name)
    (enrolment.folder / "silos" / "d.json").write_text("")
    assert "silos/d.json is damaged" in status_of_home(Home(enrolment.folder.parent)).warnings[0]
    with pytest.raises(CosiloError, match=r"silos/d\.json is damaged"):
        proposal_for(enrolment.folder, STUDY)
    enrolment.revoke("d")
    assert list(proposal_for(enrolment.folder, STUDY).members) == ["a", "b", "c"]


def test_what_a_full_disk_refused_is_sent_again(enrolment, monkeypatch):
    membership, close = member(enrolment, "a"), m.Close(run="r", finished=True)
    agent, tries = Agent(membership.config, lambda _: None), []

    def fills_once(request):
        tries.append(request)
        if len(tries) == 1:
            raise OSError(errno.ENOSPC, "No space left on device")
        return m.Done()

    def calls():
        with closing(membership.link()) as link:
            membership.greet(link, ["patients"])
        return not [*enrolment.folder.glob("outbox/a/*")]

    monkeypatch.setattr(agent, "_close", fills_once)
    Control(enrolment.folder).post_later("a", close)
    serve_in_thread(membership, agent)
    wait_for(calls, 30)
    assert tries == [close, close]
