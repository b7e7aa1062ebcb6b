"""Incremental forward passes of one adapter over a batch of sequences with different lengths.

Each row has its own length in a shared KV cache, so a pass can append any number of positions to any rows, and no
position is computed twice. Gradients flow through the cache, so training and generation use the same code.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from dreamloom.core.errors import UserError
from dreamloom.language.model import LanguageModel

SPARE_POSITIONS = 16


class _Cache:
    """The cache interface that `transformers` attention layers call. Entries are [B, positions, heads, channels]."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.entries: dict[tuple[int, int], Tensor] = {}

    def select(self, rows: Tensor, positions: Tensor, end: int) -> None:
        self._rows, self._positions, self._end = rows, positions, end

    def get_seq_length(self, *_: Any) -> int:
        return self._end - self._positions.shape[1]

    def update(self, keys: Tensor, values: Tensor, layer: int, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self._write((layer, 0), keys), self._write((layer, 1), values)

    def copy(self, sources: Sequence[int], targets: Sequence[int], length: int) -> None:
        for entry in self.entries.values():
            entry[list(targets), :length] = entry[list(sources), :length]

    def load(self, row: int, entries: Mapping[tuple[int, int], Tensor], length: int) -> None:
        """Fill a row's first `length` positions from the entries of a cache with one row."""
        device = next(iter(entries.values())).device
        self.select(torch.tensor([row], device=device), torch.arange(length, device=device)[None], length)
        for name, entry in entries.items():
            self._write(name, entry[:, :length].transpose(1, 2))

    def _write(self, name: tuple[int, int], new: Tensor) -> Tensor:
        entry = self.entries.get(name)
        if entry is None:
            entry = new.new_zeros(self.size, 0, new.shape[1], new.shape[3])
        if entry.shape[1] < self._end:
            entry = self.entries[name] = F.pad(entry, (0, 0, 0, 0, 0, self._end + SPARE_POSITIONS - entry.shape[1]))
        entry[self._rows[:, None], self._positions] = new.transpose(1, 2).to(entry.dtype)
        return entry[:, : self._end].index_select(0, self._rows).transpose(1, 2)


class CachedModel:
    """Queues input embeddings, and computes nothing until `run` is called.

    Inputs are in the embedding space of `model`. With `separate`, they are projected and run on that other model.
    """

    def __init__(self, model: LanguageModel, adapter: str | None, size: int, separate: Any = None) -> None:
        self.model, self.adapter, self.separate = model, adapter, separate
        self._cache, self._lengths = _Cache(size), [0] * size
        self._prompts: list[Sequence[int]] = [()] * size
        self._pending: set[int] = set()  # rows whose prompts are not fully processed
        self._queued: list[list[Tensor]] = [[] for _ in range(size)]
        self._adapted: list[dict[int, str]] = [{} for _ in range(size)]  # the positions with an adapter of their own
        # The fixed cost of a forward pass (loading weights or launching kernels), in positions.
        self._overhead = 32 if model.device.type == "cpu" else 2048

    def reset(self, prompts: Mapping[int, Sequence[int]]) -> None:
        """Reset these rows to new prompts, keeping the cache for any prefix shared with the previous prompt."""
        for row, prompt in prompts.items():
            self._lengths[row] = min(self._lengths[row], _common_prefix([self._prompts[row], prompt[:-1]]))
            self._prompts[row], self._queued[row], self._adapted[row] = prompt, [], {}
        self._pending.update(prompts)

    def append(self, row: int, embeddings: Tensor, adapter: str | None = None) -> None:
        """Queue input. If the instance has no adapter, `adapter` is activated for these positions alone."""
        if adapter:
            start = len(self._prompts[row]) if row in self._pending else self._lengths[row]
            start += sum(map(len, self._queued[row]))
            self._adapted[row] |= dict.fromkeys(range(start, start + len(embeddings)), adapter)
        self._queued[row].append(embeddings.to(self.model.dtype))

    def last_input(self, row: int) -> Tensor:
        """Return the embedding [C] of the last queued position, or else of the prompt's last token."""
        queued = next((each for each in reversed(self._queued[row]) if len(each)), None)
        return (self.model.embed(self._prompts[row][-1:]) if queued is None else queued)[-1]

    def prefill(self) -> None:
        """Prefill the prompts but for their last tokens. A separate pass keeps them out of the backward pass."""
        rows = sorted(self._pending)
        self._share_prefixes(rows)
        rests = {row: self._prompts[row][self._lengths[row] : -1] for row in rows}
        self._advance({row: self.model.embed(rest) for row, rest in rests.items() if rest})

    def run(self, rows: Sequence[int], queries: Sequence[Tensor] | None = None) -> list[Tensor]:
        """Return each row's last-layer states [N, C] for its queued input, including the prompt's last token.

        Each row's `queries` are appended for this pass only.
        """
        fresh = [row for row in rows if row in self._pending]
        self._share_prefixes(fresh)
        for row in fresh:
            self._queued[row].insert(0, self.model.embed(self._prompts[row][self._lengths[row] :]))
        self._pending.difference_update(fresh)
        extras = [[]] * len(rows) if queries is None else [[query.to(self.model.dtype)] for query in queries]
        inputs = {row: torch.cat(self._queued[row] + extra) for row, extra in zip(rows, extras, strict=True)}
        hidden = self._advance(inputs)
        for row, extra in zip(rows, extras, strict=True):
            self._lengths[row] -= sum(map(len, extra))
            self._queued[row] = []
        return [hidden[row] for row in rows]

    def _share_prefixes(self, rows: list[int]) -> None:
        """Compute shared prompt prefixes once and copy their cache: the system turn, an instruction, a GRPO prompt."""
        groups = [rows] if len(rows) > 1 else []
        while groups:
            inputs, copies, deeper = {}, [], []
            for group in groups:
                end = _common_prefix([self._prompts[row][:-1] for row in group])
                leader, *others = sorted(group, key=lambda row: -self._lengths[row])
                behind = [row for row in others if self._lengths[row] < end]
                if sum(end - self._lengths[row] for row in behind) >= self._overhead:
                    if group is rows and not (self._lengths[leader] or self.adapter or self.separate):
                        self._load_frozen_prefix(leader, end)
                    if self._lengths[leader] < end:
                        inputs[leader] = self.model.embed(self._prompts[leader][self._lengths[leader] : end])
                    copies += [(leader, row, end) for row in behind]
                branches = defaultdict(list)
                for row in (row for row in group if end < len(self._prompts[row]) - 1):
                    branches[self._prompts[row][end]].append(row)
                deeper += [branch for branch in branches.values() if len(branch) > 1]
            self._advance(inputs)
            if copies:
                sources, targets, ends = zip(*copies, strict=True)
                self._cache.copy(sources, targets, max(ends))
                for row, end in zip(targets, ends, strict=True):
                    self._lengths[row] = end
            groups = deeper

    def _load_frozen_prefix(self, row: int, end: int) -> None:
        """Prefill a row's first `end` tokens. The model keeps their cache, since the next batch often shares it."""
        model, tokens = self.model, self._prompts[row][:end]
        key = (tuple(tokens), torch.is_autocast_enabled(model.device.type), torch.is_inference_mode_enabled())
        if model.kept_prefix[0] != key:
            alone = CachedModel(model, None, 1)
            alone._advance({0: model.embed(tokens)})
            model.kept_prefix = key, alone._cache.entries
        self._cache.load(row, model.kept_prefix[1], end)
        self._lengths[row] = end

    def _advance(self, inputs: Mapping[int, Tensor]) -> dict[int, Tensor]:
        """Run rows of similar input length together. A new pass starts when padding would cost more than it does."""
        hidden, rows = {}, sorted(inputs, key=lambda row: -len(inputs[row]))
        while rows:
            gaps = [len(inputs[rows[0]]) - len(inputs[row]) for row in rows]
            count = next((n for n, gap in enumerate(gaps) if gap * (len(rows) - n) > 2 * self._overhead), len(rows))
            batch, rows = rows[:count], rows[count:]
            padded = pad_sequence([inputs[row] for row in batch], batch_first=True)
            for row, states in zip(batch, self._forward(batch, padded), strict=True):
                hidden[row] = states[: len(inputs[row])]
                self._lengths[row] += len(inputs[row])
        return hidden

    def _forward(self, rows: list[int], embeddings: Tensor) -> Tensor:
        """Run the model. Padding is cached beyond its row's length, where it is masked and later overwritten."""
        device, starts, count = embeddings.device, [self._lengths[row] for row in rows], embeddings.shape[1]
        positions = torch.tensor(starts, device=device)[:, None] + torch.arange(count, device=device)
        future = torch.arange(max(starts) + count, device=device) > positions[:, None, :, None]
        self._cache.select(torch.tensor(rows, device=device), positions, future.shape[-1])
        model = self.model
        if self.separate:
            model, embeddings = self.separate.model, self.separate(embeddings)
        names = [[self._adapted[row].get(self._lengths[row] + n) for n in range(count)] for row in rows]
        if adapter := next((name for each in names for name in each if name), None):
            model.use(adapter, torch.tensor([[name == adapter for name in each] for each in names], device=device))
        else:
            model.use(self.adapter)
        # For one position in bfloat16 on a CPU, torch's native matmul is three times as fast as oneDNN's.
        with torch.backends.mkldnn.flags(False if positions.numel() == 1 else None, None, None, None):
            return model.model.base_model(
                inputs_embeds=embeddings,
                attention_mask=embeddings.new_zeros(future.shape).masked_fill(future, -torch.inf),
                position_ids=positions.clamp(max=model.context - 1),
                use_cache=True,
                **{model.cache_argument: self._cache},
            )[0]


@torch.no_grad()
def check_supported(model: LanguageModel) -> None:
    """Raise unless a `CachedModel` reproduces the model's own logits. One with recurrent layers fails."""
    tokens, cached = list(range(3, 9)), CachedModel(model, None, 2)
    tol = 0.01 if model.dtype == torch.float32 else 0.5
    try:
        cached.reset({0: tokens[:2], 1: tokens[:5]})
        cached.run([0, 1])
        for row, token in enumerate((tokens[2], tokens[5])):
            cached.append(row, model.embed([token]))
        actual = model.logits(torch.cat(cached.run([0, 1])))
        expected = model.model(torch.tensor([tokens], device=model.device)).logits[0, [2, 5]]
        reason = None if (actual - expected).abs().max() <= tol * expected.std() else "its logits come out differently"
    except (AssertionError, AttributeError, IndexError, RuntimeError, TypeError, ValueError) as error:
        reason = f"{type(error).__name__}: {error}".splitlines()[0][:200]
    if reason:
        raise UserError(
            f"{model.key}: latents cannot be inserted into '{model.name}' ({reason}). "
            "Use a model of attention layers with position ids, such as Llama, Qwen, Gemma or GPT-2."
        )


def _common_prefix(sequences: Sequence[Sequence[int]]) -> int:
    """Return the length of the longest common prefix."""
    differing = (place for place, tokens in enumerate(zip(*sequences, strict=False)) if len(set(tokens)) > 1)
    return next(differing, min(map(len, sequences)))
