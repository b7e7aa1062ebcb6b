"""Converting between conversations and tokens."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import jinja2

from dreamloom.core.errors import UserError

_PLAIN_TURN = "\nUser:"


class Chat:
    """Applies a model's chat template. A conversation is a list of texts that alternate user and assistant."""

    def __init__(self, tokenizer: Any, ends: int | Sequence[int] | None, system: str | None) -> None:
        self.tokenizer, self.system = tokenizer, system
        self.plain = not tokenizer.chat_template
        listed = [tokenizer.eos_token_id, *([ends] if isinstance(ends, int) else ends or ())]
        if not (known := [token for token in listed if token is not None]):
            raise UserError("reasoner.model_name has no end token, so its replies could never end. Use another model.")
        self.ends, self.end = set(known), known[0]
        special = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        self._special = re.compile("|".join(map(re.escape, special)) or "(?!)")
        if not self.plain:  # Some models, such as Gemma, end a turn with a token other than EOS.
            closing = self._encode(self._render(["a", "\0"], to_reply=False).rpartition("\0")[2])
            self.end = next((token for token in closing if token in self.ends), self.end)
        self._piece = functools.cache(lambda token: tokenizer.decode([token]))

    def prompt(self, conversation: Sequence[str]) -> list[int]:
        return self._encode(self._render([self._escape(text) for text in conversation]), add_special_tokens=self.plain)

    def reply(self, text: str) -> list[int]:
        return [*self._encode(" " * self.plain + self._escape(text)), self.end]

    def text(self, reply: Sequence[int]) -> str:
        return self.tokenizer.decode(list(reply), skip_special_tokens=True)

    def message(self, reply: Sequence[int]) -> str:
        text = self.text(reply)
        return (text.removesuffix(_PLAIN_TURN) if self.plain else text).strip()

    def ended(self, reply: Sequence[int]) -> bool:
        """Whether the reply ends in an end token or, without a chat template, in the start of the user's next turn."""
        return reply[-1] in self.ends or (self.plain and self.text(reply[-8:]).endswith(_PLAIN_TURN))

    def at_delimiter(self, reply: Sequence[int]) -> bool:
        """Whether the reply ends in a comma, a newline or a full stop.

        A full stop after a digit never counts: it may be a decimal point, and the next token is not known yet.
        """
        text = "".join(map(self._piece, reply[-2:]))
        return bool(self._piece(reply[-1]).strip(" ")) and re.search(r"(?:[,\n]|(?<!\d)\.) *\Z", text) is not None

    def _escape(self, text: str) -> str:
        """Escape special tokens in the text, by inserting a zero-width space into their names."""
        text = text.encode(errors="replace").decode()
        return self._special.sub(lambda found: f"{found[0][0]}\N{ZERO WIDTH SPACE}{found[0][1:]}", text)

    def _render(self, texts: Sequence[str], to_reply: bool = True) -> str:
        if self.plain:
            turns = [f"{('User', 'Assistant')[index % 2]}: {text}" for index, text in enumerate(texts)]
            return "\n".join([*filter(None, [self.system]), *turns, "Assistant:"])
        messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]
        system = [] if self.system is None else [{"role": "system", "content": self.system}]
        try:
            return self.tokenizer.apply_chat_template(system + messages, tokenize=False, add_generation_prompt=to_reply)
        except jinja2.TemplateError as error:
            advice = " Drop reasoner.system_prompt." if system else ""
            raise UserError(f"The chat template of reasoner.model_name refuses the prompt: {error}.{advice}") from None

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
