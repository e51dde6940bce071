"""An analyst on a host of their own: `sudo python benchmarks/analysts.py`.

The hosts are network namespaces, as in namespaces.py. The analyst runs a study and opens it in
MLflow, and the same is tried with a silo's certificate and after revocation. With `--keep`, the
analyst's folder holds screenshots. Needs iproute2 and Chromium.
"""

import json
import re
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

from namespaces import DIRECT, EXAMPLE, HUB, Daemon, Host, approve, onboard, parser, require, stage

ANALYST = "10.77.0.21"
OPEN_PORTS = """import socket, sys
host, *ports = sys.argv[1:]
print([port for port in map(int, ports) if not socket.socket().connect_ex((host, port))])"""
STATUS_OF = """import sys, httpx
print(httpx.get(sys.argv[1], trust_env=False, timeout=60).status_code)"""


def browse(link: str) -> None:
    """In the analyst's namespace."""
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=120_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        page = browser.new_page(viewport={"width": 1280, "height": 900})
        page.set_default_timeout(120_000)
        page.on("response", lambda r: r.ok or print(r.status, r.request.method, r.url[50:150]))
        page.goto(link)
        page.get_by_role("link", name="admissions", exact=True).click()
        page.get_by_role("link", name=re.compile(r"^admissions \d{4}-")).click()
        expect(page.get_by_role("link", name="ana", exact=True).first).to_be_visible()
        page.screenshot(path="run.png")
        report = page.get_by_role("link", name="Report", exact=True).get_attribute("href")
        page.get_by_role("tab", name="Model metrics").click()
        page.get_by_placeholder("Search metric charts").fill("test_loss")
        expect(page.locator(".scatterlayer .point").filter(visible=True).first).to_be_visible()
        page.screenshot(path="curves.png")
        page.goto(link.partition("#")[0] + report)
        expect(page.frame_locator("iframe").get_by_role("heading").first).to_be_visible()
        page.screenshot(path="report.png")
        page.goto(link.partition("#")[0] + "#/models/admissions/versions/1")
        expect(page.get_by_text("champion").first).to_be_visible()
        page.screenshot(path="model.png")


def shut_out(host: Host, why: str, claim: str) -> int:
    commands = ["status", "check study.toml", "run study.toml", "cancel admissions"]
    commands += ["resume admissions", "report admissions", "export admissions model.onnx"]
    for number, command in enumerate(commands):
        typed = Daemon(host, f"refused-{number}", "cosilo", *command.split())
        require(typed.process.wait() and why in typed.text(), f"{claim}: {command}")
    return len(commands)


def analyse(stack: ExitStack, root: Path) -> dict:
    switch, hub, ana = (Host(stack, root, name) for name in ("switch", "hub", "ana"))
    silos = {name: Host(stack, root, name) for name in DIRECT}
    switch.ip("link add name lan up type bridge")
    for host, address in ({hub: HUB, ana: ANALYST} | {silos[n]: DIRECT[n] for n in DIRECT}).items():
        host.plug(address, switch)
        switch.ip(f"link set {host.name} master lan")
        host.env["COSILO_HOME"] = str(host.folder / "home")
        for file in (EXAMPLE / "study.toml", *(EXAMPLE / "silos").glob(f"{host.name}.*")):
            shutil.copy(file, host.folder)
    Daemon(hub, "up", "cosilo", "up", "--host", HUB).await_text("Ready")
    agents = {name: onboard(hub, silo) for name, silo in silos.items()}

    ana.run("cosilo", "join", hub.run("cosilo", "invite", "ana", "--analyst", quiet=True).strip())
    run = Daemon(ana, "run", "cosilo", "run", "study.toml", "--json")
    run.await_text("to approve")
    require("the analyst ana" in silos["dayton"].silo("studies"), "a silo sees who is asking")
    approve(silos, agents, "admissions")
    result = run.result()
    require(sorted(result["silos"]) == sorted(DIRECT), "the analyst's study ran")
    ana.run("cosilo", "status")
    ui = Daemon(ana, "ui", "cosilo", "ui")
    ui.await_text("Open that link")
    link = ui.out.read_text().strip()
    ana.run("python", Path(__file__).absolute(), link)
    print("ok: Chromium showed the run, its curves, its report and its model")
    ports = set(re.findall(r":(\d+) ", hub.run("ss", "-Hltn", quiet=True)))
    reached = json.loads(ana.run("python", "-c", OPEN_PORTS, HUB, *ports, quiet=True))
    require(reached == [8443], f"of the coordinator's {len(ports)} ports, the analyst reaches one")

    silo = silos["dayton"]
    held = next(silo.folder.rglob("tls.pem")).parent
    (own := silo.folder / "home" / "analyst").mkdir(parents=True)
    for name in ("tls.pem", "hub.json"):
        shutil.copy(held / name, own)
    refused = shut_out(silo, "for analysts alone", "a silo's certificate is refused")
    (silos_ui := Daemon(silo, "ui", "cosilo", "ui")).await_text("for analysts alone")
    require(silos_ui.process.wait(), "a silo's certificate is refused: ui")

    hub.run("cosilo", "revoke", "ana")
    status = ana.run("python", "-c", STATUS_OF, link, quiet=True)
    require(int(status) == 403, "a revoked analyst's open MLflow shows nothing more")
    revoked = shut_out(ana, "has been revoked", "a revoked analyst is refused")
    return {
        "rows": result["rows"],
        "ports": [len(ports), len(reached)],
        "refused_to_a_silo": refused + 1,
        "refused_when_revoked": revoked + 1,
    }


if __name__ == "__main__":
    if sys.argv[1:2] and sys.argv[1].startswith("http:"):
        browse(sys.argv[1])
    else:
        with ExitStack() as stack:
            figures = analyse(stack, stage(stack, parser(__doc__).parse_args(), "ip", "chromium"))
        print(json.dumps(figures))
