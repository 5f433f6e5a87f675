"""`quality`, `language` and `decontaminate`, against plain Python."""

import collections
import json
import re
import unicodedata
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import kernels
from shardmill.errors import RecipeError
from shardmill.transforms.rows.language import Language
from tests.dataset.datasets import contents_under
from tests.pipelines import small
from tests.transforms.rows.texts import build, kept, prose, words, write

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]

STOPS = ["the", "be", "für"]
PARTS = ["The", "be,", "FÜR", "a", "a b", "a b c d e f", "#", "1.", "...", "…", "-", "•", "磨"]
TEXTS = st.lists(
    st.sampled_from([*PARTS, *" " * 9, "\n", "\n", "\n\n", "\xa0", "\r\n"]), max_size=90
)


def gopher_measures(text):
    own = text.split()
    lines = [tuple(line.split()) for line in text.split("\n") if line.split()]
    paragraphs = [tuple(each.split()) for each in re.split(r"\n\s*\n", text) if each.split()]
    total = len("".join(own))
    bare = {"".join(filter(str.isalpha, word)).lower() for word in own}
    found = {
        "words": len(own),
        "mean_word_length": total / len(own),
        "hashes": text.count("#") / len(own),
        "ellipses": (text.count("...") + text.count("…")) / len(own),
        "bullet_lines": sum(line[0][0] in "-•" for line in lines) / len(lines),
        "ellipsis_lines": sum(line[-1].endswith(("...", "…")) for line in lines) / len(lines),
        "alphabetic_words": sum(any(map(str.isalpha, word)) for word in own) / len(own),
        "stop_words": len(bare & set(STOPS)),
    }
    for name, parts in (("line", lines), ("paragraph", paragraphs)):
        later = [part for n, part in enumerate(parts) if part in parts[:n]]
        found[f"duplicate_{name}s"] = len(later) / len(parts)
        found[f"duplicate_{name}_characters"] = sum(len("".join(p)) for p in later) / total
    for size in range(2, 11):
        grams = [tuple(own[n : n + size]) for n in range(len(own) - size + 1)]
        if size < 5:
            counts = collections.Counter(grams).items()
            top = max(((n, n * len("".join(gram))) for gram, n in counts if n > 1), default=(0, 0))
            found[f"top_{size}gram"] = top[1] / total
        else:
            covered = {
                n + k for n, gram in enumerate(grams) if gram in grams[:n] for k in range(size)
            }
            found[f"duplicate_{size}grams"] = sum(len(own[n]) for n in covered) / total
    return found


@given(st.lists(TEXTS.map("".join).filter(str.split), min_size=1, max_size=4))
def test_gophers_measures(texts):
    found = kernels.gopher.measure(pa.array(["left out", *texts])[1:], STOPS, 9)
    for row, text in enumerate(texts):
        assert {name: own[row] for name, own in found.items()} == pytest.approx(
            gopher_measures(text)
        )


GOOD = prose(0)
BREAKS = {
    "min_words": prose(1, sentences=5),
    "max_words": prose(2, sentences=11_200),
    "min_mean_word_length": "the of " + " ".join(word[:2] for word in words(99, 3)),
    "max_mean_word_length": "the of " + " ".join(word * 2 for word in words(99, 4)),
    "max_hashes": prose(5).replace("The ", "The #"),
    "max_ellipses": prose(6).replace("The ", "The... "),
    "max_bullet_lines": prose(7).replace("The", "• The"),
    "max_ellipsis_lines": prose(8).replace(".\n", "…\n", 4),
    "min_alphabetic_words": prose(9) + " " + " ".join(map(str, range(1000, 1030))),
    "min_stop_words": "the " + " ".join(words(99, 10)),
    "max_duplicate_lines": prose(11) + "\nMenu" * 8,
    "max_top_2gram": prose(12) + "".join(f" wonderful bargains {w}" for w in words(11, 12)),
    "max_duplicate_5grams": prose(13) + " " + prose(13, sentences=3).replace("\n", " "),
}


