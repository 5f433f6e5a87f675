"""A watched folder, from the recipe to the rows."""

import gzip
import io
import itertools
import json
import os
import random
import threading
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import shardmill
from shardmill.io_connectors.columns import NEW_COLUMN
from shardmill.io_connectors.source import SOURCES
from shardmill.io_connectors.sources.watch import feed as folder_feed
from shardmill.io_connectors.unbounded_source import Assignment, Subscription
from shardmill.pipelines.build import launch
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.update import Settings
from tests.dataset.datasets import ids_of, manifest_of, problems_of
from tests.pipelines.stream.running import rejects_in, rows_read, streaming
from tests.services.servers import wait_until

SCHEMA = pa.schema({"id": pa.int64()})


def lines(ids):
    return "".join(json.dumps({"id": n}) + "\n" for n in ids).encode()


def put(name, data, mode="wb"):
    Path("in", name).parent.mkdir(parents=True, exist_ok=True)
    with open(f"in/{name}", mode) as file:
        file.write(data)


def recipe(path="in/*.jsonl", **keys):
    source = {"watch": {"path": path, "settle": 0, "poll": 0.02}}
    return {"sources": [source], "output": {"path": "out", "roll_age": 0.05}} | keys


class Watching:
    def __init__(self, committed=None, assignment=Assignment(), **options):  # noqa: B008
        options = {"path": "in/*.jsonl", "settle": 0, "poll": 1e-6} | options
        wanted = Subscription(os.getcwd(), SCHEMA, True, assignment)
        self.feed = SOURCES.parse({"watch": options}).open(wanted, committed or {})
        self.rejects = []

    def take(self, polls=None):
        """By default it polls until the feed is idle, since a busy machine reads less in a poll."""
        chunks, idle = [], 0
        for _ in range(polls) if polls else itertools.count():
            arrived = self.feed.poll(0.01)
            chunks += [each.chunk for each in arrived]
            if (idle := 0 if arrived else idle + 1) == 3 and not polls:
                break
        self.rejects += [reject.fault.reason for chunk in chunks for reject in chunk.rejects]
        return [n for chunk in chunks for n in chunk.batch["id"].to_pylist()]

    @property
    def positions(self):
        return json.loads(json.dumps(self.feed.positions()))


def test_a_half_written_file_is_not_read(folder):
    watching = Watching()
    put("a.jsonl.tmp", lines([9]))
    put(".b.jsonl", lines([9]))
    put("cut.jsonl", lines([1, 2])[:-4])
    with open("in/open.jsonl", "wb", buffering=0) as file:
        file.write(lines([3]))
        assert watching.take() == []
        file.write(lines([4]))
    assert watching.take() == [3, 4]
    put("cut.jsonl", lines([1, 2])[-4:-1], "ab")
    assert (watching.take(), watching.rejects) == ([1, 2], [])
    put("new.jsonl", lines([5]))
    assert Watching(watching.positions, settle=3600).take() == []


