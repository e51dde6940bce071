"""A federation of separate hosts on one Linux machine: `sudo python benchmarks/namespaces.py`.

Each host is a network namespace that this script makes, with no route to any other network. Silos
drop all new inbound connections, and one reaches the hub only through an HTTP proxy. It prints
what the operators type and see; its last line is JSON. Needs iproute2, nftables and tinyproxy.

    hub, proxy, dayton, seattle, franklin, charleston --- bridge      fitchburg --- proxy
"""

import argparse
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import cosilo

EXAMPLE = Path(cosilo.__file__).parent / "examples" / "admissions"
HUB, PROXY = "10.77.0.1", "10.78.0.1"
DIRECT = {"dayton": "10.77.0.11", "seattle": "10.77.0.12", "franklin": "10.77.0.13"}
PROXIED, NEWCOMER = "fitchburg", "charleston"
FOUNDERS = [*DIRECT, PROXIED]
ROUNDS, CUT_AT_ROUND, PATIENCE = 30, 5, 300

NO_INBOUND = """table inet site { chain in { type filter hook input priority 0; policy drop;
    iifname "lo" accept; ct state established,related accept; }; }"""
CUT = """table inet cut { chain in { type filter hook input priority -1; policy drop; };
    chain out { type filter hook output priority -1; policy drop; }; }"""
LISTEN = "import socket, signal; s = socket.create_server(('', 9000)); print('on'); signal.pause()"
DIAL = "import socket, sys; socket.create_connection((sys.argv[1], 9000), 2)"


def require(holds: object, claim: str) -> None:
    if not holds:
        sys.exit(f"FAILED: {claim}")
    print(f"ok: {claim}", flush=True)


def ip(words: str) -> None:
    subprocess.run(["ip", *words.split()], check=True)


class Daemon:
    def __init__(self, host: "Host", name: str, *command: object) -> None:
        self.out, self.log = host.folder / f"{name}.out", host.folder / f"{name}.log"
        with self.out.open("w") as out, self.log.open("w") as log:
            self.process = host.popen(command, stdout=out, stderr=log)
        host.stack.callback(self.stop)

    def text(self) -> str:
        return self.log.read_text() + self.out.read_text()

    def await_text(self, wanted: str) -> None:
        give_up = time.monotonic() + PATIENCE
        while wanted not in self.text():
            ended = self.process.poll() is not None and wanted not in self.text()
            if ended or time.monotonic() > give_up:
                sys.exit(f"FAILED: no {wanted!r} in {self.log}:\n{self.text()}")
            time.sleep(0.02)

    def result(self) -> dict:
        if self.process.wait(PATIENCE):
            sys.exit(f"FAILED: {self.text()}")
        return json.loads(self.out.read_text())

    def stop(self) -> None:
        self.process.terminate()
        try:
            self.process.wait(30)
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()


class Host:
    def __init__(self, stack: ExitStack, root: Path, name: str) -> None:
        self.stack, self.name, self.folder = stack, name, root / name
        self.namespace = f"cosilo-{os.getpid()}-{name}"
        self.folder.mkdir()
        self.env = {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "HOME": str(self.folder),
            "OMP_NUM_THREADS": "1",
            "PYTHONUNBUFFERED": "1",
            "PYTHONPATH": str(EXAMPLE.parents[2]),  # the same cosilo as this script's
        }
        ip(f"netns add {self.namespace}")
        stack.callback(ip, f"netns delete {self.namespace}")
        self.ip("link set lo up")

    def ip(self, words: str) -> None:
        ip(f"-n {self.namespace} {words}")

    def plug(self, address: str, other: "Host") -> None:
        """A cable whose far end is named after this host."""
        self.ip(f"link add eth0 type veth peer name {self.name} netns {other.namespace}")
        self.ip(f"address add {address}/24 dev eth0")
        self.ip("link set eth0 up")
        other.ip(f"link set {self.name} up")

    def popen(self, command, **streams) -> subprocess.Popen:
        words = ["ip", "netns", "exec", self.namespace, *map(str, command)]
        return subprocess.Popen(words, cwd=self.folder, env=self.env, text=True, **streams)

    def run(self, *command: object, fails: bool = False, quiet: bool = False) -> str:
        process = self.popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, errors = process.communicate()
        if bool(process.returncode) != fails:
            sys.exit(f"FAILED: {self.name}$ {command} gave {process.returncode}:\n{out}{errors}")
        if not quiet:
            typed = " ".join("TOKEN" if len(str(word)) > 200 else str(word) for word in command)
            print(f"{self.name}$ {typed}\n{out}{errors}", flush=True)
        return out

    def silo(self, verb: str, *words: object, **options: bool) -> str:
        return self.run("cosilo", "silo", verb, f"{self.name}.toml", *words, **options)


