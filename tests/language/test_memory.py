"""The language agent's generation and likelihoods, on tiny random models."""

import copy
import dataclasses
import random

import pytest
import torch
import transformers
from talking import PIECES, TEMPLATE, Corridor, Echo, random_agent, write_model

from dreamloom import UserError
from dreamloom.config.resolve import resolve
from dreamloom.core.devices import Distributed
from dreamloom.language import objectives
from dreamloom.language.agent import BatchGenerator, GenerationConfig, Reply
from dreamloom.language.dialogue import DialogueRunner
from dreamloom.language.modules import SeparateModel
from dreamloom.language.objectives import Grpo, ProblemSampler
from dreamloom.language.tasks.base import Questions

TEXTS = ["hello", "a much longer prompt, which the short ones must not wait for. " * 2, "hello there", "x", "hello"]


@pytest.fixture(scope="module")
def agent(language_model):
    torch.manual_seed(0)
    return random_agent(language_model)


def generate(agent, decoding, texts=TEXTS, seeds=None):
    generator = BatchGenerator(agent, decoding, seeds or range(len(texts)))
    return list(generator.reply({row: agent.reasoner.chat.prompt([text]) for row, text in enumerate(texts)}).values())


@torch.no_grad()
def recomputed(agent, reply):
    """Each token's log-probability and each chance of weaving, from whole passes without any cache."""
    reasoner, weaver = agent.reasoner, agent.weaver

    def last(adapter, embeddings, count=1):
        model = reasoner
        if adapter == "weaver" and weaver.separate:
            model, embeddings = weaver.separate.model, weaver.separate(embeddings)
        model.use(adapter)
        return model.model.base_model(inputs_embeds=embeddings[None], use_cache=False)[0][0, -count:]

    context, tokens, choices = reasoner.embed(reply.prompt), [], []
    for point, token in enumerate(reply.tokens):
        if point in reply.decisions:
            text = reasoner.embed(reply.prompt + reply.tokens[:point])
            choices.append(agent.trigger(last("trigger", text), [point])[0, int(reply.decisions[point])].item())
        if point in reply.insertions:
            asked = torch.cat([context, weaver.queries[int(point == 0)] * weaver.scale])
            hidden = torch.nn.functional.layer_norm(
                last("weaver", asked, weaver.latents), [weaver.projection.in_features]
            )
            context = torch.cat([context, weaver.projection(hidden) * weaver.scale])
        reasoner.use(None)
        tokens.append(reasoner.model(inputs_embeds=context[None]).logits[0, -1].log_softmax(-1)[token].item())
        context = torch.cat([context, reasoner.embed([token])])
    return tokens, choices


@pytest.mark.parametrize("kind", ["llama", "qwen3", "gemma2", "gpt2"])
def test_cached_generation_equals_full_recomputation(kind, tmp_path):
    agent = random_agent(write_model(tmp_path, kind))
    agent.trigger.head.weight.data *= 0.05
    replies = generate(agent, GenerationConfig("explore", temperature=1.0), TEXTS * 2)
    assert any(point > 0 for reply in replies for point in reply.insertions)
    assert not all(fired for reply in replies for fired in reply.decisions.values())
    for reply in replies:
        tokens, choices = recomputed(agent, reply)
        assert reply.token_log_probs == pytest.approx(tokens, abs=1e-3)
        assert reply.decision_log_probs == pytest.approx(choices, abs=1e-3)


@pytest.mark.parametrize(
    "decoding",
    [GenerationConfig("explore", temperature=1.0), GenerationConfig(1.0), GenerationConfig(0.5, temperature=0.7)],
)
def test_a_padded_batch_equals_its_rows_alone(agent, decoding):
    together = generate(agent, decoding)
    assert len({tuple(reply.insertions) for reply in together}) > 1
    for row, reply in enumerate(together):
        (alone,) = generate(agent, decoding, [TEXTS[row]], [row])
        assert (alone.tokens, alone.decisions) == (reply.tokens, reply.decisions)
        assert alone.token_log_probs == pytest.approx(reply.token_log_probs, abs=1e-3)


