"""Finds the assistant's turns in the text that a chat template has made of a conversation."""

import contextlib
import functools
import os
import re
from collections.abc import Callable, Collection, Sequence
from typing import Any

from shardmill.transforms.chat.conversations import (
    ASSISTANT,
    BadConversation,
    Message,
    is_assistant,
)
from shardmill.transforms.chat.template import ChatTemplate, Span

# Noncharacters, which Unicode keeps for a program's own use.
_BLANK = "\ufdd0\ufdd1"
_QUESTION = {"role": "user", "content": "?"}
_FIRST_LINE = re.compile(r"\s*[^\n]*\S|")


class TurnFinder:
    """It renders a conversation with the turns blank, which leaves the frames around them.

    Rendering it turn by turn would take quadratic time, and would fail with the many templates that
    treat the last turn or the last question differently. Several threads may use it.
    """

    def __init__(self, template: ChatTemplate, added_tokens: Collection[str]) -> None:
        self._template = template
        used = (each for each in added_tokens if each.strip() and each in template.source)
        tokens = map(re.escape, sorted(used, key=len, reverse=True))
        self._tag = re.compile(rf"\s*(?:{'|'.join([*tokens, '<[^<> ]+>'])})")

    def turns(
        self, text: str, messages: Sequence[Message], tools: Any, prompts: bool
    ) -> list[Span]:
        """Where `text` has what the assistant says, each time up to and with its end mark."""
        render = functools.partial(self._template.render, tools=tools, prompts=prompts)
        said, found = list(filter(is_assistant, messages)), None
        for find in (self._by_blanks, self._with_calls):
            with contextlib.suppress(BadConversation):
                found = find(text, messages, render) if found is None else found
        marked = self._template.marked(messages, tools, prompts)
        if (spans := marked if found is None else found) is None:
            raise BadConversation(
                "has assistant's turns that cannot be found in the template's text\nGive a "
                "template with {% generation %} and {% endgeneration %} around them"
            )
        if len(spans) == len(said):
            # OpenAI's layout has a weight of 0 for a turn that is not to be learnt.
            spans = [span for span, own in zip(spans, said, strict=True) if own.get("weight") != 0]
        if marked is None:
            return spans
        both = ((max(a[0], b[0]), min(a[1], b[1])) for a in spans for b in marked)
        return [(start, end) for start, end in both if start < end]

    def _by_blanks(
        self,
        text: str,
        messages: Sequence[Message],
        render: Callable[..., str],
        is_wanted: Callable[[Message], bool] = is_assistant,
    ) -> list[Span] | None:
        said = list(filter(is_wanted, messages))
        frames = render([_blank(m) if is_wanted(m) else m for m in messages]).split(_BLANK)
        if len(frames) != len(said) + 1:
            return None
        spans, start = list[Span](), 0
        for number, frame in enumerate(frames):
            is_last = number == len(said)
            frame = frame[len(self._end_mark(frame)) :] if number else frame
            frame = frame if is_last else self._up_to_header(frame)
            solid = frame if is_last else frame.rstrip()
            if not number:
                end = 0 if text.startswith(solid) else -1
            elif is_last:
                end = len(text) - len(solid) if text.endswith(solid) else -1
            else:
                end = _find_after(text, start, said[number - 1].get("content"), solid)
            if end < start:
                return None
            spans += [(start, end)] if number else []
            start = end + len(_common_start(frame, text[end : end + len(frame)]))
        return spans

    def _with_calls(
        self, text: str, messages: Sequence[Message], render: Callable[..., str]
    ) -> list[Span] | None:
        """For a template that takes a tool's result only after a call, which then cannot be blank.

        The text of a call is what it adds to the conversation before it.
        """
        plain = self._by_blanks(
            text, messages, render, lambda each: is_assistant(each) and not each.get("tool_calls")
        )
        if plain is None:
            return None
        spans = list[Span]()
        for number, message in enumerate(messages):
            if is_assistant(message) and message.get("tool_calls"):
                before = render(messages[:number], prompts=True)
                after = render(messages[: number + 1], prompts=False)
                call = after.removeprefix(_common_start(before, after)).rstrip()
                start = text.find(
                    call, spans[-1][1] if spans else 0, plain[0][0] if plain else None
                )
                if start < 0:
                    return None
                spans.append((start, start + len(call)))
            elif is_assistant(message):
                spans.append(plain.pop(0))
        return spans

    def _end_mark(self, frame: str) -> str:
        """What a frame starts with, whether or not another turn follows, without its newline."""
        last, eos = self._probe[0], self._template.variables.get("eos_token")
        # What only the end of the whole text has, such as an eos_token, is no part of it.
        usual_end = _common_start(last, self._probe[2])
        mark = _FIRST_LINE.findall(_common_start(frame, usual_end or last))[0]
        if (tag := self._tag.match(frame)) and (usual := self._tag.match(last)):
            # A last turn may end with a tag of its own. Else this one is the next turn's header.
            if tag[0] != usual[0]:
                return tag[0] if self._tag.match(frame, tag.end()) else ""
            mark = mark if isinstance(eos, str) and eos in mark else tag[0]
        return "".join(mark.partition(eos)[:2]) if isinstance(eos, str) and eos else mark

    def _up_to_header(self, frame: str) -> str:
        """The model itself must say whatever follows the prompt, such as a block for thoughts."""
        before, header, rest = frame.rpartition(self._probe[1] or _BLANK)
        return before + header if header and rest.strip() else frame

    @functools.cached_property
    def _probe(self) -> tuple[str, str, str]:
        """What follows a last turn, the generation prompt, and what follows another turn."""
        render = self._template.render
        plain, prompted = (render([_QUESTION], prompts=each) for each in (False, True))
        prompt = prompted.removeprefix(_common_start(plain, prompted))
        for content in ("", list[Any]()):
            turn = _blank({"role": ASSISTANT, "content": content})
            if len(frames := render([_QUESTION, turn] * 2).split(_BLANK)) > 2:
                return frames[-1], prompt, frames[-2]
        raise BadConversation("has turns that the template leaves out")


def _blank(message: Message) -> Message:
    has_parts = isinstance(message.get("content"), list)
    content = [{"type": "text", "text": _BLANK}] if has_parts else _BLANK
    return {"role": message["role"], "content": content}


def _common_start(a: str, b: str) -> str:
    return a if b.startswith(a) else os.path.commonprefix([a, b])  # noqa: RUF071 - not paths


def _find_after(text: str, start: int, content: Any, frame: str) -> int:
    """The assistant may well have said the very words that follow its turn."""
    found = text.find(frame, start)
    if isinstance(content, str) and found >= 0:
        own = content.strip()
        if (place := text.find(own, start, found + len(own))) >= 0:
            return text.find(frame, place + len(own))
    return found
