"""The warnings for an agent that is no better than a trivial policy, and for a clone that memorises."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from dreamloom.report.charts import Rows, is_online, logged
from dreamloom.report.estimates import FEW_SAMPLES, Estimate, sign_of_difference
from dreamloom.report.formatting import number, plural
from dreamloom.report.results import BASELINES, Result, results_of

TRIVIAL_POLICIES = (BASELINES["random_{}"], BASELINES["noop_{}"])
REPEAT_LAST, SHUFFLED_ACTIONS = BASELINES["{}_repeat_last"], BASELINES["{}_shuffled_actions"]
FEW_EPISODES = 20
RARE_SHARE = 0.05  # of the training episodes
TREND_EPISODES = 3  # the fewest in each third of training that can show a trend
SPARSE_ADVICE = "Raise env.steps, or reward progress toward the goal."
MEMORISING_RATIO = 1.25  # of the held-out action error to the training one
MEMORISING_ADVICE = [
    "Record more demonstrations, from more varied starts and scenes.",
    "Check that the observation shows all that the demonstrator acted on, and that each episode has its instruction.",
    "Train for fewer updates, or use the round with the lowest held-out error, by eval.checkpoint=best.",
]
NO_CAUSE = "None stands out in what the run measured. Train for longer, and check that actions can change the reward."


class Diagnosis(NamedTuple):
    headline: str
    causes: list[str]


def diagnose(scores: Mapping[str, Any], rows: Rows) -> Diagnosis | None:
    """Return the warning, if any. `rows` are the run's logged metrics, which add to its causes."""
    return _memorising(scores) or _unbeaten(scores, rows)


def _memorising(scores: Mapping[str, Any]) -> Diagnosis | None:
    """Warn if held-out episodes keep under half of the training ones' gain over the better trivial policy."""
    if "heldout_action_error" not in scores:
        return None
    heldout, training = scores["heldout_action_error"], scores["training_action_error"]
    trivial = min(scores[f"heldout_action_error_{name}_action"] for name in ("mean", "last"))
    if heldout <= max(MEMORISING_RATIO * training, (training + trivial) / 2):
        return None
    headline = (
        f"The policy seems to memorise its demonstrations, and may fail in new scenes: its action error is "
        f"{number(training)} on them and {number(heldout)} on held-out ones, "
        f"where a trivial policy has {number(trivial)}."
    )
    return Diagnosis(headline, MEMORISING_ADVICE)


def _unbeaten(scores: Mapping[str, Any], rows: Rows) -> Diagnosis | None:
    """Return None if no agent was played, or if the 95% intervals show that it beats both trivial policies."""
    if "noop_return_mean" not in scores:
        return None
    results = {result.key: result for result in results_of(scores)}
    score = results["return_mean"]
    unbeaten = {name: score.baselines[name] for name in TRIVIAL_POLICIES if _fails_to_beat(score, name)}
    if not unbeaten:
        return None
    causes = list(_training_causes(rows, score.estimate)) if is_online(rows) else []
    predictions = [results[key] for key in ("psnr", "mse") if key in results]
    if any(_fails_to_beat(each, REPEAT_LAST) for each in predictions):
        causes.append(f"The world model predicts no better than {REPEAT_LAST}. It may need more steps or more updates.")
    elif predictions and all(_fails_to_beat(each, SHUFFLED_ACTIONS) for each in predictions):
        causes.append("The world model predicts as well from shuffled actions, so it has not learned what actions do.")
    names = " or ".join(unbeaten)
    headline = f"As far as the evaluation shows, the agent is no better than {names}. Likely causes:"
    if all(score.estimate.value > each.value for each in unbeaten.values()):
        few = "Too few episodes were evaluated" if scores["episodes"] < FEW_SAMPLES else "The episodes vary too much"
        causes.append(f"{few} to tell its higher mean from chance. Raise eval.episodes and eval.noop_episodes.")
        headline = f"The agent's mean is above that of {names}, with too few episodes to tell. Likely causes:"
    return Diagnosis(headline, causes or [NO_CAUSE])


def _fails_to_beat(result: Result, baseline: str) -> bool:
    return baseline in result.baselines and result.relation(baseline) < 1


def _training_causes(rows: Rows, final: Estimate) -> Iterator[str]:
    returns, short_returns = logged(rows, "episode", "return")[1], logged(rows, "round", "real_return")[1]
    usual, count = Counter(returns).most_common(1)[0] if returns else (0, 0)
    others = len(returns) - count
    if not any(returns) and not any(short_returns):
        yield f"No reward was seen in training: every return was 0. {SPARSE_ADVICE}"
    elif count > 1 and not others:
        yield f"All {count:,} training episodes scored {number(usual)}, so none showed a better way. {SPARSE_ADVICE}"
    elif 0 < others <= RARE_SHARE * len(returns):
        share = f"{others:,} of {len(returns):,} training episodes scored other than {number(usual)}"
        yield f"{'Other outcomes' if usual else 'Rewards'} were very rare: {share}. {SPARSE_ADVICE}"
    if len(returns) < FEW_EPISODES:
        ended = f"Only {plural(len(returns), 'episode')}" if returns else "No episode"
        yield f"{ended} ended in training. Raise env.steps, or give the environment a shorter time limit."
    if (third := len(returns) // 3) < TREND_EPISODES:
        return
    middle, last = (  # without samples, since training episodes are not paired
        Estimate.of_mean(statistics.fmean(each), statistics.pstdev(each), third)
        for each in (returns[-2 * third : -third], returns[-third:])
    )
    change = f"from {number(middle.value)} in the middle third of the training episodes to {number(last.value)}"
    if (trend := sign_of_difference(last, middle)) > 0:
        yield f"The score was still rising, {change} in the last. Resume with more env.steps."
    elif trend < 0:
        yield f"The score fell, {change} in the last, so training may be unstable. Try a lower learning rate."
    if sign_of_difference(last, final) > 0:
        yield (
            f"The last third of the training episodes scored {number(last.value)}, above the evaluation. A policy "
            "that does not sample its actions can get stuck: compare with eval.deterministic=false."
        )
