"""Commands that run a study and use its results."""

import shlex
import shutil
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

import cosilo

from ..core.errors import CosiloError
from ..terminal import say, say_table
from .arguments import Json, Out, RowsFile, RunName, Silos, StudyFile
from .output import check_out, print_json, print_result, write_predictions

app = typer.Typer()
EXAMPLES = Path(cosilo.__file__).parent / "examples"
DEMO = "admissions"
_LEFTOVERS = shutil.ignore_patterns(".cosilo", "__pycache__")


@app.command()
def demo(json: Json = False) -> None:
    """Train a model on real data from six sites, on this machine."""

    from ..flows.state.home import Home

    folder = Home.default().path / "demo"
    shutil.copytree(EXAMPLES / DEMO, folder, dirs_exist_ok=True, ignore=_LEFTOVERS)
    print(
        "Who is admitted to hospital? Six sites of the RAND Health Insurance Experiment each\n"
        "train on their own rows and send only masked updates. Starting the servers...",
        file=sys.stderr,
    )
    print_result(cosilo.run(folder / "study.toml", folder / "silos"), json)
    if not json:
        say("Make it yours:  cosilo init my-study")


@app.command()
def init(
    folder: Annotated[
        Path | None, typer.Argument(metavar="DIR", help="A new or empty folder.")
    ] = None,
    example: Annotated[
        str | None, typer.Option(help=f"Which bundled example to copy. Default: {DEMO}.")
    ] = None,
    study: Annotated[
        Path | None,
        typer.Option("--from", metavar="STUDY.toml", help="Make up silos that fit this study."),
    ] = None,
) -> None:
    """Write a study and silo files to start from, or made-up silos for your own study."""
    if study and example:
        raise CosiloError("Give either --example or --from.")
    if study:
        _make_up(study, (folder or Path()) / "silos")
    elif folder:
        _copy_example(example or DEMO, folder)
    else:
        raise CosiloError("Name a new folder, as in `cosilo init my-study`, or give --from.")


def _make_up(study: Path, folder: Path) -> None:
    from ..made_up.files import write_silos
    from ..studies import load_study

    silos, rows = write_silos(load_study(study), folder)
    say(f"Wrote {silos} made-up silos with {rows:,} rows to {folder}.")
    say("Their results show only that the study runs, and say nothing about patients. Next:")
    say("  " + shlex.join(["cosilo", "run", str(study), "--silos", str(folder)]))


def _copy_example(example: str, folder: Path) -> None:
    from ..core.settings import suggestion

    known = sorted(file.parent.name for file in EXAMPLES.glob("*/study.toml"))
    if example not in known:
        raise CosiloError(f"There is no example {example!r}; {suggestion(example, known)}")
    for entry in (EXAMPLES / example).iterdir():
        if (folder / entry.name).exists():
            raise CosiloError(f"{folder / entry.name} already exists. Choose a new folder.")
    shutil.copytree(EXAMPLES / example, folder, dirs_exist_ok=True, ignore=_LEFTOVERS)
    if '= "image"' in (folder / "study.toml").read_text():
        from ..made_up.shapes import draw_shapes

        draw_shapes(folder / "silos")
    say(f"Wrote the example {example!r}. Next:")
    say(f"  cd {folder}")
    for package in (EXAMPLES / example).glob("*/pyproject.toml"):
        say(f"  pip install ./{package.parent.name}")
    say("  cosilo run study.toml --silos silos")


@app.command()
def check(study: StudyFile, silos: Silos = None, json: Json = False) -> None:
    """Show who is ready for a study, and who would refuse it and why."""
    found = cosilo.check(study, silos)
    if json:
        print_json(asdict(found) | {"ready": found.ready})
    else:
        rows = ((name, s.fingerprint, s.status, s.reason) for name, s in found.silos.items())
        say_table(["silo", "fingerprint", "status", ""], rows)
        if found.epsilon is not None:
            say(f"\nOne run costs epsilon {found.epsilon:.4g}.")
        if left := {s.runs_left: n for n, s in found.silos.items() if s.runs_left is not None}:
            say(f"The budgets allow {min(left)} more run(s); the tightest is {left[min(left)]}'s.")
    if not found.ready:
        names = [name for name, silo in found.silos.items() if silo.status != "ready"]
        raise CosiloError(found.fault or f"Not ready: {', '.join(names)}. The reasons are above.")


@app.command()
def run(
    study: StudyFile,
    silos: Silos = None,
    json: Json = False,
    register: Annotated[bool, typer.Option(help="Without it, only the scores are kept.")] = True,
) -> None:
    """Run a study, and register its model in MLflow."""
    print_result(cosilo.run(study, silos, register=register), json)


@app.command()
def resume(run: RunName, json: Json = False) -> None:
    """Carry on a run from its last checkpoint."""
    print_result(cosilo.resume(run), json)


@app.command()
def cancel(run: RunName) -> None:
    """Stop a run that is under way. It can be resumed."""
    say(f"Cancelled run {cosilo.cancel(run)}.")


@app.command()
def predict(
    model: Annotated[str, typer.Argument(help="A study's name, or a models:/ URI.")],
    file: RowsFile,
    out: Out = None,
    files: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Where its paths of images start. Default: beside FILE."),
    ] = None,
) -> None:
    """Predict each row of a file, with the champion or else the latest model."""
    check_out(out, file)
    write_predictions(cosilo.predict(model, file, files), out)


@app.command()
def export(
    model: Annotated[str, typer.Argument(help="A study's name, or a models:/ URI.")],
    file: Annotated[Path, typer.Argument(help="A name that ends in .onnx or .safetensors.")],
) -> None:
    """Write a model as ONNX, or a network's weights as a state_dict."""
    say(f"Wrote {cosilo.export(model, file)} to {file}.")


@app.command()
def report(
    run: RunName,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to write.")] = Path("report"),
) -> None:
    """Write a run's HTML report, its tables as CSV and its plots as SVG."""
    from contextlib import suppress

    from ..analyst import remote_hub
    from ..flows.state.home import Home
    from ..flows.state.runs import find_run
    from ..registry.report.export import report_files, save_report
    from ..registry.store import Store

    if hub := remote_hub(run):
        files = hub.report(run)
    else:
        home = Home.default()
        with suppress(CosiloError):  # an outside MLflow may hold runs that this home does not
            run = find_run(home, run).id
        files = report_files(Store(home.path), run)
    for file in save_report(files, out):
        say(file)
