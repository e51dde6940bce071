"""The list of methods. Each is imported only when a study names it."""

from importlib import import_module
from typing import Any

from ...core.settings import suggestion

KINDS = {
    "linear": "regression.linear:Linear",
    "logistic": "regression.logistic:Logistic",
    "poisson": "regression.poisson:Poisson",
    "negative_binomial": "regression.negative_binomial:NegativeBinomial",
    "ordinal": "regression.ordinal:Ordinal",
    "cox": "regression.cox:Cox",
    "validate": "validate.validate:Validate",
    "describe": "descriptive.describe:Describe",
    "survival": "descriptive.kaplan_meier:Survival",
    "trees": "trees.trees:Trees",
    "mlp": "neural.mlp:Mlp",
    "torch": "neural.pytorch:Torch",
    "recipe": "neural.packaged:Packaged",
    "image": "neural.image:Image",
    "text": "neural.text:Text",
    "multitask": "multitask.multitask:Multitask",
    "next_word": "next_word.next_word:NextWord",
    "custom": "custom:Custom",
}

# What a study with [privacy] gets instead. Any other kind refuses it, unless `has_private_form`.
PRIVATE_KINDS = {
    "linear": "regression.private:PrivateLinear",
    "logistic": "regression.private:PrivateLogistic",
    "poisson": "regression.private:PrivatePoisson",
    "describe": "descriptive.private:PrivateDescribe",
    "trees": "trees.private:PrivateTrees",
    "mlp": "neural.private:PrivateMlp",
    "torch": "neural.private_recipes:PrivateTorch",
    "recipe": "neural.private_recipes:PrivatePackaged",
    "image": "neural.private_recipes:PrivateImage",
    "text": "neural.private_recipes:PrivateText",
    "next_word": "next_word.private:PrivateNextWord",
}

# What R and textbooks call some kinds. The nearest spelling would be another model.
_KNOWN_AS = {
    "binomial": "logistic",
    "logit": "logistic",
    "gaussian": "linear",
    "ols": "linear",
    "kaplan_meier": "survival",
    "table_1": "describe",
}


def method_class(kind: str, private: bool = False) -> Any:
    """The subclass of `Method` that fits this kind, or its form under `[privacy]`."""
    if kind not in KINDS:
        hint = suggestion(_KNOWN_AS.get(kind, kind), KINDS)
        raise ValueError(f"unknown kind {kind!r}; {hint}")
    return _imported((KINDS | PRIVATE_KINDS if private else KINDS)[kind])


def propensity_class() -> Any:
    """The model that weighs rows, for whichever family of methods."""
    return _imported("regression.propensity:PropensityModel")


def _imported(path: str) -> Any:
    module, name = path.split(":")
    return getattr(import_module(f"..methods.{module}", __package__), name)
