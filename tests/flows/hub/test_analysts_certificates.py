"""What an analyst's certificate opens at the hub, and what it does not."""

import json
import threading
from contextlib import closing, suppress
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from forked_hub import hub_in
from hub_members import control, member

from cosilo.analyst.client import RemoteHub, Unreachable
from cosilo.core.errors import CosiloError
from cosilo.flows.hub import authority
from cosilo.flows.hub.control import Contact
from cosilo.flows.hub.enrolment import Enrolment
from cosilo.flows.hub.relay import ANALYST_HEADER, GATEWAY_FILE, MAX_OPEN_REQUESTS
from cosilo.flows.state.home import Home
from cosilo.services.backup import back_up, restore
from cosilo.services.processes import listen
from cosilo.silos import messages as m
from cosilo.silos.network.link import HubRefusal, Link


class Echo(BaseHTTPRequestHandler):
    """Stands for the gateway. It tells whom the hub named, and never ends an answer to `follow`."""

    def do_POST(self):
        self.rfile.read(int(self.headers["Content-Length"]))
        body = json.dumps({"named": self.headers.get_all(ANALYST_HEADER)}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body) + (self.path == "/follow")))
        self.end_headers()
        self.wfile.write(body)
        with suppress(OSError):
            self.rfile.read()

    def log_message(self, *_):
        pass


@pytest.fixture
def analysts(enrolment):
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as gateway:
        threading.Thread(target=gateway.serve_forever, args=(0.01,), daemon=True).start()
        Contact(port=gateway.server_port, secret="s").write(enrolment.folder / GATEWAY_FILE)
        yield Enrolment(enrolment.folder, "analyst")
        gateway.shutdown()


def joined(analysts, name, token=None, folder=None):
    hub = RemoteHub(Home((folder or analysts.folder.parent) / name))
    hub.join(token or analysts.invite(name))
    return hub


def test_the_name_is_the_certificates_whatever_the_request_says(analysts):
    with closing(joined(analysts, "ana").link()) as link:
        claims = {ANALYST_HEADER: "ben", m.PROTOCOL_HEADER: m.PROTOCOLS[-1]}
        link._http.request("POST", "/analyst/status", b"{}", claims)
        assert json.load(link._http.getresponse()) == {"named": ["ana"]}


def test_neither_certificate_opens_what_is_the_others(enrolment, analysts):
    ana, north = joined(analysts, "ana"), member(enrolment, "north")
    with closing(ana.link()) as link, pytest.raises(HubRefusal, match="for silos alone"):
        ana.greet(link, ["patients"])
        link.exchange([])
    assert [each.name for each in enrolment.members()] == ["north"]
    with closing(north.link()) as link, pytest.raises(HubRefusal, match="for analysts alone"):
        link.call("/analyst/status", m.Message())
    hub = north.address()
    bare = Link(hub.host, hub.port, hub.authority, None)
    with closing(bare), pytest.raises(HubRefusal, match=r"needs a .* certificate"):
        bare.call("/analyst/status", m.Message())


def test_an_invitation_and_a_name_are_good_for_one_role(enrolment, analysts):
    for_ana, for_north = analysts.invite("ana"), enrolment.invite("north")
    with pytest.raises(CosiloError, match="is an analyst's"):
        member(enrolment, "ana", for_ana)
    with pytest.raises(CosiloError, match="is a silo's"):
        joined(analysts, "north", for_north)
    with pytest.raises(HubRefusal, match="used, replaced or revoked"):
        member(enrolment, "ana", for_ana.model_copy(update={"role": "silo"}))
    with pytest.raises(HubRefusal, match="used, replaced or revoked"):
        joined(analysts, "north", for_north.model_copy(update={"role": "analyst"}))
    with pytest.raises(CosiloError, match="already the name of one of the silos"):
        analysts.invite("north")
    with pytest.raises(CosiloError, match="already the name of one of the analysts"):
        enrolment.invite("ana")


def test_revoking_cuts_an_answer_under_way_and_an_idle_connection(enrolment, analysts):
    ana, ben = joined(analysts, "ana"), joined(analysts, "ben")
    with closing(ana.link()) as idle:
        idle.call("/analyst/status", m.Message())
        with pytest.raises(Unreachable), ana.asking("follow", m.Message(), 60) as response:
            analysts.revoke("ana")
            control(enrolment, lambda hub: hub.forget("ana"))
            response.read()
        for path, message in (("/analyst/status", m.Message()), ("/hello", m.Hello(tables=[]))):
            with pytest.raises(HubRefusal, match="analyst's certificate has been revoked"):
                idle.call(path, message)
        with pytest.raises(HubRefusal, match="revoked"):
            ana.renew(idle)
    assert ben.status() == {"named": ["ben"]}


def test_a_certificate_that_is_due_is_renewed_by_any_command(analysts, monkeypatch):
    ana = joined(analysts, "ana")
    stale = ana.link()
    monkeypatch.setattr(RemoteHub, "renewal_time", lambda _: datetime.now(UTC) - timedelta(1))
    before = analysts.member("ana").certificates
    assert RemoteHub(Home(analysts.folder.parent / "ana")).status() == {"named": ["ana"]}
    assert analysts.member("ana").certificates not in (before, [])
    assert ana.expiry() > datetime.now(UTC) + authority.SILO_LIFE - timedelta(1)
    with closing(stale), pytest.raises(HubRefusal, match="revoked or replaced"):
        stale.call("/analyst/status", m.Message())


def test_a_restored_hub_at_a_new_address_knows_a_certificate_that_was_renewed_since(tmp_path):
    with hub_in(tmp_path / "old") as old, listen("127.0.0.1", 0) as listener:
        ana = joined(Enrolment(old.folder, "analyst"), "ana", folder=tmp_path)
        back_up(Home(tmp_path / "old"), tmp_path / "backup.tar.gz")
        old.move(*listener.getsockname())
        with closing(ana.link()) as link:
            ana.greet(link, [])
            ana.renew(link)
        there = listener.dup()
    (tmp_path / "new").mkdir()
    restore(Home(tmp_path / "new"), tmp_path / "backup.tar.gz")
    with hub_in(tmp_path / "new", there) as new:
        RemoteHub(Home(tmp_path / "ana")).keep_fresh()
        assert ana.address().port == new.address().port


def test_requests_are_limited_in_size_and_number(analysts):
    ana = joined(analysts, "ana")
    links = [ana.link() for _ in range(MAX_OPEN_REQUESTS + 1)]
    with pytest.raises(HubRefusal, match="of at most 4,194,304"):
        links[0].post("/analyst/run", [bytes(m.MAX_MESSAGE_BYTES + 1)])
    links[0].close()
    with pytest.raises(HubRefusal, match="requests open"):
        for link in links:
            link.post("/analyst/follow", [b"{}"])
    assert link is links[-1]
    for link in links:
        link.close()
