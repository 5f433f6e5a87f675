"""`chat`, against `transformers`."""

import json
import random
import re
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.errors import DataError, RecipeError, UsageError
from tests import with_transformers
from tests.pipelines import small
from tests.transforms.ops.chat_templates import CHATML_WITH_TOOLS, STYLES, unmarked
from tests.transforms.ops.resources import GPT2, SMOLLM

pytestmark = pytest.mark.usefixtures("folder")

WORDS = ["Hi", "the mill", "42", "é", "磨坊", "😀", "?!", '"so."', "\n", "\n\n", " ", " ", " ", "-"]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def random_conversations(count):
    rng = random.Random(0)

    def text():
        return "a" + "".join(rng.choices(WORDS, k=rng.randint(0, 9))) + rng.choice("b.?")

    for _ in range(count):
        roles = ["system"] * rng.randint(0, 1) + ["user", "assistant"] * rng.randint(1, 4)
        yield [said(role, text()) for role in roles[: len(roles) - (rng.random() < 0.2)]]


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


HELLO = [said("user", "Hello"), said("assistant", "Hi there.")]
CONVERSATIONS = [
    *random_conversations(60),
    [said("user", "same"), said("assistant", "same")] * 3,
    [*HELLO, said("user", "Why?"), said("assistant", "Because.", reasoning="Let me see.")],
    # The assistant plays out the turn that follows.
    [HELLO[0], said("assistant", "Say\n\n### Instruction:\nHello\n\n### Response:\nto me"), *HELLO],
]
TOOLS = [{"name": "weather", "parameters": {"unit": {"type": ["string", "null"]}, "city": {}}}]
WITH_TOOLS = [
    [
        said("user", "Warm?"),
        {"role": "assistant", "content": None, "tool_calls": [call("weather", **arguments)] * 2},
        said("tool", "21"),
        said("assistant", "Yes."),
    ]
    for arguments in (
        {"city": "Köln <3", "unit": None, "days": 1},
        {"days": 1.5, "unit": "C", "city": {"x": 1}},
    )
]


def references(cases):
    """For each case and conversation, the ids, and the labels that the template's marks give."""
    from transformers import PreTrainedTokenizerFast

    tokenizer, found = PreTrainedTokenizerFast.from_pretrained(SMOLLM), []
    for template, conversations, options in cases:
        found.append([])
        for messages in conversations:
            own = template and unmarked(template)
            ids = tokenizer.apply_chat_template(messages, chat_template=own, **options)["input_ids"]
            marked = template or CHATML_WITH_TOOLS
            if not template and messages[0]["role"] != "system":
                system = "You are a helpful AI assistant named SmolLM, trained by Hugging Face"
                messages = [said("system", system), *messages]
            text = tokenizer.apply_chat_template(
                messages, chat_template=marked, tokenize=False, **options
            )
            inside = [n % 2 for n, part in enumerate(re.split("[«»]", text)) for _ in part]
            encoded = tokenizer.backend_tokenizer.encode(re.sub("[«»]", "", text))
            assert encoded.ids == ids
            labels = [
                each if any(inside[start:end]) else -100
                for each, (start, end) in zip(ids, encoded.offsets, strict=True)
            ]
            found[-1].append([ids, labels])
    return found


CASES = {
    "own": (None, CONVERSATIONS, {}),
    **{name: (style, CONVERSATIONS, {"mood": "calm"}) for name, style in STYLES.items()},
    "tools": (CHATML_WITH_TOOLS, WITH_TOOLS, {"tools": TOOLS}),
    "calls": (STYLES["channels"], [WITH_TOOLS[0] * 2], {}),
    "prompt": (None, [HELLO[:1], [*HELLO, HELLO[0]]], {"add_generation_prompt": True}),
    "hello": (None, [HELLO, [said("system", "Be kind."), *HELLO]], {}),
}


@pytest.fixture(scope="module")
def expected():
    return dict(zip(CASES, with_transformers.call(references, list(CASES.values())), strict=True))


def build(table, columns="messages", later=(), chat=None, path="a.jsonl", **keys):
    if path.endswith(".parquet"):
        pq.write_table(pa.Table.from_pylist(table), path)
    else:
        Path(path).write_text("".join(json.dumps(row) + "\n" for row in table))
    ops = [{"chat": {"pretrained": SMOLLM, **(chat or {})}}, *later]
    recipe = small.recipe(path, features={"ids": {"from": columns, "ops": ops}}, **keys)
    return shardmill.build(recipe, overwrite=True)


