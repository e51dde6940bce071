"""Analysts on machines of their own, each of which is a home that holds only a certificate."""

import json
import os
import re
import signal
import time
from urllib.parse import quote

import httpx
import pytest
from browser import QUIET
from deployment import Shell, child_of, wait_for
from sites import patients, study_text, write_silo

from cosilo.analyst.client import RemoteHub
from cosilo.core.errors import CosiloError
from cosilo.flows.state.home import Home
from cosilo.flows.state.runs import Run
from cosilo.learning.method.study import Study
from cosilo.services.gateway import dry_run, runs, server
from cosilo.services.gateway.vetting import check_owner, vet

# A network, so that the shared silos remember no release that other tests would be set against.
TEXT = study_text("anas", "rounds = 5", 'kind = "mlp"', top="holdout = 0.3")
API = "ajax-api/2.0/mlflow"


def laptop(federation, name):
    (folder := federation.folder / f"laptop-{name}").mkdir()
    shell = Shell(folder)
    shell.env["no_proxy"] = "127.0.0.1"
    shell("join", federation("invite", name, "--analyst").strip())
    return shell


def approved(federation, analyst, text):
    file = analyst.write(f"{(name := text.split(chr(34))[1])}.toml", text)
    assert "waiting" in analyst("check", file, fails=True)
    for silo in federation.NAMES:
        federation("silo", "approve", federation.file(silo), name, "--yes", "--accept-risk")
    return file


@pytest.fixture(scope="module")
def ana(federation):
    yield (shell := laptop(federation, "ana"))
    shell.close()


@pytest.fixture(scope="module")
def result(federation, ana):
    return ana.json("run", approved(federation, ana, TEXT))


@pytest.fixture(scope="module")
def link(ana):
    return ana.start("ui").stdout.readline().strip()


@pytest.fixture(scope="module")
def mlflow(link):
    with httpx.Client(base_url=link.partition("#")[0], trust_env=False, timeout=120) as client:
        yield client


def test_an_analyst_gets_what_the_coordinator_would(federation, ana, result):
    assert result == federation.json("resume", "anas") == ana.json("resume", result["run_id"][:8])
    assert result["model_uri"] == "models:/anas/1" and len(result["silos"]) == 3
    patients(9, 5).write_csv(rows := ana.folder / "five.csv")
    assert ana("predict", "anas", rows) == federation("predict", "anas", rows)
    for shell in (ana, federation):
        shell("report", "anas", "--out", "anas-report")
    here, there = (
        {file.name: file.read_bytes() for file in (shell.folder / "anas-report").iterdir()}
        for shell in (ana, federation)
    )
    there["report.html"], links = re.subn(rb"<a .*in Prefect</a>", b"", there["report.html"])
    assert here == there and links == 1
    assert {path.name for path in ana.home.iterdir()} == {"analyst", "locks"}
    assert "No model is named 'anna'; did you mean" in ana("predict", "anna", rows, fails=True)
    assert "No run matches" in ana("resume", "../hub", fails=True)
    assert "is the coordinator's" in ana("invite", "friend", "--analyst", fails=True)


def test_silos_and_mlflow_are_told_who_asks(federation, ana, result):
    north = federation.file("north")
    assert re.search(r"Asked by +the analyst ana\n", federation("silo", "studies", north))
    lines = next(north.parent.rglob("audit.jsonl")).read_text().splitlines()
    events = {
        e["event"]: e.get("analyst") for e in map(json.loads, lines) if e.get("study") == "anas"
    }
    assert events["proposed"] == events["began a run"] == "ana"
    run = federation.mlflow().get_run(result["run_id"])
    assert run.info.user_id == run.data.tags["analyst"] == "ana"
    for shell in (federation, ana):
        status = shell.json("status")
        assert [r["analyst"] for r in status["runs"] if r["study"] == "anas"] == ["ana"]
        assert status["analysts"][0]["status"] == "joined"


