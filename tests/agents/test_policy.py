import math
from types import SimpleNamespace

import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from helpers import real_env
from toys import Counting

from dreamloom.agents.algorithms.actor_critic import OnPolicy, clip_bootstrap_values, lambda_returns
from dreamloom.agents.policies.actor_critic import ActorCritic
from dreamloom.agents.policies.layers import FrameStack, Lstm
from dreamloom.agents.rollout import Carry, Trajectory, burn_in, rollout, select_action
from dreamloom.config.schema import Config
from dreamloom.core.interfaces import LATENT, Start
from dreamloom.core.spec import Field, Spec
from dreamloom.nn.blocks import RunningMoments
from dreamloom.nn.distributions import MultiCategorical
from dreamloom.training.optim import Ema

SPEC = Spec({"observation": Field("vector", (2,))}, Field("discrete", (1,), (4,)))


def column(*values):
    return torch.tensor(values)[:, None]


def real_start(policy, env):
    return Carry(env.reset(), *[policy.initial_state(env.num_envs)] * 2)


def test_returns_by_hand_across_a_termination_and_a_truncation():
    returns = lambda_returns(
        reward=column(1.0, 2, 3, 4, 5, 6),
        next_value=column(10.0, 20, 30, 40, 50, 60),
        terminated=column(False, True, False, False, False, False),
        truncated=column(False, False, False, True, False, False),
        gamma=0.5,
        lambda_=0.8,
    )
    last, cut, dead = 6 + 0.5 * 60, 4 + 0.5 * 40, 2
    expected = [1 + 0.5 * (2 + 0.8 * dead), dead, 3 + 0.5 * (6 + 0.8 * cut), cut, 5 + 0.5 * (10 + 0.8 * last), last]
    torch.testing.assert_close(returns, column(*expected))


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_a_cut_episode_is_valued_at_its_final_observation(mode):
    env = real_env(SyncVectorEnv([lambda: Counting(2)], autoreset_mode=mode))
    policy = ActorCritic(env.spaces.spec, (1, 1), input="pixels", frames=1)
    policy.value = lambda hidden: 100 * hidden[..., 0] + 10 * hidden[..., 1]
    played, _ = rollout(policy, env, real_start(policy, env), 7 if mode is AutoresetMode.NEXT_STEP else 5)
    returns = lambda_returns(played.reward, played.next_value, played.terminated, played.truncated, 0.5, 1.0)
    assert returns[played.valid].tolist() == [1 + 0.5 * 2, 2, 1 + 0.5 * (2 + 0.5 * 120), 2 + 0.5 * 120, 1 + 0.5 * 210]


def test_the_loss_and_its_gradients_by_hand():
    log_prob, value = column(-1.0, -2.0, -9.0).requires_grad_(), column(1.0, 5.0, 9.0).requires_grad_()
    ended = column(True, True, False)
    played = Trajectory(
        log_prob=log_prob,
        entropy=column(1.0, 3.0, 9.0),
        value=value,
        next_value=value,
        reward=column(3.0, 4.0, 9.0),
        terminated=ended,
        truncated=torch.zeros_like(ended),
        valid=ended,
        hidden=None,
    )
    agent = SimpleNamespace(policy=ActorCritic(SPEC, (1, 2)).eval(), target=SimpleNamespace(modules={}))
    algorithm = OnPolicy(Config(), agent, None, value_weight=0.5, entropy_weight=0.1, normalize_returns=False)
    loss, terms = algorithm.actor_critic_loss(played)
    assert loss.item() == pytest.approx(-(-1 * 2 + -2 * -1) / 2 + 0.5 * (4 + 1) / 2 - 0.1 * 2)
    assert terms["entropy_bits"].item() == pytest.approx(2 / math.log(2))
    loss.backward()
    assert log_prob.grad.flatten().tolist() == [-1, 0.5, 0]
    assert value.grad.flatten().tolist() == [-1, 0.5, 0]


@pytest.mark.parametrize("core", ["feedforward", "lstm"])
def test_a_new_policy_is_uniform_and_values_nothing(core):
    policy = ActorCritic(SPEC, (1, 2), core=core)
    hidden, _ = policy({LATENT: torch.randn(5, 1, 2)}, policy.initial_state(5))
    torch.testing.assert_close(policy.distribution(hidden).entropy(), torch.full((5,), math.log(4)))
    assert policy.value(hidden).eq(0).all()


def test_the_lstm_starts_orthogonal_and_remembering():
    cell = Lstm(3, 8).cell
    torch.testing.assert_close(cell.weight_hh.T @ cell.weight_hh, torch.eye(8), atol=1e-5, rtol=0)
    assert (cell.bias_ih + cell.bias_hh).tolist() == [0] * 8 + [1] * 8 + [0] * 16


def test_the_frame_stack_gives_the_newest_changes():
    core, outputs = FrameStack(1, 3), []
    state = torch.zeros(1, core.state_size)
    for x in (5.0, 6.0, 8.0, 12.0):
        output, state = core(torch.tensor([[x]]), state)
        outputs += output.tolist()
    assert outputs == [[5, 0, 0], [6, 1, 0], [8, 2, 1], [12, 4, 2]]


