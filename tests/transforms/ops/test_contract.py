"""For every op, the shards, `load_transform` and the export agree bit for bit."""

import itertools
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

import shardmill
from shardmill.arrow.arrays import pack_tensors
from shardmill.transforms.op import OPS, ArrowOp
from shardmill.transforms.ops.media import MediaOp
from tests.transforms.ops.resources import BERT, SENTENCES, write_sentencepiece
from tests.transforms.ops.test_text import AWKWARD

ROWS = 1003
BATCH_SIZES = {1: 12, 7: 49, 1000: ROWS}
"""And how many rows go through at each size."""

EXAMPLES = {
    "begin_end": ("text", ["words", {"begin_end": {"begin": "<s>", "end": "</s>"}}, "vocabulary"]),
    "bert_words": ("text", [{"bert_words": {"lowercase": True}}]),
    "bucketize": (["number", "count"], ["bucketize"]),
    "bytes": ("text", ["bytes"]),
    "cast": ("numbers", ["z_score", {"cast": {"to": "float16", "round": True}}]),
    "characters": ("text", ["words", "characters", "vocabulary"]),
    "clip": ("number", [{"clip": {"min": -1, "max_quantile": 0.9}}]),
    "cross": (["city", "count"], [{"cross": {"buckets": 99}}]),
    "date_part": ("time", [{"date_part": {"part": "weekday"}}, "one_hot"]),
    "fill_missing": ("count", [{"fill_missing": {"with": "median", "indicator": True}}]),
    "frequency": ("count", ["frequency"]),
    "hash": ("city", [{"hash": {"buckets": 9}}]),
    "is_missing": ("city", ["is_missing"]),
    "l2_normalize": ("numbers", ["l2_normalize"]),
    "label": ("class", ["label"]),
    "length": ("text", ["length"]),
    "log1p": ("count", ["log1p"]),
    "lowercase": ("text", ["lowercase"]),
    "min_max": ("grid", ["min_max"]),
    "multi_hot": ("text", ["words", {"vocabulary": {"size": 9}}, "multi_hot"]),
    "ngrams": ("text", ["words", "ngrams"]),
    "normalize": ("text", [{"normalize": {"form": "NFKC"}}]),
    "one_hot": ("city", ["vocabulary", "one_hot"]),
    "pick": ("place", [{"pick": {"output": "floor"}}, "z_score"]),
    "python": ("text", ["lowercase", {"python": {"function": "own:backwards"}}, "words"]),
    "regex_find": ("text", [{"regex_find": {"pattern": r"\w+"}}]),
    "regex_replace": ("text", [{"regex_replace": {"pattern": r"\s", "replacement": "_"}}]),
    "regex_split": ("text", [{"regex_split": {"pattern": "[aeiou]"}}]),
    "robust_scale": ("number", [{"clip": {"max": 99}}, "robust_scale"]),
    "row_mean": ("grid", ["row_mean"]),
    "row_z_score": ("numbers", ["row_z_score"]),
    "sentencepiece": ("text", [{"sentencepiece": {"file": "pieces.model", "add_bos": True}}]),
    "strip_accents": ("text", ["strip_accents"]),
    "target_mean": ("city", [{"target_mean": {"target": "number"}}]),
    "tf_idf": ("text", ["words", "vocabulary", "tf_idf"]),
    "tokenizer": (
        "text",
        ["trim", {"tokenizer": {"pretrained": BERT}}, {"truncate": {"length": 5}}],
    ),
    "trim": ("text", ["trim"]),
    "truncate": ("numbers", [{"truncate": {"length": 2}}]),
    "vocabulary": ("count", [{"vocabulary": {"oov_buckets": 2}}]),
    "wordpiece": ("text", [{"wordpiece": {"size": 80}}]),
    "words": ("text", ["words"]),
    "z_score": ("number", [{"clip": {"min": 0, "max": 99}}, "log1p", {"z_score": {"by": "city"}}]),
}
FEATURES = {name: {"from": source, "ops": ops} for name, (source, ops) in EXAMPLES.items()}
FEATURES |= {"kept": {"from": "number"}, "vector": {"from": ["number", "count"]}}
ALL = [*FEATURES, "fill_missing_missing"]
MASKS = ["bytes_mask", "sentencepiece_mask"]
IN_GRAPH = [name for name in ALL if not issubclass(OPS.built_in.get(name, object), ArrowOp)]


