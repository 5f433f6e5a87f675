"""Every kernel gives the bits, notes and faults of its op's graph."""

import functools
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from shardmill.transforms.feature import chains_of
from shardmill.transforms.op import OPS, GraphOp
from shardmill.transforms.program import partial_routes, run_routes
from shardmill.transforms.transform import FittedTransform
from tests.transforms.ops.running import Fitted

pytestmark = pytest.mark.quick

FLOATS = st.floats() | st.floats(-2, 50) | st.floats(-1e-37, 1e-37) | st.floats(width=32)
INTEGERS = st.integers(-(2**63), 2**63 - 1) | st.integers(-3, 9)
TEXTS = st.text() | st.text("abAB \t\n\0\x1f\x85\u2003İΣσ.", max_size=90) | st.sampled_from("ab")
BYTES = st.binary(max_size=3) | st.sampled_from([b"\xff<null>", b"a"])
DATES = st.dates()
WORDS = ["lowercase", "words", "vocabulary"]
MANY = [f"{n}" for n in range(3000)] + ["a", "b"]

CASES = {
    "log1p": (["log1p"], pa.float64(), [1.0], FLOATS),
    "log1p of integers": (["log1p"], pa.int64(), [1], INTEGERS),
    "log1p twice": (["log1p", "log1p", "z_score"], pa.float64(), [1.0, 7.0], FLOATS),
    "z_score": (["z_score"], pa.float64(), [-1.5, 0.1, 1.4], FLOATS),
    "z_score of tiny numbers": (["z_score"], pa.float64(), [-1e-310, 3e-308], FLOATS),
    "z_score about zero": (["z_score"], pa.float64(), [-1.0, 1.0], FLOATS),
    "z_score with no spread": (["z_score"], pa.int64(), [4, 4], INTEGERS),
    "z_score of uint64": (["z_score"], pa.uint64(), [1, 2**64 - 1], st.integers(0, 2**64 - 1)),
    "z_score of booleans": (["z_score"], pa.bool_(), [True, False], st.booleans()),
    "z_score of dates": (["z_score"], pa.date32(), [1, 900], DATES),
    "min_max": (["min_max"], pa.float64(), [-1.7e308, 1.7e308], FLOATS),
    "min_max of float32": (["min_max"], pa.float32(), [0.1, 0.7], st.floats(width=32)),
    "robust_scale": (["robust_scale"], pa.float64(), [0.1, 0.2, 0.7, 9.0], FLOATS),
    "robust_scale with no spread": (["robust_scale"], pa.float64(), [3.0], FLOATS),
    "vocabulary": (["vocabulary"], pa.string(), ["a", "", "\0"], TEXTS),
    "vocabulary in a table": (["vocabulary"], pa.large_string(), MANY, TEXTS),
    "vocabulary with no token": ([{"vocabulary": {"min_count": 2}}], pa.string(), ["a"], TEXTS),
    "vocabulary of bytes": (["vocabulary"], pa.binary(), [b"a", b"\0"], BYTES),
    "vocabulary of integers": (["vocabulary"], pa.int64(), [-1, 0, 5], INTEGERS),
    "vocabulary of booleans": (["vocabulary"], pa.bool_(), [True], st.booleans()),
    "label": (["label"], pa.string(), ["a", "b"], TEXTS),
    "label of integers": (["label"], pa.int8(), [0, 1], st.integers(-1, 2)),
    "lowercase": (["lowercase"], pa.string(), ["a"], TEXTS),
    "words": (["words"], pa.string(), ["a"], TEXTS),
    "words to ids": (WORDS, pa.string(), ["a b ab σ"], TEXTS),
    "begin and end": ([*WORDS, {"begin_end": {"begin": 7, "end": 8}}], pa.string(), ["a"], TEXTS),
    "end": ([*WORDS, {"begin_end": {"end": 8}}], pa.string(), ["a b"], TEXTS),
    "first ids": ([*WORDS, {"truncate": {"length": 2}}], pa.string(), ["a b"], TEXTS),
    "last ids": ([*WORDS, {"truncate": {"length": 3, "keep": "end"}}], pa.string(), ["a"], TEXTS),
}


@functools.cache
def transform_for(case, depth):
    ops, kind, values, _ = CASES[case]
    column = pa.array(values, kind)
    for _ in range(depth):
        column = pa.ListArray.from_arrays([0, len(column)], column)
    fitted = Fitted(ops, column, batch_size=10_000)
    chains = chains_of({"y": {"from": "x", "ops": ops}})
    return FittedTransform.draft(chains, fitted.batch.schema, fitted.known)


def both_ways(transform, values):
    assert transform.kernel_features == ["y"]
    batch = pa.record_batch([pa.array(values, transform.input_schema[0].type)], ["x"])
    return transform.apply(batch), transform.with_kernels.apply(batch)


def in_bits(value):
    if isinstance(value, list):
        return list(map(in_bits, value))
    return value.hex() if isinstance(value, float) else value


@pytest.mark.parametrize("depth", [0, 2])
@pytest.mark.parametrize("case", CASES)
@given(data=st.data())
def test_a_kernel_gives_what_the_graph_gives(case, depth, data):
    values = st.none() | CASES[case][3]
    for _ in range(depth):
        values = st.none() | st.lists(values, max_size=3)
    rows = data.draw(st.lists(values, max_size=3 if depth else 20))
    by_graph, by_kernels = both_ways(transform_for(case, depth), rows)
    assert by_kernels.batch.schema == by_graph.batch.schema
    assert in_bits(by_kernels.batch["y"].to_pylist()) == in_bits(by_graph.batch["y"].to_pylist())
    assert (by_kernels.faults, by_kernels.notes) == (by_graph.faults, by_graph.notes)
    assert by_kernels.first_difference(by_graph) is None


def test_every_kernel_has_a_case():
    named = {next(iter(op)) if isinstance(op, dict) else op for c in CASES.values() for op in c[0]}
    kinds = OPS.built_in.values()
    assert named == {
        k.name for k in kinds if getattr(k, "kernel", None) not in (None, GraphOp.kernel)
    }


def test_a_logarithm_has_the_same_bits_before_it_is_rounded():
    random = np.random.default_rng(0)
    numbers = np.concatenate([np.exp(random.uniform(-40, 700, 100_000)), -random.random(100_001)])
    (chain,) = chains_of({"y": {"from": "x", "ops": ["log1p", "z_score"]}})
    batch, found = pa.record_batch({"x": numbers}), []
    for uses_kernels in (False, True):
        routes = partial_routes({"y": (chain, 1)}, {"x": pa.float64()}, {}, uses_kernels)
        found.append(run_routes(routes, batch).columns["y"].to_numpy().view(np.int64))
    assert len(found[0]) == len(numbers)
    np.testing.assert_array_equal(*found)


def test_a_difference_in_one_bit_is_found():
    transform = transform_for("log1p", 0)
    plus, _ = both_ways(transform, [0.0, math.nan])
    minus, _ = both_ways(transform, [-0.0, math.nan])
    assert plus.first_difference(minus) == "y"
