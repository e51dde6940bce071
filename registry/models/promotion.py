"""Whether a new version becomes the champion."""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ...learning.evaluation.scores import gain
from .obstacles import Obstacle

if TYPE_CHECKING:
    from mlflow import MlflowClient

CHAMPION = "champion"
LATEST_REAL = "latest_from_silos"  # a model's tag: its last version that is no rehearsal's


@dataclass(frozen=True)
class Comparison:
    metric: str  # without "test_"
    champion_version: int | None  # when the run began
    scores: tuple[float, float] | None  # the new model's and the champion's, on the same rows
    margin: float = 0.0  # the lead that privacy noise alone could give the new model
    rehearsals: tuple[bool, bool | None] = False, None  # whether each of the two comes from one
    obstacle: Obstacle = field(default_factory=Obstacle)  # if there are no scores


def champion_version(client: "MlflowClient", name: str) -> int | None:
    version = client.get_registered_model(name).aliases.get(CHAMPION)
    return None if version is None else int(version)


def verdict(
    version: int, holder: int | None, compared: Comparison, metrics: dict[str, float]
) -> tuple[bool, str]:
    """Whether `version` takes the alias from its present `holder`, and why."""
    metric, rival = compared.metric, compared.champion_version
    if holder is None:
        if f"test_{metric}" not in metrics:
            return False, (
                f"Version {version} has no held-out {metric}, so there is no champion yet and "
                "the latest version is used. A holdout or test_path gives held-out rows."
            )
        score = metrics[f"test_{metric}"]
        return True, f"Version {version} is the first champion, with held-out {metric} {score:.4g}."
    stays = f"Version {holder} stays the champion"
    if holder != rival:
        return False, f"{stays}: it took over during this run, and was not compared with {version}."
    if compared.rehearsals == (False, True):
        return True, f"Version {version} replaces version {holder}, a rehearsal's, as the champion."
    if compared.rehearsals == (True, False):
        return (
            False,
            f"{stays}: it comes from the real silos, and version {version} from a rehearsal.",
        )
    if compared.scores is None:
        if compared.obstacle.is_obsolete and f"test_{metric}" in metrics:
            return True, (
                f"Version {version} replaces version {holder} as the champion, without a "
                f"comparison: version {holder} no longer loads with what is installed."
            )
        sentences = (
            f"{stays}: it and version {version} could not be scored by {metric} on the same "
            "held-out rows.",
            compared.obstacle.cause,
            f"To use version {version}, give it the alias `{CHAMPION}` in MLflow (`cosilo ui`).",
        )
        return False, " ".join(filter(None, sentences))
    new, old = compared.scores
    digits = next((n for n in range(4, 17) if f"{new:.{n}g}" != f"{old:.{n}g}"), 4)
    scores = f"{metric} {new:.{digits}g} against {old:.{digits}g} on the same held-out rows"
    lead = gain(metric, new, old)
    if lead >= compared.margin:
        return True, f"Version {version} replaces version {holder} as the champion: {scores}."
    if lead > -compared.margin:
        return False, (
            f"{stays}: with {scores}, privacy noise hides which is better. Version {version} "
            f"needed a lead of {compared.margin:.2g}."
        )
    return False, f"{stays}: version {version} is worse, with {scores}."


def promote(
    client: "MlflowClient", name: str, version: int, compared: Comparison, metrics: dict[str, float]
) -> str:
    """Moves the alias if that is earned, and says what happened. Repeating it changes nothing."""
    holder = champion_version(client, name)
    real = client.get_registered_model(name).tags.get(LATEST_REAL)
    if not compared.rehearsals[0]:
        client.set_registered_model_tag(name, LATEST_REAL, str(version))
    elif real and holder is None:
        return f"Version {version} comes from a rehearsal, so version {real} stays in use."
    if holder == version:  # an earlier try moved it, and ended before it could say so
        holder = compared.champion_version
    moves, words = verdict(version, holder, compared, metrics)
    if moves:
        client.set_registered_model_alias(name, CHAMPION, str(version))
    return words
