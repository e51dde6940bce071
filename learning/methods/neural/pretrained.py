"""What `image` and `text` share: a pretrained encoder, tuned under a new linear head."""

from abc import abstractmethod
from typing import Any, ClassVar, Literal

from pydantic import Field
from typing_extensions import TypeVar

from ....core.errors import CosiloError
from ...training.supervised import TargetOptions
from .recipe import Recipe
from .recipe_learner import RecipeLearner

Tune = Literal["all", "lora", "head"]
_RANK = 8


class BaseOptions(TargetOptions):
    base: str
    tune: Tune | None
    rank: int | None = Field(None, ge=1, le=256, description=f"LoRA's rank. Default: {_RANK}.")


Based = TypeVar("Based", bound=BaseOptions, default=BaseOptions, covariant=True)


class FineTuning(Recipe):
    encoder_rate: ClassVar[dict[Tune, float]]  # as a share of the head's

    def __init__(self, method: "Pretrained") -> None:
        self.base, self.rank = method.options.base, method.options.rank or _RANK
        self.tune, self.columns = method.options.tune or method.default_tune, len(method.media)
        self.adjusts_labels = method.task != "regression"

    @abstractmethod
    def encoder(self) -> Any:
        """A module from a column's batch to vectors of its `width`, with the base as `model`."""

    @abstractmethod
    def adapted(self, model: Any) -> Any:
        """The part of the base that gets LoRA."""

    def network(self, inputs: int, outputs: int) -> Any:
        from .headed import Headed, add_lora

        encoder = self.encoder().requires_grad_(self.tune == "all")
        if self.tune == "lora":
            add_lora(encoder.model, self.adapted(encoder.model), self.rank)
        network = Headed(encoder, self.columns, inputs, outputs)
        # BatchNorm keeps the base's statistics, since each silo's own would hide how they differ.
        self.frozen = [name for name, _ in network.named_buffers()]
        return network

    def optimiser(self, network: Any, learning_rate: float) -> Any:
        from torch.optim import AdamW

        tuned = [parameter for parameter in network.encoder.parameters() if parameter.requires_grad]
        groups = [{"params": network.head.parameters()}]
        if tuned:
            groups.append({"params": tuned, "lr": learning_rate * self.encoder_rate[self.tune]})
        return AdamW(groups, learning_rate, fused=True)


class Pretrained(RecipeLearner[Based]):
    default_tune: Tune

    def check_columns(self, images: bool) -> None:
        kind = self.options.kind
        if not self.media or any(column.image != images for column in self.media):
            raise CosiloError(
                f'Kind {kind!r} needs a feature that is "{kind}", and takes only numbers and '
                "levels beside those. Correct [features], or write a recipe."
            )
        if self.options.rank and (self.options.tune or self.default_tune) != "lora":
            raise CosiloError('rank is for tune = "lora". Remove it, or set that.')
