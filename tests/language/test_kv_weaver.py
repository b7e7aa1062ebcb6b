"""The weaver whose latents are keys and values, and the frozen model's kept prefix, on tiny random models."""

import pytest
import torch
from helpers import last_state
from talking import random_agent, train_language, write_model

from dreamloom.language.agent import BatchGenerator, GenerationConfig

KV = {"target": "kv_weaver"}


def generate(agent, decoding, texts):
    prompts = {row: agent.reasoner.chat.prompt([text]) for row, text in enumerate(texts)}
    return list(BatchGenerator(agent, decoding, list(prompts)).reply(prompts).values())


def stepwise(agent, reply):
    """Each token's log-probability with the cache of `transformers`, and the adapter on only for the latents."""
    reasoner, weaver, cache = agent.reasoner, agent.weaver, None

    def advance(adapter, embeddings):
        nonlocal cache
        reasoner.use(adapter)
        output = reasoner.model(inputs_embeds=embeddings[None], use_cache=True, **{reasoner.cache_argument: cache})
        cache = getattr(output, reasoner.cache_argument)
        return output.logits[0, -1].log_softmax(-1)

    found, pending = [], reasoner.embed(reply.prompt)
    for point, token in enumerate(reply.tokens):
        log_probs = advance(None, pending)
        if point in reply.insertions:
            queries = weaver.queries[int(point == 0)] * weaver.scale
            log_probs = advance("weaver", torch.cat([queries[:-1], queries[-1:] + pending[-1:]]))
        found.append(log_probs[token])
        pending = reasoner.embed([token])
    return torch.stack(found)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_adapter_acts_only_at_the_latents_in_generation_and_in_training(kind, tmp_path):
    agent = random_agent(write_model(tmp_path, kind), weaver=KV)
    decoding = GenerationConfig(0.7, always_at_prompt=True, temperature=1.0)
    replies = generate(agent, decoding, ["hello", "a longer prompt", "x"])
    assert any(point > 0 for reply in replies for point in reply.insertions)
    found, wanted = torch.cat(agent.token_log_probs(replies)), torch.cat([stepwise(agent, each) for each in replies])
    assert [value for each in replies for value in each.token_log_probs] == pytest.approx(wanted.tolist(), abs=1e-3)
    assert found.tolist() == pytest.approx(wanted.tolist(), abs=1e-3)
    weights = list(agent.weaver.parameters())
    for ours, theirs in zip(*(torch.autograd.grad(each.sum(), weights) for each in (found, wanted)), strict=True):
        assert (ours - theirs).norm() < 0.01 * theirs.norm()


def test_a_later_turn_forgets_where_the_latents_were(language_model):
    agent = random_agent(language_model, weaver=KV)
    generator, chat = BatchGenerator(agent, GenerationConfig(1.0), [0]), agent.reasoner.chat
    first = generator.reply({0: chat.prompt(["hello"])})[0]
    second = generator.reply({0: chat.prompt(["hello", chat.message(first.tokens), "and now"])})[0]
    assert second.token_log_probs == pytest.approx(stepwise(agent, second).tolist(), abs=1e-3)


def test_a_shared_prefix_is_read_once_over_batches_and_replaced_by_another(language_model):
    agent, positions = random_agent(language_model, weaver=KV), []
    agent.max_new_tokens = 1
    agent.reasoner.model.base_model.register_forward_hook(lambda *call: positions.append(call[2][0].shape[1]))
    for prefix, read in (("a" * 40, True), ("a" * 40, False), ("b" * 40, True)):
        positions.clear()
        replies = generate(agent, GenerationConfig(1.0), [prefix + "x", prefix + "y"])
        assert (max(positions) >= 40) == read
        for reply in replies:
            assert reply.token_log_probs == pytest.approx(stepwise(agent, reply).tolist(), abs=1e-3)


def test_a_ckpt_run_supplies_its_weaver(language_model, tmp_path):
    short = {"memory.supervised_updates": 1, "memory.grpo_updates": 0, "memory.trigger_updates": 0}
    short |= {"reasoner.max_new_tokens": 1, "eval.num_samples": 1}
    first = train_language(language_model, tmp_path / "first", short | {"weaver.target": "weaver"})
    short |= {"weaver.ckpt": first.path, "memory.supervised_updates": 0}
    second = train_language(language_model, tmp_path / "second", short)
    assert (second.config.weaver.target, second.config.memory.mid_reply_rate) == ("weaver", 0.1)
    torch.testing.assert_close(*(last_state(run.path)["weaver"]["model"] for run in (first, second)))
