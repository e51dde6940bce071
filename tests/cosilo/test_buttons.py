"""Prefect's own pages in Chromium, on enrolled silos: every button at an awkward moment."""

import json
import re
import signal
from contextlib import ExitStack

import pytest
from browser import QUIET
from deployment import wait_for
from filelock import FileLock
from playwright.sync_api import expect, sync_playwright
from sites import EVERY_YEAR, study_text

from cosilo.privacy.identity import digest

pytestmark = pytest.mark.slow
CANCELLED = "cancelled", "CANCELLED", "KILLED"
FINISHED = "finished", "COMPLETED", "FINISHED"


def text_of(name, training):
    training = f'strategy = "fedavg"\n{training}'
    return study_text(name, training, top='holdout = 0.3\nwaive = "A test."', more=EVERY_YEAR)


class Page:
    def __init__(self, page, federation):
        self.page, self._federation = page, federation
        port = json.loads((federation.home / "ports.json").read_text())["prefect"]
        self._url = f"http://127.0.0.1:{port}"
        page.route(re.compile(rf"^(?!{re.escape(self._url)}/)https?:"), lambda route: route.abort())
        page.route("**/graph-v2*", lambda route: route.abort())  # drawing it takes a whole core
        page.goto(self._url)
        page.locator("input[type=password]").fill(
            (federation.home / "prefect/password").read_text()
        )
        page.keyboard.press("Enter")
        page.get_by_role("button", name="Logout").wait_for()

    def open(self, flow_run, state):
        wait_for(lambda: self._federation.state_of(flow_run) == state)
        self.page.goto(f"{self._url}/runs/flow-run/{flow_run}", wait_until="commit")

    def choose(self, button):
        self.page.get_by_role("button", name="Open menu").first.click()
        self.page.get_by_role("menuitem", name=button, exact=True).click()

    def confirm(self):
        dialog = self.page.get_by_role("dialog").or_(self.page.get_by_role("alertdialog"))
        with self.page.expect_response(re.compile("set_state|resume")):
            dialog.get_by_role("button", name=re.compile("^(Cancel Flow|Pause|Resume)")).click()

    def press(self, button):
        self.choose(button)
        self.confirm()

    def shows(self, text):
        expect(self.page.get_by_role("main").get_by_text(text).first).to_be_visible(timeout=60_000)


@pytest.fixture(scope="module")
def page(federation, chromium):
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        (page := browser.new_page()).set_default_timeout(60_000)
        yield Page(page, federation)
        browser.close()


def events_of(federation, name):
    (run,) = federation.runs(name)
    return (federation.home / "runs" / run["id"] / "events.jsonl").read_text()


def started(federation, name, training):
    federation("schedule", "add", federation.propose(text_of(name, training)))
    return federation.start_in_prefect(name)


def test_cancel_while_pending(federation, page):
    with FileLock(federation.home / "mlflow.lock"):  # which keeps the run from beginning
        page.open(started(federation, "pending", "rounds = 5"), "PENDING")
        page.press("Cancel")
    assert federation.verdicts("pending") == CANCELLED and not federation.rounds_of("pending")


def test_a_run_that_awaits_approval_says_so(federation, page):
    run = federation.start("run", federation.write("asks.toml", text_of("asks", "rounds = 5")))
    next(line for line in run.stderr if "to approve" in line)
    flow_run = federation.runs("asks")[0]["flow_run"]
    wait_for(lambda: "to approve" in federation.log_of(flow_run))
    page.open(flow_run, "RUNNING")
    page.shows("Waiting for north, south, west to approve")
    run.send_signal(signal.SIGINT)
    assert federation.verdicts("asks") == CANCELLED


def test_pause_resume_a_silo_that_drops_out_and_cancel_in_mid_run(federation, page):
    page.open(flow_run := started(federation, "mid", "rounds = 10000"), "RUNNING")
    page.shows("round 1/10000")
    page.press("Pause")
    assert federation.verdicts("mid") == ("paused", "PAUSED", "SCHEDULED")
    made = federation.rounds_of("mid")
    page.open(flow_run, "PAUSED")
    page.press("Resume")
    wait_for(lambda: federation.rounds_of("mid") > made + 1)
    federation.silos["south"].kill()
    try:
        wait_for(lambda: "Waiting for silo south" in federation.log_of(flow_run))
        page.open(flow_run, "RUNNING")
        page.page.get_by_role("combobox", name="log sort order").click()  # a long log shows in part
        page.page.get_by_role("option", name="Newest to oldest").click()
        page.shows("Waiting for silo south")
    finally:
        federation.serve("south")
    made = federation.rounds_of("mid")
    wait_for(lambda: federation.rounds_of("mid") > made + 1)
    page.press("Cancel")
    assert federation.verdicts("mid") == CANCELLED and len(federation.runs("mid")) == 1


@pytest.mark.parametrize("moment", ["round", "registering", "over"])
def test_cancel_in_the_last_round_or_later(federation, page, moment):
    federation("schedule", "add", federation.propose(text_of(moment, "rounds = 1")))
    table = federation.home / "locks" / f"table-{digest('table', 'patients')[:32]}"
    with ExitStack() as registry:
        with FileLock(table):  # which holds the run until the page is ready
            page.open(flow_run := federation.start_in_prefect(moment), "RUNNING")
            page.choose("Cancel")
            registry.enter_context(FileLock(federation.home / "mlflow.lock"))
        if moment == "round":
            wait_for(lambda: "whiten" in events_of(federation, moment), pause=0.001)
            (south := federation.silos["south"]).send_signal(signal.SIGSTOP)
            page.confirm()
            south.send_signal(signal.SIGCONT)
        elif moment == "registering":
            wait_for(lambda: [*federation.home.glob(f"artifacts/{moment}/**/model.safetensors")])
            page.confirm()
    if moment == "over":
        assert federation.verdicts(moment) == FINISHED
        page.confirm()
        wait_for(lambda: federation.state_of(flow_run) == "COMPLETED")
    assert federation.verdicts(moment) == (CANCELLED if moment == "round" else FINISHED)
    versions = federation.mlflow().search_model_versions(f"name = '{moment}'")
    assert len(versions) == (moment != "round") and len(federation.runs(moment)) == 1
