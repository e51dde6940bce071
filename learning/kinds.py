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

# What a study with [privacy] gets instead. Any other kind refuses it, unless `has_private_form`.
PRIVATE_KINDS = {
    "linear": "glm:PrivateLinear",
    "logistic": "glm:PrivateLogistic",
    "poisson": "glm:PrivatePoisson",
    "describe": "describe:PrivateDescribe",
    "mlp": "mlp:PrivateMlp",
}


def method_class(kind: str, private: bool = False) -> type["Method"]:
    if kind not in KINDS:
        raise ValueError(f"unknown kind {kind!r}; {suggestion(kind, KINDS)}")
    folder, kinds = (
        ("private", PRIVATE_KINDS) if private and kind in PRIVATE_KINDS else ("models", KINDS)
    )
    module, name = kinds[kind].split(":")
    found: type[Method] = getattr(import_module(f".{folder}.{module}", __package__), name)
    return found
