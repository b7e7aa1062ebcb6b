"""Turn an environment or recordings into a fast, learned simulator and train agents in it.

Shapes follow one legend: B batch, T time, V views, N tokens, C channels, H W pixels, A actions.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dreamloom.core.errors import NonFiniteError, UserError

if TYPE_CHECKING:
    from dreamloom.agents.algorithms.base import Algorithm, Stage
    from dreamloom.agents.episodes import Episodes
    from dreamloom.api import load, train
    from dreamloom.core.interfaces import ModelInfo, Prediction, WorldModel
    from dreamloom.data.collate import collate
    from dreamloom.language.tasks.base import DynamicTask, Problem, StaticTask, Step
    from dreamloom.training.learner import Objective
    from dreamloom.training.run import Run

__all__ = [
    "Algorithm",
    "DynamicTask",
    "Episodes",
    "ModelInfo",
    "NonFiniteError",
    "Objective",
    "Prediction",
    "Problem",
    "Run",
    "Stage",
    "StaticTask",
    "Step",
    "UserError",
    "WorldModel",
    "collate",
    "load",
    "train",
]

# Imported on first use, so that `dreamloom --help` does not wait for torch.
_LAZY = {"Run": "training.run", "collate": "data.collate", "load": "api", "train": "api"}
_LAZY |= dict.fromkeys(("DynamicTask", "Problem", "StaticTask", "Step"), "language.tasks.base")
_LAZY |= dict.fromkeys(("ModelInfo", "Prediction", "WorldModel"), "core.interfaces")
_LAZY |= {"Episodes": "agents.episodes"}
_LAZY |= {"Algorithm": "agents.algorithms.base", "Objective": "training.learner", "Stage": "agents.algorithms.base"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'dreamloom' has no attribute {name!r}")
    return getattr(import_module(f"dreamloom.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return list(__all__)
