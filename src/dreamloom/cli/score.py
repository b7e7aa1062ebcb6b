"""The command `score`, which ranks policies in a run's simulator."""

import copy
import inspect
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

from dreamloom import api
from dreamloom.agents.run import AgentRun
from dreamloom.core.errors import UserError, import_function
from dreamloom.report.progress import Pace, showing
from dreamloom.report.scores import ranked

RANDOM = "random"


def score_policies(
    path: str, names: Sequence[str], episodes: int, seed: int, trust_code: bool, start: str | None = None
) -> dict[str, Any]:
    """Play each policy from the same starts, with the same noise."""
    run = api.load(path, {"eval.start": start}, trust_code=trust_code)
    if not isinstance(run, AgentRun):
        raise UserError(f"{path} is a run of the recipe '{run.config.recipe}', which has no simulator to score in.")
    if not run.simulator.rewarded:
        raise UserError(f"The recordings of {path} have no rewards. Add some with 'dreamloom data label --goal'.")
    policies, scores = {name: _policy(name, run, seed, trust_code) for name in names}, {}
    with showing() as progress:
        pace = Pace(progress, "scoring policies")
        for done, (name, policy) in enumerate(policies.items()):
            pace(done, len(policies))
            try:
                scores[name] = run.score(policy, episodes, seed)
            except ValueError as error:
                raise UserError(f"The policy {name} failed: {error}") from error
    return {"episodes": episodes, "policies": ranked(scores)}


def _policy(name: str, run: AgentRun, seed: int, trust_code: bool) -> Callable[[Any], Any]:
    if name == RANDOM:
        space = copy.deepcopy(run.ctx.spaces.action_space)
        space.seed(seed)
        return lambda observation: space.sample()
    if ":" in name and not (name.startswith("hf:") or Path(name).exists()):
        found = import_function(name, "A policy")
        return cast(Any, found)() if inspect.isclass(found) else found
    other = api.load(name, trust_code=trust_code)
    if not isinstance(other, AgentRun):
        raise UserError(f"{name} is not an agent, so it has no policy to score.")
    policy = other.make_policy(seed=seed)
    try:
        return policy.for_spaces(run.ctx.spaces)
    except UserError as error:
        raise UserError(f"{name} does not fit the simulator of {run.path}: {error}.") from None