def test_mlflow_can_be_read_and_not_changed(federation, result, mlflow):
    id = result["run_id"]
    assert mlflow.get(f"{API}/runs/get?run_id={id}").json()["run"]["info"]["user_id"] == "ana"
    assert "<html" in mlflow.get(f"get-artifact?run_uuid={id}&path=report.html").text
    signed = mlflow.post(f"{API}/artifacts/presigned-download-url", json={"run_id": id})
    assert signed.status_code == 501  # on a 403, the page would not go on to fetch the file
    alias, before = {"name": "anas", "alias": "champion"}, federation.mlflow().get_run(id)
    for method, path, body in (
        ("POST", f"{API}/runs/delete", {"run_id": id}),
        ("POST", f"{API}/runs/set-tag", {"run_id": id, "key": "analyst", "value": "ben"}),
        ("POST", f"{API}/runs/search/%2e%2e/delete", {"run_id": id}),
        ("POST", "api/2.0/mlflow/runs/delete", {"run_id": id}),
        ("POST", f"{API}/registered-models/alias", alias | {"version": "1"}),
        ("DELETE", f"{API}/registered-models/alias", alias),
        ("POST", f"{API}/model-versions/create", {"name": "anas", "source": "elsewhere"}),
        ("GET", f"{API}/gateway-proxy", None),
        ("GET", f"static-files/%2e%2e/{API}/webhooks", None),
        ("GET", f"get-artifact?run_uuid={id}&path=../../../../prefect/password", None),
        ("POST", "api/flow_runs/filter", {}),
    ):
        assert mlflow.request(method, path, json=body).status_code == 403, path
    password = federation.home / "prefect" / "password"
    for path in (quote(str(password)), "%252e%252e%252f" * 4 + "prefect/password"):
        for start in (
            f"get-artifact?run_uuid={id}",
            "model-versions/get-artifact?name=anas&version=1",
        ):
            answer = mlflow.get(f"{start}&path={path}")
            assert answer.is_error and password.read_text() not in answer.text
    assert federation.mlflow().get_run(id).to_dictionary() == before.to_dictionary()
    assert federation.mlflow().get_registered_model("anas").aliases == {"champion": 1}


def test_no_page_links_to_prefect_which_a_laptop_cannot_reach(federation, result, mlflow):
    run = federation.mlflow().get_run(id := result["run_id"])
    assert "in Prefect](" in run.data.tags["mlflow.note.content"]
    query = f'{{mlflowGetRun(input: {{runId: "{id}"}}) {{run {{data {{tags {{value}}}}}}}}}}'
    for page in (
        mlflow.get(f"{API}/runs/get?run_id={id}"),
        mlflow.post(f"{API}/runs/search", json={"experiment_ids": [run.info.experiment_id]}),
        mlflow.post("graphql", json={"query": query}),
    ):
        assert re.search(r"\[Curves\]\([^)]*\)\\n", json.dumps(page.json()))
        assert "in Prefect" not in page.text
    report = mlflow.get(f"get-artifact?path=report.html&run_uuid={id}").text
    assert report.rstrip().endswith("</html>") and "in Prefect" not in report


def test_mlflows_graphql_has_no_mutation_that_writes():
    from mlflow.server.graphql.graphql_schema_extensions import schema

    known = {"mlflowSearchDatasets", "mlflowSearchRuns", "testMutation"}
    assert set(schema.graphql_schema.mutation_type.fields) == known


def test_the_local_address_and_the_gateway_need_their_secrets(federation, mlflow):
    assert mlflow.get("").headers["Referrer-Policy"] == "no-referrer"
    for path in ("/", f"/{API}/experiments/search?max_results=1", "/guess/"):
        answer = mlflow.get(mlflow.base_url.join(path))
        assert (answer.status_code, answer.text) == (403, "Open the link that `cosilo ui` printed.")
    port = json.loads((federation.home / "hub" / "gateway.json").read_text())["port"]
    claim = {"Cosilo-Analyst": "ana"}
    assert mlflow.post(f"http://127.0.0.1:{port}/status", headers=claim).status_code == 403


