import collections
import decimal
import json
import shutil
import sys
from html.parser import HTMLParser
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.io_connectors import Csv
from shardmill.reports import samples
from shardmill.reports.profiles import profile_alike
from tests.pipelines.stream.running import streaming
from tests.reports.reviews import HOSTILE, make_rows, write_reviews, write_rows

pytestmark = pytest.mark.usefixtures("folder")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reviews")
    train, held_out = write_reviews(folder)
    shardmill.build(folder / "reviews.yaml")
    return SimpleNamespace(folder=folder, out=folder / "out/reviews", train=train, eval=held_out)


@pytest.fixture
def report(cli):
    def run(*arguments):
        done = cli("report", *arguments, "--json")
        assert done.code == 0, done.err
        return json.loads(done.out)

    return run


def warned(found):
    return {(each["kind"], each["feature"]) for each in found["warnings"]}


def build(name, rows, run=shardmill.build, format="tfrecord", **keys):
    write_rows(Path(f"{name}.jsonl"), rows)
    source = {"jsonl": {"path": f"{name}.jsonl"}}
    run({"sources": [source], "output": {"path": name, "format": format}, **keys})
    return name


def test_numbers_equal_numpys(built, report):
    price = report(built.out)["features"]["price"]
    raw = np.array([row["price"] for row in built.train], float)
    known, before = raw[~np.isnan(raw)], price["before"]["price"]
    assert (before["rows"], before["null_rows"]) == (len(raw), np.isnan(raw).sum())
    assert before["numbers"]["counts"] == np.histogram(known, 24)[0].tolist()
    for name in ("min", "max", "mean", "median", "std"):
        assert before["numbers"][name] == pytest.approx(getattr(np, name)(known))
    held_out = np.array([row["price"] for row in built.eval], float)
    scaled = np.nan_to_num((held_out - known.mean()) / known.std())
    assert price["after"]["eval"]["numbers"]["std"] == pytest.approx(scaled.std(), 1e-5)


def test_coverage_lengths_and_warnings(built, report):
    found = report(built.out)
    tokens, texts = found["features"]["tokens"], [row["text"].split() for row in built.train]
    counts = collections.Counter(word for text in texts for word in text)
    covered = np.cumsum([count for _, count in counts.most_common()]) / counts.total()
    sizes, shares = np.array(tokens["fitted"][0]["coverage"]).T
    assert sizes[-1] == 60
    np.testing.assert_allclose(shares, covered[sizes.astype(int) - 1])
    kept = sorted(counts, key=lambda word: (-counts[word], word))[:60]
    after, cut = tokens["after"]["train"], [word for text in texts for word in text[:24]]
    assert after["unknown_rate"] == pytest.approx(1 - np.isin(cut, kept).mean())
    assert after["lengths"]["mean"] == pytest.approx(len(cut) / len(texts))
    assert found["splits"]["eval"]["shared"] == 7
    assert [(column, count) for column, _, count in found["rejects"]["reasons"]] == [("price", 2)]
    assert warned(found) == {
        ("shared_rows", None),
        ("unknown_tokens", "tokens"),
        ("truncation", "tokens"),
        ("constant", "shop"),
    }


@pytest.mark.parametrize("format", ["tfrecord", "sequence_example", "binary", "tar", "parquet"])
def test_text_stays_text_in_every_format(format, report):
    name = "x" if format == "tar" else "<img src=x>"
    found = report(build("a", [{name: HOSTILE, "n": [n, 1]} for n in range(5)], format=format))
    assert found["features"]["n"]["after"]["train"]["numbers"]["mean"] == 1.5
    page, parser, tags, texts = Path("report.html").read_text(), HTMLParser(), [], []
    parser.handle_starttag = lambda tag, pairs: tags.append((tag, dict(pairs)))
    parser.handle_data = texts.append
    parser.feed(page)
    assert [tag for tag, _ in tags if tag in ("script", "img", "link")] == ["script"]
    assert all(own.get("href", "#").startswith("#") and "src" not in own for _, own in tags)
    assert '</script><img src=x onerror="alert(1)">\\x1b\\u202e' in texts
    assert not {"\x1b", "\u202e"} & set(page)


def test_a_moved_dataset_says_that_it_has_no_before(built, report, folder):
    shutil.copytree(built.out, "moved")
    price = report("moved")["features"]["price"]
    assert not price["before"]
    assert price["fitted"][0]["values"]["count"] == sum(bool(r["price"]) for r in built.train)
    assert "their files were not found" in Path("report.html").read_text()
    assert report("moved", "--sources", built.folder)["features"]["price"]["before"]