def test_each_dropped_row_is_counted_under_its_rule():
    result = build([GOOD, *BREAKS.values(), None, ""], {"quality": {"rules": "gopher"}})
    assert small.column("text") == [GOOD]
    assert result.rules == {"0.quality": dict.fromkeys(BREAKS, 1) | {"min_words": 3}}
    assert result.rows_filtered == len(BREAKS) + 2


@pytest.mark.parametrize(
    ("options", "rows"),
    [({"min_words": 45}, [0, 1]), ({"min_words": 46}, [0]), ({"min_stop_words": None}, [0, 2])],
)
def test_a_threshold_is_an_option(options, rows):
    assert kept([GOOD, BREAKS["min_words"], BREAKS["min_stop_words"]], {"quality": options}) == rows


def test_c4_removes_lines_and_drops_pages():
    lines = GOOD.split("\n")
    junk = [
        "Home About Contact us right now",
        "Far too short.",
        "Please enable JavaScript to see this page.",
        "Read our Privacy Policy for all the details.",
        "And then there was a long pause...",
        f"One {'x' * 1001} word is far too long.",
    ]
    pages = [
        "\r\n".join([junk[0], f"  {lines[0]}[12]", *junk, "", *lines[1:]]),
        " ".join(lines[:3]),
        "\n".join([*lines[:2], *junk]),
        GOOD + "\nLorem Ipsum dolor",
        GOOD + "\nif (x) {",
        GOOD + "\nWell, darn it.",
        GOOD + "\nShe was darning all of her socks.",
        None,
    ]
    result = build(pages, {"quality": {"rules": "c4", "bad_words": ["darn", "a+b"]}})
    assert small.column("text") == [GOOD, pages[1], pages[6]]
    assert result.rules == {"0.quality": {"min_sentences": 2, "page_phrases": 2, "bad_words": 1}}


ENGLISH = "The miller opened the gate early in the morning, and the water began to turn the wheel."
GERMAN = "Der Müller öffnete früh am Morgen das Tor, und das Wasser begann das Rad zu drehen."
LANGUAGES = [
    ENGLISH,
    GERMAN,
    "Le meunier a ouvert la vanne tôt le matin, et l'eau a commencé à faire tourner la roue.",
    "磨坊主一大早就打开了闸门，水开始推动水车转动。",
    "הטוחן פתח את השער מוקדם בבוקר, והמים החלו לסובב את הגלגל.",
    f"<{ENGLISH}\0\x85\ufffe\U0010ffff",
    "12 345",
    None,
]


def test_language_keeps_some_and_counts_the_others():
    result = build(LANGUAGES, {"language": {"keep": ["en", "de"]}})
    assert small.column("n") == [0, 1, 5]
    assert result.rules == {"0.language": {"fr": 1, "zh": 1, "he": 1, "unknown": 2}}
    assert kept(LANGUAGES, {"language": {"keep": ["he", "unknown"]}}) == [4, 6, 7]


def test_language_goes_by_the_share_of_a_mixed_text():
    texts = [ENGLISH, f"{ENGLISH} {ENGLISH[::1]} {LANGUAGES[4]}"]
    assert kept(texts, {"language": {"keep": "en"}}) == [0, 1]
    assert kept(texts, {"language": {"keep": "en", "min_share": 0.9}}) == [0]


@given(st.lists(st.text(), max_size=5))
def test_language_takes_any_text(texts):
    assert len(Language(keep="en").verdicts(pa.array(texts, pa.string()))) == len(texts)


def test_real_texts_have_their_language(public_data):
    lines = (public_data / "afrisenti" / "amh_test.tsv").read_text().splitlines()[1:]
    questions = [json.loads(line)["question"] for line in (public_data / "gsm8k/test.jsonl").open()]
    rows = kept([*questions, *lines], {"language": {"keep": "en"}})
    assert sum(row < len(questions) for row in rows) > 0.99 * max(len(questions), len(rows))


def decontaminate(texts, **options):
    write("test.jsonl", texts, "question")
    source = {"jsonl": {"path": "test.jsonl"}}
    return {"decontaminate": {"source": source, "source_column": "question", **options}}


