"""Building again, and failing without harm."""

import resource
import subprocess
import sys
from pathlib import Path

import pytest

import shardmill
from shardmill import DataError, RecipeError
from tests.pipelines.small import build, column, numbers, recipe

pytestmark = pytest.mark.usefixtures("folder")

LABELS = {"n": {"ops": ["label"]}}


def test_a_build_brings_the_output_up_to_date():
    build(numbers(3))
    again = shardmill.build(recipe())
    assert (again.changed, again.rows_scanned, again.rows_written) == (False, 0, 3)
    assert build(numbers(5)).changed
    assert column("n") == [0, 1, 2, 3, 4]
    assert len(list(Path("out/train").iterdir())) == 1


def test_a_missing_shard_is_written_again():
    build(numbers(3))
    Path(shardmill.open("out").files[0]).unlink()
    assert shardmill.build(recipe()).changed
    assert column("n") == [0, 1, 2]


def test_an_edited_recipe_replaces_its_output():
    build(numbers(3))
    assert build(numbers(3), columns={"n": "string"}).edited == ["columns"]
    assert column("n") == ["0", "1", "2"]


def test_build_uses_the_fit_before_it_and_a_later_fit_waits_for_its_shards():
    Path("a.csv").write_text("n\nb\nc\n")
    assert shardmill.fit(recipe(features=LABELS)).rows_scanned == 2
    assert shardmill.load_transform("out").vocabulary("n") == ["b", "c"]
    assert shardmill.build(recipe(features=LABELS)).rows_scanned == 2
    Path("a.csv").write_text("n\nb\nc\na\n")
    shardmill.fit(recipe(features=LABELS))
    assert (column("n"), shardmill.load_transform("out").vocabulary("n")) == ([0, 1], ["b", "c"])
    assert shardmill.build(recipe(features=LABELS)).rows_scanned == 3
    assert (column("n"), shardmill.load_transform("out").num_ids("n")) == ([1, 2, 0], 3)


@pytest.mark.parametrize(
    ("text", "keys", "error", "message"),
    [
        (
            "n\n1\n",
            {"sources": [{"csv": {"path": "b.csv"}}]},
            RecipeError,
            'no file matches "b.csv"',
        ),
        ("n\n1\n", {"features": {"x": {"from": "nn"}}}, RecipeError, 'no column "nn".* mean "n"'),
        ("n\n1\n", {"columns": {"m": "int8"}}, RecipeError, 'columns.m: no column "m"'),
        (
            "n\n1\nx\n",
            {"columns": {"n": "int64"}},
            DataError,
            r'a\.csv:3: column "n": "x" is not an? int64',
        ),
        ("", {}, DataError, "empty"),
        ("n\n", {}, DataError, "empty"),
        ("n\n", {"features": LABELS}, DataError, "empty"),
        ("n,m\n,1\n", {"features": LABELS}, DataError, 'column "n" has no usable value'),
        (
            "n\n1\n",
            {"rows": [{"filter": {"column": "n", "min": 5}}]},
            DataError,
            "1 by rows.0.filter",
        ),
        (
            "n\n1\n",
            {"split": {"fractions": {"a": 1}}, "features": LABELS},
            RecipeError,
            "statistics come",
        ),
    ],
)
def test_a_failure_is_clear_and_leaves_the_earlier_output(text, keys, error, message):
    build(numbers(3))
    with pytest.raises(error, match=message):
        build(text, overwrite=True, **keys)
    assert column("n") == [0, 1, 2]


def test_a_wrong_recipe_makes_no_folder():
    with pytest.raises(RecipeError):
        build("n\n1\n", features={"m": {}})
    assert not Path("out").exists()