@pytest.mark.parametrize("core", ["feedforward", "lstm"])
def test_burn_in_equals_having_played_and_skips_padding(core):
    policy, frames = ActorCritic(SPEC, (1, 2), core=core), torch.randn(1, 4, 1, 2)
    state = policy.initial_state(1)
    for t in (1, 2):
        _, state = policy({LATENT: frames[:, t]}, state)
    carry = burn_in(policy, Start({LATENT: frames}, torch.tensor([[False, True, True, True]])))
    assert torch.equal(carry.state, state) and torch.equal(carry.observation[LATENT], frames[:, 3])


def test_memory_is_cleared_when_an_episode_ends():
    env = real_env(SyncVectorEnv([lambda: Counting(2), lambda: Counting(3)], autoreset_mode=AutoresetMode.SAME_STEP))
    policy = ActorCritic(env.spaces.spec, (1, 1), input="pixels", core="lstm")
    _, carry = rollout(policy, env, real_start(policy, env), 2)
    assert carry.state.ne(0).any(1).tolist() == [False, True]


def test_choices_agree_with_torch():
    logits = torch.randn(5)
    mine = MultiCategorical(logits.expand(50_000, 5), (2, 3))
    theirs = [torch.distributions.Categorical(logits=part) for part in logits.split([2, 3])]
    sample = mine.sample()
    for index, reference in enumerate(theirs):
        torch.testing.assert_close(sample[:, index].bincount() / 50_000, reference.probs, atol=0.01, rtol=0)
    torch.testing.assert_close(
        mine.log_prob(sample), theirs[0].log_prob(sample[:, 0]) + theirs[1].log_prob(sample[:, 1])
    )
    torch.testing.assert_close(mine.entropy()[0], theirs[0].entropy() + theirs[1].entropy())


def test_a_critic_that_overshoots_cannot_inflate_its_own_unit():
    """Its outputs spread over five deviations, so each batch of returns would widen the next."""

    def unit_after(bound):
        moments, outputs, never = RunningMoments((), 0.01), 5 * torch.randn(1, 64), torch.zeros(1, 64, dtype=torch.bool)
        for _ in range(100):
            values = moments.restore(outputs)
            steps = bound(Trajectory(None, None, None, values, torch.ones(1, 64), never, never, ~never, None))
            moments.update(lambda_returns(steps.reward, steps.next_value, never, never, 0.9, 0.95))
        return moments.std

    assert (
        unit_after(lambda steps: clip_bootstrap_values(steps, torch.tensor(2.0), 0.9))
        < 2 * 2.0 / (1 - 0.9)
        < 1e4
        < unit_after(lambda steps: steps)
    )


def test_half_the_temperature_squares_the_odds():
    choices = MultiCategorical(torch.tensor([1.0, 3.0, 2.0, 1.0]).log().expand(20_000, 4), (2, 2))
    assert select_action(choices, temperature=0.5).float().mean(0).tolist() == pytest.approx([0.9, 0.2], abs=0.01)


@pytest.mark.slow
def test_a_compiled_gradient_uses_the_scale_from_before_its_update():
    moments, weights = RunningMoments((), 0.01), torch.ones(2, requires_grad=True)

    def loss(weights):
        values = moments.restore(weights)
        moments.update(torch.tensor([-10.0, 10.0]))
        return values.square().sum()

    torch.compile(loss, backend="aot_eager_decomp_partition", fullgraph=True)(weights).backward()
    assert weights.grad.tolist() == [2, 2] and moments.std == 10


def test_the_target_critic_lags_in_its_normalisers_too():
    policy = ActorCritic(Spec({}, Field("vector", (1,))), (1, 2), frames=1)
    target, observation = Ema(policy, decay=0.9), {LATENT: torch.ones(1, 1, 2)}
    policy.adapt(torch.full((2, 2), 50.0), torch.tensor([90.0, 110.0]))
    target.update(1000)
    for network, value, feature in ((policy, 100, 1 - 50), (target.module, 10, 1 - 5)):
        hidden = network(observation, network.initial_state(1))[0]
        assert (network.value(hidden).item(), hidden[0, 0].item()) == pytest.approx((value, feature))


@pytest.mark.parametrize("head", ["tanh_normal", "normal"])
@pytest.mark.parametrize("reinforce", [False, True])
def test_either_gradient_widens_a_policy_whose_limits_pass_its_scale(head, reinforce):
    policy = ActorCritic(Spec({}, Field("vector", (1,), limits=((-5.0,), (5.0,)))), (1, 1), frames=1, head=head)
    distribution = policy.distribution(torch.zeros(20_000, 1))
    action = distribution.sample() if reinforce else distribution.rsample()
    reward = action.square().sum(1)
    gain = distribution.log_prob(action) * (reward - reward.mean()) if reinforce else reward
    (gain + distribution.entropy()).mean().backward()
    assert policy.head.log_gain.grad.item() == pytest.approx(2 * reward.mean().item(), rel=0.5)


def test_a_saturated_action_gives_the_gain_a_bounded_gradient():
    head = ActorCritic(Spec({}, Field("vector", (1,), limits=((-5.0,), (5.0,)))), (1, 1)).head
    distribution = head(torch.tensor([6.0, 0.0]).expand(1000, 2))
    distribution.log_prob(distribution.sample()).abs().mean().backward()
    assert head.log_gain.grad.abs().item() < 300
