"""A timm backbone from its data alone. Importing this imports PyTorch and timm."""

from typing import Any

import timm
import torch
from torch import nn

from ....core.errors import CosiloError
from .bases import config_of, weights_of


def as_picture(image: Any, side: int) -> Any:
    """Three channels from 0 to 1, in a square. A volume gives three of its slices."""
    if image.ndim == 4:
        image = image[0, [image.shape[1] * quarter // 4 for quarter in (1, 2, 3)]]
    low, high = image.aminmax()
    if low < 0 or high > 1:  # measurements, whose units differ between scanners
        image = (image - low) / (high - low).clamp(min=1e-12)
    if image.shape[1:] != (side, side):
        shrinks = max(image.shape[1:]) > side
        image = nn.functional.interpolate(image[None], side, mode="bilinear", antialias=shrinks)[0]
    return image.expand(3, -1, -1)


def _is_plain(name: str, value: Any) -> bool:
    """Other arguments could have timm fetch or unpickle a file."""
    is_word = not isinstance(value, str | dict) or str(value).isidentifier()
    return is_word and not name.startswith(("pretrained", "checkpoint", "cache"))


def _built(base: str, config: dict[str, Any]) -> Any:
    name, arguments = str(config.get("architecture")), config.get("model_args", {})
    is_known = name.isidentifier() and timm.is_model(name)
    if not is_known or not all(_is_plain(*argument) for argument in arguments.items()):
        raise CosiloError(
            f"The base {base!r} is not a model that timm builds by itself. Choose one such as "
            '"timm/resnet18.a1_in1k", or load this one in a recipe.'
        )
    tag = config.get("pretrained_cfg", {}).get("tag")
    name = f"{name}.{tag}" if timm.is_model_pretrained(f"{name}.{tag}") else name
    model = timm.create_model(name, **arguments | {"num_classes": 0})
    if model.load_state_dict(weights_of(base), strict=False).missing_keys:
        raise CosiloError(f"The base {base!r} lacks some of its weights. Copy it again.")
    return model


class TimmEncoder(nn.Module):  # type: ignore[misc]
    def __init__(self, base: str, side: int) -> None:
        super().__init__()
        self.model = _built(base, config := config_of(base))
        trained = self.model.pretrained_cfg | config.get("pretrained_cfg", {})
        if trained["input_size"][0] != 3:
            raise CosiloError(f"The base {base!r} does not take three channels. Choose another.")
        for name in ("mean", "std"):
            self.register_buffer(name, torch.tensor(trained[name]).float().view(3, 1, 1))
        # A stage that sees a small image as one point has most of the weights, and adds little.
        stages = getattr(self.model, "feature_info", [])
        useful = [i for i, stage in enumerate(stages) if 2 * stage["reduction"] <= side]
        self.stage = None
        if 0 < len(useful) < len(stages) and hasattr(self.model, "prune_intermediate_layers"):
            self.stage = useful[-1]
            self.model.prune_intermediate_layers([self.stage], prune_norm=True)
        self.model.to(memory_format=torch.channels_last)  # timm's convolutions are faster so
        with torch.no_grad():
            self.width = self.eval()(torch.zeros(1, 3, side, side)).shape[1]

    def forward(self, images: Any) -> Any:
        images = (images - self.mean) / self.std
        if self.stage is None:
            return self.model(images)
        only = {"stop_early": True, "intermediates_only": True}
        return self.model.forward_intermediates(images, [self.stage], **only)[0].mean((2, 3))