def test_a_disk_that_takes_no_more_is_reported_and_leaves_the_earlier_output():
    build(numbers(3))
    Path("a.csv").write_text(numbers(50_000))
    Path("r.yaml").write_text("sources: [csv: {path: a.csv}]\noutput: {path: out}")
    done = subprocess.run(
        [sys.executable, "-B", "-m", "shardmill", "build", "r.yaml"],
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)),
        capture_output=True,
        text=True,
    )
    assert done.returncode == 1
    (line,) = done.stderr.splitlines()
    assert "cannot write" in line
    assert column("n") == [0, 1, 2]
    assert sum(path.stat().st_size for path in Path("out").rglob("*") if path.is_file()) < 20_000


def test_a_late_fraction_widens_the_column():
    result = build(
        numbers(400_000) + "2.5\n", features={"n": {}, "u": {"from": "n", "ops": ["min_max"]}}
    )
    assert column("n")[-2:] == [399_999.0, 2.5]
    assert column("u")[-2] == 1
    assert result.rows_written == 400_001


@pytest.mark.parametrize("features", [None, {"late": {}}])
def test_a_key_first_seen_at_the_end_is_a_column(features):
    build('{"n": 1}\n' * 400_000 + '{"n": 2, "late": "x"}\n', "a.jsonl", features=features)
    assert column("late")[-2:] == [None, "x"]


def test_sources_name_their_splits_and_match_columns_by_name():
    Path("b.jsonl").write_text('{"b": "y", "a": 2.5}\n')
    sources = [{"csv": {"path": "a.csv"}}, {"jsonl": {"path": "b.jsonl", "split": "test"}}]
    features = {"a": {}, "b": {"ops": ["vocabulary"]}}
    assert build("a,b\n1,x\n", sources=sources, features=features).rows_scanned == 3
    assert (column("a"), column("a", "test"), column("b", "test")) == ([1.0], [2.5], [1])


def test_rows_of_many_files_make_rows_of_vectors():
    for number in range(3):
        Path(f"{number}.csv").write_text("a,b\n" + "".join(f"{number},{row}\n" for row in range(5)))
    sources = [{"csv": {"path": "*.csv", "rows_per_file": 2}}]
    shardmill.build(recipe(sources=sources, features={"v": {"from": ["a", "b"]}}))
    assert column("v") == [[number, row] for number in range(3) for row in range(2)]
    assert shardmill.open("out")[0]["v"].shape == (2,)


def test_errors_and_revisions_come_back_from_other_processes():
    beam_args = ["--direct_running_mode=multi_processing"]
    Path("a.csv").write_text(numbers(400_000) + "2.5\n")
    assert shardmill.build(recipe(), workers=1, beam_args=beam_args).rows_scanned == 400_001
    with pytest.raises(DataError, match=r'^a\.csv:400002: column "n"'):
        shardmill.build(
            recipe(columns={"n": "int64"}), overwrite=True, workers=1, beam_args=beam_args
        )


def test_an_edit_may_not_drop_the_ids_that_only_a_variant_has_kept(folder):
    Path("a.csv").write_text("word\nb\na\n")
    kept = {"features": {"word": {"ops": [{"vocabulary": {"keep_ids": True}}]}}}
    plain = {"sources": [{"csv": {"path": "a.csv"}}], "output": {"path": "out"}}
    plain["features"] = {"word": {"ops": ["vocabulary"]}}
    shardmill.build(plain | {"variants": {"kept": kept}})
    assert shardmill.build(plain | {"variants": {"kept": kept, "more": kept}}).changed
    with pytest.raises(shardmill.UsageError, match="keep_ids has kept for word"):
        shardmill.build(plain)


def test_an_edit_may_not_drop_the_columns_of_a_joined_glob_that_is_gone(folder):
    Path("a.csv").write_text("user\n1\n")
    Path("users-1.csv").write_text("user,age\n1,30\n")
    plain = {"sources": [{"csv": {"path": "a.csv"}}], "output": {"path": "out"}}
    join = {"source": {"csv": {"path": "users-*.csv"}}, "by": "user"}
    shardmill.build(plain | {"rows": [{"join": join}]})
    Path("users-1.csv").unlink()
    with pytest.raises(shardmill.UsageError, match="which it was joined with, is gone"):
        shardmill.build(plain)
