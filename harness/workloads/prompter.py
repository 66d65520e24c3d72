"""Conversations -> token ids, through the target's chat template."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from itertools import accumulate
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from harness.errors import IncompatibleError, UserError
from harness.workloads.config import DatasetConfig
from harness.workloads.filler import filler
from harness.workloads.records import Conversation

Message = dict[str, str]

PLAIN = "plain"
SHIPPED = {path.stem: path for path in Path(__file__).with_name("templates").glob("*.jinja")}
# Llama 3.2 and gpt-oss write today's date into the prompt, which would change results overnight.
TODAY = datetime(2025, 1, 1)
CLOCK_CALL = re.compile(r"""strftime_now\(\s*["']([^"']*)["']\s*\)""")
# How many of an answer's last tokens may be trimmed by the template, or merge with what follows them.
SEAM_TOKENS = 4
MOST_TEMPLATE_CHARACTERS = 1_000_000
PIECE = 65_536  # characters that are cheap to tokenize


def read_template(template: str) -> str:
    """Jinja source, from a shipped template's name, a file or the source itself. `plain` stays as it is."""
    if template == PLAIN or "{{" in template or "{%" in template:
        return template
    try:
        with SHIPPED.get(template, Path(template).expanduser()).open(encoding="utf-8-sig") as file:
            source = file.read(MOST_TEMPLATE_CHARACTERS)
            if file.read(1):
                raise OSError(f"it is over the limit of {MOST_TEMPLATE_CHARACTERS:,} characters")
            return source
    except (OSError, UnicodeError) as error:
        raise UserError(
            f"Cannot read the chat template {template}: {error}. "
            f"Give a UTF-8 Jinja file, or one of {', '.join([PLAIN, *SHIPPED])}."
        ) from error


def system_prompt(conversation: Conversation, config: DatasetConfig) -> str:
    return (conversation.system or "") if config.system is None else config.system


