"""Turns conversations into a chat model's ids, and into labels for the assistant's turns."""

import array
import datetime
import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa
from pydantic import Field

from shardmill.arrow.arrays import offsets_of, pack_lists
from shardmill.arrow.padding import NO_CLASS
from shardmill.arrow.types import is_list, is_text
from shardmill.errors import RecipeError, quote
from shardmill.options import PlainValue
from shardmill.transforms.chat.conversations import (
    ROLES_OF_COLUMNS,
    BadConversation,
    conversation_of,
    parsed,
    values_of,
)
from shardmill.transforms.chat.labels import labels_of
from shardmill.transforms.chat.template import ChatTemplate
from shardmill.transforms.chat.turns import TurnFinder
from shardmill.transforms.feature import Chain
from shardmill.transforms.op import NOTE, Given, Op, Result, Statistics, ValueType
from shardmill.transforms.ops.files import file_statistics, read_option_file
from shardmill.transforms.ops.lists import BeginEnd, Truncate
from shardmill.transforms.ops.tokenizer import PretrainedOp, encoder_in
from shardmill.transforms.pretrained import ModelFiles, without_truncation

_DEFAULT, _WITH_TOOLS = "default", "tool_use"


class Chat(PretrainedOp):
    """Gives the ids of `apply_chat_template` in `transformers`, and adds the feature `NAME_labels`.

    The labels are the same ids in the assistant's turns, their end marks included. They are -100
    elsewhere, as on headers and on the newline after an end mark. A later `truncate` cuts both
    alike. Rows that have no label, or none left, stay and are counted in the build's notes.

    `from` may name one column with OpenAI's list of `{role, content}` and any `tool_calls`, in
    which a turn with `weight: 0` gets no labels. The column may also have ShareGPT's list of
    `{from, value}` with any `function_call` and `observation`, or either list as JSON text. Two
    columns are a prompt and a response, as texts or as lists of messages, or else a system prompt
    and a conversation that the assistant does not begin. Three are a system prompt, a prompt and a
    response. A system prompt may be null, and any other null is a bad row.

    From a source of JSON, tool calls and tools keep the order of their keys, their nulls and their
    numbers as written. Parquet's structs cannot, so there a null counts as an absent key.

    The template runs in Jinja's sandbox, and is stored with the transform. If it asks for today's
    date, it gets that of the build, also at serving. A conversation that it refuses is a bad row.
    To find the assistant's turns, shardmill renders the conversation once more with those left
    blank, so a template needs no `{% generation %}` marks. Where it has them, nothing outside them
    is labelled. A row whose turns can be found in neither way is a bad row.

    The ids are those of the model's `tokenizer.json`, as `PreTrainedTokenizerFast` gives them. For
    some models, such as SmolLM2, `AutoTokenizer` in `transformers` 5 splits digits in its own way,
    and differs where several spaces or newlines come before a digit.

    At serving, a response, a system prompt and the tools may be left out. A prompt that `truncate`
    would cut off is an error.
    """

    name = "chat"
    combines = True
    outputs = ("ids", "labels")
    in_graph_alternative = "Serve it with load_transform."

    template: str | None = None
    """Jinja's text, or a file of that, in place of the model's own template."""
    tools: str | None = None
    """A column with each conversation's list of tools."""
    variables: dict[str, PlainValue] = Field({})
    """Further ones for the template, such as `enable_thinking`."""

    @property
    def refuses(self) -> bool:
        return True

    def other_columns(self) -> tuple[str, ...]:
        return (self.tools,) if self.tools else ()

    def applies_to_outputs(self, later: Op) -> bool:
        if isinstance(later, BeginEnd):
            raise RecipeError("a chat template has its own marks. Take begin_end out.")
        return isinstance(later, Truncate)

    def check_input(self, given: Given) -> None:
        kinds = given.type.kind, *given.others
        if len(kinds) - len(self.other_columns()) > len(ROLES_OF_COLUMNS):
            raise RecipeError("chat takes a system prompt, a prompt and a response at most.")
        for kind in kinds:
            inner = kind.value_type if is_list(kind) else None
            has_objects = inner and (pa.types.is_struct(inner) or pa.types.is_null(inner))
            if not (is_text(kind) or pa.types.is_null(kind) or has_objects):
                advice = "Name such a column, or declare this one as string under columns."
                raise self.refusal("lists of messages, or text", Given(ValueType(kind)), advice)

    def result(self, given: Given) -> ValueType:
        ids = self.ids_type(given)
        labels = replace(ids, pad_id=NO_CLASS, are_labels=True)
        return ValueType.of_outputs(dict(zip(self.outputs, (ids, labels), strict=True)))

    def load(self, base: str) -> Statistics:
        import jinja2

        files = ModelFiles(self.pretrained, self.revision, base)
        stored = file_statistics(
            without_truncation(files.tokenizer), {"tokens": files.encoder.size}
        )
        sources = self._sources(files)
        # It is kept, so that serving gives the text that the model was trained on.
        is_dated = any("strftime_now" in each for each in sources.values())
        today = datetime.date.today().isoformat() if is_dated else None
        chat = {"templates": sources, "variables": files.special_tokens(), "today": today}
        assert stored.table is not None
        stored = replace(stored, table=stored.table.append_column("chat", [json.dumps(chat)]))
        try:
            self._templates(stored)
        except jinja2.TemplateSyntaxError as error:
            problem = f"line {error.lineno} of the chat template is wrong: {quote(error.message)}."
            raise RecipeError(problem, ("template" if self.template else "pretrained",)) from None
        return stored

    def _sources(self, files: ModelFiles) -> dict[str, str]:
        if self.template and ("{{" in self.template or "{%" in self.template):
            return {_DEFAULT: self.template}
        if self.template:
            return {_DEFAULT: _text(read_option_file(self.template, files.base, "template"))}
        if own := files.read("chat_template.jinja"):
            other = self.tools and files.read(f"additional_chat_templates/{_WITH_TOOLS}.jinja")
            return {_DEFAULT: _text(own)} | ({_WITH_TOOLS: _text(other)} if other else {})
        found = files.settings("tokenizer_config.json").get("chat_template") or []
        named = (
            {_DEFAULT: found}
            if isinstance(found, str)
            else {each["name"]: each["template"] for each in found}
        )
        if _DEFAULT not in named:
            raise RecipeError(
                f"{quote(self.pretrained)} has no chat template. Name an instruction-tuned model, "
                "or give one as template.",
                ("pretrained",),
            )
        return {name: named[name] for name in (_DEFAULT, _WITH_TOOLS) if name in named}

    def _templates(self, statistics: Statistics) -> dict[str, ChatTemplate]:
        chat = json.loads(statistics["chat"][0].as_py())
        variables = chat["variables"] | self.variables
        return {
            name: ChatTemplate(source, variables, chat["today"])
            for name, source in chat["templates"].items()
        }

    def prepare(self, given: Given) -> Callable[[Sequence[pa.Array]], Result]:
        assert given.statistics is not None
        encoder, templates = encoder_in(given.statistics), self._templates(given.statistics)
        finders = {each: TurnFinder(each, encoder.added_tokens) for each in templates.values()}

        def encode(values: Sequence[Any]) -> tuple[list[int], list[int], bool]:
            """Also says whether the template has no place for the row's tools or calls."""
            tools = (
                parsed(values[-1] or None, "has tools that are not JSON") if self.tools else None
            )
            messages = conversation_of(values[: len(values) - len(self.other_columns())])
            template = templates.get(
                _DEFAULT if tools is None else _WITH_TOOLS, templates[_DEFAULT]
            )
            text = template.render(messages, tools, given.prompts)
            spans = finders[template].turns(text, messages, tools, given.prompts)
            try:
                ids = encoder.encode(text)
            except (UnicodeError, TypeError):
                raise BadConversation("has half of a surrogate pair, which is no text") from None
            has_calls = any(each.get("tool_calls") for each in messages)
            uses = {"tools": tools, "tool_calls": has_calls}
            is_lost = any(used and name not in template.source for name, used in uses.items())
            return ids, labels_of(encoder, text, ids, spans), is_lost

        def run(columns: Sequence[pa.Array]) -> Result:
            ids, labels, faults = array.array("q"), array.array("q"), {}
            lengths, are_lost = np.zeros((2, len(columns[0])), np.int64)
            for row, values in enumerate(zip(*map(values_of, columns), strict=True)):
                try:
                    own, own_labels, are_lost[row] = encode(values)
                except BadConversation as error:
                    faults[row] = str(error)
                    continue
                ids.fromlist(own)
                labels.fromlist(own_labels)
                lengths[row] = len(own)
            offsets, both = offsets_of(lengths), [np.frombuffer(a, np.int64) for a in (ids, labels)]
            notes = {
                f"{NOTE}rows have no label ({self.name})": (
                    np.diff(offsets_of(both[1] != NO_CLASS)[offsets]) == 0
                ),
                f"{NOTE}rows have tools that the template leaves out ({self.name})": are_lost,
            }
            lists = [pack_lists(pa.array(each), offsets) for each in both]
            return Result(pa.StructArray.from_arrays(lists, self.outputs), notes, faults)

        return run


def takes_conversations(chain: Chain) -> bool:
    return bool(chain.steps) and isinstance(chain.steps[0].op, Chat)


def json_columns(chain: Chain) -> tuple[str, ...]:
    """Those of a chain that takes conversations in which any text is JSON."""
    alone = chain.from_columns if len(chain.from_columns) == 1 else ()
    return *alone, *chain.steps[0].op.other_columns()


def _text(data: bytes) -> str:
    try:
        return data.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise RecipeError("the chat template is not UTF-8. Save it as that.") from None
