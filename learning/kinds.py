"""The list of methods. Each is imported only when a study names it."""

from importlib import import_module
from typing import TYPE_CHECKING

from .settings import suggestion

if TYPE_CHECKING:
    from .method import Method

KINDS = {
    "linear": "glm:Linear",
    "logistic": "glm:Logistic",
    "poisson": "glm:Poisson",
    "cox": "cox:Cox",
    "describe": "describe:Describe",
    "survival": "survival:Survival",
    "trees": "trees:Trees",
    "mlp": "mlp:Mlp",
    "torch": "pytorch:Torch",
    "multitask": "multitask:Multitask",
    "next_word": "next_word:NextWord",
    "custom": "custom:Custom",
}


def method_class(kind: str) -> type["Method"]:
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}; {suggestion(kind, KINDS)}")
    module, name = KINDS[kind].split(":")
    found: type[Method] = getattr(import_module(f".models.{module}", __package__), name)
    return found
