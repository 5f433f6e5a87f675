"""`output.pack`, and packed batches as a language model takes them."""

import gzip
import itertools
import json
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.errors import DataError, RecipeError, UsageError
from shardmill.pipelines import packer, regroup
from tests.dataset.datasets import contents_under, problems_of
from tests.pipelines import small
from tests.transforms.ops.resources import GPT2, SMOLLM
from tests.transforms.rows.texts import prose, write

pytestmark = pytest.mark.usefixtures("folder")


def documents(lengths):
    ends = itertools.accumulate(lengths, initial=1)
    return [list(range(start, stop)) for start, stop in itertools.pairwise(ends)]


def build(lists, pack, **output):
    rows = ({"n": n, "a": own, "b": [-each for each in own]} for n, own in enumerate(lists))
    text = "".join(json.dumps(row) + "\n" for row in rows)
    keys = {"columns": dict.fromkeys("ab", "list<int64>")}
    output = {"path": "out", "pack": pack and {"columns": ["a", "b"], **pack}, **output}
    return small.build(text, "a.jsonl", overwrite=True, output=output, **keys)


def segments(rows, name="a"):
    found = []
    for row in rows:
        for number in range(1, row["segment_ids"].max() + 1):
            own = row["segment_ids"] == number
            assert row["positions"][own].tolist() == list(range(own.sum()))
            found.append(row[name][own].tolist())
    return found


LENGTHS = st.lists(st.integers(0, 25), max_size=60).map(lambda lengths: [*lengths, 7])


@pytest.mark.quick
@settings(max_examples=25)
@given(LENGTHS, st.sampled_from(["split", "truncate", "drop"]), st.sampled_from([None, 3]))
def test_whole_documents_are_all_accounted_for(lengths, too_long, window):
    lists = documents(lengths)
    result = build(lists, {"length": 10, "too_long": too_long, "window": window}, format="binary")
    expected = {
        "split": [own[n : n + 10] for own in lists for n in range(0, len(own), 10)],
        "truncate": [own[:10] for own in lists if own],
        "drop": [own for own in lists if 0 < len(own) <= 10],
    }[too_long]
    rows = shardmill.open("out")
    assert sorted(segments(rows)) == expected
    assert segments(rows, "b") == [[-each for each in own] for own in segments(rows)]
    dropped = sum(length > 10 for length in lengths) * (too_long == "drop")
    assert (result.rows_read, result.rows_filtered) == (len(lists), dropped)
    assert (result.rows_written, result.rows_packed) == (len(lists) - dropped, len(rows))
    assert problems_of("out") == []


@pytest.mark.quick
@settings(max_examples=25)
@given(LENGTHS, st.sampled_from([None, 4]))
def test_cutting_gives_the_loaders_rows(lengths, shuffle):
    build(documents(lengths), None, shuffle=shuffle)
    loaded = shardmill.open("out").pack(["a", "b"], 10, mode="cut", pad_values={"b": 7})
    expected, split = loaded.to_arrow(), loaded.count_dropped().get("split_documents", 0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(packer, "WINDOW_ROWS", 4)
        patch.setattr(regroup, "_MOST_WINDOW_ROWS", 3)
        pack = {"length": 10, "mode": "cut", "pad_values": {"b": 7}}
        result = build(documents(lengths), pack, shuffle=shuffle)
    assert shardmill.open("out").to_arrow().equals(expected)
    assert sum(result.notes.get("a", {}).values()) == split


@pytest.mark.parametrize("name", ["tfrecord", "parquet", "array_record"])
def test_packed_shards_work_like_any_others(name, cli):
    lists = documents([3, 4, 5, 6] * 50)
    build(lists, {"length": 18}, format=name, shuffle=0, shards=3)
    assert len(shardmill.open("out").files) == 3
    shardmill.merge(["out", "out"], "twice")
    assert sorted(segments(shardmill.open("twice"))) == sorted(lists * 2)
    assert problems_of("twice") == []
    assert f"packed into {len(shardmill.open('out'))}" in cli("inspect", "out").out
    assert cli("report", "out").code == 0


@pytest.mark.parametrize(
    ("pack", "error", "problem"),
    [
        ({"too_long": "error"}, DataError, "a row has 9 values"),
        ({"too_long": "drop"}, DataError, "no row is left"),
        ({"columns": ["n"]}, RecipeError, '"n" is int64. Name lists'),
        ({"columns": ["aa"]}, RecipeError, 'no feature "aa"'),
        ({"pad_values": {"a": "x"}}, RecipeError, "does not fit"),
        ({"mode": "cut", "too_long": "drop"}, RecipeError, "no use for"),
    ],
)
def test_what_cannot_be_packed_is_refused(pack, error, problem):
    with pytest.raises(error, match=problem):
        build(documents([9]), {"length": 4, **pack})


def test_next_tokens_stay_within_a_document():
    build([[5, 6, 7], [8, 9]], {"columns": "a", "length": 6, "mode": "cut"})
    (batch,) = shardmill.open("out").batch(1).next_tokens()
    assert batch["input_ids"].tolist() == [[5, 6, 7, 8, 9, 0]]
    assert batch["labels"].tolist() == [[6, 7, -100, 9, -100, -100]]
    seen = [np.flatnonzero(row).tolist() for row in batch["attention_mask"][0]]
    assert seen == [[0], [0, 1], [0, 1, 2], [3], [3, 4], [5]]
    with pytest.raises(UsageError, match="Call pack before batch"):
        shardmill.open("out").select("a").batch(1).next_tokens()


def build_chats(**output):
    turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "content": "one two " * 30}]
    write("a.jsonl", [turns] * 3, "messages")
    features = {"ids": {"from": "messages", "ops": [{"chat": {"pretrained": SMOLLM}}]}}
    recipe = small.recipe("a.jsonl", features=features, output={"path": "out", **output})
    shardmill.build(recipe, overwrite=True)
    return shardmill.open("out")


