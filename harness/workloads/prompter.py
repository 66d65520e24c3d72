"""Conversations -> token ids, through the target's chat template."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import accumulate
from typing import Any

from harness.errors import UserError
from harness.workloads.chat_template import PLAIN, ChatTemplate
from harness.workloads.config import DatasetConfig
from harness.workloads.filler import filler
from harness.workloads.logs import Chat
from harness.workloads.messages import with_preface
from harness.workloads.records import Conversation

# How many of an answer's last tokens may be trimmed by the template, or merge with what follows them.
SEAM_TOKENS = 4
PIECE = 65_536  # characters that are cheap to tokenize


def system_prompt(conversation: Conversation, config: DatasetConfig) -> str:
    return (conversation.system or "") if config.system is None else config.system


class Prompter:
    """The template is `config.template`, else `template` (a model preset's), else the tokenizer's own."""

    def __init__(self, tokenizer: Any, config: DatasetConfig, template: str | None = None) -> None:
        self._tokenizer = tokenizer
        self._config = config
        self._template = ChatTemplate(tokenizer, config.template or template, config.template_args)
        self._adds_bos = tokenizer.encode("a")[:1] == [tokenizer.bos_token_id]
        self._special_ids = {id_ for id_, token in tokenizer.added_tokens_decoder.items() if token.special}
        self._fillers: dict[Conversation, str] = {}
        self._affected: dict[str, set[str]] = defaultdict(set)  # the prompt ids that each note is about

    @property
    def notes(self) -> list[str]:
        """What the template made of the conversations that it has seen so far."""
        unused = [name for name in self._config.template_args if name not in self._template.source]
        notes = [f"This model's chat template ignores dataset.template_args {unused}."] if unused else []
        return notes + [f"{note} (prompts affected: {len(ids):,})." for note, ids in self._affected.items()]

    def review(self, conversation: Conversation) -> None:
        """Note what the template leaves out of the first prompt."""
        chat = self._opening(conversation)
        for part in self._template.ignored(chat, self._template.render(chat)):
            note = f"The chat template leaves out the {part:.80}; dataset.template can give another"
            self._affected[note].add(conversation.prompt_id)

    def unanswered_size(self, conversation: Conversation, turn: int, most: int) -> int:
        """The tokens of a turn's prompt if every answer before it is empty, or `most` if that is fewer."""
        if (self._config.context_tokens or 0) > most:
            return most
        return self._size(self._chat(conversation, [""] * turn), most)

    def encode(self, conversation: Conversation, answers: Sequence[Sequence[int]] = ()) -> list[int]:
        """The prompt of turn `len(answers)`, given the model's output ids for the turns before it."""
        text = self._template.render(self._chat(conversation, []))
        ids = self._tokenize(text)
        contents = []
        for output in answers:
            # The template closes the turn itself, whether or not the model got as far as its stop token.
            answer = list(output[:-1] if output and output[-1] in self._special_ids else output)
            contents.append(self._content(ids, answer))
            previous, text = text, self._template.render(self._chat(conversation, contents))
            ids = self._splice(previous, ids, answer, self._tokenize(text))
        return ids

    def answer(self, conversation: Conversation, turn: int, stops: Collection[int]) -> list[int] | None:
        """The dataset's answer to a turn, as the model would emit it, up to the first of `stops`."""
        if not conversation.answered(turn):
            return None
        logged = conversation.logged
        if logged and logged.answer:
            message = logged.answer.open()
        else:
            message = {"role": "assistant", "content": conversation.answers[turn]}
        chat = self._chat(conversation, conversation.answers[:turn])
        prompt = self._template.render(chat)
        text, is_native = self._template.answer(chat, prompt, message)
        if not is_native:
            note = (
                "The chat template cannot write a recorded answer's tool calls or reasoning, "
                "so calls are plain JSON, and reasoning stands between <think> tags"
            )
            self._affected[note].add(conversation.prompt_id)
        ids = self._tokenize_after(prompt, text)
        if self._tokenizer.eos_token_id in stops:
            ids.append(self._tokenizer.eos_token_id)
        ids += sorted(stops)[:1]
        end = next((place for place, id_ in enumerate(ids) if id_ in stops), len(ids))
        return ids[: end if logged and logged.cut else end + 1] or None

    def _opening(self, conversation: Conversation, preface: str = "") -> Chat:
        if conversation.logged:
            chat = conversation.logged.chat
        else:
            system = system_prompt(conversation, self._config)
            messages = [{"role": "system", "content": system}] if system else []
            chat = Chat([*messages, {"role": "user", "content": conversation.turns[0]}])
        return chat._replace(messages=with_preface(chat.messages, preface))

    def _chat(self, conversation: Conversation, answers: Sequence[str]) -> Chat:
        """Up to the user's turn after these answers."""
        if (tokens := self._config.context_tokens) and conversation not in self._fillers:
            self._fillers[conversation] = self._filler(conversation, tokens)
        chat = self._opening(conversation, self._fillers[conversation] if tokens else "")
        for answer, turn in zip(answers, conversation.turns[1 : len(answers) + 1], strict=True):
            chat.messages.extend(
                [{"role": "assistant", "content": answer}, {"role": "user", "content": turn}]
            )
        return chat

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

    def _tokenize_after(self, prompt: str, text: str) -> list[int]:
        """Alone, SentencePiece would give the text a leading space. After the prompt, the two may merge."""
        for before in (prompt[-64:], "\n", ""):
            head, ids = (
                self._tokenizer.encode(each, add_special_tokens=False, verbose=False)
                for each in (before, before + text)
            )
            if ids[: len(head)] == head:
                break
        return ids[len(head) :]

    def _size(self, chat: Chat, most: int) -> int:
        """A tokenizer needs hundreds of bytes for each token, so a long text is first counted in pieces."""
        text = self._template.render(chat)
        pieces = (text[start - PIECE : start] for start in range(PIECE, len(text), PIECE))
        sizes = (len(self._tokenize(piece)) - 2 * SEAM_TOKENS for piece in pieces)
        is_over = any(size > most for size in accumulate(sizes))
        return most if is_over else min(len(self._tokenize(text)), most)

    def _decode(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, clean_up_tokenization_spaces=False)

    def _continuation(self, prompt: list[int], answer: list[int]) -> str:
        """The text that `answer` adds. Decoded alone, SentencePiece would drop its leading space."""
        return self._decode(prompt + answer)[len(self._decode(prompt)) :]

    def _content(self, prompt: list[int], answer: list[int]) -> str:
        if self._template.source == PLAIN:
            return self._continuation(prompt, answer)
        text = self._decode(answer)
        # gpt-oss answers in channels, and its template takes back only the last one's message.
        return text.rpartition("<|message|>")[2] if "<|channel|>" in self._template.source else text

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

    def _filler(self, conversation: Conversation, tokens: int) -> str:
        """As much filler as makes the whole first prompt `tokens` long."""
        text = filler(conversation.prompt_id, words=tokens)

        def length(characters: int) -> int:
            return self._size(self._opening(conversation, text[:characters]), tokens + 1)

        if length(0) > tokens:
            self._affected["A prompt over dataset.context_tokens stays whole"].add(conversation.prompt_id)
            return ""
        cut = bisect_right(range(len(text)), tokens, lo=1, key=length) - 1
        # One character can add two tokens, or remove one, so the exact length may lie just beside the cut.
        nearby = sorted(range(max(cut - 16, 0), cut + 16), key=lambda characters: abs(characters - cut))
        return text[: next((characters for characters in nearby if length(characters) == tokens), cut)]
