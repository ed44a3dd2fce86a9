"""Text to token ids and back. Control tokens that users typed stay text."""

import re
from collections.abc import Sequence
from datetime import date
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from jinja2 import TemplateError
from tokenizers import Tokenizer
from transformers import AutoTokenizer

from flowjax.data.batching import Tokens, common_prefix
from flowjax.data.prompts import PromptStyle, Role, chat_messages, plain_prompt
from flowjax.data.rows import Request, RowError, Status
from flowjax.errors import ModelError

# Templates that print today's date would change every score overnight.
_PINNED_DATE = date(2024, 7, 26)
_TODAY = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
# From a private-use plane; brackets the index of a control token that a user typed. Not every
# supported `transformers` has `sanitize_control_tokens`, and those without it ignore the option.
_ESCAPE = "\U000f0000"
_PROBE = "flowjaxprobe"
_UNLIKE_ANY_TEXT = "\u241f"


def _pinned_date(call: re.Match[str]) -> str:
    return repr(_PINNED_DATE.strftime(call[2]))


class Answer(NamedTuple):
    ids: list[int]
    offsets: np.ndarray  # [token, 2]: each token's characters in the answer


class TextCodec:
    """A checkpoint's tokenizer and chat template."""

    def __init__(self, folder: Path, chat_template: str | None = None) -> None:
        if not any(
            (folder / name).is_file()
            for name in ("tokenizer.json", "vocab.json", "tokenizer.model")
        ):
            raise ModelError(f"{folder} has no tokenizer files, which text input needs.")
        try:
            self.tokenizer: Any = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
            serialised = self.tokenizer.backend_tokenizer.to_str()
        except Exception as error:  # the tokenizers library raises bare Exceptions
            raise ModelError(f"Cannot load the tokenizer in {folder}: {error}") from error
        template = self.tokenizer.chat_template or chat_template or ""
        template = template.get("default", "") if isinstance(template, dict) else template
        self.tokenizer.chat_template = _TODAY.sub(_pinned_date, template) or None

        self._controls = {
            index: token.content
            for index, token in self.tokenizer.added_tokens_decoder.items()
            if token.special
            or (re.fullmatch(r"[<\[].+[>\]]", token.content) and token.content in template)
        }
        self._typed = [*sorted(self._controls.values(), key=len, reverse=True), _ESCAPE]
        self._typed_pattern = re.compile("|".join(map(re.escape, self._typed)))

        self._full, self._literal = Tokenizer.from_str(serialised), Tokenizer.from_str(serialised)
        for backend in (self._full, self._literal):
            backend.no_truncation()
            backend.no_padding()
        self._literal.add_special_tokens(list(self._controls.values()))
        self._literal.encode_special_tokens = True

        bos = self.tokenizer.bos_token_id
        self._plain_start = [bos] if self._full.encode("a").ids[:1] == [bos] else []
        self._chat_gap, self.end_of_turn = self._probe_template()

    def resolve(self, style: PromptStyle) -> PromptStyle:
        if style == "chat" and not self.tokenizer.chat_template:
            raise ModelError("This model has no chat template; use the plain prompt style.")
        if style == "auto":
            return "chat" if self.tokenizer.chat_template else "plain"
        return style

    def encode_prompt(self, request: Request, style: PromptStyle) -> list[int]:
        if self.resolve(style) == "plain":
            text = plain_prompt(request)
            return self._plain_start + self._literal.encode(text, add_special_tokens=False).ids

        def hide(match: re.Match[str]) -> str:
            return f"{_ESCAPE}{self._typed.index(match[0])}{_ESCAPE}"

        turns = [
            (self._typed_pattern.sub(hide, role), self._typed_pattern.sub(hide, text))
            for role, text in chat_messages(request)
        ]
        text = self._render(turns, prompt=True)
        encoding = self._full.encode(text, add_special_tokens=False)
        return (
            self._reveal(text, encoding.ids, encoding.offsets) if _ESCAPE in text else encoding.ids
        )

    def prompt_roles(self, request: Request, style: PromptStyle, ids: Tokens) -> Tokens:
        """The role of each prompt token, from where the ids differ when a part is swapped out."""

        def shared_ends(question: str) -> tuple[int, int]:
            stand_in = Request(request.task, question, request.context and _UNLIKE_ANY_TEXT)
            other = np.array(self.encode_prompt(stand_in, style))
            return common_prefix(ids, other), len(ids) - common_prefix(ids[::-1], other[::-1])

        start, end = shared_ends(_UNLIKE_ANY_TEXT)
        _, context_end = shared_ends(request.question)
        roles = np.full(len(ids), Role.TEMPLATE, np.int32)
        roles[start:end] = Role.QUESTION
        roles[start:context_end] = Role.CONTEXT
        return roles

    def encode_answer(self, text: str, style: PromptStyle) -> Answer:
        """The answer's tokens as they would follow the prompt."""
        gap = " " if self.resolve(style) == "plain" else self._chat_gap
        gap = "" if text[0].isspace() else gap
        # Behind an anchor, SentencePiece does not add the space that it gives a text's start.
        for anchor in ("\n", ":", ""):
            known = self._literal.encode(anchor, add_special_tokens=False).ids
            encoding = self._literal.encode(anchor + gap + text, add_special_tokens=False)
            if encoding.ids[: len(known)] == known:
                break
        offsets = np.array(encoding.offsets[len(known) :], np.int32).reshape(-1, 2)
        return Answer(encoding.ids[len(known) :], np.maximum(offsets - len(anchor + gap), 0))

    def locate(self, ids: Sequence[int], text: str) -> Answer | None:
        """Offsets for generated ids, or None unless they decode to `text`."""
        if self.decode(ids) != text:
            return None
        prefixes = self._full.decode_batch([ids[: count + 1] for count in range(len(ids))])
        offsets, start = [], 0
        for prefix in prefixes:
            # A prefix cut inside a character ends in U+FFFD; its last token shares that character.
            whole = len(prefix) if text.startswith(prefix) else len(prefix.rstrip("\ufffd"))
            whole = min(max(whole, start), len(text))
            offsets.append((start, min(whole + (whole < len(prefix)), len(text))))
            start = whole
        return Answer(list(ids), np.array(offsets, np.int32).reshape(-1, 2))

    def decode(self, ids: Sequence[int]) -> str:
        """Ids past the tokenizer's vocabulary, which some models have rows for, give no text."""
        return self._full.decode(list(ids), skip_special_tokens=True)

    def _render(self, turns: list[tuple[str, str]], prompt: bool) -> str:
        try:
            return self.tokenizer.apply_chat_template(
                [{"role": role, "content": text} for role, text in turns],
                tokenize=False,
                add_generation_prompt=prompt,
                enable_thinking=False,
                date_string=_PINNED_DATE.strftime("%d %b %Y"),
            )
        except TemplateError as error:
            if turns[0][0] != "system":
                raise RowError(
                    Status.INVALID_ROW, f"The chat template refuses it: {error}"
                ) from error
            # This template has no system role.
            (_, system), (role, text), *rest = turns
            return self._render([(role, f"{system}\n\n{text}"), *rest], prompt)

    def _reveal(self, text: str, ids: list[int], offsets: list[tuple[int, int]]) -> list[int]:
        """Encode again, as plain text, the stretches in which typed control tokens were hidden."""
        revealed: list[int] = []
        position = 0
        for is_control, run in groupby(range(len(ids)), lambda index: ids[index] in self._controls):
            indices = list(run)
            after = indices[-1] + 1
            if is_control:
                end = offsets[after - 1][1]
            else:
                end = offsets[after][0] if after < len(ids) else len(text)
            stretch, position = text[position:end], end
            if _ESCAPE in stretch:
                typed = re.sub(
                    f"{_ESCAPE}(\\d+){_ESCAPE}", lambda m: self._typed[int(m[1])], stretch
                )
                revealed += self._literal.encode(typed, add_special_tokens=False).ids
            else:
                revealed += ids[indices[0] : after]
        return revealed

    def _probe_template(self) -> tuple[str, list[int]]:
        """The space that the template puts before an answer, and the token that ends one."""
        if not self.tokenizer.chat_template:
            return "", []
        try:
            prompt = self._render([("user", "?")], prompt=True)
            whole = self._render([("user", "?"), ("assistant", _PROBE)], prompt=False)
        except RowError as error:
            raise ModelError(
                f"The model's chat template fails on a plain question. {error}"
            ) from error
        before, _, after = whole.partition(_PROBE)
        closing = self._full.encode(after.lstrip(), add_special_tokens=False).ids[:1]
        gap = " " if before == prompt + " " else ""
        return gap, [token for token in closing if token in self._controls]
