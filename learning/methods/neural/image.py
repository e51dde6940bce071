"""`image`: a timm backbone, tuned on the silos' images."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl
from pydantic import Field

from ....core.errors import CosiloError
from ....core.images import decoded
from ...cells.columns import Column
from ...method import Arrays, Rows, Sum, Sums
from .bases import config_of
from .pretrained import BaseOptions, FineTuning, Pretrained, Tune
from .recipe import Example
from .runner import Blueprint

_SMALLEST, _LARGEST = 32, 2048
_MEASURED = 32  # of a silo's images, for their usual size


class ImageOptions(BaseOptions):
    base: str = Field(
        "timm/resnet18.a1_in1k", min_length=1, description="A timm model: a hub name or a folder."
    )
    tune: Tune | None = Field(
        None,
        description="What is trained: the whole base, LoRA adapters in it, or only the head. "
        "Default: `all`, and under `[privacy]` `head`.",
    )
    size: int | None = Field(
        None,
        ge=_SMALLEST,
        le=_LARGEST,
        description="The side of the square to which images are scaled. Default: about their usual "
        "size, at most the base's; under `[privacy]`, the base's.",
    )


class _Backbone(FineTuning):
    rounds, warmup, side = 10, 10, _SMALLEST
    encoder_rate = {"all": 1.0, "lora": 1.0}

    def encoder(self) -> Any:
        try:
            from .timm_encoder import TimmEncoder
        except (ImportError, RuntimeError) as error:
            raise CosiloError(
                f"timm cannot be imported ({error}). It needs the torchvision that was built for "
                "the installed torch: install both again, in one command and from one index."
            ) from None
        return TimmEncoder(self.base, self.side)

    def adapted(self, model: Any) -> Any:
        return model

    def prepare(self, example: Example, training: bool) -> Example:
        from .timm_encoder import as_picture

        images, others = example[: self.columns], example[self.columns :]
        return *(as_picture(image, self.side) for image in images), *others


class Image(Pretrained[ImageOptions]):
    default_tune: Tune = "all"
    needs: tuple[str, ...] = ("timm", "safetensors", "huggingface_hub")
    why_missing = "Install cosilo's `image` extra"

    def make_recipe(self) -> _Backbone:
        self.check_columns(images=True)
        self.needs += ("peft",) * (self.options.tune == "lora")
        self._backbone = _Backbone(self)
        return self._backbone

    def column(self, cells: pl.Series, column: Column) -> Any:
        """A scan of 12 bits in a PNG of 16 is nearly black, unless scaled to its own range."""
        return replace(super().column(cells, column), deepest=1)

    def sums(self) -> list[Sum]:
        reveals = "the images' usual size, as a rounded logarithm"
        self._sizes = [Sum(self._size, reveals, name="scale", exact=False)]
        *before, rounds = [sum for sum in super().sums() if sum not in self.evaluation.sums]
        return [*before, *self._sizes * (not self.options.size), rounds, *self.evaluation.sums]

    def _size(self, shown: Arrays, rows: Rows) -> Arrays:
        addresses = rows.train[self.media[0].name].head(_MEASURED)
        logs = [math.log2(math.prod(decoded(address).shape[-2:])) / 2 for address in addresses]
        return {"size": np.array([round(4 * np.median(logs)), 1] if logs else [0, 0])}

    def side(self, usual: float = math.inf) -> Arrays:
        self.check_installed()
        trained = config_of(self.options.base).get("pretrained_cfg", {})
        native, given = trained.get("input_size", [224])[-1], self.options.size
        if trained.get("fixed_input_size") and given not in (None, native):
            raise CosiloError(
                f"This base takes only images of {native} pixels a side. Remove size."
            )
        fitting = min(_SMALLEST * math.ceil(min(usual, native) / _SMALLEST), native)
        return {"side": np.array(native if trained.get("fixed_input_size") else given or fitting)}

    def prepared(self) -> Sums[Arrays]:
        model = yield from super().prepared()
        if "side" in model or self.options.size:
            return self.side() | model
        quarters, silos = (yield from self._sizes[0]())["size"]
        return self.side(2 ** (quarters / max(silos, 1) / 4)) | model

    def blueprint(self, state: Arrays) -> Blueprint:
        self._backbone.side = side = int(np.clip(state["side"], 1, _LARGEST))
        return replace(super().blueprint(state), side=side)
