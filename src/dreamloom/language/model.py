"""A frozen language model, with its chat template and the LoRA adapters of the weaver and the trigger."""

import datetime
import functools
import inspect
import re
import warnings
from collections.abc import Sequence
from typing import Any

import jinja2
import torch
from torch import Tensor, nn

from dreamloom.core.errors import UserError, import_extra
from dreamloom.nn.pretrained.hub import Frozen, fetching, load_model

TEMPLATE_DATE = datetime.date(2024, 7, 26)  # for chat templates that would put today's date into every prompt
_TODAY = re.compile(r"""strftime_now\((['"])(.*?)\1\)""")
_PLAIN_TURN = "\nUser:"


class Chat:
    """Applies a model's chat template. A conversation is a list of texts that alternate user and assistant."""

    def __init__(self, tokenizer: Any, ends: int | Sequence[int] | None, system: str | None) -> None:
        self.tokenizer, self.system = tokenizer, system
        self.plain = not tokenizer.chat_template
        listed = [tokenizer.eos_token_id, *([ends] if isinstance(ends, int) else ends or ())]
        if not (known := [token for token in listed if token is not None]):
            raise UserError("reasoner.model_name has no end token, so its replies could never end. Use another model.")
        self.ends, self.end = set(known), known[0]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        if not self.plain:
            self._template = _TODAY.sub(lambda call: f"'{TEMPLATE_DATE:{call[2]}}'", tokenizer.get_chat_template())
            # Some models, such as Gemma, end a turn with a token other than EOS.
            closing = self._encode(self._render(["a", "\0"], to_reply=False).rpartition("\0")[2])
            self.end = next((token for token in closing if token in self.ends), self.end)
        self._piece = functools.cache(lambda token: tokenizer.decode([token]))

    def prompt(self, conversation: Sequence[str]) -> list[int]:
        return self._encode(self._render([self._escape(text) for text in conversation]), add_special_tokens=self.plain)

    def reply(self, text: str) -> list[int]:
        return [*self._encode(" " * self.plain + self._escape(text)), self.end]

    def text(self, reply: Sequence[int]) -> str:
        return self.tokenizer.decode(list(reply), skip_special_tokens=True)

    def message(self, reply: Sequence[int]) -> str:
        text = self.text(reply)
        return (text.removesuffix(_PLAIN_TURN) if self.plain else text).strip()

    def ended(self, reply: Sequence[int]) -> bool:
        """Whether the reply ends in an end token or, without a chat template, in the start of the user's next turn."""
        return reply[-1] in self.ends or (self.plain and self.text(reply[-8:]).endswith(_PLAIN_TURN))

    def at_delimiter(self, reply: Sequence[int]) -> bool:
        """Whether the reply ends in a comma, a newline or a full stop.

        A full stop after a digit never counts: it may be a decimal point, and the next token is not known yet.
        """
        text = "".join(map(self._piece, reply[-2:]))
        return bool(self._piece(reply[-1]).strip(" ")) and re.search(r"(?:[,\n]|(?<!\d)\.) *\Z", text) is not None

    def _escape(self, text: str) -> str:
        """Escape special tokens in the text, by inserting a zero-width space into their names."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", text)

    def _render(self, texts: Sequence[str], to_reply: bool = True) -> str:
        if self.plain:
            turns = [f"{('User', 'Assistant')[index % 2]}: {text}" for index, text in enumerate(texts)]
            return "\n".join([*filter(None, [self.system]), *turns, "Assistant:"])
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        try:
            options = {"chat_template": self._template, "tokenize": False, "add_generation_prompt": to_reply}
            return self.tokenizer.apply_chat_template(system + messages, **options)
        except jinja2.TemplateError as error:
            advice = " Drop reasoner.system_prompt." if system else ""
            raise UserError(f"The chat template of reasoner.model_name refuses the prompt: {error}.{advice}") from None

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)


class LanguageModel(Frozen):
    """Wraps a model without being an `nn.Module`, which keeps its weights out of checkpoints, optimisers and EMAs."""

    def __init__(self, name: str, key: str, device: torch.device, dtype: Any, system: str | None = None) -> None:
        with fetching(name, key, "memory") as transformers:
            self.model = load_model(transformers.AutoModelForCausalLM, name, key, dtype)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        self.name, self.key, self.device, self.dtype, self._system = name, key, device, dtype, system
        self.config = self.model.to(device).config.get_text_config()
        # `CachedModel` uses full attention, which equals sliding-window attention only within the window.
        limits = [getattr(self.config, each, None) for each in ("max_position_embeddings", "sliding_window")]
        self.context: int = min(filter(None, limits), default=min(self.tokenizer.model_max_length, 2**31))
        sample = self.embed(range(0, self.config.vocab_size, self.config.vocab_size // 512 + 1))
        self.width, self.embedding_scale = sample.shape[1], sample.float().std().item()
        renamed = "cache" in inspect.signature(self.model.base_model.forward).parameters  # In later transformers 5.
        self.cache_argument = "cache" if renamed else "past_key_values"
        kinds = {key: type(each).__name__ for key, each in self.model.base_model.named_modules()}
        self.linear_names = sorted({key.rpartition(".")[2] for key in kinds if kinds[key] in ("Linear", "Conv1D")})
        self._layers: list[Any] = []
        self._adapter_weights: list[nn.Parameter] = []
        self._active: str | None = None
        self._where: Tensor | None = None
        self.kept_prefix: tuple[Any, dict[tuple[int, int], Tensor]] = (None, {})  # a `CachedModel`'s key and KV cache

    @functools.cached_property
    def chat(self) -> Chat:
        return Chat(self.tokenizer, self.model.generation_config.eos_token_id, self._system)

    def add_adapter(self, name: str, rank: int, alpha: float, modules: Sequence[str] | None) -> nn.ParameterList:
        """Add a LoRA adapter, by default on the query and value projections, and return its parameters."""
        peft = import_extra("peft", "memory", "The recipe 'memory'")
        defaults = peft.utils.TRANSFORMERS_MODELS_TO_LORA_TARGET_MODULES_MAPPING
        targets = list(modules or defaults.get(self.config.model_type, ("q_proj", "v_proj")))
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
        self._adapter_weights += weights
        for part in parts[::2]:
            part.register_forward_hook(self._mask_positions)
        self._active = name
        self.use(None)
        return weights

    def use(self, adapter: str | None, where: Tensor | None = None) -> None:
        """Activate one adapter, or none. With a mask `where` [B, N], the adapter acts only at those positions."""
        self._where = where
        if adapter == self._active:
            return
        for layer in self._layers:
            layer.set_adapter([adapter] if adapter else [])
        for weight in self._adapter_weights:  # PEFT freezes inactive adapters, which would drop pending gradients.
            weight.requires_grad_(True)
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