def network(stack: ExitStack, root: Path) -> tuple[Host, dict[str, Host], Daemon]:
    switch, hub, proxy = (Host(stack, root, name) for name in ("switch", "hub", "proxy"))
    silos = {name: Host(stack, root, name) for name in (*FOUNDERS, NEWCOMER)}
    switch.ip("link add name lan up type bridge")
    wired = {hub: HUB, proxy: "10.77.0.2", silos[NEWCOMER]: "10.77.0.15"}
    for host, address in (wired | {silos[name]: at for name, at in DIRECT.items()}).items():
        host.plug(address, switch)
        switch.ip(f"link set {host.name} master lan")
    silos[PROXIED].plug("10.78.0.2", proxy)
    proxy.ip(f"address add {PROXY}/24 dev {PROXIED}")
    settings = f"Listen {PROXY}\nPort 3128\nConnectPort 8443\nBasicAuth hospital secret\n"
    (proxy.folder / "tinyproxy.conf").write_text(settings)
    tinyproxy = Daemon(proxy, "tinyproxy", "tinyproxy", "-d", "-c", "tinyproxy.conf")

    listener = Daemon(silos["dayton"], "listener", "python", "-c", LISTEN)
    listener.await_text("on")
    hub.run("python", "-c", DIAL, DIRECT["dayton"], quiet=True)
    for silo in silos.values():
        silo.run("nft", NO_INBOUND, quiet=True)
        for file in (EXAMPLE / "silos").glob(f"{silo.name}.*"):
            shutil.copy(file, silo.folder)
    hub.run("python", "-c", DIAL, DIRECT["dayton"], fails=True, quiet=True)
    listener.stop()
    print("ok: with the firewall up, the hub can no longer open a connection to a silo")
    return hub, silos, tinyproxy


def onboard(hub: Host, silo: Host) -> Daemon:
    token = hub.run("cosilo", "invite", silo.name, quiet=True).strip()
    if silo.name == PROXIED:
        silo.silo("join", token, fails=True)
        silo.env["HTTPS_PROXY"] = f"http://hospital:secret@{PROXY}:3128"
    silo.silo("join", token)
    agent = Daemon(silo, "serve", "cosilo", "silo", "serve", f"{silo.name}.toml")
    agent.await_text("Connected")
    return agent


def start(hub: Host, name: str, log: str, top: str = "") -> Daemon:
    study = top + (EXAMPLE / "study.toml").read_text().replace('"admissions"', f'"{name}"')
    (hub.folder / f"{name}.toml").write_text(study.replace("rounds = 10", f"rounds = {ROUNDS}"))
    return Daemon(hub, log, "cosilo", "run", f"{name}.toml", "--json")


def approve(silos: dict[str, Host], agents: dict[str, Daemon], study: str) -> None:
    for name, agent in agents.items():
        agent.await_text(f"The study {study} is proposed")
        silos[name].silo("approve", study, "--yes", "--accept-risk", quiet=True)


def bits(result: dict) -> dict[str, str]:
    return {name: found["estimate"].hex() for name, found in result["coefficients"].items()}


