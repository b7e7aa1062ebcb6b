"""A frozen language model, and the LoRA adapters that turn it into the weaver or the trigger."""

import inspect
import itertools
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dreamloom.core.errors import UserError
from dreamloom.core.imports import import_extra
from dreamloom.language.chat import Chat
from dreamloom.nn.pretrained.hub import Frozen, fetching, load_model


class LanguageModel(Frozen):
    """Wraps a model without being an `nn.Module`, which keeps its weights out of checkpoints, optimisers and EMAs."""

    def __init__(self, name: str, key: str, device: torch.device, dtype: torch.dtype) -> None:
        with fetching(name, key, "memory") as transformers:
            self.model = load_model(transformers.AutoModelForCausalLM, name, key, dtype)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.name, self.key, self.device, self.dtype = name, key, device, dtype
        self.config = self.model.to(device).config.get_text_config()
        # The reader uses full attention, which equals sliding-window attention only within the window.
        limits = [getattr(self.config, each, None) for each in ("max_position_embeddings", "sliding_window")]
        self.context: int = min(filter(None, limits), default=min(self.tokenizer.model_max_length, 2**31))
        sample = self.embed(range(0, self.config.vocab_size, self.config.vocab_size // 512 + 1))
        self.width, self.embedding_scale = sample.shape[1], sample.float().std().item()
        renamed = "cache" in inspect.signature(self.model.base_model.forward).parameters  # In later transformers 5.
        inner = self.model.base_model.named_modules()
        self.linear_names = sorted({key.rpartition(".")[2] for key, each in inner if _is_linear(each)})
        self.cache_argument = "cache" if renamed else "past_key_values"
        self._layers: list[Any] = []
        self._active: str | None = None
        self._where: Tensor | None = None
        self.kept_prefix: tuple[Any, dict[tuple[int, int], Tensor]] = (None, {})  # a `Reader`'s key and KV cache

    def add_adapter(self, name: str, rank: int, alpha: float, modules: Sequence[str] | None) -> nn.ParameterList:
        """Add a LoRA adapter, by default on the query and value projections, and return its parameters."""
        peft = import_extra("peft", "memory", "The recipe 'memory'")
        defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        targets = list(modules or defaults.get(self.config.model_type, ("q_proj", "v_proj")))
        trained = [each for each in self.model.parameters() if each.requires_grad]
        try:
            with warnings.catch_warnings(action="ignore"):  # About a second adapter, and GPT-2's Conv1D layout.
                config = peft.LoraConfig(r=rank, lora_alpha=alpha, target_modules=targets)
                peft.inject_adapter_in_model(config, self.model, name)
        except ValueError:
            raise UserError(
                f"'{self.name}' has no layers named {', '.join(targets)} to adapt. "
                f"Set {name}.params.modules to some of: {', '.join(self.linear_names)}."
            ) from None
        self._layers = [each for each in self.model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
        parts = [part[name] for each in self._layers for part in (each.lora_A, each.lora_B) if name in part]
        weights = nn.ParameterList(part.float().weight for part in parts)  # bfloat16 would round small updates away.
        for weight in itertools.chain(trained, weights):
            weight.requires_grad_(True)
        for part in parts[::2]:
            part.register_forward_hook(self._mask_positions)
        self._active = name
        return weights

    def use(self, adapter: str | None, where: Tensor | None = None) -> None:
        """Activate one adapter, or none. With a mask `where` [B, N], the adapter acts only at those positions."""
        self._where = where
        if adapter == self._active:
            return
        # PEFT freezes inactive adapters, which would drop the gradient of the weaver's pending pass. Undo that.
        for layer in self._layers:
            weights = [part.weight for part in (*layer.lora_A.values(), *layer.lora_B.values())]
            before = [weight.requires_grad for weight in weights]
            layer.set_adapter([adapter] if adapter else [])
            for weight, trained in zip(weights, before, strict=True):
                weight.requires_grad_(trained)
        self._active = adapter

    def vocabulary(self) -> dict[str, int]:
        """Return the ids of the tokens that have an embedding."""
        return {token: index for token, index in self.tokenizer.get_vocab().items() if index < self.config.vocab_size}

    def embed(self, tokens: Sequence[int]) -> Tensor:
        return self.model.get_input_embeddings()(torch.tensor(tokens, dtype=torch.long, device=self.device))

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(hidden.to(self.dtype)).float()
        if cap := getattr(self.config, "final_logit_softcapping", None):
            logits = cap * (logits / cap).tanh()
        scale = (getattr(self.config, "logit_scale", None) or 1) / (getattr(self.config, "logits_scaling", None) or 1)
        return logits if scale == 1 else logits * scale

    def _mask_positions(self, _module: nn.Module, _inputs: Any, output: Tensor) -> Tensor:
        return output if self._where is None else output * self._where.view(*output.shape[:-1], 1)


class Reasoner(LanguageModel):
    """The model that generates the replies, with its chat template."""

    def __init__(
        self, name: str, device: torch.device, dtype: torch.dtype = torch.float32, system_prompt: str | None = None
    ) -> None:
        super().__init__(name, "reasoner.model_name", device, dtype)
        self.chat = Chat(self.tokenizer, self.model.generation_config.eos_token_id, system_prompt)


def _is_linear(module: nn.Module) -> bool:
    return type(module).__name__ in ("Linear", "Conv1D")