class Prompter:
    """The template is `config.template`, else `template` (a model preset's), else the tokenizer's own."""

    def __init__(self, tokenizer: Any, config: DatasetConfig, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._config = config
        if supplied := config.template or template:
            source = read_template(supplied)
        else:
            source = tokenizer.get_chat_template() if tokenizer.chat_template else PLAIN
        self._template = CLOCK_CALL.sub(lambda call: repr(TODAY.strftime(call[1])), source)
        self._adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._special_ids = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._padded: dict[Conversation, str] = {}
        self._affected: dict[str, set[str]] = defaultdict(set)  # the prompt ids that each note is about

    @property
    def notes(self) -> list[str]:
        """What the template made of the conversations that it has seen so far."""
        unused = [name for name in self._config.template_args if name not in self._template]
        notes = [f"This model's chat template ignores dataset.template_args {unused}."] if unused else []
        return notes + [note.replace("{}", f"{len(ids):,}", 1) for note, ids in self._affected.items()]

    def overflows(self, conversation: Conversation, tokens: int) -> bool:
        """Whether the first prompt is clearly more than this many tokens, found without making it."""
        if (self._config.context_tokens or 0) > tokens:
            return True
        if conversation.characters < PIECE:
            return False
        return self._is_over(self._render(self._opening(conversation, conversation.turns[0])), tokens)

    def unanswered_size(self, conversation: Conversation, turn: int, most: int) -> int:
        """The tokens of a turn's prompt if every answer before it is empty, or `most` if that is fewer."""
        messages = self._opening(conversation, self._first_turn(conversation))
        for text in conversation.turns[1 : turn + 1]:
            messages += [{"role": "assistant", "content": ""}, {"role": "user", "content": text}]
        text = self._render(messages)
        return most if self._is_over(text, most) else min(len(self._tokenize(text)), most)

    def encode(self, conversation: Conversation, answers: Sequence[Sequence[int]] = ()) -> list[int]:
        """The prompt of turn `len(answers)`, given the model's output ids for the turns before it."""
        messages = self._opening(conversation, self._first_turn(conversation))
        text = self._render(messages)
        ids = self._tokenize(text)
        for turn, output in zip(conversation.turns[1 : len(answers) + 1], answers, strict=True):
            # The template closes the turn itself, whether or not the model got as far as its stop token.
            answer = list(output[:-1] if output and output[-1] in self._special_ids else output)
            messages.append({"role": "assistant", "content": self._content(ids, answer)})
            messages.append({"role": "user", "content": turn})
            previous, text = text, self._render(messages)
            ids = self._splice(previous, ids, answer, self._tokenize(text))
        return ids

    def _opening(self, conversation: Conversation, turn: str) -> list[Message]:
        system = system_prompt(conversation, self._config)
        messages = [{"role": "system", "content": system}] if system else []
        return [*messages, {"role": "user", "content": turn}]

    def _render(self, messages: list[Message]) -> str:
        if self._template == PLAIN:
            pieces = [each["content"] + ("" if each["role"] == "user" else "\n\n") for each in messages]
            return "".join(pieces)
        try:
            return self._tokenizer.apply_chat_template(
                messages,
                chat_template=self._template,
                add_generation_prompt=True,
                tokenize=False,
                **self._config.template_args,
            )
        except (TemplateError, TypeError, ValueError) as error:
            raise IncompatibleError(
                f"The chat template failed: {error}. Check dataset.template and dataset.template_args; "
                "for a template that takes no system prompt, set dataset.system=''."
            ) from error

    def _tokenize(self, text: str) -> list[int]:
        """BOS may come from the template, the tokenizer or both; the model must see it once."""
        ids = self._tokenizer.encode(text, add_special_tokens=False, verbose=False)
        if not ids:
            raise UserError("The chat template gave an empty prompt. Check dataset.template.")
        bos = self._tokenizer.bos_token_id
        if self._adds_bos:
            ids.insert(0, bos)
        while ids[:2] == [bos, bos]:
            del ids[0]
        return ids

    def _is_over(self, text: str, tokens: int) -> bool:
        """A tokenizer needs hundreds of bytes for each token, so a long text is counted in pieces."""
        pieces = (text[start - PIECE : start] for start in range(PIECE, len(text), PIECE))
        sizes = (len(self._tokenize(piece)) - 2 * SEAM_TOKENS for piece in pieces)
        return any(size > tokens for size in accumulate(sizes))

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _continuation(self, prompt: list[int], answer: list[int]) -> str:
        """The text that `answer` adds. Decoded alone, SentencePiece would drop its leading space."""
        return self._decode(prompt + answer)[len(self._decode(prompt)) :]

    def _content(self, prompt: list[int], answer: list[int]) -> str:
        if self._template == PLAIN:
            return self._continuation(prompt, answer)
        text = self._decode(answer)
        # gpt-oss answers in channels, and its template takes back only the last one's message.
        return text.rpartition("<|message|>")[2] if "<|channel|>" in self._template else text

    def _splice(self, previous: str, previous_ids: list[int], answer: list[int], ids: list[int]) -> list[int]:
        """Put the model's own tokens back into `ids`, the next prompt as tokenized from its text.

        A model need not spell its text as the tokenizer would, and the caches hold the model's spelling.
        Where the template rewrites history, as Qwen3's drops thinking, the template wins.
        """
        for dropped in range(min(SEAM_TOKENS, len(answer)) + 1):
            kept = answer[: len(answer) - dropped]
            respelled = self._tokenize(previous + self._continuation(previous_ids, kept))
            if ids[: len(respelled)] == respelled:
                return previous_ids + kept + ids[len(respelled) :]
        return ids

    def _first_turn(self, conversation: Conversation) -> str:
        if self._config.context_tokens is None:
            return conversation.turns[0]
        if conversation not in self._padded:
            self._padded[conversation] = self._pad(conversation, self._config.context_tokens)
        return self._padded[conversation]

    def _pad(self, conversation: Conversation, tokens: int) -> str:
        """The first turn, behind as much filler as makes the whole prompt `tokens` long."""
        question = conversation.turns[0]
        text = filler(conversation.prompt_id, words=tokens)

        def turn(characters: int) -> str:
            return f"{text[:characters]}\n\n{question}" if characters else question

        def length(characters: int) -> int:
            return len(self._tokenize(self._render(self._opening(conversation, turn(characters)))))

        if length(0) > tokens:
            note = "Prompts that are over dataset.context_tokens, each of which stays whole: {}."
            self._affected[note].add(conversation.prompt_id)
            return question
        cut = bisect_right(range(len(text)), tokens, lo=1, key=length) - 1
        # One character can add two tokens, or remove one, so the exact length may lie just beside the cut.
        nearby = sorted(range(max(cut - 16, 0), cut + 16), key=lambda characters: abs(characters - cut))
        return turn(next((characters for characters in nearby if length(characters) == tokens), cut))
