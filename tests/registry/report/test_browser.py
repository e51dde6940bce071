"""MLflow's real pages, in headless Chromium."""

import os
import re
import sys
from pathlib import Path
from subprocess import PIPE

import httpx
import psutil
import pytest
from browser import QUIET
from playwright.sync_api import expect, sync_playwright

from cosilo.flows.state.home import Home
from cosilo.registry.models.lookup import load
from cosilo.registry.report.export import report_files, save_report
from cosilo.registry.store import Store
from cosilo.services.servers import own_prefect


@pytest.fixture(scope="module")
def ui(store, finished, serving):
    """The address, the process and the printed link of `cosilo ui`."""
    cosilo = Path(sys.executable).with_name("cosilo")
    options = {"env": os.environ | {"COSILO_HOME": str(store.home)}, "stdout": PIPE, "text": True}
    with serving(lambda port: [cosilo, "ui", "--port", port], **options) as (url, command):
        yield url, command, command.stdout.readline().strip()


def test_the_link_leads_to_curves_report_and_model(chromium, ui, trial):
    url, _, link = ui
    expect.set_options(timeout=30_000)
    beyond, alerts = [], []
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=QUIET)
        page = browser.new_page(viewport={"width": 1280, "height": 1200})
        page.set_default_timeout(30_000)
        elsewhere = re.compile(rf"^(?!{re.escape(url)}/)https?:")
        page.route(elsewhere, lambda route: (beyond.append(route.request.url), route.abort()))
        page.on("dialog", lambda dialog: (alerts.append(dialog.message), dialog.dismiss()))

        page.goto(link)
        page.get_by_role("link", name="admissions", exact=True).click()
        page.get_by_role("link", name=re.compile(r"^admissions \d{4}-")).click()
        expect(page.get_by_text(trial.study("a").purpose, exact=True).last).to_be_visible()
        expect(page.get_by_role("link", name="This run in Prefect")).to_have_attribute(
            "href", "http://127.0.0.1:4200/runs/flow-run/flow-1"
        )
        for label in ("Report", "Curves", "This run in Prefect"):
            page.get_by_role("link", name=label, exact=True).click(trial=True)  # nothing covers it
            expect(page.get_by_role("link", name=label, exact=True)).to_be_in_viewport(ratio=1)
        report = page.get_by_role("link", name="Report", exact=True).get_attribute("href")
        expect(page.get_by_placeholder("Ask a question")).to_have_count(0)

        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_placeholder("Search metric charts").fill("test_loss")
        curve = page.locator(".scatterlayer .trace").filter(visible=True).first
        expect(curve.locator(".point")).to_have_count(6)  # five rounds and the final model

        page.goto(f"{url}/{report}")
        shown = page.frame_locator("iframe")
        expect(
            shown.get_by_role("cell", name="<script>alert(1)</script>", exact=True).first
        ).to_be_visible()
        expect(shown.get_by_alt_text("ROC curve")).not_to_have_js_property("naturalWidth", 0)

        page.get_by_role("tab", name="Overview").click()
        page.locator("a[href*='/models/admissions/versions/1']").first.click()
        expect(page.get_by_text("champion", exact=False).first).to_be_visible()
        expect(page.get_by_text("Fitted by north, south, west.")).to_be_visible()
        browser.close()
    assert not beyond and not alerts


def test_the_ui_is_one_guarded_process(ui):
    url, command, _ = ui
    search = "/ajax-api/2.0/mlflow/experiments/search"
    with httpx.Client(base_url=url, trust_env=False) as client:
        assert client.post(search, json={"max_results": 1}).status_code == 200
        for stranger in ({"Host": "other.invalid"}, {"Origin": "http://other.invalid"}):
            assert client.post(search, json={"max_results": 1}, headers=stranger).status_code == 403
        assert client.get("/ajax-api/3.0/mlflow/assistant/config").status_code == 404
    (process,) = psutil.Process(command.pid).children(recursive=True)
    assert {connection.laddr.ip for connection in process.net_connections()} == {"127.0.0.1"}


@pytest.mark.slow
def test_a_link_to_prefect_works_after_a_run_that_had_a_server_of_its_own(ui, store):
    link = own_prefect(Home(store.home), 1, temporary=True).run_url("flow-1")
    as_a_browser = {"headers": {"Accept": "text/html"}, "follow_redirects": True}
    page = httpx.get(link, trust_env=False, timeout=180, **as_a_browser)
    assert page.status_code == 200 and "Prefect" in page.text


def test_a_run_is_tracked_on_an_outside_server(ui, trial, name, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", ui[0])
    outside = Store(tmp_path)
    tracker = trial.start(outside, name)
    tracker.finish(trial.summary(tracker, name), {name: trial.model}, {})
    model, uri = load(outside, f"models:/{name}@champion")
    assert uri == f"models:/{name}/1" and model.to_bytes() == trial.model.to_bytes()
    assert (
        save_report(report_files(outside, tracker.run_id[:8]), tmp_path / "out")[0].name
        == "report.html"
    )
    assert not outside.database.exists()
