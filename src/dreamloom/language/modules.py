"""The trainable modules: the two weavers, their two baselines (a soft prompt and plain LoRA), and the trigger."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dreamloom.config.typed import Count, Length, Positive
from dreamloom.language.cache import CachedModel, check_supported
from dreamloom.language.model import LanguageModel

WEAVER, TRIGGER = "weaver", "trigger"  # LoRA adapter names
HEAD_GAIN = 100
QUERY_GAIN = 10  # The queries learn this many times as fast as the adapter.
FITTED_TOKENS = 8192


class SeparateModel(nn.Module):
    """Projects the reasoner's input embeddings to those of `model`, so the two can differ in width and tokenizer.

    The weight is of order 1 and divided by √width, so the weaver's learning rate does not erase its initial fit.
    """

    def __init__(self, name: str, reasoner: LanguageModel) -> None:
        super().__init__()
        self.model = LanguageModel(name, "weaver.params.model_name", reasoner.device, reasoner.dtype)
        check_supported(self.model)
        self.gain = self.model.embedding_scale / reasoner.embedding_scale / reasoner.width**0.5
        self.weight = nn.Parameter(_fit_embeddings(reasoner, self.model) * reasoner.width**0.5)

    def forward(self, embeddings: Tensor) -> Tensor:
        return (embeddings.float() @ self.weight * self.gain).to(self.model.dtype)


def _fit_embeddings(source: LanguageModel, target: LanguageModel) -> Tensor:
    """Return W that minimises ‖XW − Y‖² + λ‖W − W₀‖², for a random W₀ and λ = 1 + tokens / 100.

    X and Y are the two models' embeddings of the tokens in both vocabularies, each divided by its scale. With no
    shared token, W is W₀. The lowest ids are used, which in most vocabularies are the most frequent tokens.
    """
    ours, theirs = source.vocabulary(), target.vocabulary()
    shared = sorted(ours.keys() & theirs.keys(), key=lambda token: (ours[token], token))[:FITTED_TOKENS]
    x = source.embed([ours[token] for token in shared]).float().cpu() / source.embedding_scale
    y = target.embed([theirs[token] for token in shared]).float().cpu() / target.embedding_scale
    prior, ridge = torch.randn(source.width, target.width) / source.width**0.5, 1 + len(shared) / 100
    return torch.linalg.solve(x.T @ x + ridge * torch.eye(source.width), x.T @ y + ridge * prior).contiguous()


class BaseWeaver(nn.Module):
    """Base class of the modules that steer the frozen model's replies."""

    latents = 0  # per insertion
    mid_reply = False  # whether it also inserts after the prompt's end
    reasoner_adapter: str | None = None  # active at all of the reasoner's positions
    latent_adapter: str | None = None  # active at the latents' positions alone

    def __init__(self, separate: SeparateModel | None = None) -> None:
        super().__init__()
        self.separate = separate  # the model that encodes the context, unless the reasoner does

    def forward(self, cached: CachedModel, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        """Return latents [rows, K, C] to insert into the reasoner's input embeddings."""
        raise NotImplementedError


class KvWeaver(BaseWeaver):
    """Inserts K learned queries, with an adapter that acts only at their positions.

    The latents are the queries' keys and values in every layer, and the last query's state predicts the next token.
    That query is added to the embedding of the context's last token, so an untrained weaver nearly repeats its
    prediction. The context is read once, by the frozen model, so the prompt needs no backward pass.

    Args:
        latents: The latents of each insertion.
        rank: The rank of the LoRA adapter.
        alpha: LoRA's α. The adapter is scaled by α / rank.
        modules: The layers to adapt, by default all linear ones.
    """

    mid_reply = True
    latent_adapter = WEAVER

    def __init__(
        self,
        reasoner: LanguageModel,
        latents: Length = 2,
        rank: Count = 16,
        alpha: Positive = 32.0,
        modules: list[str] | None = None,
    ) -> None:
        super().__init__()
        self.latents, self.scale = latents, reasoner.embedding_scale * QUERY_GAIN
        self.lora = reasoner.add_adapter(WEAVER, rank, alpha, modules or reasoner.linear_names)
        queries = torch.randn(2, latents, reasoner.width) / QUERY_GAIN  # mid-reply, then at the prompt's end
        queries[:, -1] = 0
        self.queries = nn.Parameter(queries)

    def forward(self, cached: CachedModel, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        last = torch.stack([cached.last_input(row) for row in rows])[:, None]
        return self.queries[[int(first) for first in at_prompt]] * self.scale + F.pad(last, (0, 0, self.latents - 1, 0))


class Weaver(BaseWeaver):
    """MemGen's weaver. Appends K learned queries to the context, and projects their last hidden states to embeddings.

    Parameters are of order 1 and multiplied by the model's embedding scale, so one learning rate suits any model.

    Args:
        latents: The latents of each insertion.
        rank: The rank of the LoRA adapter.
        alpha: LoRA's α. The adapter is scaled by α / rank.
        modules: The layers to adapt, by default query and value.
        model_name: A second frozen model to carry the adapter, of any family, in place of the reasoner. Setting it
            selects this weaver. Both models must be available when the run is opened, and the shorter context applies.
    """

    mid_reply = True

    def __init__(
        self,
        reasoner: LanguageModel,
        latents: Length = 8,
        rank: Count = 16,
        alpha: Positive = 32.0,
        modules: list[str] | None = None,
        model_name: str | None = None,
    ) -> None:
        super().__init__(SeparateModel(model_name, reasoner) if model_name else None)
        self.latents, self.scale = latents, reasoner.embedding_scale
        model = self.separate.model if self.separate else reasoner
        self.lora = model.add_adapter(WEAVER, rank, alpha, modules)
        self.queries = nn.Parameter(torch.randn(2, latents, reasoner.width))  # mid-reply, then at the prompt's end
        self.projection = nn.Linear(model.width, reasoner.width)
        nn.init.eye_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, cached: CachedModel, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        hidden = cached.run(rows, [self.queries[int(first)] * self.scale for first in at_prompt])
        return self.projection(_normalised(torch.stack([each[-self.latents :] for each in hidden]))) * self.scale


class SoftPrompt(BaseWeaver):
    """Inserts the same K learned latents after every prompt.

    Args:
        latents: The constant embeddings after every prompt.
    """

    def __init__(self, reasoner: LanguageModel, latents: Length = 8) -> None:
        super().__init__()
        self.latents, self.scale = latents, reasoner.embedding_scale
        self.prompt = nn.Parameter(torch.randn(latents, reasoner.width))

    def forward(self, cached: CachedModel, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        return (self.prompt * self.scale).expand(len(rows), -1, -1)


class PlainLora(BaseWeaver):
    """Fine-tunes the reasoner with a LoRA adapter, and inserts no latents.

    Args:
        rank: The rank of the LoRA adapter.
        alpha: LoRA's α. The adapter is scaled by α / rank.
        modules: The layers to adapt, by default query and value.
    """

    reasoner_adapter = WEAVER

    def __init__(
        self, reasoner: LanguageModel, rank: Count = 16, alpha: Positive = 32.0, modules: list[str] | None = None
    ) -> None:
        super().__init__()
        self.lora = reasoner.add_adapter(WEAVER, rank, alpha, modules)


class Trigger(nn.Module):
    """Decides whether to insert latents. Its input is the text alone, so one pass scores all of a reply's decisions.

    Args:
        rank: The rank of the LoRA adapter.
        alpha: LoRA's α. The adapter is scaled by α / rank.
        modules: The layers to adapt, by default query and value.
    """

    def __init__(
        self, reasoner: LanguageModel, rank: Count = 16, alpha: Positive = 32.0, modules: list[str] | None = None
    ) -> None:
        super().__init__()
        self.lora = reasoner.add_adapter(TRIGGER, rank, alpha, modules)
        self.head = nn.Linear(reasoner.width, 4)
        for weight in self.head.parameters():
            nn.init.zeros_(weight)

    def forward(self, hidden: Tensor, points: Sequence[int]) -> Tensor:
        """Return the log-probabilities of (skip, insert). Dividing by the width makes an Adam step width-independent.

        The prompt's end has a separate head, so that the reward for inserting there does not bias the other points.
        """
        logits = self.head(_normalised(hidden) * (HEAD_GAIN / hidden.shape[-1])).float().view(-1, 2, 2)
        return logits[range(len(points)), [int(point == 0) for point in points]].log_softmax(-1)


def _normalised(hidden: Tensor) -> Tensor:
    return F.layer_norm(hidden.float(), hidden.shape[-1:])
