import datetime
import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose

from shardmill import DataError, RecipeError
from shardmill.arrow.arrays import pack_tensors
from shardmill.transforms.ops.bucketize import bucket_starts
from shardmill.transforms.statistics.moments import Moments
from shardmill.transforms.statistics.quantiles import Quantiles, distributions, quantile
from tests.transforms.ops.running import Fitted, run

pytestmark = pytest.mark.quick

NAN, INF = math.nan, math.inf


def z_scores(values, axis=None):
    values = np.asarray(values, float)
    return (values - values.mean(axis, keepdims=True)) / values.std(axis, keepdims=True)


@pytest.mark.parametrize(
    "op", ["z_score", "min_max", "robust_scale", {"bucketize": {"buckets": 60}}]
)
def test_large_integers_with_a_small_spread_stay_apart(op):
    assert len(set(run([op], 1_700_000_000 + np.arange(60), batch_size=7))) == 60


def test_a_large_mean_does_not_swallow_the_variance():
    values = 1e9 + np.random.default_rng(0).normal(size=5000)
    fitted = Fitted(["z_score"], values, batch_size=300)
    assert fitted.statistics["std"] == pytest.approx(values.std(), rel=1e-7)
    assert_allclose(fitted(), z_scores(values), atol=1e-5)


@pytest.mark.parametrize("ops", [["z_score"], ["min_max"], ["log1p", "z_score"]])
def test_a_constant_column_gives_zero_for_any_value(ops):
    fitted = Fitted(ops, [0.1] * 301, batch_size=67)
    assert fitted([0.1, 0.2]) == [0, 0]


@pytest.mark.parametrize("unit", [1e20, 4e307, 1e-300])
def test_squares_neither_overflow_nor_vanish(unit):
    assert_allclose(
        run(["z_score"], np.arange(1, 5) * unit, batch_size=3), z_scores([1, 2, 3, 4]), 1e-6
    )


def test_missing_values_stay_out_of_the_statistics_and_are_counted():
    fitted = Fitted(["z_score"], [None, 101, 102, 103])
    assert_allclose(fitted(), [0, *z_scores([101, 102, 103])], 1e-6)
    assert list(fitted.notes().values()) == [1]
    assert run(["min_max"], [1, 2, 3, NAN]) == [0, 0.5, 1, 0.5]


@pytest.mark.parametrize("op", ["z_score", "vocabulary", "label", "bucketize", "robust_scale"])
@pytest.mark.parametrize("values", [[], [None, None], [NAN]])
def test_nothing_to_fit_on_is_an_error_that_names_the_column(op, values):
    with pytest.raises(DataError, match='column "price" has no usable value'):
        Fitted([op], {"price": pa.array(values, pa.float64())}, source="price")


@given(st.lists(st.lists(st.floats(-1e6, 1e6), max_size=8), min_size=1, max_size=6))
def test_merged_moments_equal_numpys(parts):
    values, moments = np.concatenate(parts), Moments(per_element=True)
    merged = moments.merge([moments.summarize(pa.array(part, pa.float64())) for part in parts])
    (found,) = merged.to_pylist()
    assert found["count"] == len(values)
    if len(values):
        expected = [values.mean(), values.std(), values.min(), values.max()]
        assert_allclose(
            [found[name] for name in ("mean", "std", "min", "max")], expected, atol=1e-8
        )


def test_sketched_quantiles_are_within_a_thousandth_in_rank():
    values, sketch = np.random.default_rng(1).lognormal(size=600_000), Quantiles(per_element=True)
    parts = [sketch.summarize(pa.array(part)) for part in np.split(values, 12)]
    merged = sketch.merge([sketch.merge(parts[:5]), sketch.merge(parts[5:])])
    (found,) = distributions(merged, 1)
    assert len(merged) < 20_000
    assert (quantile(*found, 0), quantile(*found, 1)) == (values.min(), values.max())
    for fraction in (0.001, 0.25, 0.5, 0.99):
        assert (values <= quantile(*found, fraction)).mean() == pytest.approx(fraction, abs=1e-3)


