"""The trainable modules: the two weavers, their two baselines (a soft prompt and plain LoRA), and the trigger."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dreamloom.config.typed import Count, Length, Positive
from dreamloom.language.reader import Reader, check_readable
from dreamloom.language.reasoner import Reasoner
from dreamloom.language.separate import SeparateModel

WEAVER, TRIGGER = "weaver", "trigger"  # LoRA adapter names
HEAD_GAIN = 100
QUERY_GAIN = 10  # The queries learn this many times as fast as the adapter.


class Memory(nn.Module):
    """Base class of the modules that steer the frozen model's replies."""

    latents = 0  # per insertion
    mid_reply = False  # whether it also inserts after the prompt's end
    reasoner_adapter: str | None = None  # active at all of the reasoner's positions
    latent_adapter: str | None = None  # active at the latents' positions alone

    def __init__(self) -> None:
        super().__init__()
        self.separate: SeparateModel | None = None  # the model that reads the context, unless the reasoner does

    def forward(self, reader: Reader, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        """Return latents [rows, K, C] to insert into the reasoner's input embeddings."""
        raise NotImplementedError


class KvWeaver(Memory):
    """Inserts K learned queries, with an adapter that acts only at their positions.

    The latents are the queries' keys and values in every layer, and the last query's state predicts the next token.
    That query is added to the embedding of the context's last token, so an untrained weaver nearly repeats its
    prediction. The context is read once, by the frozen model, so the prompt needs no backward pass.
    """

    mid_reply = True
    latent_adapter = WEAVER

    def __init__(
        self,
        reasoner: Reasoner,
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

    def forward(self, reader: Reader, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        last = torch.stack([reader.last_input(row) for row in rows])[:, None]
        return self.queries[[int(first) for first in at_prompt]] * self.scale + F.pad(last, (0, 0, self.latents - 1, 0))


class Weaver(Memory):
    """MemGen's weaver. Appends K learned queries to the context, and projects their last hidden states to embeddings.

    Parameters are of order 1 and multiplied by the model's embedding scale, so one learning rate suits any model.
    The adapter is on the reasoner, or on the separate model `model_name`.
    """

    mid_reply = True

    def __init__(
        self,
        reasoner: Reasoner,
        latents: Length = 8,
        rank: Count = 16,
        alpha: Positive = 32.0,
        modules: list[str] | None = None,
        model_name: str | None = None,
    ) -> None:
        super().__init__()
        self.latents, self.scale = latents, reasoner.embedding_scale
        if model_name:
            self.separate = SeparateModel(model_name, reasoner)
            check_readable(self.separate.model)
        model = self.separate.model if self.separate else reasoner
        self.lora = model.add_adapter(WEAVER, rank, alpha, modules)
        self.queries = nn.Parameter(torch.randn(2, latents, reasoner.width))  # mid-reply, then at the prompt's end
        self.projection = nn.Linear(model.width, reasoner.width)
        nn.init.eye_(self.projection.weight)
        nn.init.zeros_(self.projection.bias)

    def forward(self, reader: Reader, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        hidden = reader.read(rows, [self.queries[int(first)] * self.scale for first in at_prompt])
        return self.projection(_normalised(torch.stack([each[-self.latents :] for each in hidden]))) * self.scale


class SoftPrompt(Memory):
    """Inserts the same K learned latents after every prompt."""

    def __init__(self, reasoner: Reasoner, latents: Length = 8) -> None:
        super().__init__()
        self.latents, self.scale = latents, reasoner.embedding_scale
        self.prompt = nn.Parameter(torch.randn(latents, reasoner.width))

    def forward(self, reader: Reader, rows: Sequence[int], at_prompt: Sequence[bool]) -> Tensor:
        return (self.prompt * self.scale).expand(len(rows), -1, -1)


class PlainLora(Memory):
    """Fine-tunes the reasoner with a LoRA adapter, and inserts no latents."""

    reasoner_adapter = WEAVER

    def __init__(
        self, reasoner: Reasoner, rank: Count = 16, alpha: Positive = 32.0, modules: list[str] | None = None
    ) -> None:
        super().__init__()
        self.lora = reasoner.add_adapter(WEAVER, rank, alpha, modules)


class Trigger(nn.Module):
    """Decides whether to insert latents. Its input is the text alone, so one pass scores all of a reply's decisions."""

    def __init__(
        self, reasoner: Reasoner, rank: Count = 16, alpha: Positive = 32.0, modules: list[str] | None = None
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