def parquet(ids):
    pq.write_table(pa.table({"id": ids}), buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.parquet", parquet(list(range(900)))),
        ("a.jsonl.gz", gzip.compress(lines(range(900)))),
        ("a.json", json.dumps([{"id": n} for n in range(900)]).encode()),
        ("a.csv", b"id\n" + b"".join(b"%d\n" % n for n in range(900))),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_a_file_that_is_cut_short_waits_for_its_rest(folder, name, data):
    watching = Watching(path=f"in/*{name[1:]}")
    put(name, data[:-6])
    assert watching.take() == []
    put(name, data[-6:], "ab")
    assert (watching.take(), watching.rejects) == (list(range(900)), [])


def test_a_file_that_stays_unreadable_is_rejected_once_and_read_when_mended(folder):
    watching = Watching(path="in", format="parquet", patience=0)
    put("notes.txt", b"not data")
    put("a.parquet", b"PAR1 and no more")
    assert watching.take() == []
    assert len(watching.rejects) == 1
    assert watching.rejects[0].startswith("not read: ")
    put("a.parquet", parquet([1]))
    assert (watching.take(), len(watching.rejects)) == ([1], 1)


def test_added_lines_are_taken_and_a_rewritten_file_stops_it(folder):
    watching = Watching()
    put("a.jsonl", lines([1]) + b"bad\n" + lines([2]))
    assert watching.take() == [1, 2]
    os.utime("in/a.jsonl", (0, 0))
    assert watching.take() == []
    put("a.jsonl", b"worse\n" + lines([3]), "ab")
    assert (watching.take(), len(watching.rejects)) == ([3], 2)
    put("a.jsonl", lines([1, 2, 3, 4]))
    with pytest.raises(shardmill.DataError, match=r"a\.jsonl: the file was rewritten"):
        watching.take()


def rotate_by_renaming():
    put("log.jsonl", lines([3]), "ab")
    os.rename("in/log.jsonl", "in/log-1.jsonl")


def rotate_by_copying():
    put("log-1.jsonl", lines([1, 2, 3]))


def rotate_and_compress():
    put("log-1.jsonl.gz", gzip.compress(lines([1, 2, 3])))
    os.remove("in/log.jsonl")


def move_away():
    put("other.jsonl", lines([3]))
    os.rename("in/log.jsonl", "log.jsonl")


@pytest.mark.parametrize("restarts", [False, True])
@pytest.mark.parametrize(
    "rotate", [rotate_by_renaming, rotate_by_copying, rotate_and_compress, move_away]
)
def test_a_file_that_takes_the_name_of_another_is_read_and_the_other_is_not(
    folder, rotate, restarts
):
    options = {"path": "in", "format": "jsonl"}
    watching = Watching(**options)
    put("log.jsonl", lines([1, 2]))
    assert watching.take() == [1, 2]
    rotate()
    put("log.jsonl", lines([4, 5]))
    watching = Watching(watching.positions, **options) if restarts else watching
    assert (sorted(watching.take()), watching.rejects) == ([3, 4, 5], [])


def test_parts_and_folder_columns_are_read_and_other_files_are_named(folder):
    watching = Watching(path="in", format="jsonl")
    put("part-0000", lines([1]))
    put("id=2/a.jsonl", b"{}\n")
    put("_year=2024/a.jsonl", lines([3]))
    put("_b.jsonl", lines([9]))
    put("notes.txt", b"not data")
    assert sorted(watching.take()) == [1, 2]
    assert watching.rejects == [NEW_COLUMN], "the folder _year=2024 is a column, and not skipped"
    assert watching.feed.trouble == "1 file left out as not jsonl: in/notes.txt"


def test_the_empty_rows_of_a_file_that_grows_are_counted_once(folder):
    put("a.csv", b"id,text\n1,a\n,\n2,b\n")
    with streaming(recipe("in/*.csv")) as stream:
        stream.until_read(3)
        put("a.csv", b",\n3,c\n", "ab")
        stream.until_read(5)
    assert (ids_of("out"), manifest_of("out").contents.counts.filtered) == ([1, 2, 3], {"empty": 2})


def test_equal_files_each_have_their_rows(folder):
    watching = Watching()
    put("a.jsonl", lines([1]))
    put("b.jsonl", lines([1]))
    assert watching.take() == [1, 1]
    os.rename("in/a.jsonl", "in/c.jsonl")
    put("a.jsonl", lines([1]))
    assert watching.take() == [1]
    os.rename("in/b.jsonl", "b.jsonl")
    assert watching.take() == []
    put("b.jsonl", lines([1]))
    assert watching.take() == [1]


@pytest.mark.parametrize("seed", range(12))
def test_workers_take_each_row_once_however_logs_are_rotated(folder, seed):
    seeded, store, position, count = random.Random(seed), {}, [], 0
    workers = [Watching(assignment=Assignment(number, 2)) for number in (0, 1)]

    def read_and_commit(number):
        rows = workers[number].take()
        if workers[number].feed.is_overtaken(store):
            workers[number] = Watching(store, Assignment(number, 2))
            return
        position.extend(rows)
        store.update(workers[number].positions)
        workers[number].feed.committed()

    for step in range(40):
        name = f"{seeded.choice('ab')}.jsonl"
        if seeded.random() < 0.4 and os.path.exists(f"in/{name}"):
            os.rename(f"in/{name}", f"in/{step}.jsonl")
        else:
            put(name, lines(range(count, count := count + seeded.randint(1, 3))), "ab")
        if seeded.random() < 0.5:
            read_and_commit(seeded.randrange(2))
    for number in (0, 1) * 3:
        read_and_commit(number)
    assert sorted(position) == list(range(count))


def test_a_renamed_object_is_not_read_again(bucket):
    watching = Watching(path=f"{bucket.url}/in/*.jsonl")
    bucket.put("in/log.jsonl", lines([1, 2]))
    assert watching.take() == [1, 2]
    bucket.put("in/log-1.jsonl", lines([1, 2]))
    bucket.put("in/log.jsonl", lines([3]))
    assert wait_until(watching.take, seconds=30) == [3]


def test_files_that_a_bounded_source_or_another_watch_has_are_read_once(folder):
    put("past.jsonl", lines([1, 2]))
    sources = [{"jsonl": {"path": "in"}}, *recipe()["sources"]]
    sources += [{"watch": sources[1]["watch"] | {"path": "in/held*.jsonl", "split": "test"}}]
    with streaming(recipe(sources=sources)) as stream:
        stream.until(lambda: rows_read() == 2 and manifest_of("out").stream)
        put("past.jsonl", lines([3]), "ab")
        put("held.jsonl", lines([4]))
        stream.until_read(4)
    assert ids_of("out") == [1, 2, 3]
    assert shardmill.open("out", "test").to_arrow()["id"].to_pylist() == [4]


def test_it_goes_on_from_the_middle_of_a_file(folder, monkeypatch):
    monkeypatch.setattr(folder_feed, "_HELD_BYTES", 0)
    monkeypatch.setattr(folder_feed, "BATCH_BYTES", 1000)
    put("a.jsonl", b"".join(lines([n]) + b"bad\n" * (n % 100 == 0) for n in range(2000)))
    position, rejects, positions, opened = [], [], {}, 0
    while more := (watching := Watching(positions, partition_size=3000)).take(polls=1):
        position, rejects, opened = position + more, rejects + watching.rejects, opened + 1
        positions |= watching.positions
    assert (position, len(rejects)) == (list(range(2000)), 20)
    assert opened > 3


def test_workers_share_the_files_and_notice_a_twin(folder):
    for n in range(20):
        put(f"{n}.jsonl", lines([n]))
    a, b, twin = (Watching(assignment=Assignment(number, 2)) for number in (0, 1, 0))
    first, second = a.take(), b.take()
    assert sorted(first + second) == list(range(20))
    assert first
    assert second
    assert twin.feed.is_overtaken(a.positions)
    assert not twin.feed.is_overtaken(b.positions)


def test_the_first_rows_fix_the_types_and_bad_rows_are_rejected(folder):
    with streaming(recipe()) as stream:
        put("a.jsonl", lines([1, 2]))
        stream.until_read(2)
        put("b.jsonl", lines(["x", 3]) + b'{"id": 5, "new": null}\n{oops\n')
        stream.until_read(6)
    assert ids_of("out") == [1, 2, 3, 5]
    found = [(each["file"], each["line"], each.get("column")) for each in rejects_in()]
    assert found == [("in/b.jsonl", 1, "id"), ("in/b.jsonl", 4, None)]
    result = stream.result()
    assert (result.rows_written, result.rows_rejected, result.rows_scanned) == (4, 2, 6)
    assert not problems_of("out")


def stops(content, words):
    with pytest.raises(shardmill.DataError, match=words), streaming(content) as stream:
        wait_until(lambda: stream.until(lambda: True) is not True, seconds=30)


@pytest.mark.parametrize("limit", [{}, {"bad_rows": {"max": 100}}])
@pytest.mark.parametrize(
    ("row", "words", "way_on", "ids"),
    [
        ({"id": 2, "new": 1}, '"new": this column is new', {"features": {"id": {}}}, [1, 2, 3]),
        ({"id": 2.5}, "2.5 is not an int64", {"columns": {"id": "int64"}}, [1, 3]),
    ],
)
def test_it_stops_before_a_good_row_that_it_cannot_keep(folder, limit, row, words, way_on, ids):
    put("a.jsonl", lines([1]))
    with streaming(recipe(**limit)) as stream:
        stream.until_read(1)
    put("b.jsonl", json.dumps(row).encode() + b"\n" + lines([3]))
    for _ in range(2):
        stops(recipe(**limit), f"b.jsonl:1: .*{words}.*under {next(iter(way_on))}")
        assert (ids_of("out"), rejects_in()) == ([1], [])
    with streaming(recipe(**limit, **way_on)) as stream:
        stream.until_read(3)
    assert ids_of("out") == ids


def test_it_stops_before_more_bad_rows_than_the_recipe_allows(folder):
    put("a.jsonl", lines([1]) + b"bad\n")
    with streaming(recipe(bad_rows={"max": 1})) as stream:
        stream.until_read(2)
    put("b.jsonl", b"worse\n" + lines([2]))
    stops(
        recipe(bad_rows={"max": 1}), "b.jsonl:1: .*2 of 4 rows are bad, and bad_rows.max allows 1"
    )
    put("c.jsonl", lines(["x"] * 1000))
    os.rename("in/b.jsonl", "b.jsonl")
    stops(recipe(), "The last 1,000 rows are all bad")
    assert len(rejects_in()) == 1
    os.rename("b.jsonl", "in/b.jsonl")
    with streaming(recipe(bad_rows={"max": 2000})) as stream:
        stream.until_read(1004)
    assert ids_of("out") == [1, 2]


def test_it_stops_before_a_file_that_only_needs_an_option(folder):
    content = recipe("in/*.csv")
    content["sources"][0]["watch"]["patience"] = 0
    put("a.csv", b"id,text\n1,a\n")
    with streaming(content) as stream:
        stream.until_read(1)
    put("b.csv", b"id\n2\n")
    stops(content, "allow_missing_columns.*stopped before this file")
    content["sources"][0]["watch"]["allow_missing_columns"] = True
    with streaming(content) as stream:
        stream.until_read(2)
    assert ids_of("out") == [1, 2]


def run_until_read(content, rows, on_waiting):
    """Calls `on_waiting` each time that the stream has looked for first rows in vain."""
    stop = threading.Event()

    def step(stages):
        if stages[-1].name.startswith("Waiting"):
            on_waiting()
        elif stages[-1].rows >= rows:
            stop.set()

    return launch(shardmill.Recipe.of(content), Settings(True, on_progress=step, stop=stop))


def test_declaring_some_columns_keeps_the_others_of_rows_that_come_later(folder):
    content = recipe(columns={"id": "int32", "rare": "string"})
    run_until_read(content, 1, lambda: put("a.jsonl", b'{"id": 1, "text": "a"}\n'))
    assert shardmill.open("out").to_arrow().to_pylist() == [{"id": 1, "text": "a", "rare": None}]


def test_a_declared_column_that_the_first_header_lacks_is_an_error(folder):
    put("a.csv", b"id,text\n1,a\n")
    with pytest.raises(shardmill.RecipeError, match='no column "idd"'):
        run_until_read(recipe("in/*.csv", columns={"idd": "int32"}), 1, pytest.fail)


@pytest.mark.parametrize(
    ("ending", "encode"), [("parquet", parquet), ("jsonl.gz", lambda n: gzip.compress(lines(n)))]
)
def test_a_first_file_that_is_cut_short_holds_up_no_other(folder, ending, encode):
    put(f"a.{ending}", encode([1])[:-12])
    content = recipe(f"in/*.{ending}")
    run_until_read(content, 2, lambda: put(f"b.{ending}", encode([2, 3])))
    assert ids_of("out") == [2, 3]


def test_its_own_output_is_refused_before_a_row_is_repeated(folder):
    put("a.parquet", parquet([1, 2]))
    content = recipe("in/**/*.parquet")
    content["output"] |= {"path": "in/out", "format": "parquet"}
    refused = pytest.raises(shardmill.RecipeError, match=r"in/out/train/.*recipe's own output")
    with refused, streaming(content) as stream:
        stream.until_read(3)
    put("b.parquet", parquet([3]))
    content["sources"] = recipe("in/*.parquet")["sources"]
    with streaming(content) as stream:
        stream.until_read(3)
    assert ids_of("in/out") == [1, 2, 3]


def test_fixed_types_take_what_a_batch_build_takes_under_a_frozen_fit(folder):
    put("0.jsonl", lines([1]))
    keys = {"features": {"id": {}}, "bad_rows": {"max": 9}}
    batch = {"sources": [{"jsonl": {"path": "in"}}]} | keys
    shardmill.fit(batch | {"output": {"path": "fit"}})
    with streaming(recipe(**keys)) as stream:
        stream.until_read(1)
        put("1.jsonl", lines(["12", "twelve", "2.5", 3.0, True]))
        stream.until_read(6)
    shardmill.build(batch | {"statistics": {"frozen": "fit"}, "output": {"path": "batch"}})
    assert ids_of("out") == ids_of("batch")
    assert ids_of("out")[:2] == [1, 12]


def test_a_plan_says_that_no_rows_have_come(folder):
    with pytest.raises(shardmill.DataError, match=r"no rows yet.*waits for them"):
        Plan.of(Inputs.of(shardmill.Recipe.of(recipe())))


def test_a_bucket_is_watched_into_a_bucket(bucket):
    out = f"{bucket.url}/out"
    content = recipe(f"{bucket.url}/in/*.jsonl", columns={"id": "int64"})
    content["output"]["path"] = out
    for run in range(2):
        bucket.put(f"in/{run}.jsonl", lines([2 * run]))
        with streaming(content) as stream:
            stream.until_read(2 * run + 1)
            bucket.put("in/0.jsonl", lines([0]))
            bucket.put(f"in/{run}b.jsonl", lines([2 * run + 1]))
            stream.until_read(2 * run + 2)
    assert (ids_of(out), rejects_in(out), problems_of(out)) == ([0, 1, 2, 3], [], [])
    assert not bucket.keys("out/_shardmill/staged")


def test_check_and_preview_look_without_taking(folder, cli):
    Path("r.json").write_text(json.dumps(recipe(features={"id": {}})))
    assert "no rows yet" in cli("check", "r.json").out
    put("a.jsonl", lines([41]))
    assert "41" in cli("preview", "r.json").out
    assert sorted(os.listdir()) == ["in", "r.json"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"path": "in"}, "format: expected the format of the files, one of: archive, arrow"),
        ({"path": "in", "format": "sql"}, "expected the format of the files"),
        ({"path": "*.csv", "delimitor": ";"}, 'Did you mean "delimiter"'),
        ({"path": ["a", "b"]}, "expected one folder or glob"),
    ],
)
def test_wrong_options_are_explained(options, words):
    with pytest.raises(shardmill.RecipeError, match=words):
        SOURCES.parse({"watch": options})


def test_the_options_of_the_format_survive_being_written_out():
    entry = {"watch": {"path": "in", "format": "csv", "delimiter": ";", "settle": 5.0}}
    assert SOURCES.parse(entry).as_entry() == entry


def test_an_export_of_a_moving_window_stops_it(folder):
    watching = Watching()
    put("a.jsonl", lines(range(1, 21)))
    assert watching.take() == list(range(1, 21))
    put("a.jsonl", lines(range(11, 26)))
    with pytest.raises(shardmill.DataError, match="the file was rewritten"):
        watching.take()


def test_a_file_like_one_that_was_just_moved_away_is_read(folder):
    watching = Watching()
    put("1.jsonl", lines([7]))
    assert watching.take() == [7]
    os.rename("in/1.jsonl", "done.jsonl")
    put("2.jsonl", lines([7]))
    assert watching.take() == [7]