def test_a_database_is_never_asked(built, report):
    shutil.copytree(built.out, "moved")
    manifest = json.loads(Path("moved/manifest.json").read_text())
    manifest["recipe"]["sources"] = [{"sql": {"url": "sqlite:///no.db", "table": "t"}}]
    Path("moved/manifest.json").write_text(json.dumps(manifest))
    assert "one is a sql source" in report("moved")["sources"]


def test_a_sample_is_bounded_and_reaches_both_ends(report, monkeypatch):
    monkeypatch.setattr(samples, "SAMPLE_ROWS", 100)
    found = report(build("a", [{"n": n} for n in range(5000)]))["features"]["n"]["after"]["train"]
    assert (found["rows"], found["distinct"]) == (100, 100)
    assert (found["numbers"]["min"], found["numbers"]["max"]) == (0, 4999)
    assert "sample of 100 rows" in Path("report.html").read_text()


def test_drift_shows_through_separate_fits(built, report):
    features = {"price": {"ops": ["z_score"]}, "stars": {}}
    rows = make_rows(1000, 2, mean_price=45)
    found = report(build("a", rows, features=features), "--against", built.out)
    ours, theirs = (np.array([r["price"] for r in own], float) for own in (rows, built.train))
    (shift,) = (each["value"] for each in found["drift"] if "mean" in each["measure"])
    assert shift == pytest.approx((np.nanmean(ours) - np.nanmean(theirs)) / np.nanstd(theirs))
    assert warned(found) == {("drift", "price"), ("drift", "tokens"), ("drift", "shop")}
    assert not any(each["is_drift"] for each in report("a", "--against", "a")["drift"])


@pytest.mark.parametrize("run", [shardmill.build, shardmill.fit])
def test_variants_with_and_without_rows(run, report):
    def cut_to(length):
        return {"t": {"from": "text", "ops": ["words", {"truncate": {"length": length}}]}}

    rows = make_rows(200, 3)
    found = report(
        build("a", rows, run, features=cut_to(500), variants={"v": {"features": cut_to(9)}})
    )
    lengths = np.array([len(row["text"].split()) for row in rows])
    for features, most in ((found["features"], 500), (found["variants"]["v"]["features"], 9)):
        mean = features["t"]["after"]["train"]["lengths"]["mean"]
        assert mean == pytest.approx(np.minimum(lengths, most).mean())
    assert [(each["kind"], each["variant"]) for each in found["warnings"]] == [("truncation", "v")]


def test_a_merged_dataset(built, report, cli):
    assert cli("merge", built.out, built.out, "-o", "both").code == 0
    stars = report("both")["features"]["stars"]["after"]["train"]
    expected = 2 * np.bincount([row["stars"] for row in built.train])[1:]
    assert stars["numbers"]["counts"] == expected.tolist()


@pytest.mark.parametrize(
    "values", [[-1.7e308, 1.7e308], [1e300, 1e300], [0, 5e-324], [2**63 - 1, 2**63 - 2], [0.1]]
)
def test_extreme_numbers_all_fall_into_bins(values):
    spread = profile_alike({"": pa.array(values)})[""].numbers
    assert sum(spread.counts) == len(values)
    assert np.isfinite([spread.mean, spread.std, *spread.edges]).all()


def test_wrong_calls(built, cli):
    assert "no dataset here" in cli("report", "nowhere").err
    assert cli("report", built.out, "--output", ".").code == 2
    assert cli("report", built.out, "--sources", "nowhere").code == 2


def test_a_bucket_is_read_and_its_sources_are_not(bucket, report):
    source = {"jsonl": {"path": bucket.put("in/a.jsonl", b'{"n": 1}\n{"n": 4}\n')}}
    shardmill.build({"sources": [source], "output": {"path": f"{bucket.url}/out"}})
    found = report(f"{bucket.url}/out")
    assert found["features"]["n"]["after"]["train"]["numbers"]["mean"] == 2.5
    assert "in a bucket" in found["sources"]


def test_an_indexed_dataset(report, cli):
    Path("data").mkdir()
    np.arange(12, dtype="<i4").tofile("data/a.bin")
    assert cli("index", "data", "--dtype", "int32", "--length-per-sample", 3).code == 0
    found = report("data")["features"]["tokens"]["after"]["train"]
    assert (found["rows"], found["numbers"]["mean"]) == (4, np.arange(12).mean())


def test_a_dataset_while_it_grows(report):
    Path("in").mkdir()
    write_rows(Path("in/a.jsonl"), [{"n": n} for n in range(9)])
    source = {"watch": {"path": "in/*.jsonl", "settle": 0}}
    with streaming({"sources": [source], "output": {"path": "out", "roll_age": 0.1}}) as stream:
        stream.until_read(9)
        assert report("out")["features"]["n"]["after"]["train"]["numbers"]["mean"] == 4


