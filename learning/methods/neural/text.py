"""`text`: a Hugging Face encoder, tuned on the silos' texts."""

from typing import Any

from pydantic import Field

from ....core.errors import CosiloError
from .pretrained import BaseOptions, FineTuning, Pretrained, Tune

_LAYERS = 2


class TextOptions(BaseOptions):
    base: str = Field(
        "sentence-transformers/all-MiniLM-L6-v2",
        min_length=1,
        description="A Hugging Face encoder: a hub name or a folder.",
    )
    tune: Tune | None = Field(
        None,
        description="What is trained: the whole base, LoRA adapters in it, or only the head. "
        "Default: `lora`.",
    )
    layers: int | None = Field(
        None, ge=1, description=f"How many of the last layers get LoRA. Default: {_LAYERS}."
    )
    tokens: int = Field(128, ge=4, description="How many tokens of each text are read.")


class _Encoder(FineTuning):
    rounds, batch_size, learning_rate = 5, 16, 0.003
    encoder_rate = {"all": 0.01, "lora": 0.1}
    private_learning_rate = 0.002

    def __init__(self, method: "Text") -> None:
        super().__init__(method)
        self.layers, self.tokens = method.options.layers or _LAYERS, method.options.tokens

    def encoder(self) -> Any:
        from .text_encoder import TextEncoder

        return TextEncoder(self.base, self.tokens)

    def adapted(self, model: Any) -> Any:
        from torch.nn import ModuleList

        stacks = (module for module in model.modules() if isinstance(module, ModuleList))
        return max(stacks, key=len)[-self.layers :]


class Text(Pretrained[TextOptions]):
    default_tune: Tune = "lora"
    needs = ("transformers", "peft")
    why_missing = "Install cosilo's `text` extra"

    def make_recipe(self) -> _Encoder:
        self.check_columns(images=False)
        if self.options.layers and self.options.tune not in (None, "lora"):
            raise CosiloError('layers is for tune = "lora". Remove it, or set that.')
        return _Encoder(self)