def built():
    return list(map(list, zip(small.column("ids"), small.column("ids_labels"), strict=True)))


def served(columns, **options):
    found = shardmill.load_transform("out")(columns, masks=True, **options)
    both = zip(found["ids"], found["ids_labels"], found["ids_mask"], strict=True)
    return [[ids[mask].tolist(), labels[mask].tolist()] for ids, labels, mask in both]


@pytest.mark.parametrize("style", ["own", *STYLES])
def test_ids_and_labels_in_each_style(style, expected):
    template = STYLES.get(style) and unmarked(STYLES[style])
    chat = {"template": template, "variables": {"mood": "calm"}}
    build([{"messages": each} for each in CONVERSATIONS], chat=chat)
    assert built() == expected[style]
    assert served({"messages": CONVERSATIONS}) == expected[style]


@pytest.mark.parametrize("rows", [[], [{"filter": {"where": "len(messages) > 1"}}]])
def test_tool_calls_keep_their_keys_order_nulls_and_numbers(rows, expected):
    Path("chat.jinja").write_text(unmarked(CHATML_WITH_TOOLS))
    chat = {"template": "chat.jinja", "tools": "tools"}
    build([{"messages": each, "tools": TOOLS} for each in WITH_TOOLS] * 40, chat=chat, rows=rows)
    Path("chat.jinja").unlink()
    assert built() == expected["tools"] * 40
    assert served({"messages": WITH_TOOLS, "tools": [TOOLS] * 2}) == expected["tools"]


def test_calls_are_found_where_a_template_insists_on_them(expected):
    build([{"messages": WITH_TOOLS[0] * 2}], chat={"template": unmarked(STYLES["channels"])})
    assert built() == expected["calls"]


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet"])
def test_the_steps_for_text_see_what_is_said(path):
    question = "How many sacks\nof grain can\nthe miller grind\nbetween dawn and dusk?"
    Path("quiz.jsonl").write_text(json.dumps({"messages": question.replace("\n", " ")}))
    source = {"jsonl": {"path": "quiz.jsonl"}}
    steps = [{"decontaminate": {"column": "messages", "source": source}}]
    steps.append({"near_dedup": {"column": "messages"}})
    rows = [{"messages": each} for each in ([said("user", question), HELLO[1]], HELLO, HELLO)]
    assert build(rows, path=path, rows=steps).rows_written == 1
    with pytest.raises(RecipeError, match="has the text of JSON"):
        build([{"messages": json.dumps(HELLO)}], path=path, rows=steps)


@pytest.mark.parametrize("path", ["a.jsonl", "a.parquet"])
def test_each_layout_gives_the_same_rows(path, expected):
    names = {"user": "human", "assistant": "gpt", "system": "system"}
    shared = [
        [{"from": names[m["role"]], "value": m["content"]} for m in c] for c in CASES["hello"][1]
    ]
    texts = [{"s": system, "q": "Hello", "a": "Hi there."} for system in (None, "Be kind.")]
    lists = [{"q": each[:-1], "a": each[-1:]} for each in CASES["hello"][1]]
    for rows, columns in (
        ([{"messages": each} for each in CASES["hello"][1]], "messages"),
        ([{"messages": json.dumps(each)} for each in CASES["hello"][1]], "messages"),
        ([{"conversations": each} for each in shared], "conversations"),
        (lists, ["q", "a"]),
        ([{"s": system, "c": HELLO} for system in (None, "Be kind.")], ["s", "c"]),
        (texts, ["s", "q", "a"]),
    ):
        build(rows, columns, path=path)
        assert built() == expected["hello"]
    assert served({"q": ["Hello"]}, add_generation_prompt=True) == expected["prompt"][:1]


def test_serving_adds_the_generation_prompt(expected):
    build([{"messages": HELLO}], path="a.parquet")
    assert (
        served({"messages": CASES["prompt"][1]}, add_generation_prompt=True) == expected["prompt"]
    )
    assert served({"messages": [HELLO]}) == expected["hello"][:1]
    with pytest.raises(UsageError, match="Put it in a list"):
        served({"messages": HELLO})


