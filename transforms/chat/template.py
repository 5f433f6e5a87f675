"""Runs a chat template as `transformers` does."""

import datetime
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from shardmill.errors import printable
from shardmill.transforms.chat.conversations import BadConversation, Message

Span = tuple[int, int]

# Noncharacters, which Unicode keeps for a program's own use.
_OPENS, _CLOSES = "\ufdd0\ufdd2", "\ufdd0\ufdd3"
_GENERATION_TAG = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


class ChatTemplate:
    """It runs in Jinja's sandbox. Several threads may use it."""

    def __init__(self, source: str, variables: Mapping[str, Any], today: str | None) -> None:
        """Raises Jinja's `TemplateSyntaxError`."""
        self.source = source
        self.variables = variables
        self._today = today
        self._plain = self._compile("{}")

    def _compile(self, generation: str) -> Any:
        """`generation` formats what lies between the tags that mark it."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters.update(tojson=_to_json, generation=generation.format)
        environment.globals.update(raise_exception=_refuse, strftime_now=self._format_today)
        return environment.from_string(
            _GENERATION_TAG.sub(
                lambda tag: f"{tag[1]}{'endfilter' if tag[2] else 'filter generation'}{tag[3]}",
                self.source,
            )
        )

    def _format_today(self, form: str) -> str:
        return datetime.date.fromisoformat(self._today or "").strftime(form)

    def render(self, messages: Sequence[Message], tools: Any = None, prompts: bool = False) -> str:
        return self._run(self._plain, messages, tools, prompts)

    def _run(self, compiled: Any, messages: Sequence[Message], tools: Any, prompts: bool) -> str:
        given = {"messages": messages, "tools": tools, "add_generation_prompt": prompts}
        try:
            return compiled.render({"documents": None, **self.variables, **given})
        except Exception as error:
            reason = printable(str(error).rstrip(".!")[:300])
            advice = "\nGive the op that under variables" * reason.endswith("_token' is undefined")
            raise BadConversation(f"is refused by the chat template: {reason}{advice}") from None

    def marked(self, messages: Sequence[Message], tools: Any, prompts: bool) -> list[Span] | None:
        """What the template itself marks as generated, if it has such marks."""
        if not _GENERATION_TAG.search(self.source):
            return None
        spans, end = [], 0
        for part in self._run(self._marking, messages, tools, prompts).split(_CLOSES)[:-1]:
            before, _, inside = part.partition(_OPENS)
            spans.append((end + len(before), end := end + len(before) + len(inside)))
        return spans

    @functools.cached_property
    def _marking(self) -> Any:
        return self._compile(f"{_OPENS}{{}}{_CLOSES}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | None = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape for HTML, and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _refuse(reason: str) -> None:
    raise ValueError(reason)