def test_buckets_are_even():
    assert run([{"bucketize": {"buckets": 4}}], np.arange(100.0)) == list(np.arange(100) // 25)


def test_a_repeated_value_leaves_the_others_their_buckets():
    ids = run([{"bucketize": {"buckets": 4}}], [0] * 270 + list(range(1, 31)))
    assert ids == [0] * 270 + [1] * 10 + [2] * 10 + [3] * 10
    ids = run([{"bucketize": {"buckets": 5}}], [-2, -1, *[0] * 99, 1, 2, 3, 4])
    assert ids.count(ids[2]) == 99


def test_buckets_of_values_outside_the_fit():
    assert Fitted(["bucketize"], [1.0, 2, 3])([None, NAN, -INF, INF, 2.5]) == [10, 10, 0, 2, 1]


@given(st.lists(st.sampled_from([1, 1, 2, 5, 1000]), min_size=1, max_size=30), st.integers(2, 9))
def test_any_counts_give_rising_buckets_and_no_more_than_asked(counts, buckets):
    starts = bucket_starts(np.array(counts), buckets).tolist()
    assert starts == sorted(set(starts))
    assert starts[0] == 0
    assert min(len(counts), 2) <= len(starts) <= buckets


def test_log1p_equals_numpys():
    values = np.array([0, 1e-12, 3, 1e300])
    assert run(["log1p"], values) == np.log1p(values).astype(np.float32).tolist()
    assert np.isnan(run(["log1p"], [None, NAN])).all()


@pytest.mark.parametrize(
    ("op", "expected"), [("z_score", [-1, 1, -1, 1]), ("min_max", [0, 1, 0, 1])]
)
def test_each_key_has_its_own_statistics(op, expected):
    columns = {"x": [1.0, 3, 100, 300, 50], "city": ["new york", "new york", "a\nb", "a\nb", None]}
    fitted = Fitted([{op: {"by": "city"}}], columns, batch_size=2)
    assert fitted()[:4] == expected
    overall = Fitted([op], columns["x"])([7.0])
    assert fitted({"x": [7.0, 7.0], "city": ["unseen", None]}) == overall * 2


def test_keys_work_with_vectors_and_lists():
    columns = {"a": [1.0, 3, 10, 30], "b": [0.0, 8, None, None], "k": [1, 1, 2, 2]}
    fitted = Fitted([{"min_max": {"by": "k"}}], columns, source=["a", "b"])
    assert fitted({"a": [2.0, 15], "b": [2.0, 4], "k": [1, 2]}) == [[0.5, 0.25], [0.25, 0.5]]
    lists = {"x": [[1, 3], [], [10, 20, 30]], "k": [1, 1, 2]}
    assert run([{"min_max": {"by": "k"}}], lists) == [[0, 1], [], [0, 0.5, 1]]


def test_a_stack_of_grids_gets_a_mean_field():
    grids = np.random.default_rng(2).normal(np.arange(12).reshape(3, 4), size=(50, 3, 4))
    column = pack_tensors(pa.array(grids.reshape(-1)), 50, (3, 4))
    fitted = Fitted(["z_score"], column, batch_size=9)
    assert_allclose(fitted.statistics["mean"], grids.mean(0).reshape(-1))
    assert_allclose(fitted(), z_scores(grids, 0), atol=1e-6)
    assert_allclose(run([{"z_score": {"per_element": False}}], column), z_scores(grids), atol=1e-6)


def test_a_large_tensor_has_one_set_of_quantiles_or_is_refused():
    column = pack_tensors(pa.array(np.arange(5001.0)), 1, (5001,))
    with pytest.raises(RecipeError, match="5,001 positions"):
        run([{"clip": {"max_quantile": 0.5}}], column)
    assert max(*run([{"clip": {"max_quantile": 0.5, "per_element": False}}], column)) == 2500


def test_robust_scale_uses_the_quartiles():
    values = np.random.default_rng(3).standard_cauchy(501)
    q1, median, q3 = np.quantile(values, [0.25, 0.5, 0.75])
    assert_allclose(
        run(["robust_scale"], values, batch_size=70), (values - median) / (q3 - q1), 1e-6
    )
    assert run(["robust_scale"], [0] * 9 + [5])[-1] == 5


def test_a_statistic_may_follow_another():
    values = np.random.default_rng(4).lognormal(size=400)
    ops = [{"clip": {"min_quantile": 0.05, "max_quantile": 0.9}}, "z_score"]
    expected = z_scores(values.clip(*np.quantile(values, [0.05, 0.9])))
    assert_allclose(run(ops, values, batch_size=64), expected, atol=1e-6)


def test_clip_keeps_what_it_does_not_clip():
    large = 2**62 + 1
    assert run([{"clip": {"min": 0}}], [-5, None, large]) == [0, None, large]
    assert run([{"clip": {"max": 3e7}}], [20191221.1, 4e7]) == [20191221.1, 3e7]
    assert Fitted([{"clip": {"min": 0.5}}], [1, large]).bad_rows() == [1]


@pytest.mark.parametrize(
    ("options", "values", "filler"),
    [
        ({"value": -1}, [7, 8], -1),
        ({"value": 0.5}, [7, 8], 0.5),
        ({"value": "none"}, ["", "a"], "none"),
        ({"value": False}, [True], False),
        ({"value": "2024-01-31"}, [datetime.date(2020, 1, 1)], datetime.date(2024, 1, 31)),
        ({"with": "mean"}, [1, 2, 9], 4),
        ({"with": "median"}, [1.0, 2, 3, 90], 2.5),
        ({"with": "most_frequent"}, ["b", "a", "c", "b", "a"], "a"),
        ({"value": 3}, [], 3),
    ],
)
def test_fill_missing(options, values, filler):
    assert run([{"fill_missing": options}], [None, *values]) == [filler, *values]


def test_is_missing():
    assert run(["is_missing"], [None, NAN, INF, 0]) == [1, 1, 0, 0]


@pytest.mark.parametrize(
    ("to", "good", "results", "bad"),
    [
        ("int8", [-128, 127, None], [-128, 127, None], [128, -129]),
        ("int64", [3.0, -0.0, NAN], [3, 0, None], [2.5, INF, 2.0**63]),
        ("float32", [0.5, INF], [0.5, INF], [20191221.1, 1e39]),
        ("float64", [2**53], [2.0**53], [2**53 + 1, 2**63 - 1]),
        ("bool", [0, 1], [False, True], [2]),
        ("int64", [" 12", "-9223372036854775807", "+0"], [12, 1 - 2**63, 0], ["", "1.5", "9" * 19]),
        (
            "float64",
            ["1e3", "-.5", "0." + "0" * 40 + "1"],
            [1000, -0.5, 1e-41],
            ["1e999", "1e-999", "x"],
        ),
        ("string", [5, None], ["5", None], []),
    ],
)
def test_cast_refuses_to_lose_data(to, good, results, bad):
    fitted = Fitted([{"cast": {"to": to}}], good + bad)
    assert fitted(good) == results
    assert fitted.bad_rows() == list(range(len(good), len(good + bad)))


def test_cast_rounds_only_when_told():
    fitted = Fitted([{"cast": {"to": "float32", "round": True}}], [20191221.1, 1e39])
    assert (fitted([20191221.1]), fitted.bad_rows()) == ([20191222.0], [1])


def test_the_stand_in_for_null_is_refused_as_a_value():
    assert Fitted(["is_missing"], [1, -(2**63)]).bad_rows() == [1]


@pytest.mark.parametrize("kind", [pa.timestamp("us"), pa.timestamp("s", "UTC"), pa.date32()])
def test_date_parts_equal_pythons(kind):
    seconds = np.random.default_rng(5).integers(-6e10, 2e11, 300)
    column = pa.array([*seconds.tolist(), 951782400, -1, None], pa.timestamp("s")).cast(
        kind, safe=False
    )
    times = [each.timetuple() for each in column.to_pylist()[:-1]]
    fields = {"year": 0, "month": 1, "day": 2, "hour": 3, "minute": 4, "second": 5}
    for part, field in (fields | {"weekday": 6, "day_of_year": 7}).items():
        assert run([{"date_part": {"part": part}}], column) == [*(t[field] for t in times), None]
    quarters = [(each.tm_mon + 2) // 3 for each in times]
    assert run([{"date_part": {"part": "quarter"}}], column) == [*quarters, None]


def test_per_row_ops():
    rows = [[3.0, 4], [], None, [0.1] * 7, [1e200, None, 3e200]]
    assert run(["length"], rows) == [2, 0, 0, 7, 3]
    assert run(["length"], ["añ😀", None]) == [3, 0]
    assert_allclose(run(["row_mean"], rows[:4]), [3.5, NAN, NAN, 0.1])
    assert run(["row_z_score"], rows) == [[-1, 1], [], [], [0] * 7, [-1, 0, 1]]
    lengths = [np.linalg.norm(row) for row in run(["l2_normalize"], rows)]
    assert_allclose(lengths, [1, 0, 0, 1, 1], 1e-6)


def test_several_columns_make_one_exact_vector():
    columns = {"a": [20191221.1, None], "b": [1, 2**53 + 1]}
    fitted = Fitted([], columns, source=["a", "b"])
    assert fitted({"a": [20191221.1, None], "b": [1, 2]}) == [[20191221.1, 1], [None, 2]]
    assert fitted.bad_rows() == [1]


@pytest.mark.parametrize(
    ("ops", "values", "message"),
    [
        (["z_score"], ["a"], "ops.0: z_score takes numbers, but is given string"),
        (["z_score", "words"], [1], "ops.1: words takes text, but is given float32"),
        (["one_hot"], [1], "one_hot takes ids"),
        (["row_mean"], [1], "takes a list or a vector"),
        ([{"fill_missing": {"value": "x"}}], [1], 'can hold "x"'),
        ([{"date_part": {"part": "day"}}], [1], "takes dates"),
        (["vocabulary"], [{"a": 1}], "Name a field inside it"),
        ([{"clip": {"min": 2, "max": 1}}], [1], "lower bound is above"),
    ],
)
def test_an_op_says_what_it_cannot_take(ops, values, message):
    with pytest.raises(RecipeError, match=message):
        Fitted(ops, values)


@pytest.mark.parametrize(("to", "ending"), [("int", 'found "int".'), ("int46", 'mean "int64"?')])
def test_cast_guesses_no_width_that_was_not_given(to, ending):
    with pytest.raises(RecipeError) as caught:
        Fitted([{"cast": {"to": to}}], [1])
    assert str(caught.value).endswith(ending)
