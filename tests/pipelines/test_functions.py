"""Plain functions as ops, editing a recipe, saved transforms, and `diff`."""

import functools
import json
import pickle
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import shardmill

FRAME = pd.DataFrame({"text": ["b a", "b", "c b a"], "x": [1.0, 2.0, 6.0]})
SUFFIX = "!"


def recipe(*ops, frame=FRAME, path="out", column="text"):
    return {
        "sources": [frame],
        "features": {"y": {"from": column, "ops": ops}},
        "output": {"path": path},
    }


def values(path="out"):
    return shardmill.open(path).to_arrow()["y"].to_pylist()


def helper(text):
    return text + SUFFIX


def marked(texts):
    return list(map(helper, texts))


class Repeat:
    def __init__(self, times):
        self.times = times

    def __call__(self, texts):
        return [text[0] * self.times for text in texts]


def test_the_type_is_what_the_function_returns(folder):
    shardmill.build(
        recipe(
            "words",
            lambda lists: list(map(len, lists)),
            "min_max",
            lambda xs: [[x > 0] for x in xs],
        )
    )
    assert values() == [[True], [False], [True]]


@pytest.mark.parametrize(
    "make",
    [
        Repeat,
        lambda n: lambda texts: [t[0] * n for t in texts],
        lambda n: functools.partial(lambda n, ts: [t[0] * n for t in ts], n),
    ],
)
def test_a_function_is_known_by_all_that_it_holds(folder, make):
    changed = [shardmill.build(recipe(make(times))).changed for times in (1, 1, 2)]
    assert (changed, values()) == ([True, False, True], ["bb", "bb", "cc"])


def test_an_edited_global_is_never_stale_and_the_earlier_transform_stays(folder, monkeypatch):
    parsed = shardmill.Recipe.of(recipe(marked))
    shardmill.build(parsed)
    before = shardmill.open("out", allow_code=True)
    monkeypatch.setitem(globals(), "SUFFIX", "?")
    assert shardmill.build(parsed).changed
    assert values() == ["b a?", "b?", "c b a?"]
    assert before.transform({"text": ["x"]})["y"].tolist() == ["x!"]
    assert before[0]["y"] == "b a!"


def test_a_function_that_fills_a_cache_is_the_same_function(folder):
    seen = []

    def counting(texts):
        seen.extend(texts)
        return texts

    shardmill.build(recipe(counting))
    calls = len(seen)
    assert not shardmill.build(recipe(counting)).changed
    assert len(seen) == calls > 0


