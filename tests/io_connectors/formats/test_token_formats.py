"""`megatron` and `array_record`, read by Megatron-Core, by Grain and by the loader."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

import shardmill
from shardmill.errors import DataError, DatasetError, RecipeError
from tests.dataset.datasets import problems_of
from tests.pipelines import small
from tests.transforms.ops.resources import GPT2
from tests.transforms.rows.texts import prose, write

pytestmark = pytest.mark.usefixtures("folder")

MEGATRON = """
import json, sys
from megatron.core.datasets.indexed_dataset import IndexedDataset

found = []
for path in sys.argv[1:]:
    own = IndexedDataset(path.removesuffix(".bin"))
    assert own.document_indices.tolist() == list(range(len(own) + 1))
    found += [[own[n].dtype.name, own[n].tolist()] for n in range(len(own))]
print(json.dumps(found))
"""
GRAIN = """
import json, sys
import grain
from tensorflow.core.example.example_pb2 import Example

source = grain.sources.ArrayRecordDataSource(sys.argv[1:])
rows = (Example.FromString(source[n]).features.feature for n in range(len(source)))
print(json.dumps([list(row["tokens"].int64_list.value) for row in rows]))
"""
TEXTS = [prose(n, sentences=n % 40) for n in range(300)]


def read_with(program, *patterns):
    """In a process of its own, since PyTorch's Triton crashes if it is loaded after TensorFlow."""
    paths = [path for pattern in patterns for path in sorted(Path().glob(pattern))]
    printed = subprocess.check_output([sys.executable, "-c", program, *paths], text=True)
    return json.loads(printed.splitlines()[-1])


def build_texts(**output):
    write("a.jsonl", TEXTS)
    ops = [{"tokenizer": {"pretrained": GPT2, "add_eos": True}}]
    keys = {"features": {"tokens": {"from": "text", "ops": ops}}}
    shardmill.build(small.recipe("a.jsonl", output={"path": "out", **output}, **keys))
    encodings = tokenizers.Tokenizer.from_pretrained(GPT2).compile().encode_batch(TEXTS)
    return [[*each.ids, 50256] for each in encodings]


def build_lists(lists, **output):
    text = "".join(json.dumps({"tokens": each}) + "\n" for each in lists)
    keys = {"columns": {"tokens": "list<int64>"}, "output": {"path": "out", **output}}
    return small.build(text, "a.jsonl", overwrite=True, **keys)


def test_megatron_core_opens_the_shards_and_their_copies():
    expected = build_texts(format="megatron", shard_size="50kB")
    assert len(shardmill.open("out").files) > 3
    assert small.column("tokens") == expected
    shardmill.merge(["out"], "merged")
    shardmill.reshard("out", "shuffled", shuffle=1, shards=2)
    shuffled = shardmill.open("shuffled").to_arrow()["tokens"].to_pylist()
    assert sorted(shuffled) == sorted(expected) != shuffled
    build_lists(wide := [[70_000, 1], [], [-1]], format="megatron", path="wide")
    found = read_with(
        MEGATRON, *(f"{n}/train/*.bin" for n in ("out", "merged", "shuffled", "wide"))
    )
    short = [["uint16", ids] for ids in (*expected, *expected, *shuffled)]
    assert found == short + [["int32", ids] for ids in wide]


def test_a_rebuild_leaves_only_whole_pairs():
    for lists in ([[1, 2], [3]], [[1], [2, 3]]):
        build_lists(lists, format="megatron")
        data, index = sorted(Path("out/train").iterdir())
        assert (data.stem, data.suffix, index.suffix) == (index.stem, ".bin", ".idx")
        assert small.column("tokens") == lists
    index.write_bytes(index.read_bytes()[::-1])
    assert [index.name in problem for problem in problems_of("out")] == [True]
    data.write_bytes(data.read_bytes()[::-1])
    with pytest.raises(DatasetError, match="fails its checksum"):
        small.column("tokens")


@pytest.mark.parametrize(("lists", "problem"), [([None], "has a null"), ([[2**31]], "cannot hold")])
def test_what_megatron_cannot_hold_is_refused(lists, problem):
    with pytest.raises(DataError, match=problem):
        build_lists([[1], *lists], format="megatron")
    with pytest.raises(RecipeError, match="one list of token ids a row"):
        build_lists([[1]], format="megatron", pack={"length": 4})


def test_grain_opens_array_records():
    expected = build_texts(format="array_record", shard_size="200kB")
    assert len(shardmill.open("out").files) > 1
    assert read_with(GRAIN, "out/train/*") == expected == small.column("tokens")


@pytest.mark.quick
@settings(max_examples=30)
@given(
    st.lists(
        st.integers(0, 99) | st.integers(65_300, 65_500) | st.just(140_000), min_size=1, max_size=6
    )
)
def test_array_records_come_back_wherever_a_block_cuts_them(sizes):
    lists = [(np.arange(size) % 100).tolist() for size in sizes]
    build_lists(lists, format="array_record")
    assert [row["tokens"].tolist() for row in shardmill.open("out")] == lists
