"""Recording episodes of a random or a trained policy into an episode store."""

import dataclasses
import statistics
from contextlib import closing
from pathlib import Path

from dreamloom import api
from dreamloom.agents.agent import Agent
from dreamloom.agents.collector import Collector
from dreamloom.agents.run import AgentRun
from dreamloom.config.checks import check_settable, checked
from dreamloom.config.layers import Layer, Overrides, apply_layer, interpolate, parse_overrides
from dreamloom.config.resolve import origin_of, resolve
from dreamloom.config.schema import Config
from dreamloom.core.devices import choose_device
from dreamloom.core.errors import UserError
from dreamloom.core.seeds import derive_seed, seeded
from dreamloom.data.recorder import Recorder
from dreamloom.data.store import EpisodeStore
from dreamloom.envs.atari import find_rom
from dreamloom.envs.real import make_real_env
from dreamloom.report.formatting import number
from dreamloom.report.progress import Pace, showing
from dreamloom.training.folders import STORE, writing
from dreamloom.training.trust import mark_trusted

SETTABLE = ("env.*", "training.global_seed", "training.image_size", "training.device")
DEFAULTS: Layer = {"env": {"steps": 15_000}, "agent": {"warmup_hold": 2}, "training": {"image_size": 64}}


def record(
    env_id: str, out: Path, overrides: Overrides, episodes: int | None, policy: Path | None, trust_code: bool
) -> str:
    """Add `env.steps` steps, or else whole `episodes`, to the store at `out`, and return a summary."""
    run = api.load(policy, trust_code=trust_code) if policy else None
    if run is not None and not (isinstance(run, AgentRun) and run.policy):
        raise UserError(f"The run in {policy} is of the recipe '{run.config.recipe}', which has no policy.")
    base = run.config if run else _random_play(env_id)
    layer: Layer = apply_layer({"env": {"id": env_id, "num_envs": 1}}, interpolate(parse_overrides(overrides)))
    config: Config = checked(apply_layer(dataclasses.asdict(base), layer))
    check_settable(base, config, SETTABLE + ("agent.*_hold",) * (run is None), "Recording does not use")
    if config.env.hardware and run is None:
        raise UserError("env.hardware=true allows no random actions. Give --policy RUN.")
    if config.agent.longest_hold is not None and config.agent.warmup_hold != base.agent.warmup_hold:
        raise UserError("agent.longest_hold takes the place of agent.warmup_hold. Add agent.longest_hold=null.")
    with (
        showing() as progress,
        writing(out, STORE),
        closing(make_real_env(config, config.env.num_envs)) as env,
    ):
        if run:
            env.adopt(run.ctx.spec, f"The policy in {policy}")
        elif (out / "store.json").exists():
            env.spaces.read_as(EpisodeStore(out).spec)
        store = EpisodeStore.create(out, env.spaces.spec, origin_of(config))
        store.log.require_undamaged()
        mark_trusted(config)
        env.spaces.announce()
        seed = derive_seed(config.training.global_seed, "recording", store.chunks)
        agent = run.agent if run else Agent(store.spec, choose_device("cpu"), {})
        scores: list[float] = []
        recorder, before = Recorder(store, env.num_envs), store.transitions
        collector = Collector(env, seed, recorder, agent, on_episode=lambda values: scores.append(values["return"]))
        pace = Pace(progress, "recording episodes" if episodes else "recording steps")
        goal = episodes or config.env.steps
        try:
            with seeded(seed):
                collector.prepare()
                while (done := len(scores) if episodes else collector.steps - before) < goal:
                    if run:
                        collector.act()
                    else:
                        collector.explore(config.agent)
                    pace(done, goal)
        finally:
            recorder.flush(beginnings=False)
            store.sync()
    score = f", with a mean score of {number(statistics.fmean(scores))}" if scores else ""
    return (
        f"Recorded {store.transitions - before:,} steps and {len(scores)} whole episode(s){score}. "
        f"{out} now holds {store.transitions:,} steps."
    )


def _random_play(env_id: str) -> Config:
    """Return the settings for random play. An Atari game is recorded under its recipe's protocol."""
    named: Layer = {"env": {"id": env_id}}
    return resolve({"recipe": "atari"}, named, False) if find_rom(env_id) else checked(apply_layer(DEFAULTS, named))
