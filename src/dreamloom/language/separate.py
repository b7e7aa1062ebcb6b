"""A weaver's own language model, which reads the reasoner's embeddings through a learned projection."""

import torch
from torch import Tensor, nn

from dreamloom.language.reasoner import LanguageModel, Reasoner

KEY = "weaver.params.model_name"
FITTED_TOKENS = 8192


class SeparateModel(nn.Module):
    """Projects the reasoner's input embeddings to those of `model`, so the two can differ in width and tokenizer.

    The weight is of order 1 and divided by √width, so the weaver's learning rate does not erase its initial fit.
    """

    def __init__(self, name: str, reasoner: Reasoner) -> None:
        super().__init__()
        self.model = LanguageModel(name, KEY, reasoner.device, reasoner.dtype)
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
