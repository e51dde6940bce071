"""A Hugging Face encoder from its data alone. Importing this imports PyTorch and transformers."""

import inspect
from typing import Any

import torch
import transformers
from torch import nn
from transformers.models.auto import modeling_auto as listed

from ....core.errors import CosiloError
from .bases import config_of, folder_of, weights_of
from .runner import layout_of

_ENCODERS = listed.MODEL_FOR_MASKED_LM_MAPPING_NAMES
_CHARACTERS = 100  # more than any token has, so that a long text is not tokenised in vain


def _built(base: str) -> Any:
    given = config_of(base)
    # These keys can name code to fetch, or another file of weights.
    unsafe = ("implementation", "quantization", "transformers_weights")
    safe = {key: value for key, value in given.items() if not any(word in key for word in unsafe)}
    is_encoder = given.get("model_type") in _ENCODERS and not given.get("is_encoder_decoder")
    if not is_encoder or "auto_map" in given:
        raise CosiloError(
            f"The base {base!r} is not a text encoder that transformers builds by itself, and a "
            'base\'s own code is never run. Choose one such as "google-bert/bert-base-cased".'
        )
    config = transformers.AutoConfig.for_model(**safe)
    kind = transformers.MODEL_MAPPING[type(config)]
    pooling = inspect.signature(kind.__init__).parameters.keys() & {"add_pooling_layer"}
    model, loaded = kind.from_pretrained(
        None,
        config=config,
        state_dict=weights_of(base),
        dtype=torch.float32,
        output_loading_info=True,
        **dict.fromkeys(pooling, False),
    )
    if loaded["missing_keys"]:
        raise CosiloError(f"The base {base!r} lacks some of its weights. Copy it again.")
    return model


class TextEncoder(nn.Module):  # type: ignore[misc]
    """The mean of a text's tokens, as in Reimers and Gurevych, "Sentence-BERT" (EMNLP 2019)."""

    def __init__(self, base: str, tokens: int) -> None:
        super().__init__()
        transformers.logging.set_verbosity_error()  # it lists the base's own head as unused
        transformers.logging.disable_progress_bar()
        self.model, self.tokens = _built(base), tokens
        self.width = self.model.config.hidden_size
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(
            folder_of(base), trust_remote_code=False, local_files_only=True
        )
        vocabulary = sorted(self.tokenizer.get_vocab().items())
        if len(vocabulary) <= len(self.tokenizer.all_special_tokens):
            raise CosiloError(f"The base {base!r} has no tokenizer. Add its tokenizer.json.")
        positions = getattr(self.model.config, "max_position_embeddings", tokens)
        if tokens > (most := min(self.tokenizer.model_max_length, positions)):
            raise CosiloError(f"The base {base!r} reads at most {most} tokens. Lower tokens.")
        # As a frozen buffer, it is pinned with the weights.
        self.register_buffer("vocabulary", torch.tensor(layout_of(vocabulary)))

    def train(self, mode: bool = True) -> Any:
        """Stays in evaluation mode, since dropout would only add noise to the frozen layers."""
        return super().train(False)

    def forward(self, texts: list[str]) -> Any:
        starts = [text[: _CHARACTERS * self.tokens] for text in texts]
        cut = {"truncation": True, "max_length": self.tokens, "padding": True}
        batch = self.tokenizer(starts, return_tensors="pt", **cut).to(self.vocabulary.device)
        mask = batch["attention_mask"]
        vectors = self.model(input_ids=batch["input_ids"], attention_mask=mask).last_hidden_state
        return (vectors * mask[..., None]).sum(1) / mask.sum(1, keepdim=True).clamp(min=1)
