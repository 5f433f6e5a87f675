"""`near_dedup`, against Jaccard's similarity in plain Python."""

import random
import shutil
from pathlib import Path

import pytest

import shardmill
from shardmill.errors import RecipeError
from shardmill.pipelines import near_duplicates
from tests.dataset.datasets import contents_under
from tests.pipelines import small
from tests.pipelines.test_exchange import shrink_budgets
from tests.transforms.rows.texts import build, jaccard, kept, prose, words, write

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]


def edited(text, count, seed):
    own = text.split()
    places = random.Random(seed).sample(range(len(own)), count)
    for place, word in zip(places, words(count, f"edit {seed}"), strict=True):
        own[place] = word
    return " ".join(own)


def planted(count):
    originals = [" ".join(words(200, n)) for n in range(count)]
    return originals, [edited(text, n % 16, n) for n, text in enumerate(originals)]


@pytest.mark.parametrize("threshold", [0.5, 0.8, 0.9, 1])
def test_it_finds_the_pairs_above_the_threshold_and_no_others(threshold):
    originals, copies = planted(2000)
    left = set(kept(originals + copies, {"near_dedup": {"threshold": threshold}}))
    assert left >= set(range(2000))
    pairs = enumerate(zip(originals, copies, strict=True), 2000)
    similar = {n for n, pair in pairs if jaccard(*pair) >= threshold}
    assert left >= set(range(4000)) - similar
    assert len(left & similar) < 0.005 * len(similar)


def test_a_chain_of_revisions_keeps_a_row_near_each():
    revisions = [" ".join(words(300, 0))]
    for number in range(80):
        revisions.append(edited(revisions[-1], 1, number))
    left = [revisions[n] for n in kept(revisions, "near_dedup")]
    assert 4 < len(left) < 10
    assert all(max(jaccard(text, own) for own in left) >= 0.6 for text in revisions)
    assert all(jaccard(a, b) < 0.8 for n, a in enumerate(left) for b in left[:n])


def test_pages_that_share_a_frame_stay_and_their_copies_go():
    frame = " ".join(words(150, "frame"))
    pages = [f"{frame} {' '.join(words(50, n))}" for n in range(1500)]
    assert 0.55 < jaccard(*pages[:2]) < 0.6
    assert kept(pages + [f"{page} and more" for page in pages[::5]], "near_dedup") == [*range(1500)]


def test_copies_are_found_among_pages_that_are_all_nearly_alike():
    frame = " ".join(words(180, "frame"))
    pages = [f"{frame} {' '.join(words(24, n))}" for n in range(3000)]
    copies = [
        f"{page.rsplit(' ', 10)[0]} {' '.join(words(10, -n - 1))}" for n, page in enumerate(pages)
    ]
    assert 0.78 < jaccard(*pages[:2]) < 0.8 < 0.9 < jaccard(pages[0], copies[0]) < 0.91
    left = kept(pages + copies, "near_dedup")
    assert left[:3000] == list(range(3000))
    assert len(left) < 3015


def test_short_texts_and_those_without_spaces():
    rng = random.Random(0)
    chinese, thai = (
        ["".join(chr(rng.randrange(*span)) for _ in range(200)) for _ in range(2)]
        for span in ((0x4E00, 0x5000), (0xE01, 0xE2F))
    )
    distinct = [
        "C++",
        "C#",
        "I love it 😀",
        "I love it 😡",
        "?",
        "!",
        "",
        None,
        None,
        *chinese,
        *thai,
    ]
    copies = ["c++", " I  LOVE it 😀", "?", "", chinese[1][:-4] + "。", "ก" + thai[1][3:]]
    assert kept(distinct + copies, "near_dedup") == list(range(len(distinct)))


def test_a_held_out_row_wins():
    write("train.jsonl", [prose(0), prose(1), prose(1)])
    write("test.jsonl", [prose(2), prose(0) + " More.", prose(2)])
    sources = [{"jsonl": {"path": f"{name}.jsonl", "split": name}} for name in ("train", "test")]
    shardmill.build({"sources": sources, "rows": ["near_dedup"], "output": {"path": "out"}})
    assert (small.column("n"), small.column("n", "test")) == ([1], [0, 1])


def test_one_page_many_times_makes_few_pairs(monkeypatch):
    compare, pairs = near_duplicates.kernels.minhash.similarities, []
    monkeypatch.setattr(
        near_duplicates.kernels.minhash,
        "similarities",
        lambda *given: pairs.append(len(given[1])) or compare(*given),
    )
    page = prose(0)
    assert kept([page] * 3000 + [f"{page} {n}" for n in range(3000)], "near_dedup") == [0]
    assert sum(pairs) < 6000 * 8


def test_any_workers_runner_and_buckets_give_the_same_shards(monkeypatch):
    originals, copies = planted(300)
    Path("data").mkdir()
    for number in range(4):
        write(f"data/{number}.jsonl", (copies + originals + copies)[number::4])
    recipe = small.recipe(sources=[{"jsonl": {"path": "data"}}], rows=["near_dedup"])
    shardmill.build(recipe)
    expected, found = small.column("text"), []
    shrink_budgets(monkeypatch)
    monkeypatch.setattr(near_duplicates, "_BLOCK_BYTES", 1)
    monkeypatch.setattr(
        "shardmill.io_connectors.files.lines.TextReader.read_more.__defaults__", (9000,)
    )
    monkeypatch.setattr("shardmill.chunks.batch_bytes", lambda _: 1)
    for how in ({"workers": 1}, {"workers": 3}, {"beam_args": ["--runner=DirectRunner"]}):
        shutil.rmtree("out")
        shardmill.build(recipe, **how)
        assert small.column("text") == expected
        found.append(contents_under(Path("out/train")))
    assert found[0] == found[1] == found[2]


def test_it_follows_explode_and_runs_in_a_variant_and_a_stream():
    texts = [[prose(0), prose(1)], [prose(1) + " More.", prose(2), prose(2)]]
    steps = {"explode": {"column": "text"}}, "near_dedup"
    build(texts, *steps)
    assert small.column("text") == [prose(0), prose(1), prose(2)]
    streamed = shardmill.stream(small.recipe("a.jsonl", rows=list(steps)))
    assert [row["text"] for row in streamed] == small.column("text")
    build(texts[1], variants={"clean": {"rows": ["quality", "near_dedup"]}})
    assert [row["n"] for row in shardmill.open("out", variant="clean")] == [0, 1]
    assert len(shardmill.open("out")) == 3


def test_a_new_file_drops_its_copies_of_old_rows():
    Path("data").mkdir()
    recipe = small.recipe(sources=[{"jsonl": {"path": "data"}}], rows=["near_dedup"])
    for name, seeds in (("b", (0, 1)), ("c", (1, 2)), ("a", (2, 3))):
        write(f"data/{name}.jsonl", [f"{prose(seed)} {name}" for seed in seeds])
        shardmill.build(recipe)
    assert [text[-1] for text in small.column("text")] == list("aabb")


def test_a_stream_that_never_ends_is_refused():
    source = {"watch": {"path": "data", "format": "jsonl"}}
    with pytest.raises(RecipeError, match=r"near_dedup.*unbounded source"):
        shardmill.build(small.recipe(sources=[source], rows=["near_dedup"]))