def test_the_datasets_python_runs_only_if_allowed(report, monkeypatch, folder):
    Path("reported_code.py").write_text("def double(ns):\n    return [2 * n for n in ns]\n")
    monkeypatch.syspath_prepend(folder)
    features = {"n": {"ops": [{"python": {"function": "reported_code:double"}}]}}
    build("a", [{"n": 1}, {"n": 2}], shardmill.fit, features=features)
    sys.modules.pop("reported_code", None)
    assert "--allow-code" in report("a")["features"]["n"]["unavailable"]
    assert "reported_code" not in sys.modules
    assert report("a", "--allow-code")["features"]["n"]["after"]["train"]["numbers"]["mean"] == 3


def test_every_type_and_an_empty_split(report):
    columns = {
        "object": [{"a": 1}, None],
        "nothing": pa.nulls(2),
        "moment": pa.array([1, 2], pa.timestamp("ns")),
        "bytes": [b"\xff", b""],
        "flag": [True, False],
        "half": np.array([1, np.inf], np.float16),
        "money": [decimal.Decimal("1.5"), None],
        "nested": [[["a"], []], None],
    }
    pq.write_table(pa.table(columns), "a.parquet")
    split = {"by": "flag", "fractions": {"train": 0.999999, "eval": 0.000001}}
    output = {"path": "a", "format": "parquet"}
    shardmill.build(
        {"sources": [{"parquet": {"path": "a.parquet"}}], "split": split, "output": output}
    )
    found = report("a", "--against", "a")
    assert list(found["features"]) == list(columns)
    assert warned(found) == {
        ("empty_split", None),
        ("mostly_null", "nothing"),
        ("not_finite", "half"),
    }


def test_of_very_many_small_files_it_reads_some_from_all_over(report, cli, monkeypatch):
    for number in range(200):
        Path(f"{number:03}.csv").write_text(f"n\n{number}\n")
    recipe = {"sources": [{"csv": {"path": "*.csv"}}], "output": {"path": "out"}}
    Path("r.json").write_text(json.dumps(recipe))
    shardmill.build("r.json")
    opened, read = [], Csv.read

    def reading(self, partition, how):
        opened.append(partition.file.name)
        return read(self, partition, how)

    monkeypatch.setattr(Csv, "read", reading)
    monkeypatch.setattr("shardmill.pipelines.sample._MOST_PARTITIONS_SAMPLED", 20)
    assert "a sample of 20 rows" in report("out")["sources"]
    assert opened == [f"{number:03}.csv" for number in range(0, 200, 10)]
    planned = json.loads(cli("plan", "r.json", "--json").out)
    assert planned["sampled_rows"] == 20
    assert planned["recipe"]["rows"] == pytest.approx(200, rel=0.05)


@pytest.mark.parametrize(
    ("labels", "kinds"),
    [
        (["joy", "anger"] * 9 + ["awe"], set()),
        ([1, 2, 3] * 9, set()),
        (["joy", "anger", "joy."] * 9, {"two_spellings"}),
        (["0", "1"] * 9 + [f"0,{n}" for n in range(1, 7)], {"rare_classes"}),
    ],
)
def test_accidental_classes(labels, kinds, report):
    out = build("out", [{"y": each} for each in labels], features={"y": {"ops": ["label"]}})
    assert warned(report(out)) == {(kind, "y") for kind in kinds}


def test_a_mended_spelling_that_keeps_its_id_is_no_warning(report):
    features = {"y": {"ops": [{"label": {"keep_ids": True}}]}}
    for labels in (["joy", "anger", "joy."], ["joy", "anger"]):
        out = build("out", [{"y": each} for each in labels * 9], features=features)
    found = report(out)
    assert (found["features"]["y"]["fitted"][0]["values"]["classes"], warned(found)) == (3, set())


def test_tokens_that_train_lacks_are_not_blamed_on_the_size(report):
    sources = []
    for split, end in (("train", ""), ("test", ".")):
        write_rows(Path(f"{split}.jsonl"), [{"y": f"high{end}"}, {"y": f"low{end}"}])
        sources.append({"jsonl": {"path": f"{split}.jsonl", "split": split}})
    features = {"y": {"ops": ["vocabulary"]}}
    shardmill.build({"sources": sources, "features": features, "output": {"path": "out"}})
    (warning,) = report("out")["warnings"]
    assert warning["message"].endswith("check that the splits spell them alike.")