def federate(stack: ExitStack, root: Path, cut: str, seconds: float) -> dict:
    hub, silos, tinyproxy = network(stack, root)
    up = Daemon(hub, "up", "cosilo", "up", "--host", HUB)
    up.await_text("Ready")
    print(f"hub$ cosilo up --host {HUB}\n{up.text()}")
    agents = {name: onboard(hub, silos[name]) for name in FOUNDERS}
    silos[PROXIED].silo("check")

    run = start(hub, "admissions", "undisturbed")
    run.await_text("to approve")
    silos["dayton"].silo("studies")
    approve(silos, agents, "admissions")
    undisturbed = run.result()
    require(sorted(undisturbed["silos"]) == sorted(FOUNDERS), "four silos trained a model")
    require(f"CONNECT {HUB}:8443" in tinyproxy.text(), f"{PROXIED} went through the proxy")

    run = start(hub, "admissions", "disturbed")
    run.await_text(f" {CUT_AT_ROUND}/{ROUNDS}")
    silos[cut].run("nft", CUT, quiet=True)
    mended = time.monotonic() + seconds
    newcomer = onboard(hub, silos[NEWCOMER])
    hub.run("cosilo", "status")
    time.sleep(max(0, mended - time.monotonic()))
    require(f"{ROUNDS}/{ROUNDS}" not in run.text(), f"{NEWCOMER} joined while the run was going")
    silos[cut].run("nft", "delete table inet cut", quiet=True)
    mended = time.monotonic()
    disturbed = run.result()
    recovery = time.monotonic() - mended
    notes = [line for line in run.log.read_text().splitlines() if "test_loss" not in line]
    print("hub$ cosilo run admissions.toml", *notes, "", sep="\n")
    print(f"{cut}$ cosilo silo serve {cut}.toml\n{agents[cut].text()}")
    require(bits(disturbed) == bits(undisturbed), "the cut changed no bit of any coefficient")

    # With one more silo, its results less the first study's would be that silo's own.
    run = start(hub, "readmissions", "next", f'waive = "{NEWCOMER} has joined."\n')
    approve(silos, agents | {NEWCOMER: newcomer}, "readmissions")
    following = run.result()
    require(NEWCOMER in following["silos"], f"{NEWCOMER} took part in the next study")
    require(following["rows"] > undisturbed["rows"], "and its rows were used")
    silos[NEWCOMER].silo("predict", "readmissions", f"{NEWCOMER}.csv", "--out", "risk.csv")
    silos[NEWCOMER].silo("compare", "readmissions")
    require("intact" in silos[cut].silo("log", quiet=True), f"{cut}'s audit log verifies")
    hub.run("cosilo", "revoke", NEWCOMER)
    newcomer.await_text("revoked")
    print(f"{NEWCOMER}$ cosilo silo serve {NEWCOMER}.toml\n{newcomer.text()}")
    return {
        "silos": [len(undisturbed["silos"]), len(following["silos"])],
        "identical_coefficients": len(bits(disturbed)),
        "cut_s": seconds,
        "from_mending_to_result_s": round(recovery, 1),
    }


def parser(about: str) -> argparse.ArgumentParser:
    found = argparse.ArgumentParser(description=about.partition("\n")[0])
    found.add_argument("--keep", type=Path, help="a new folder in which to leave all hosts' files")
    return found


def stage(stack: ExitStack, options: argparse.Namespace, *programs: str) -> Path:
    """The folder for the hosts' files."""
    if os.geteuid() or not all(map(shutil.which, programs)):
        sys.exit(f"Run this as root, with these installed: {', '.join(programs)}.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if options.keep:
        options.keep.mkdir()
    return Path(options.keep or stack.enter_context(tempfile.TemporaryDirectory())).absolute()


def main() -> None:
    words = parser(__doc__)
    words.add_argument("--cut", choices=FOUNDERS, default="seattle", help="whose link to cut")
    words.add_argument("--seconds", type=float, default=40, help="for how long")
    options = words.parse_args()
    with ExitStack() as stack:
        root = stage(stack, options, "ip", "nft", "tinyproxy")
        figures = federate(stack, root, options.cut, options.seconds)
    print(json.dumps(figures))


if __name__ == "__main__":
    main()