@pytest.mark.parametrize(("keep", "part"), [("start", slice(40)), ("end", slice(-40, None))])
def test_a_cut_keeps_ids_and_labels_aligned_and_counts_rows_without_any(keep, part, expected):
    rows = [{"messages": each} for each in CONVERSATIONS]
    notes = build(rows, later=[{"truncate": {"length": 40, "keep": keep}}]).notes["ids_labels"]
    cut = [[ids[part], labels[part]] for ids, labels in expected["own"]]
    assert built() == cut
    before, after = (sum(max(row[1]) < 0 for row in own) for own in (expected["own"], cut))
    assert notes["rows have no label (chat)"] == before > 0
    assert notes.get("rows have no label left (truncate)", 0) == after - before
    assert after > before or keep == "end"
    if keep == "start":
        with pytest.raises(DataError, match="would cut off its prompt"):
            served({"messages": [HELLO * 9]}, add_generation_prompt=True)


def test_a_turn_with_no_weight_has_no_labels():
    build([{"messages": [HELLO[0], HELLO[1] | {"weight": weight}]} for weight in (0, 1)])
    assert [max(labels) > 0 for _, labels in built()] == [False, True]


@pytest.mark.parametrize(
    ("messages", "reason"),
    [
        (None, "is not a conversation"),
        ("Hello", "is not a conversation"),
        ([], "has no messages"),
        ([{"content": "x"}], "has a message with no role"),
        ([{"role": "user", "text": "x"}], "has a message with no content"),
        ([{"from": "narrator", "value": "x"}], 'has a turn from "narrator"'),
        ([HELLO[1]], "is refused by the chat template: Roles must alternate"),
    ],
)
def test_a_bad_conversation_is_a_located_bad_row(messages, reason):
    rows = [{"messages": HELLO}, {"messages": messages}]
    chat = {"template": unmarked(STYLES["instructions"])}
    with pytest.raises(DataError, match=f"a.jsonl:2: .*{reason}"):
        build(rows, chat=chat)
    result = build(rows, chat=chat, bad_rows={"max": 1})
    assert (result.rows_written, result.rows_rejected) == (1, 1)


@pytest.mark.parametrize(
    "template",
    ["{{ messages.__class__.__mro__ }}", "{{ messages.append(1) }}", "{% include 'a.jsonl' %}"],
)
def test_a_template_runs_in_the_sandbox(template):
    with pytest.raises(DataError, match="is refused by the chat template"):
        build([{"messages": HELLO}], chat={"template": template})


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"chat": {"pretrained": GPT2}}, "has no chat template"),
        ({"chat": {"template": "{% for %}"}}, "line 1 of the chat template is wrong"),
        ({"later": [{"begin_end": {"end": 2}}]}, "Take begin_end out"),
        ({"columns": "n", "path": "a.parquet"}, "takes lists of messages, or text"),
    ],
)
def test_a_wrong_recipe_is_refused(options, problem):
    with pytest.raises(RecipeError, match=problem):
        build([{"messages": HELLO, "n": 1}], **options)


def train_on_packed_rows():
    """A packed row's loss is that of its conversations alone."""
    import torch
    from transformers import LlamaConfig, LlamaForCausalLM

    output = {"path": "out", "pack": {"length": 256}}
    build([{"messages": each} for each in CONVERSATIONS[:8]], output=output)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=49152, num_hidden_layers=1, initializer_range=1.0, **sizes)
    model = LlamaForCausalLM(config)
    (batch,) = shardmill.open("out").batch(100).for_transformers().to_torch()
    packed = model(**batch).loss.item()
    build([{"messages": each} for each in CONVERSATIONS[:8]])
    alone = [[torch.tensor([own]) for own in row] for row in built() if max(row[1]) > 0]
    counts = [(labels >= 0).sum().item() for _, labels in alone]
    losses = [model(input_ids=ids, labels=labels).loss.item() for ids, labels in alone]
    mean = sum(n * loss for n, loss in zip(counts, losses, strict=True)) / sum(counts)
    return len(batch["labels"]), packed, mean, built()


def test_a_model_of_transformers_keeps_packed_conversations_apart(expected):
    rows, packed, alone, ids = with_transformers.call(train_on_packed_rows)
    assert rows < 5
    assert packed == pytest.approx(alone, rel=1e-4)
    assert ids == expected["own"][:8]
