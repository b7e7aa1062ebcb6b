"""Network blocks and distributions. The names in `__all__` are public: the heads for continuous actions."""

from dreamloom.nn.distributions import Delta, TanhNormal
from dreamloom.nn.heads import AddStateIndependentNormalScale, NormalParamExtractor, NormalParamWrapper

__all__ = ["AddStateIndependentNormalScale", "Delta", "NormalParamExtractor", "NormalParamWrapper", "TanhNormal"]