def test_runs_are_stopped_by_their_own_analyst_or_the_coordinator(federation, ana, result):
    ben = laptop(federation, "ben")
    assert "somebody else's" in ben("run", ana.folder / "anas.toml", fails=True)
    waiting = ben.write("bens.toml", study_text("bens", top='waive = "A test."'))
    run = ben.start("run", waiting)
    try:
        id = run.stderr.readline().split()[1]
        assert "to approve" in run.stderr.readline()
        assert "is under way" in ben("run", waiting, fails=True)
        assert "is ben's, not yours" in ana("cancel", id, fails=True)
        before = time.time()
        assert ben("cancel", "bens") == f"Cancelled run {id}.\n"
        assert "was cancelled" in ben.finish(run, fails=True)
        with pytest.raises(CosiloError, match="was cancelled"):  # a resume that it overtook
            RemoteHub(Home(ben.home)).resume("bens", before, lambda _: pytest.fail("It went on."))
        assert federation.verdicts("bens") == ("cancelled", "CANCELLED", "KILLED")
        assert "already ended" in ben("cancel", "bens", fails=True)
        assert "is ben's, not yours" in ana("resume", id, fails=True)

        with Home(federation.home).lock(f"run-{id}"):  # as while `up` closes it in Prefect
            run = ben.start("resume", "bens")
            time.sleep(2)
        assert id in run.stderr.readline()
        assert f"Cancelled run {id}" in federation("revoke", "ben")
        assert "has been revoked" in ben.finish(run, fails=True)
        assert federation.verdicts("bens") == ("cancelled", "CANCELLED", "KILLED")
        for words in (("run", waiting), ("status",), ("ui",), ("report", "anas")):
            assert "has been revoked" in ben(*words, fails=True)
    finally:
        ben.close()


@pytest.mark.slow
def test_a_rehearsal_stays_on_the_laptop_and_hides_no_model_of_the_hubs(federation, ana, result):
    for seed in range(3):
        write_silo(ana.folder / "silos", f"own{seed}", patients(seed + 20, 400))
    rehearsed = ana.json("run", "anas.toml", "--silos", "silos")
    assert rehearsed["model_uri"] is None and len(federation.runs("anas")) == 1
    for run, silo in ((rehearsed["run_id"][:8], "own0"), ("anas", "north")):
        ana("report", run, "--out", silo)
        assert silo in (ana.folder / silo / "report.html").read_text()
    validating = 'name = "again"\ntable = "patients"\nwaive = "A test."\n'
    validating += '[model]\nkind = "validate"\nregistered = "anas"'
    assert ana.json("check", approved(federation, ana, validating))["ready"]


@pytest.mark.slow
def test_a_run_outlasts_its_laptop_the_hub_and_the_gateway_but_not_ctrl_c(federation, ana):
    text = study_text("lasting", 'strategy = "fedavg"\nrounds = 10000', top='waive = "A test."')
    run = ana.start("run", approved(federation, ana, text))

    def goes_on():
        made = federation.rounds_of("lasting")
        wait_for(lambda: federation.rounds_of("lasting") > made + 3)

    goes_on()
    run.kill()
    goes_on()
    run = ana.start("resume", "lasting")
    assert run.stderr.readline().startswith("Run ")
    for module in ("cosilo.flows.hub.server", "cosilo.services.gateway.server"):
        child_of(federation.up, module).kill()
        goes_on()
    assert run.poll() is None
    run.send_signal(signal.SIGINT)
    assert "Stopped. To carry on" in ana.finish(run, fails=True)
    assert federation.verdicts("lasting") == ("cancelled", "CANCELLED", "KILLED")


@pytest.mark.slow
def test_the_link_leads_to_the_run_its_report_and_its_model(chromium, result, link):
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=90_000)
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=QUIET).new_page()
        page.set_default_timeout(90_000)
        page.route(re.compile(r"^(?!http://127\.0\.0\.1:)https?:"), lambda route: route.abort())
        page.goto(link)
        page.get_by_role("link", name="anas", exact=True).click()
        page.get_by_role("link", name=re.compile(r"^anas \d{4}-")).click()
        expect(page.get_by_role("link", name="ana", exact=True).first).to_be_visible()
        expect(page.get_by_role("link", name="Curves")).to_be_visible()
        expect(page.get_by_role("link", name="This run in Prefect")).to_have_count(0)
        report = page.get_by_role("link", name="Report", exact=True).get_attribute("href")
        page.goto(link.partition("#")[0] + report)
        expect(page.frame_locator("iframe").get_by_role("heading").first).to_contain_text("anas")
        page.goto(link.partition("#")[0] + "#/models/anas/versions/1")
        expect(page.get_by_text("champion").first).to_be_visible()


