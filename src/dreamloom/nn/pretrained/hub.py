"""Loading Hugging Face models by name or folder, with one error message for every failure."""

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch

from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_extra
from dreamloom.core.seeds import seeded


class Frozen:
    """An object that `deepcopy` does not copy, so that a model and its EMA share it."""

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self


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
