"""Frozen Hugging Face models, loaded by name or folder with one error message for every failure."""

import functools
import re
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor

from dreamloom.config.schema import TextEncoderConfig
from dreamloom.core.devices import to_device
from dreamloom.core.errors import UserError, import_extra
from dreamloom.core.seeds import seeded

TEXT_KEY = "conditioning.text_encoder.model_name"


class Frozen:
    """An object that `deepcopy` does not copy, so that a model and its EMA share it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


@contextmanager
def downloading(name: str) -> Iterator[Any]:
    """Yield `huggingface_hub`, to download the repository or the file `name`."""
    hub = import_extra("huggingface_hub", "export", f"Fetching {name} from Hugging Face")
    try:
        yield hub
    except Exception as error:  # Network and file errors share no base class.
        raise UserError(
            f"{name} cannot be fetched from Hugging Face "
            f"({type(error).__name__}). Check the name, your connection and, if it is private, 'hf auth login'."
        ) from None


def local_file(name: str) -> Path:
    """Return the path of a file. One named `hf://OWNER/NAME[@REVISION]/PATH` is downloaded first."""
    if not (found := re.fullmatch(r"hf://?(\w[\w.-]*/\w[\w.-]*)(?:@([\w.-]+))?/(.+)", name)):
        return Path(name).expanduser()
    with downloading(name) as hub:
        return Path(hub.hf_hub_download(found[1], found[3], revision=found[2]))


@contextmanager
def fetching(name: str, key: str, extra: str = "images") -> Iterator[Any]:
    """Yield `transformers` with its logging off. Restores the random state afterwards, since loading changes it."""
    transformers = import_extra("transformers", extra, f"{key} ({name})")
    if not Path(name).exists() and name.startswith(("/", ".", "~")):
        raise UserError(f"{key}: there is no folder {name}. Give the model's folder, or its name on Hugging Face.")
    logs = transformers.utils.logging
    verbosity, bars = logs.get_verbosity(), logs.is_progress_bar_enabled()
    logs.set_verbosity_error()
    logs.disable_progress_bar()
    try:
        with seeded(0), torch.device("cpu"):
            yield transformers
    except UserError:
        raise
    except Exception as error:  # Network, file and format errors share no base class.
        reason = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
        raise UserError(
            f"{key}: the model '{name}' cannot be loaded: {reason}. Check its name, your connection and, for a gated "
            "model, 'hf auth login'. A folder with config.json and the weights works too."
        ) from None
    finally:
        logs.set_verbosity(verbosity)
        if bars:
            logs.enable_progress_bar()


def weights_checksums(model: torch.nn.Module) -> list[int]:
    """Return the CRC-32 of each parameter, sorted, so that renaming the parameters changes nothing."""
    return sorted(zlib.crc32(each.detach().cpu().contiguous().numpy().data) for each in model.parameters())


def load_model(cls: Any, name: str | None, key: str, dtype: torch.dtype = torch.float32, **options: Any) -> Any:
    """Load a frozen model. Missing weights are an error, since they would stay randomly initialised."""
    model, report = cls.from_pretrained(name, dtype=dtype, trust_remote_code=False, output_loading_info=True, **options)
    if missing := sorted(weight for weight in report["missing_keys"] if "pooler" not in weight):
        raise UserError(f"{key}: the model's files lack {len(missing)} weight(s), such as {missing[0]}.")
    return model.eval().requires_grad_(False)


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
        with fetching(name, TEXT_KEY) as transformers:
            model = load_model(transformers.AutoModel, name, TEXT_KEY, attn_implementation="eager")
            model = model.get_encoder() if model.config.is_encoder_decoder else getattr(model, "text_model", model)
            if model.main_input_name != "input_ids":
                raise UserError(f"{TEXT_KEY}: '{name}' does not read text. Try {TextEncoderConfig().model_name}.")
            return transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False), model
