"""A tiny random language model, and text tasks whose right answers are known."""

import json
import string

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

import dreamloom
from dreamloom.config.resolve import resolve
from dreamloom.language.agent import LanguageAgent

TEMPLATE = (
    "{% for m in messages %}<s>{{ m.role[0] }}:{{ m.content }}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>a:{% endif %}"
)
# Pauses make up a sixth of the tokens, so that a random model's replies have points to weave at.
PIECES = [*string.ascii_lowercase, *string.digits, *" ,.\n:", *(f"{letter}," for letter in "abcdef")]
SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "max_position_embeddings": 256}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "llama": lambda **shared: transformers.LlamaConfig(**SIZES, **shared),
    "qwen3": lambda **shared: transformers.Qwen3Config(**SIZES, **shared),
    "gemma2": lambda **shared: transformers.Gemma2Config(**SIZES, **shared),
    "gpt2": lambda **shared: transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=256, **shared),
    "narrow": lambda **shared: transformers.GPT2Config(n_embd=16, n_layer=1, n_head=2, n_positions=200, **shared),
    "mamba": lambda **shared: transformers.MambaConfig(hidden_size=32, num_hidden_layers=1, **shared),
}


def write_model(folder, kind="llama", template=TEMPLATE, pieces=PIECES):
    """As in SmolLM2, the pad token is the end token."""
    vocabulary = {piece: number for number, piece in enumerate(["<s>", "</s>", "?", *pieces])}
    characters = Tokenizer(models.WordLevel(vocabulary, unk_token="?"))
    characters.pre_tokenizer, characters.decoder = pre_tokenizers.Split("", "isolated"), decoders.Fuse()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=characters, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    ids = {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": 1}
    config = CONFIGS[kind](vocab_size=len(vocabulary), initializer_range=0.2, **ids)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return str(folder)


def write_lines(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(path)


def language_settings(model):
    return {
        "reasoner.model_name": model,
        "reasoner.max_new_tokens": 8,
        "weaver.params": {"latents": 3, "rank": 4},
        "task.target": "talking.Echo",
        "task.max_turns": 3,
        "memory.supervised_updates": 3,
        "memory.grpo_updates": 2,
        "memory.trigger_updates": 2,
        "grpo.group_size": 4,
        "training.batch_size": 2,
        "training.device": "cpu",
        "training.precision": "fp32",
        "training.log_interval": 1,
        "eval.num_samples": 4,
        "eval.episodes": 4,
    }


def train_language(model, out, overrides=None, **options):
    return dreamloom.train("memory", language_settings(model) | (overrides or {}), out, progress=False, **options)


def random_agent(model, **overrides):
    """Its adapters and its trigger's head do something, where new ones would be zero."""
    agent = LanguageAgent(
        resolve(
            {"recipe": "memory"},
            {"training": {"precision": "fp32", "device": "cpu"}}
            | {"reasoner": {"model_name": model, "max_new_tokens": 20}, "weaver": {"target": "weaver"}}
            | overrides,
            False,
        )
    )
    for part in filter(None, (agent.weaver, agent.trigger)):
        for weight in part.parameters():
            torch.nn.init.normal_(weight, std=0.3 if weight.ndim < 3 else 1)
    return agent


class Echo(dreamloom.StaticTask):
    """Every reply gets some score, so that attempts differ: the share of its characters that are letters up to m."""

    def problems(self, split):
        numbers = range(20) if split == "training" else range(20, 30)
        return [dreamloom.Problem(f"say {number}", f"a, {number % 3}") for number in numbers]

    def score(self, problem, reply):
        return sum("a" <= each <= "m" for each in reply) / max(len(reply), 1)


class Corridor(dreamloom.DynamicTask):
    """Two replies that begin with a letter up to m win. One with a digit in front is invalid."""

    instruction = "go"

    def reset(self, seed, split):
        self.place = 0
        return f"room {seed % 7}"

    def step(self, reply):
        if reply[:1].isdigit():
            return dreamloom.Step("what", invalid=True)
        self.place += (ahead := "a" <= reply[:1] <= "m")
        return dreamloom.Step(f"at {self.place}", float(ahead), self.place == 2, self.place == 2)

    def expert(self):
        return "a"


def same_length(reply, answer):
    return len(reply) == len(answer)


def describe_dot(frame):
    return f"dot {frame[8].sum(-1).argmax() // 2}"
