"""A frozen text encoder."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dreamloom.config.schema import TextEncoderConfig
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError
from dreamloom.nn.pretrained.hub import Frozen, fetching, load_model

KEY = "conditioning.text_encoder.model_name"


class TextEncoder(Frozen):
    """An encoder, the encoder of a T5, the text tower of a CLIP, or a causal model."""

    def __init__(self, config: TextEncoderConfig, fixed_length: bool = False) -> None:
        """With `fixed_length` every batch is padded to `max_length`, which avoids recompiling a compiled model."""
        self.config, self.fixed_length = config, fixed_length

    @property
    def width(self) -> int:
        return self(["a"], torch.device("cpu"))[0].shape[2]

    @torch.no_grad()
    def __call__(self, texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
        """Return the last hidden states [B, L, D] and a mask, false for padding. Equal texts are encoded once."""
        tokenizer, model = self._loaded
        rows = {text: row for row, text in enumerate(dict.fromkeys(texts))}
        limit = min(self.config.max_length, tokenizer.model_max_length)
        # Padded here, on the right: some tokenizers have no pad token, and some give no token for an empty text.
        encoded = [ids or [0] for ids in tokenizer(list(rows), truncation=True, max_length=limit)["input_ids"]]
        length = limit if self.fixed_length else max(map(len, encoded))
        ids = to_device(torch.tensor([each + [0] * (length - len(each)) for each in encoded]), device)
        mask = to_device(torch.tensor([[index < len(each) for index in range(length)] for each in encoded]), device)
        if model.device != ids.device:
            model.to(device)
        hidden = model(input_ids=ids, attention_mask=mask.long()).last_hidden_state
        order = to_device(torch.tensor([rows[text] for text in texts]), device)
        return hidden[order].float(), mask[order]

    @functools.cached_property
    def _loaded(self) -> tuple[Any, Any]:
        name = self.config.model_name
        with fetching(name, KEY) as transformers:
            model = load_model(transformers.AutoModel, name, KEY, attn_implementation="eager")
            model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
            if model.main_input_name != "input_ids":
                raise UserError(f"{KEY}: '{name}' does not read text. Try {TextEncoderConfig().model_name}.")
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