def test_a_shared_run_of_words_drops_a_row():
    own = ["Zoë's", "1,000", *words(18, "question")]
    texts = [
        GOOD,
        f"{GOOD} {' '.join(own[2:15])} {GOOD}",
        " ".join(own[:12]),
        unicodedata.normalize("NFD", ", ".join(own[:13]).upper().replace("'", "’") + "!"),
        "\n- ".join(["zoës", "1000", *own[2:13]]),
        " ".join([*own[:8], "gap", *own[8:]]),
        # Runs do not reach from one of the source's rows into the next.
        " ".join([*own[-7:], *words(7, "next")]),
        None,
    ]
    step = decontaminate([" ".join(own), " ".join(words(20, "next")), "short", None])
    result = build(texts, step)
    assert small.column("n") == [0, 2, 5, 6, 7]
    assert result.rules == {"0.decontaminate": {"contaminated": 3}}


def test_text_without_spaces_needs_a_long_run_too():
    chinese = "一个农夫有十七只羊除了九只以外都跑掉了请问还剩下几只羊"
    thai = "ชาวนาคนหนึ่งมีแกะสิบเจ็ดตัวแกะหนีไปหมดยกเว้นเก้าตัวถามว่าตอนนี้ชาวนาเหลือแกะอยู่กี่ตัวในคอกของเขา"
    texts = [f"问题：{chinese}", chinese[:9], f"คำถาม {thai}", thai[:25]]
    assert kept(texts, decontaminate([chinese, thai])) == [1, 3]


def test_a_changed_benchmark_changes_the_rows():
    texts = [prose(n) for n in range(3)]
    write("a.jsonl", texts)
    for number in range(2):
        shardmill.build(small.recipe("a.jsonl", rows=[decontaminate([texts[number]])]))
        assert small.column("n") == [1 - number, 2]


@pytest.mark.parametrize(
    ("step", "problem"),
    [
        (lambda: {"language": {"keep": "english"}}, 'Did you mean "en"'),
        (lambda: {"quality": {"rules": "c4", "min_words": 3}}, "belongs to the rules gopher"),
        (lambda: {"quality": {"column": "n"}}, "this step takes text"),
        (lambda: decontaminate(["too short"]), "no text of the source has 13 words"),
        (lambda: decontaminate([GOOD], source_column="questoin"), 'Did you mean "question"'),
        (lambda: decontaminate([GOOD], source_column="n"), "Name a column of text"),
    ],
)
def test_a_wrong_step_is_refused(step, problem):
    with pytest.raises(RecipeError, match=problem):
        build([GOOD], step())


def test_later_passes_do_not_judge_the_rows_again(monkeypatch):
    seen, verdicts = [], Language.verdicts
    monkeypatch.setattr(Language, "verdicts", lambda s, t: seen.extend(t) or verdicts(s, t))
    texts = [f"{text} {n // 2}" for n in range(50) for text in (ENGLISH, GERMAN)]
    result = build(texts, {"language": {"keep": "de"}}, {"dedup": {"by": "text"}})
    assert small.column("n") == list(range(1, 100, 4))
    assert (len(seen), result.rules) == (100, {"0.language": {"en": 50}})


def test_the_report_has_examples_and_the_dataset_does_not(cli):
    original, spam = prose("original"), "<b>cheap</b> pills"
    copy = original.replace("The", "One", 1)
    features = {"n": {}}
    build([original, spam, copy], "quality", "near_dedup", features=features)
    assert not any(b"pills" in data for data in contents_under(Path("out")).values())
    found = {
        each["rule"]: each for each in json.loads(cli("report", "out", "--json").out)["dropped"]
    }
    assert found["min_words"]["examples"] == [{"text": spam}]
    (pair,) = found["near_duplicate"]["examples"]
    assert (pair["kept"][:99], pair["text"][:99]) == (original[:99], copy[:99])
    assert pair["similarity"] == pytest.approx(103 / 105)
    cli("report", "out", "-o", "report.html")
    assert "&lt;b&gt;cheap" in Path("report.html").read_text()
    assert "rows.0.quality dropped: min_words 1" in cli("inspect", "out").out
