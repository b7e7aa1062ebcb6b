"""The encoder and the decoder of any mix of observation fields."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dreamloom.core.interfaces import Metrics, Observation, real_key
from dreamloom.core.spec import Field, Spec
from dreamloom.models.codecs import CategoriesCodec, GridCodec, VectorsCodec
from dreamloom.models.rssm.cameras import Cameras
from dreamloom.models.rssm.layers import Widths, normed_mlp

VECTOR_WEIGHT = 10.0  # of a standardised entry's squared error, against a nat of the latent


class Targets(NamedTuple):
    """A batch of observations in the form that the decoders predict."""

    patches: Tensor | None
    vectors: Tensor | None
    categories: Tensor | None
    grids: list[Tensor]


class Observations(nn.Module):
    """The embedding is the sum of one for the cameras and one for all other fields, which share an MLP."""

    def __init__(self, spec: Spec, image_size: int, widths: Widths, features: int) -> None:
        super().__init__()
        kinds: dict[str, dict[str, Field]] = {"vector": {}, "discrete": {}, "codes": {}, "image": {}}
        for key, field in spec.observations.items():
            kinds["codes" if field.role == "codes" else field.kind][key] = field
        width, cameras = widths.hidden, kinds["image"]
        self.cameras = Cameras(cameras, image_size, widths.channels, width, features) if cameras else None
        self.vectors = VectorsCodec(kinds["vector"], 0) if kinds["vector"] else None
        self.categories = CategoriesCodec(kinds["discrete"]) if kinds["discrete"] else None
        self.grids: Any = nn.ModuleList(GridCodec(key, field, width, width) for key, field in kinds["codes"].items())
        self.sizes = [part.size if part else 0 for part in (self.vectors, self.categories)] + [width] * len(self.grids)
        if size := sum(self.sizes):
            self.encoder = nn.Sequential(normed_mlp(size, width, 2), nn.Linear(width, width))
            self.decoder = nn.Sequential(normed_mlp(features, width, 2), nn.Linear(width, size))

    def encode(self, observation: Observation, update: bool = False) -> tuple[Tensor, Targets]:
        """Return the embeddings of a batch of observations, and their targets. `update` adds them to the statistics."""
        vectors = None
        if self.vectors:
            values = self.vectors.join(observation, [])
            if update:
                self.vectors.update(values)
            vectors = self.vectors.encode(values)
        patches = self.cameras.read(observation) if self.cameras else None
        categories = self.categories.encode(observation) if self.categories else None
        grids = [grid.inputs(grid.read(observation), update) for grid in self.grids]
        plain = [each for each in (vectors, categories) if each is not None]
        plain += [grid.encode(inputs) for grid, inputs in zip(self.grids, grids, strict=True)]
        parts = [self.cameras.embed(patches, update)] if self.cameras and patches is not None else []
        parts += [self.encoder(torch.cat(plain, 1))] if plain else []
        return sum(parts[1:], parts[0]), Targets(patches, vectors, categories, grids)

    def errors(self, features: Tensor, observation: Observation, targets: Targets, lag: int, gain: float) -> Metrics:
        """Return the summed errors [B] of each kind of field. `Cameras.errors` explains `lag` and `gain`."""
        errors = {}
        if self.cameras and targets.patches is not None:
            errors["frames"] = self.cameras.errors(features, observation, targets.patches, lag, gain)
        if not sum(self.sizes):
            return errors
        vectors, categories, *codes = self.decoder(features).float().split(self.sizes, 1)
        if self.vectors and targets.vectors is not None:
            squares = (vectors - targets.vectors).square()
            if real_key(next(iter(self.vectors.fields))) in observation:
                squares = squares * torch.cat([observation[real_key(key)] for key in self.vectors.fields], 1)
            errors["vectors"] = VECTOR_WEIGHT * squares.sum(1)
        if self.categories and targets.categories is not None:
            entries = len(self.categories.joined.classes)
            errors["categories"] = entries * self.categories.errors(categories, targets.categories)
        if codes:
            each = zip(self.grids, codes, targets.grids, strict=True)
            parts = [grid.summary_size * grid.errors(code, inputs) for grid, code, inputs in each]
            errors["grids"] = torch.stack(parts).sum(0)
        return errors

    def decode(self, features: Tensor, cameras: bool = True) -> Observation:
        fields = self.cameras.decode(features) if self.cameras and cameras else {}
        if sum(self.sizes):
            vectors, categories, *codes = self.decoder(features).float().split(self.sizes, 1)
            fields |= self.vectors.decode(vectors)[0] if self.vectors else {}
            fields |= self.categories.decode(categories) if self.categories else {}
            for grid, code in zip(self.grids, codes, strict=True):
                fields |= grid.decode(code)
        return fields