def table(seed):
    """Each seed has values that the others lack."""
    random = np.random.default_rng(seed)

    def some_null(values, kind=None):
        return pa.array([None if random.random() < 0.15 else each for each in values], kind)

    texts = [*AWKWARD, *SENTENCES, f"only in{seed}"]
    lists = [
        some_null(random.normal(size=n)).to_pylist() for n in random.integers(0, 70, ROWS) // 9
    ]
    return pa.table(
        {
            "text": some_null(texts[n] for n in random.integers(0, len(texts), ROWS)),
            "city": some_null(random.choice(["new york", "", f"town {seed}"], ROWS).tolist()),
            "class": random.choice(["x", "y"], ROWS),
            "number": some_null([np.nan, np.inf, *random.normal(seed, 9, ROWS - 2)]),
            "count": some_null(random.integers(seed, 30 + seed, ROWS), pa.int32()),
            "numbers": some_null(lists, pa.list_(pa.float64())),
            "grid": pack_tensors(some_null(random.random(ROWS * 6), pa.float32()), ROWS, (2, 3)),
            "place": some_null({"floor": int(n)} for n in random.integers(0, 9, ROWS)),
            "time": some_null(random.integers(0, 2**40, ROWS).tolist(), pa.timestamp("ms")),
        }
    )


def slices():
    return [(n, size) for size, rows in BATCH_SIZES.items() for n in range(0, rows, size)]


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    write_sentencepiece(folder)
    (folder / "own.py").write_text(
        "def backwards(texts):\n    return [t and t[::-1] for t in texts]\n"
    )
    sources = []
    for seed, split in enumerate(["train", "test"]):
        parquet.write_table(table(seed), folder / f"{split}.parquet")
        sources.append({"parquet": {"path": f"{split}.parquet", "split": split}})
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        shardmill.build({"sources": sources, "features": FEATURES, "output": {"path": "out"}})
    (folder / "pieces.model").unlink()
    return shutil.move(folder / "out", folder / "moved")


@pytest.fixture(scope="module")
def from_shards(dataset):
    rows = shardmill.open(dataset, split="test")
    by_size = {size: list(itertools.islice(rows.batch(size), 12)) for size in BATCH_SIZES}
    return [by_size[size][start // size] for start, size in slices()]


@pytest.fixture(scope="module")
def served(dataset):
    transform, rows = shardmill.load_transform(dataset, allow_code=True), table(1)
    return [transform(rows.slice(*each).to_pydict()) for each in slices()]


@pytest.fixture(scope="module")
def exported(dataset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    shardmill.load_transform(dataset).export(folder / "model", features=IN_GRAPH)
    rows = table(1)
    rows = rows.set_column(rows.schema.get_field_index("time"), "time", rows["time"].cast("int64"))
    batches = [rows.slice(*each).to_pydict() for each in slices()]
    (folder / "in").write_bytes(pickle.dumps(batches))
    script = Path(__file__).with_name("plain_tensorflow.py")
    subprocess.run([sys.executable, script, folder], check=True)
    return pickle.loads((folder / "out").read_bytes())


def bits(array):
    if array.dtype != object:
        return array.dtype, array.shape, np.where(array != array, 77, array).tobytes()
    spelt = (b"\xff<null>" if each is None else each for each in array.reshape(-1))
    return array.shape, [each.encode() if isinstance(each, str) else each for each in spelt]


def test_every_op_has_an_example():
    # Nulls are bad rows for chat and for images and sounds, which have tests of the same kind.
    ops = ((name, op) for name, op in OPS.built_in.items() if not issubclass(op, MediaOp))
    names = [name for name, op in ops if not op.is_internal and name != "chat"]
    assert list(EXAMPLES) == names


@pytest.mark.parametrize("name", ALL + MASKS)
def test_serving_equals_the_shards(name, served, from_shards):
    for one, other in zip(served, from_shards, strict=True):
        assert bits(one[name]) == bits(other[name])


@pytest.mark.parametrize("name", IN_GRAPH + MASKS)
def test_the_export_equals_the_shards(name, exported, from_shards):
    for one, other in zip(exported, from_shards, strict=True):
        assert bits(one[name]) == bits(other[name])


def test_no_rows_give_no_rows(dataset):
    result = shardmill.load_transform(dataset, allow_code=True)(table(1).slice(0, 0))
    assert {name: len(values) for name, values in result.items()} == dict.fromkeys(
        [*ALL, *MASKS], 0
    )


@pytest.mark.parametrize(
    ("name", "advice"), [("tokenizer", "wordpiece"), ("python", "preprocessing_fn")]
)
def test_the_export_names_an_op_that_is_no_graph_and_the_alternative(
    name, advice, dataset, tmp_path
):
    with pytest.raises(shardmill.UsageError, match=f"its op {name} cannot .*{advice}"):
        shardmill.load_transform(dataset).export(tmp_path, features=[name])


def test_a_users_function_runs_only_if_allowed(dataset):
    with pytest.raises(shardmill.UsageError, match=r'"own:backwards"\. Pass allow_code=True'):
        shardmill.load_transform(dataset)(table(1))


def test_ids_turn_back_into_tokens(dataset):
    transform = shardmill.load_transform(dataset)
    names = ["tokenizer", "wordpiece", "sentencepiece", "characters"]
    ids = transform({"text": ["the"]}, features=names)
    assert [transform.decode(name, ids[name][0]) for name in names] == [
        ["[CLS]", "the", "[SEP]"],
        ["[CLS]", "the", "[SEP]"],
        ["<s>", "▁t", "he"],
        [["t", "h", "e"]],
    ]