def study(name="s", **model):
    model = {"kind": "logistic", "target": "y"} | model
    return json.dumps({"name": name, "table": "t", "features": {"x": "number"}, "model": model})


def test_a_study_runs_only_packages_that_the_coordinator_allows(tmp_path, monkeypatch):
    (tmp_path / "marker.py").write_text("raise ImportError('it ran')")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    custom = {"kind": "custom", "package": "marker:Method"}
    inner = {"kind": "validate", "registered": {"uri": "u", "digest": "d", "model": custom}}
    for given in ({"model": custom}, {"analyses": {"a": {"model": custom}}}, {"model": inner}):
        with pytest.raises(CosiloError, match="--analyst-package marker"):
            vet(Home(tmp_path), json.dumps({"name": "s", "table": "t"} | given), "ana", ["other"])
    with pytest.raises(CosiloError, match="it ran"):
        text = json.dumps({"name": "s", "table": "t", "model": custom})
        vet(Home(tmp_path), text, "ana", ["marker"])


def test_a_study_names_no_file_of_the_coordinators(tmp_path, monkeypatch):
    (tmp_path / "shelf" / "small").mkdir(parents=True)
    monkeypatch.setenv("COSILO_BASES", str(tmp_path / "shelf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    for base in (str(tmp_path), "small/..", "/", "~", "someone/large"):
        with pytest.raises(CosiloError, match=r"not among the coordinator's \(small\)"):
            vet(Home(tmp_path), study(kind="text", base=base), "ana", ())
    with pytest.raises(CosiloError, match="unknown key 'words_file'"):
        vet(Home(tmp_path), study(kind="next_word", words_file=__file__), "ana", ())


def test_a_study_takes_no_name_of_anothers(tmp_path):
    home = Home(tmp_path)
    for id, (name, who) in enumerate(
        (("theirs", None), ("own", "ana"), ("own", None), ("b.c", "b"))
    ):
        Run(id=str(id), name=name, study="", silos_folder=None, analyst=who).save(home)
    (home.folder("schedules") / "nightly.json").touch()
    for name in ("theirs", "Theirs", "theirs.part", "b", "nightly", "starting"):
        with pytest.raises(CosiloError, match="somebody else's"):
            check_owner(home, name, "ana", ["starting"])
    for name in ("own", "theirs2"):
        check_owner(home, name, "ana")


def test_a_study_that_takes_too_long_to_plan_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(dry_run, "MAX_CPU_SECONDS", 2)
    wide = json.loads(study()) | {"features": {f"x{i}": "number" for i in range(1900)}}
    wide |= {"validation": {"folds": 20}, "search": {"model": {"ridge": [*range(1, 51)]}}}
    with pytest.raises(CosiloError, match="could not plan the study within 2 seconds"):
        vet(Home(tmp_path), json.dumps(wide), "ana", ())


def test_runs_and_studies_are_limited_for_each_analyst(tmp_path):
    home, fourth = Home(tmp_path), Study.model_validate_json(study())
    for id in map(str, range(runs.MAX_RUNS)):
        Run(id=id, name=f"s{id}", study="", silos_folder=None, analyst="ana").save(home)
    with pytest.raises(CosiloError, match="at most 3 runs under way"):
        runs.AnalystRuns(home, ())._admit(fourth, "ana", None)
    runs.AnalystRuns(home, ())._admit(fourth, "ben", None)
    gateway = server.Gateway(home, "", ())
    for who in ["ana"] * server.MAX_STUDIES_A_MINUTE + ["ben"]:
        gateway._count_study(who)
    with pytest.raises(CosiloError, match="studies a minute"):
        gateway._count_study("ana")