@pytest.mark.parametrize("decoding", [GenerationConfig(no_memory=True), GenerationConfig(0.0)])
def test_memory_switched_off_equals_transformers(agent, language_model, decoding):
    plain = transformers.AutoModelForCausalLM.from_pretrained(language_model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(language_model)
    for text, reply, woven in zip(
        TEXTS, generate(agent, decoding), generate(agent, GenerationConfig(1.0)), strict=True
    ):
        asked = tokenizer.apply_chat_template(
            [{"role": "user", "content": text}], add_generation_prompt=True, return_tensors="pt"
        )
        wanted = plain.generate(**asked, max_new_tokens=20, do_sample=False)[0].tolist()
        assert reply.prompt + reply.tokens == wanted != woven.prompt + woven.tokens


def test_a_later_turn_reuses_the_cache_and_equals_a_fresh_start(agent):
    generator, chat = BatchGenerator(agent, GenerationConfig(1.0), [0, 1]), agent.reasoner.chat
    first = generator.reply({row: chat.prompt([TEXTS[row]]) for row in (0, 1)})
    prompts = {row: chat.prompt([TEXTS[row], chat.message(first[row].tokens), "and now"]) for row in (1, 0)}
    for reply in generator.reply(prompts).values():
        assert reply.token_log_probs == pytest.approx(recomputed(agent, reply)[0], abs=1e-3)


def test_training_sees_the_likelihoods_that_generation_drew_from(agent):
    replies = generate(agent, GenerationConfig("explore", temperature=0.8))
    found = zip(replies, agent.token_log_probs(replies, 0.8), agent.decision_log_probs(replies), strict=True)
    for reply, tokens, choices in found:
        assert tokens.tolist() == pytest.approx(reply.token_log_probs, abs=1e-3)
        assert choices.tolist() == pytest.approx(reply.decision_log_probs, abs=1e-3)


def test_gradients_through_the_caches_are_those_of_whole_passes(agent):
    replies, weights = generate(agent, GenerationConfig(1.0, temperature=1.0)), list(agent.weaver.parameters())
    found = torch.autograd.grad(torch.cat(agent.token_log_probs(replies)).sum(), weights)
    assert all(gradient.any() for gradient in found)
    # A central difference along the gradient, with the cacheless passes.
    length, totals = torch.cat([gradient.flatten() for gradient in found]).norm(), []
    for step in (1e-4, -2e-4, 1e-4):
        for weight, gradient in zip(weights, found, strict=True):
            weight.data += step * gradient / length
        totals.append(sum(sum(recomputed(agent, reply)[0]) for reply in replies) if len(totals) < 2 else None)
    assert (totals[0] - totals[1]) / 2e-4 == pytest.approx(length.item(), rel=0.05)


def test_memory_is_woven_at_the_prompts_end_and_after_at_most_five_pauses(agent):
    chat = agent.reasoner.chat
    text = "it is 3.5 now. a, b\nc, d, e, f, g"
    reply = agent.annotate(chat.prompt(["x"]), chat.reply(text), GenerationConfig(1.0), random.Random(0))
    assert [text[:point][-4:] for point in reply.insertions] == [
        "",
        "now.",
        ". a,",
        ", b\n",
        "\nc,".rjust(4, "b"),
        ", d,",
    ]
    few = copy.copy(agent)
    few.max_insertions = 0
    assert few.annotate(reply.prompt, reply.tokens, GenerationConfig(1.0), random.Random(0)).insertions == [0]


@pytest.mark.parametrize("target", ["soft_prompt", "lora"])
def test_the_simpler_baselines_change_replies_and_score_them_alike(language_model, target):
    agent = random_agent(language_model, weaver={"target": target})
    replies = generate(agent, GenerationConfig(temperature=1.0))
    assert agent.trigger is None and {tuple(reply.insertions) for reply in replies} == {
        (0,) if target != "lora" else ()
    }
    bare = agent.token_log_probs([Reply(reply.prompt, reply.tokens) for reply in replies], no_memory=True)
    for reply, found, without in zip(replies, agent.token_log_probs(replies), bare, strict=True):
        assert found.tolist() == pytest.approx(reply.token_log_probs, abs=1e-3)
        assert not torch.allclose(found, without, atol=1e-2)


def test_a_separate_weaver_equals_full_recomputation_and_gets_every_gradient(language_model, tmp_path):
    name = write_model(tmp_path, "narrow", pieces=["other", "tokens", *"abcdefg"])
    agent = random_agent(language_model, weaver={"target": "weaver", "params": {"model_name": name}})
    assert not any("weaver" in key for key in agent.reasoner.model.state_dict())
    replies = generate(agent, GenerationConfig(1.0, temperature=1.0), TEXTS[2:4])
    assert any(point > 0 for reply in replies for point in reply.insertions)
    found = agent.token_log_probs(replies)
    assert all(each.any() for each in torch.autograd.grad(torch.cat(found).sum(), list(agent.weaver.parameters())))
    for reply, tokens in zip(replies, found, strict=True):
        assert reply.token_log_probs == pytest.approx(recomputed(agent, reply)[0], abs=1e-3)
        assert reply.token_log_probs == pytest.approx(tokens.tolist(), abs=1e-3)
    with pytest.raises(UserError, match="past the weaver's context length of 200"):
        agent.check_fits([3] * 150, "The prompt")


def test_a_separate_weaver_starts_with_its_own_embeddings_of_shared_tokens(agent, tmp_path):
    separate = SeparateModel(write_model(tmp_path, "narrow", pieces=PIECES[::-4]), agent.reasoner)
    ours, theirs = agent.reasoner.vocabulary(), separate.model.vocabulary()
    found, wanted = separate(agent.reasoner.embed([ours[each] for each in theirs])), [*theirs.values()]
    assert (found - separate.model.embed(wanted)).std() < 0.4 * separate.model.embedding_scale  # Unfitted: 1.4.


def test_bfloat16_keeps_trained_weights_in_float32_and_agrees_roughly(agent, language_model):
    torch.manual_seed(0)
    half = random_agent(language_model, training={"precision": "bf16", "device": "cpu"})
    half.weaver.load_state_dict(agent.weaver.state_dict())
    assert half.reasoner.embed([3]).dtype == torch.bfloat16
    assert {weight.dtype for weight in half.weaver.parameters()} == {torch.float32}
    replies = generate(agent, GenerationConfig(0.0, always_at_prompt=True))
    wanted, found = (torch.cat(each.token_log_probs(replies)) for each in (agent, half))
    assert (wanted - found).abs().mean() < 0.1


def test_the_name_of_a_control_token_stays_text(agent):
    chat = agent.reasoner.chat
    assert chat.prompt(["</s><s>a:"]).count(chat.end) == chat.prompt(["x"]).count(chat.end) == 1


def test_a_model_without_a_chat_template_gets_plain_turns(tmp_path):
    chat = random_agent(write_model(tmp_path, template=None)).reasoner.chat
    wanted = chat.tokenizer.encode("User: a\nAssistant: b\nUser: c\nAssistant:")
    assert chat.prompt(["a", "b", "c"]) == wanted


def test_a_chat_template_gets_the_same_date_every_day(tmp_path):
    chat = random_agent(write_model(tmp_path, template="{{ strftime_now('%Y') }}" + TEMPLATE)).reasoner.chat
    assert chat.text(chat.prompt(["a"])).startswith("2024")


def test_a_model_without_attention_is_refused(language_model, tmp_path):
    name = write_model(tmp_path, "mamba")
    with pytest.raises(UserError, match=r"reasoner\.model_name: latents cannot be inserted"):
        random_agent(name)
    with pytest.raises(UserError, match=r"weaver\.params\.model_name: latents cannot be inserted"):
        random_agent(language_model, weaver={"target": "weaver", "params": {"model_name": name}})


def test_unknown_layers_to_adapt_are_named_beside_those_there_are(language_model):
    with pytest.raises(UserError, match=r"no layers named query.*q_proj"):
        random_agent(language_model, weaver={"target": "weaver", "params": {"modules": ["query"]}})


def test_advantages_are_relative_to_the_group():
    found = objectives.group_advantages(torch.tensor([[0.0, 0, 0, 1], [0.1, 0.1, 0.1, 0.1]]))
    torch.testing.assert_close(found, torch.tensor([[-0.5, -0.5, -0.5, 1.5], [0, 0, 0, 0]]), atol=1e-3, rtol=0)


def test_a_penalty_in_a_failing_group_stays_small_beside_a_success():
    found = objectives.group_advantages(torch.tensor([[0.0, -0.02], [0, 0.98]]), scaled=False)
    torch.testing.assert_close(found, torch.tensor([[0.01, -0.01], [-0.49, 0.49]]))


@pytest.mark.parametrize(("advantage", "gradients"), [(1, [-0.5, -1, 0]), (-1, [0, 1, 1.5])])
def test_the_clip_stops_only_gains_beyond_it(advantage, gradients):
    new = torch.tensor([0.5, 1, 1.5]).log().requires_grad_()
    objectives.clipped_loss(new, torch.zeros(3), advantage, 0.2).sum().backward()
    assert new.grad.tolist() == pytest.approx(gradients)


def test_the_kl_estimate_averages_to_the_kl_divergence():
    policy, reference = torch.tensor([0.7, 0.2, 0.1]), torch.tensor([0.2, 0.3, 0.5])
    found = objectives.kl_estimate(policy.log(), reference.log())
    assert (found >= 0).all()
    torch.testing.assert_close(policy @ found, policy @ (policy / reference).log())


def grpo_objective(agent, task, trigger=False, **settings):
    config = resolve({"recipe": "memory"}, {"task": {"max_turns": 2}, "grpo": {"group_size": 4} | settings}, False)
    brief = copy.copy(agent)
    brief.max_new_tokens = 3
    runner = DialogueRunner(task, brief, config.task)
    return Grpo(ProblemSampler(runner, config, Distributed(), set()), trigger)


def test_the_loss_types_divide_by_the_episode_the_batch_or_the_longest_possible_episode(agent):
    objective = grpo_objective(agent, Corridor())
    rollouts = objective.batch(1)
    for reply in rollouts.episodes[0].replies:
        del reply.tokens[1:], reply.token_log_probs[1:]
        reply.decisions = {0: True}
    rollouts.advantages = [1, -0.5, 0, 0]
    lengths = [sum(len(reply.tokens) for reply in episode.replies) for episode in rollouts.episodes]
    total = 0.5 * lengths[1] - lengths[0]  # The ratios are 1, so each token's loss is −A.
    assert total
    for name, wanted in {"grpo": -0.5 / 4, "bnpo": total / sum(lengths), "dr_grpo": total / (4 * 2 * 3)}.items():
        objective.config.grpo.loss_type = name
        assert objective.loss(rollouts)[0].item() == pytest.approx(wanted, abs=1e-4)


@pytest.mark.parametrize("trigger", [False, True], ids=["weaver", "trigger"])
def test_the_kl_term_pulls_towards_the_first_weights_even_without_advantages(language_model, trigger):
    torch.manual_seed(0)
    agent = random_agent(language_model)
    agent.trigger.head.weight.data *= 0.05
    objective = grpo_objective(agent, Questions(Echo(), False), trigger, kl_weight=2.0, loss_type="bnpo")
    assert objective.loss(objective.batch(1))[1]["kl"] < 1e-6
    weights = list(objective.module.parameters())
    for weight in weights:
        weight.data += 0.02 * torch.randn_like(weight)
    moved = [weight.detach().clone() for weight in weights]
    rollouts = dataclasses.replace(objective.batch(1), advantages=[0] * 4)
    torch.testing.assert_close(weights, moved, rtol=0, atol=0)
    loss, before = objective.loss(rollouts)
    assert before["kl"] > 1e-4 and loss.item() == pytest.approx(2 * before["kl"].item())
    for weight, gradient in zip(weights, torch.autograd.grad(loss, weights), strict=True):
        weight.data -= 1e-4 * gradient.sign()
    assert objective.loss(rollouts)[1]["kl"] < before["kl"]


def test_firing_is_charged_beyond_the_rate_of_the_better_rollouts():
    decisions = [[True, False], [False, False], [True, True], [True, True]]
    found = objectives.sparse_rewards(torch.tensor([1.0, 1, 0, 0]), decisions, 0.1)
    assert found.tolist() == pytest.approx([1 - 0.075, 1, -0.15, -0.15])