def test_no_piece_of_a_conversation_starts_with_a_label():
    loaded = list(build_chats().pack("ids", 50))
    for rows in (loaded, list(build_chats(pack={"columns": "ids", "length": 50}))):
        later = [own for own in segments(rows, "ids_labels") if own[1] >= 0]
        assert [own[0] for own in later] == [-100] * 3


def test_a_keras_model_trains_on_the_batches_as_they_are():
    import keras

    batches = build_chats(pack={"length": 128}).batch(3).next_tokens()
    shapes = {"input_ids": (128,), "position_ids": (128,), "attention_mask": (128, 128)}
    given = {name: keras.Input(shape, dtype="int32", name=name) for name, shape in shapes.items()}
    keras.utils.set_random_seed(0)
    x = keras.layers.Embedding(49152, 4)(given["input_ids"])
    x += keras.layers.Embedding(128, 4)(given["position_ids"])
    x = keras.layers.MultiHeadAttention(1, 4)(x, x, attention_mask=given["attention_mask"])
    model = keras.Model(given, keras.layers.Dense(49152)(x))
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-100)
    model.compile(keras.optimizers.Adam(0.1), loss)
    losses = model.fit(batches.to_tf("labels"), epochs=4, verbose=0).history["loss"]
    assert losses[0] == pytest.approx(np.log(49152), rel=0.01)
    assert losses[-1] < losses[0] - 0.2


def test_recipes_for_language_models_never_import_tensorflow():
    write("a.jsonl", map(prose, range(9)))
    write("test.jsonl", [prose(0)])
    tokens = [{"tokenizer": {"pretrained": GPT2}}, {"begin_end": {"end": 50256}}]
    chat = [{"chat": {"pretrained": SMOLLM}}]
    cut = {"truncate": {"length": 60}}
    recipe = small.recipe(
        "a.jsonl",
        rows=[
            {"language": {"keep": ["en", "unknown"], "min_share": 0.01}},
            *("quality", "dedup", "near_dedup"),
            {"decontaminate": {"source": {"jsonl": {"path": "test.jsonl"}}}},
        ],
        features={
            "tokens": {"from": "text", "ops": [*tokens, cut]},
            "ids": {"from": ["text", "text"], "ops": [*chat, cut]},
        },
        output={"path": "out", "shuffle": 0, "pack": {"columns": "tokens", "length": 64}},
    )
    Path("recipe.json").write_text(json.dumps(recipe))
    program = """if True:
        import sys, shardmill
        from shardmill.cli.main import main
        for command in ("check", "preview", "plan", "build"):
            assert not main([command, "recipe.json"])
        assert not (main(["report", "out"]) or main(["inspect", "out"]))
        shardmill.load_transform("out")({"text": ["one"]})
        list(shardmill.open("out").batch(2).next_tokens())
        print([name for name in sys.modules if name.startswith("tensorflow")])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True).endswith("[]\n")


def test_one_large_gzip_file_uses_several_threads_and_gives_the_same_shards(monkeypatch):
    write("plain.jsonl", (f"{n} {prose(n % 900)}" for n in range(20_000)))
    Path("a.jsonl.gz").write_bytes(gzip.compress(Path("plain.jsonl").read_bytes(), 1))
    threads, found, encode = [], [], packer.encode_in_parts

    def watched(*arguments):
        threads[-1].add(threading.current_thread().name.partition("_")[0])
        return encode(*arguments)

    monkeypatch.setattr("shardmill.pipelines.write.encode_in_parts", watched)
    recipe = small.recipe(sources=[{"jsonl": {"path": "a.jsonl.gz"}}], rows=["quality", "dedup"])
    for workers in (1, 3):
        threads.append(set())
        shardmill.build(recipe, workers=workers, overwrite=True)
        found.append(contents_under(Path("out/train")))
    assert threads == [{"shardmill-worker"}, {"shardmill-transform"}]
    assert found[0] == found[1]
    assert small.column("n") == list(range(20_000))
