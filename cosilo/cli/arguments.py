"""Arguments that several commands take."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..core.errors import CosiloError

if TYPE_CHECKING:
    from ..flows.state.home import Home
    from ..silos.config import SiloConfig

StudyFile = Annotated[Path, typer.Argument(metavar="STUDY.toml", help="The study's file.")]
SiloFile = Annotated[Path, typer.Argument(metavar="SILO.toml", help="This silo's file.")]
StudyName = Annotated[str, typer.Argument(metavar="STUDY", help="The study's name.")]
RunName = Annotated[
    str, typer.Argument(metavar="RUN", help="A run's id, its start, or a study's name.")
]
RowsFile = Annotated[
    Path, typer.Argument(metavar="FILE", help="CSV, Parquet, Excel, or a folder of images.")
]
BackupFile = Annotated[Path, typer.Argument(metavar="FILE.tar.gz", help="The backup.")]
Address = Annotated[str, typer.Argument(metavar="HOST:PORT", help="The hub's new address.")]
Silos = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="Rehearse on this machine, with the silo files in DIR."),
]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object.")]
Out = Annotated[
    Path | None, typer.Option(metavar="FILE.csv", help="Where to write. Default: standard output.")
]


def default_home() -> "Home":
    """The home of a command that only a coordinator has. An analyst's is refused."""
    from ..flows.state.home import Home

    if (home := Home.default()).is_analysts:
        raise CosiloError(
            f"That command is the coordinator's, and {home.path} has joined a hub as an analyst. "
            "Ask the coordinator, or set COSILO_HOME to another folder."
        )
    return home


def silo_config(file: Path) -> "SiloConfig":
    from ..core.atomic import require_owner
    from ..silos.config import SiloConfig

    config = SiloConfig.load(file)
    require_owner(config.home)
    return config


def name_of(study: str) -> str:
    """A study's name, given that name or its file."""
    from ..studies import load_study

    return load_study(Path(study)).name if study.endswith(".toml") else study
