"""The warning for an agent that is no better than random play or doing nothing, with the likely causes."""

import statistics
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dreamloom.report.charts import Rows, is_online, logged
from dreamloom.report.estimates import FEW_SAMPLES, Estimate, sign_of_difference
from dreamloom.report.formatting import number
from dreamloom.report.results import BASELINES, Result, plural, results_of
from dreamloom.report.verdict import relation

TRIVIAL_POLICIES = (BASELINES["random_{}"], BASELINES["noop_{}"])
REPEAT_LAST, SHUFFLED_ACTIONS = BASELINES["{}_repeat_last"], BASELINES["{}_shuffled_actions"]
FEW_EPISODES = 20
RARE_SHARE = 0.05  # of the training episodes
TREND_EPISODES = 3  # the fewest in each third of training that can show a trend
SPARSE_ADVICE = "Raise env.steps, or reward progress toward the goal."
NO_CAUSE = "None stands out in what the run measured. Train for longer, and check that actions can change the reward."


@dataclass
class Diagnosis:
    headline: str
    causes: list[str]

    def __str__(self) -> str:
        return "\n".join([self.headline, *(f"- {cause}" for cause in self.causes)])


def diagnose(scores: Mapping[str, Any], rows: Rows) -> Diagnosis | None:
    """Return None if no agent was scored, or if the 95% intervals show that it beats both trivial policies.

    `rows` are the run's logged metrics. Without them, only the evaluation gives causes.
    """
    if "noop_return_mean" not in scores:
        return None
    results = {result.key: result for result in results_of(scores)}
    score = results["return_mean"]
    unbeaten = {name: score.baselines[name] for name in TRIVIAL_POLICIES if _fails_to_beat(score, name)}
    if not unbeaten:
        return None
    causes = list(_training_causes(rows, score.estimate)) if is_online(rows) else []
    causes += _model_causes([results[key] for key in ("psnr", "mse") if key in results])
    names = " or ".join(unbeaten)
    headline = f"As far as the evaluation shows, the agent is no better than {names}. Likely causes:"
    if all(score.estimate.value > each.value for each in unbeaten.values()):
        few = "Too few episodes were evaluated" if scores["episodes"] < FEW_SAMPLES else "The episodes vary too much"
        causes.append(f"{few} to tell its higher mean from chance. Raise eval.episodes and eval.noop_episodes.")
        headline = f"The agent's mean is above that of {names}, with too few episodes to tell. Likely causes:"
    return Diagnosis(headline, causes or [NO_CAUSE])


def _fails_to_beat(result: Result, baseline: str) -> bool:
    return baseline in result.baselines and relation(result, result.baselines[baseline]) < 1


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
    if (third := len(returns) // 3) >= TREND_EPISODES:
        yield from _trend_causes(_mean(returns[-2 * third : -third]), _mean(returns[-third:]), final)


def _trend_causes(middle: Estimate, last: Estimate, final: Estimate) -> Iterator[str]:
    """Compare the last third of the training episodes with the middle third, and with the evaluation."""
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


def _model_causes(predictions: Sequence[Result]) -> Iterator[str]:
    if any(_fails_to_beat(each, REPEAT_LAST) for each in predictions):
        yield f"The world model predicts no better than {REPEAT_LAST}. It may need more steps or more updates."
    elif predictions and all(_fails_to_beat(each, SHUFFLED_ACTIONS) for each in predictions):
        yield "The world model predicts as well from shuffled actions, so it has not learned what actions do."


def _mean(returns: Sequence[float]) -> Estimate:
    """Return an estimate without samples, since training episodes are not paired."""
    return Estimate.of_mean(statistics.fmean(returns), statistics.pstdev(returns), len(returns))
