"""Commands that keep a federation: its servers and its members."""

import sys
from contextlib import suppress
from dataclasses import asdict
from typing import Annotated, Any

import typer

from ..core.errors import CosiloError
from ..terminal import say, say_if_possible, say_table
from .arguments import Json, default_home

app = typer.Typer()
MemberName = Annotated[
    str, typer.Argument(metavar="NAME", help="The name in the silo's file, or an analyst's.")
]
UiPort = Annotated[int | None, typer.Option(min=0, max=65535, help="Its port, on loopback.")]


@app.command()
def up(
    host: Annotated[str, typer.Option(help="The address on which the hub listens.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The hub's port.")] = 8443,
    public_address: Annotated[
        str | None, typer.Option(metavar="HOST[:PORT]", help="What silos dial, if that differs.")
    ] = None,
    prefect_port: UiPort = None,
    mlflow_port: UiPort = None,
    monitor: Annotated[
        str | None, typer.Option(metavar="HOST:PORT", help="Where to serve /health and /metrics.")
    ] = None,
    keep_runs: Annotated[
        int | None, typer.Option(min=1, help="Prune each study to this many runs, as runs end.")
    ] = None,
    analyst_package: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="A package that analysts' studies may run here."),
    ] = None,
) -> None:
    """Run the hub, the scheduler and both UIs, until stopped."""
    from ..services.up import UpOptions, up

    options = UpOptions(
        host,
        port,
        public_address,
        prefect_port,
        mlflow_port,
        monitor,
        keep_runs,
        analyst_package or (),
    )
    with suppress(KeyboardInterrupt):
        up(default_home(), options, say_if_possible)


@app.command()
def ui(
    port: UiPort = None,
    local: Annotated[
        bool, typer.Option("--local", help="For an analyst: this machine's own rehearsals.")
    ] = False,
) -> None:
    """Serve MLflow's and Prefect's UIs, or for an analyst the hub's MLflow, to browse runs."""
    from ..analyst import remote_hub
    from ..analyst.viewer import view
    from ..flows.state.home import Home
    from ..registry.store import Store
    from ..services import servers
    from ..services.processes import listen
    from ..services.ui import serve_uis

    home = Home.default()
    store = Store(home.path)
    if not local and (hub := remote_hub()):

        def show_own(url: str) -> None:
            say(store.home_url(url))
            print("Open that link, and keep it to yourself. Ctrl-C ends it.", file=sys.stderr)

        with suppress(KeyboardInterrupt), listen(servers.LOOPBACK, port or 0) as listener:
            view(hub, listener, show_own)
        return

    def show() -> None:
        say(store.home_url(servers.mlflow_url(home)))
        print(f"Open that link. Prefect is at {servers.prefect_line(home)}", file=sys.stderr)

    if store.served or servers.is_up(home):
        if port and (store.served or port != servers.ports(home).mlflow):
            raise CosiloError(f"MLflow is already at {servers.mlflow_url(home)}. Leave out --port.")
        show()
        return
    with suppress(KeyboardInterrupt):
        serve_uis(home, port, show)


@app.command()
def invite(
    name: MemberName,
    hours: Annotated[float, typer.Option(min=0, max=8760, help="How long it is good for.")] = 72,
    analyst: Annotated[
        bool, typer.Option("--analyst", help="Invite a person who runs studies, not a silo.")
    ] = False,
) -> None:
    """Print a one-use token with which a silo or an analyst joins."""
    from ..flows.hub.enrolment import Enrolment

    enrolment = Enrolment(default_home().hub, "analyst" if analyst else "silo")
    token = enrolment.invite(name, hours)
    if (member := enrolment.member(name)) and not member.revoked:
        print(f"{name} has already joined; whoever uses this token replaces it.", file=sys.stderr)
    if token.host in ("127.0.0.1", "::1", "localhost"):
        hint = "For others, start `cosilo up --host 0.0.0.0 --public-address NAME`."
        print(f"This token works on this machine alone. {hint}", file=sys.stderr)
    print(token.text())


@app.command()
def join(token: Annotated[str, typer.Argument(help="From `cosilo invite --analyst`.")]) -> None:
    """Join a hub as an analyst. This machine's commands then go to that hub."""
    from ..analyst.client import RemoteHub
    from ..flows.state.home import Home
    from ..silos.messages import Token

    RemoteHub(Home.default()).join(invitation := Token.parse(token))
    say(f"Joined as the analyst {invitation.name}. Next: cosilo status")


@app.command()
def revoke(name: MemberName) -> None:
    """Cut a silo or an analyst off at once. It cancels their invitation, and an analyst's runs."""
    import asyncio

    from ..flows.hub.control import Control, HubAway
    from ..flows.hub.enrolment import Enrolment, role_of
    from ..services.cancelling import cancel_all_of

    async def cut() -> None:
        async with Control(hub) as control:
            with suppress(HubAway):
                await control.forget(name)

    hub = (home := default_home()).hub
    Enrolment(hub, role_of(hub, name) or "silo").revoke(name)
    asyncio.run(cut())
    say(f"Revoked {name}.")
    for run in cancel_all_of(home, name):
        say(f"Cancelled run {run}.")


@app.command()
def status(
    json: Json = False,
    check: Annotated[
        bool, typer.Option("--check", help="For a monitor: exit 1 on a warning, and 2 on a fault.")
    ] = False,
) -> None:
    """Show the hub's silos, studies and recent runs, and what needs attention."""
    from ..analyst import remote_hub
    from ..services.status import status_of_home
    from .output import print_json

    found = hub.status() if (hub := remote_hub()) else asdict(status_of_home(default_home()))
    troubles = [*found["faults"], *found["warnings"]]
    if json:
        print_json(found)
    elif check:
        say("\n".join(troubles) or "All is well.")
    else:
        say(f"Hub: {found['hub']}, cosilo {found['version']}")
        for heading in ("silos", "analysts", "studies", "runs"):
            if not (rows := found[heading]) and heading == "analysts":
                continue
            say(f"\n{heading.title()}:{'' if rows else ' none'}")
            if rows:
                header = [key.replace("_", " ") for key in rows[0]]
                say_table(header, ([*map(_shortened, row.items())] for row in rows[-1000:]))
        if troubles:
            say("\n  ".join(["\nNeeds attention:", *troubles]))
    if check and troubles:
        raise typer.Exit(2 if found["faults"] else 1)


def _shortened(cell: tuple[str, Any]) -> Any:
    """Times, to the minute or the day."""
    digits = {"started": 16, "last_seen": 16, "certificate_ends": 10}.get(cell[0])
    return cell[1][:digits].replace("T", " ") if digits and cell[1] else cell[1]