def serve(path, allow_code=True):
    code = (
        f"import shardmill; print(shardmill.load_transform({path!r}, "
        f"allow_code={allow_code})({{'text': ['x']}})['y'][0])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    return (done.stdout or done.stderr).splitlines()[-1]


def test_only_a_saved_transform_has_the_function_and_only_if_allowed(folder):
    key = "-".join(["a", "secret"])
    shardmill.build(recipe(lambda texts: [text + key[:2] for text in texts]))
    files = (each for each in Path().rglob("*.zip"))
    assert not any(b"functions/" in each.read_bytes() for each in files)
    assert "ds.transform.save" in serve("out")
    with pytest.raises(shardmill.UsageError, match="allow_code=True"):
        shardmill.open("out").transform({"text": ["x"]})
    for _ in range(2):
        shardmill.open("out").transform.save("model")
    assert serve("model") == "xa-"
    assert "allow_code=True" in serve("model", allow_code=False)
    with pytest.raises(shardmill.UsageError, match="another folder"):
        shardmill.open("out").transform.save("out")


def test_a_function_that_cannot_be_copied_builds_and_says_so_when_saved(folder):
    lock = threading.Lock()
    shardmill.build(recipe(lambda texts: [lock and text for text in texts]))
    with pytest.raises(shardmill.UsageError, match=r"cannot be copied.*lock"):
        shardmill.load_transform("out").save("model")


def test_a_saved_transform_outlasts_a_rebuild_and_can_be_frozen_on(folder):
    shardmill.build(recipe("z_score", column="x"))
    shardmill.open("out").batch(2).transform.save("model")
    shardmill.build(recipe("min_max", column="x"))
    expected = ((FRAME.x - FRAME.x.mean()) / FRAME.x.std(ddof=0)).to_numpy()
    saved = pickle.loads(pickle.dumps(shardmill.load_transform("model")))
    np.testing.assert_allclose(saved(FRAME)["y"], expected, 1e-6)
    shardmill.build(
        recipe("z_score", column="x", frame=FRAME[:1], path="new")
        | {"statistics": {"frozen": "model"}}
    )
    np.testing.assert_allclose(values("new"), expected[:1], 1e-6)


def of_files(path, *ops):
    return recipe(*ops, frame={"csv": {"path": path}})


def test_an_edited_recipe_replaces_only_what_can_be_built_again(folder):
    for name in "ab":
        Path(f"{name}.csv").write_text(f"text\n{name} {name.upper()}\n")
    shardmill.build(of_files("a.csv"))
    result = shardmill.build(of_files("*.csv", "lowercase"))
    assert (result.edited, values()) == (["sources", "features"], ["a a", "b b"])
    with pytest.raises(shardmill.UsageError, match="does not read all of its data"):
        shardmill.build(of_files("b.csv"))
    with pytest.raises(shardmill.UsageError, match="a fit would drop its rows"):
        shardmill.fit(of_files("*.csv"))
    Path("a.csv").unlink()
    Path("c.csv").write_text("text\nc\n")
    with pytest.raises(shardmill.UsageError, match="made from have changed or are gone"):
        shardmill.build(of_files("*.csv"))
    shardmill.reshard("out", "copy", shards=1)
    with pytest.raises(shardmill.UsageError, match="no recipe could make it again"):
        shardmill.build(of_files("*.csv") | {"output": {"path": "copy"}})
    assert values() == values("copy") == ["a a", "b b"]


MORE = pd.concat([FRAME, pd.DataFrame({"text": ["c c c d"], "x": [3.1]})])
WORDS, KEPT = ["words", "vocabulary"], ["words", {"vocabulary": {"keep_ids": True}}]
TARGET, FILLED = [{"target_mean": {"target": "x"}}], [{"fill_missing": {"with": "mean"}}]


@pytest.mark.parametrize(
    ("column", "before", "after", "frame", "verdict", "ids"),
    [
        ("text", WORDS, WORDS, FRAME, "Yes: a model trained on a can use out.", {"y": 0}),
        (
            "text",
            WORDS,
            WORDS,
            MORE,
            "No: a model trained on a cannot use out, because of y.",
            {"y": 3},
        ),
        ("text", WORDS, WORDS, FRAME.replace("c b a", "d b a"), "No", {"y": 0}),
        ("text", KEPT, KEPT, MORE, "Not yet", {"y": 0}),
        ("text", WORDS, ["lowercase", *WORDS], FRAME, "No", {"y": 0}),
        ("text", [], [marked], FRAME, "No", {}),
        (
            "x",
            ["z_score"],
            ["z_score"],
            FRAME.replace(6.0, 6.1),
            "Yes: a model trained on a can use out, though",
            {},
        ),
        ("x", ["z_score"], ["z_score"], FRAME.replace(6.0, 60.0), "No", {}),
        ("x", ["bucketize"], ["bucketize"], MORE, "No", {}),
        ("x", [{"z_score": {"by": "text"}}], [{"z_score": {"by": "text"}}], MORE, "No", {}),
        ("text", WORDS, ["words", {"vocabulary": {"min_count": 3}}], FRAME, "No", {"y": 0}),
        (
            "text",
            ["frequency"],
            ["frequency"],
            pd.concat([FRAME] * 2),
            "Yes: a model trained on a can use out.",
            {},
        ),
        ("text", ["frequency"], ["frequency"], FRAME.replace("b a", "b"), "No", {}),
        ("text", TARGET, TARGET, FRAME.assign(x=[6.0, 2.0, 1.0]), "No", {}),
        ("x", FILLED, FILLED, FRAME.replace(6.0, 6.1), "Yes", {}),
        ("x", FILLED, FILLED, FRAME.replace(6.0, 600.0), "No", {}),
        ("x", [], [], FRAME.astype({"x": int}), "No", {}),
    ],
)
def test_diff_says_first_whether_the_model_can_go_on(
    folder, cli, column, before, after, frame, verdict, ids
):
    for path in ("a", "out"):
        shardmill.build(recipe(*before, column=column, path=path))
    result = shardmill.build(recipe(*after, column=column, frame=frame))
    reused = {"y": 1} if "d b a" in list(frame.text) else {}
    assert result.ids_changed == {name: count for name, count in ids.items() if count} | reused
    done, found = cli("diff", "a", "out"), json.loads(cli("diff", "a", "out", "--json").out)
    assert (done.code, found["ids_changed"], found["rows"]) == (0, ids, {"train": [3, len(frame)]})
    assert done.out.startswith(verdict + ":" * (len(verdict) < 8))
    assert found["compatible"] == verdict.startswith("Yes")


@pytest.mark.parametrize(
    ("double", "columns", "compatible"),
    [
        ("x * 2", {"y": "sum(d)", "z": "max(x)"}, True),
        ("x * 2", {"y": "max(d)"}, False),
        ("x * 3", {"y": "sum(d)"}, False),
    ],
)
def test_diff_sees_how_a_group_makes_a_feature(folder, double, columns, compatible):
    for path, sql, own in (("a", "x * 2", {"y": "sum(d)"}), ("b", double, columns)):
        rows = [{"derive": {"d": sql}}, {"group": {"by": "text", "columns": own}}]
        shardmill.build(recipe(path=path, column="y") | {"rows": rows})
    assert shardmill.diff(shardmill.open("a"), "b").compatible == compatible


def test_an_edit_drops_neither_kept_ids_nor_a_joined_file_that_is_gone(folder):
    shardmill.build(recipe(*KEPT))
    with pytest.raises(shardmill.UsageError, match="keep_ids has kept for y"):
        shardmill.build(recipe(*WORDS))
    Path("j.csv").write_text("text,more\nb,1\n")
    rows = [{"join": {"source": {"csv": {"path": "j.csv"}}, "by": "text"}}]
    shardmill.build(recipe(column="more", path="joined") | {"rows": rows})
    Path("j.csv").unlink()
    with pytest.raises(shardmill.UsageError, match="joined with, is gone"):
        shardmill.build(recipe(path="joined"))


SCRIPT = """
import sys, pandas as pd, shardmill
import settings
K, chain = int(sys.argv[1]), []
for _ in range(5000):
    chain = [chain]
def read(module): return module.K
def late(xs):
    import other
    return [other.K for _ in xs]
def spelt(xs): return pd.DataFrame({"x": xs}).eval("x * @K")
def handed(xs): return [read(settings) for _ in xs]
def marked(xs): return [marked.k for _ in xs]
def deep(xs): return [len(chain) * K for _ in xs]
marked.k = K
for each in (late, spelt, handed, marked, deep):
    recipe = {"sources": [[{"x": 1}]], "features": {"x": {"ops": [each]}}}
    shardmill.build(recipe | {"output": {"path": each.__name__}})
    print(shardmill.open(each.__name__)[0]["x"])
def deep(xs): return xs
try:
    shardmill.preview(recipe)
except shardmill.RecipeError as error:
    print(error)
"""


def test_what_a_function_reaches_indirectly_counts_too(folder):
    for value in ("2", "30"):
        for name in ("settings", "other"):
            Path(f"{name}.py").write_text(f"K = {value}")
        *found, last = subprocess.check_output(
            [sys.executable, "-c", SCRIPT, value], text=True
        ).splitlines()
        assert (found, "deep has been defined anew" in last) == ([value] * 5, True)


def test_diff_sees_a_changed_expression_and_missing_features(folder):
    for path, sql, kept in (("a", "x * 2", "x"), ("b", "x * 3", "text")):
        shardmill.build(
            recipe(path=path) | {"rows": [{"derive": {"y": sql}}], "features": {"y": {}, kept: {}}}
        )
    found = shardmill.diff("a", "b")
    assert [(each.feature, each.effect) for each in found.changes] == [
        ("y", "breaks"),
        ("x", "breaks"),
        ("text", "none"),
    ]


def test_preview_has_the_final_values_and_writes_nothing(folder):
    shown = shardmill.preview({**recipe(marked, "words"), "output": None}, rows=2)
    assert shown.to_arrow().to_pydict() == {"y": [["b", "a!"], ["b!"]]}
    assert 'marked     "b a!"' in repr(shown)
    assert not list(Path().iterdir())


def test_users_text_stays_text_in_every_page(folder):
    attack = "<script>alert(1)</script>"
    own = {"sources": [pd.DataFrame({attack: [attack, "a"]})], "output": {"path": "out<i>"}}
    own["features"] = {attack: {"ops": ["lowercase"]}}
    result, rows = shardmill.build(own), shardmill.open("out<i>")
    report = shardmill.report("out<i>", recipe=own)
    for each in (
        result,
        rows,
        rows.batch(2),
        rows.transform,
        report,
        shardmill.preview(own),
        shardmill.diff("out<i>", rows.transform),
    ):
        page = each._repr_html_()
        assert "&lt;" in page
        assert "<script>" not in page
        assert "<i>" not in page
    report.save("report.html")
    assert "Before: &lt;script&gt;" in Path("report.html").read_text()


def test_slices_and_frames(folder):
    frame = pd.DataFrame(
        {"n": pd.array([2**60 + 1, None, 3, 4], "Int64"), "t": [[1], [], [2, 3], [4]]}
    )
    shardmill.build({"sources": [frame], "output": {"path": "out"}})
    rows = shardmill.open("out")
    assert [
        rows[each]["n"] for each in (slice(2), slice(None, None, -2), [3, -4, 3], [], np.array([2]))
    ] == [[2**60 + 1, None], [4, None], [4, 2**60 + 1, 4], [], [3]]
    assert rows.filter(lambda row: len(row["t"]))[1:9]["n"] == rows.repeat()[6:8]["n"] == [3, 4]
    with pytest.raises(IndexError, match="no row 4"):
        rows[[0, 4]]
    with pytest.raises(shardmill.UsageError):
        rows[[True, False]]
    pd.testing.assert_frame_equal(rows.to_pandas(), frame)
