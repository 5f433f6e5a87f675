"""Recipe files: their errors, their spellings and their overrides."""

import json
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

import shardmill
from shardmill import Feature, Recipe, RecipeError, Split
from shardmill.io_connectors import Csv
from shardmill.recipe import syntax
from shardmill.recipe.document import Document, parse_assignment
from shardmill.recipe.syntax import parse
from shardmill.transforms import Filter, Lowercase, Vocabulary, Words

RECIPE = """\
sources:
  - csv: {path: données.csv}
rows:
  - filter: {column: text, min_length: 1}
split: {by: id, fractions: {train: 0.9, eval: 0.1}}
features:
  price: {}
  tokens:
    from: text
    ops: [lowercase, words, {vocabulary: {size: 30000}}]
output: {path: out}
"""


def load(text, encoding="utf-8", overrides=()):
    Path("r.yaml").write_bytes(text.encode(encoding) if isinstance(text, str) else text)
    return Recipe.load("r.yaml", dict(map(parse_assignment, overrides)))


def test_yaml_json_and_python_give_the_same_recipe(folder):
    in_python = Recipe(
        sources=[Csv(path="données.csv")],
        rows=[Filter(column="text", min_length=1)],
        split=Split(by="id", fractions={"train": 0.9, "eval": 0.1}),
        features={
            "price": Feature(),
            "tokens": Feature(from_="text", ops=[Lowercase(), Words(), Vocabulary(size=30000)]),
        },
        output=shardmill.Output(path=Path("out")),
    )
    as_json = json.dumps(yaml.safe_load(RECIPE), indent="\t")
    assert load(RECIPE).options() == load(as_json).options() == in_python.options()
    assert Recipe.of(in_python.options()).options() == in_python.options()


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (RECIPE.replace("\n", "\r\n"), "utf-8-sig"),
        (RECIPE.replace("\n", "\r"), "utf-8"),
        (RECIPE, "utf-16"),
        (f"---\n{RECIPE}...\n", "utf-8"),
        (RECIPE.rstrip() + "\n\x1a", "utf-8"),
        (RECIPE.replace("price: {}", "price:"), "utf-8"),
        (RECIPE.replace("30000", "30_000"), "utf-8"),
    ],
)
def test_a_recipe_as_people_save_it(text, encoding, folder):
    assert load(text, encoding).options() == load(RECIPE).options()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("features:", "featurs:", 'r.yaml:6: featurs: unknown key .* Did you mean "features"'),
        ("words,", "wrods,", r'r.yaml:10: features.tokens.ops.1: no op "wrods".* mean "words"'),
        ("size:", "sise:", r'r.yaml:10: .*ops.2.vocabulary.sise: unknown key.* mean "size"'),
        ("30000", "many", r'r.yaml:10: .*size: expected a whole number, but found "many"'),
        ("30000", "0", "r.yaml:10: .*size: expected greater than or equal to 1"),
        ("- csv", "- cvs", r'r.yaml:2: sources.0: no source "cvs".* mean "csv"'),
        ("path: données.csv", "", r'r.yaml:2: sources.0.csv: the key "path" is missing'),
        (
            "  price: {}",
            "  price: {}\n  price: {}",
            'r.yaml:8: duplicate key "price", first on line 7',
        ),
        ("eval: 0.1", "eval: 0.2", "r.yaml:5: split.fractions: the fractions add up to 1.1"),
        ("eval:", "../x:", "r.yaml:5: .*cannot name a split"),
        (
            "path: out",
            "path: out, format: tfrecords",
            'r.yaml:11: output.format: .* mean "tfrecord"',
        ),
        ("path: out", "path: out, shard_sise: 1", 'r.yaml:11: .* mean "shard_size"'),
        ("rows:", "columns: {id: int46}\nrows:", 'r.yaml:3: columns.id: no type "int46"'),
        ("rows:", "bad_rows: {max: 1.5}\nrows:", "r.yaml:3: bad_rows.max: expected a count"),
        (", min_length: 1", "", "r.yaml:4: .*needs a condition"),
        ("  price", "\tprice", "r.yaml:7: .*Replace the tab"),
        ("price: {}", "price: !!python/object:os.system {}", "r.yaml:7: a recipe has no tags"),
        ("données.csv", "*.csv", "r.yaml:2: "),
        ("{size: 30000}", "30000", "r.yaml:10: .*The options are: size"),
    ],
)
def test_an_error_gives_the_line_and_the_nearest_name(old, new, message, folder):
    with pytest.raises(RecipeError, match=message):
        load(RECIPE.replace(old, new))


def test_another_encoding_is_named(folder):
    with pytest.raises(RecipeError, match=r"r\.yaml:2: this is not UTF-8"):
        load(RECIPE, "cp1252")


def test_text_stays_as_it_was_written(folder):
    recipe = load(
        "sources: [{csv: {path: 1.10, null_values: [-999, no, null, 007]}}]\n"
        "features: {2020: {from: on}}"
    )
    assert recipe.sources[0].path == ("1.10",)
    assert recipe.sources[0].null_values == ("-999", "no", "null", "007")
    assert recipe.features["2020"].from_ == ("on",)


def test_anchors_work_and_cannot_explode(folder):
    text = "a: &a {x: 1, y: 2}\nb: {<<: *a, y: 3}"
    assert parse(text, "").value == yaml.safe_load(text)
    bomb = "a0: &a0 [1]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 99}]\n" for n in range(9))
    with pytest.raises(RecipeError, match="values at most"):
        load(bomb)
    with pytest.raises(RecipeError, match="32 levels at most"):
        load("a: " + "[" * 5000)


@pytest.mark.parametrize("key", ["ops.2.vocabulary.size", "ops.vocabulary.size"])
def test_set_reaches_an_op_by_position_or_name(key, folder):
    bare = RECIPE.replace("{vocabulary: {size: 30000}}", "vocabulary")
    recipe = load(
        bare, overrides=[f"features.tokens.{key}=5", "bad_rows.max=0.5", "output.path=007"]
    )
    assert (recipe.features["tokens"].ops[2].size, recipe.bad_rows.max) == (5, 0.5)
    assert recipe.output.path == "007"


@pytest.mark.parametrize(
    "assignment", ["outptu.path=x", "sources.3.csv.path=x", "output.path.x=1", "x"]
)
def test_a_wrong_set_is_blamed_and_not_the_file(assignment, folder):
    with pytest.raises(RecipeError, match=r"^--set "):
        load(RECIPE, overrides=[assignment])


plain_data = st.recursive(
    st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(-1e30, 1e30) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)


@given(plain_data, st.sampled_from([None, 2, "\t"]), st.booleans())
def test_any_json_reads_back_equal(value, indent, as_ascii):
    assert parse(json.dumps({"a": value}, indent=indent, ensure_ascii=as_ascii), "").value == {
        "a": value
    }


def test_a_damaged_recipe_gives_a_recipe_or_a_clean_error(folder):
    outcomes = set()

    @given(
        st.integers(0, len(RECIPE)),
        st.integers(0, 9),
        st.binary(max_size=3) | st.sampled_from(b"{ [ : - ~ 1".split()),
    )
    def damage(place, cut, junk):
        data = RECIPE.encode()
        try:
            outcomes.add(type(load(data[:place] + junk + data[place + cut :])))
        except RecipeError as error:
            outcomes.add(str(error).partition(":")[0])

    damage()
    assert outcomes == {Recipe, "r.yaml"}


@pytest.mark.parametrize("text", ["a: [1, {b: 2, c: [3]}]\nd: 4", "a: &a {x: [1]}\nb: *a\nc: 2"])
def test_values_are_counted_before_any_is_built(text, monkeypatch):
    monkeypatch.setattr(syntax, "MAX_VALUES", 8)
    assert parse(text, "r").value == yaml.safe_load(text)
    monkeypatch.setattr(syntax, "MAX_VALUES", 7)
    monkeypatch.delattr(syntax, "_Builder")
    with pytest.raises(RecipeError, match=r"r:\d: a recipe may hold 7 values at most"):
        parse(text, "r")


def test_a_long_list_of_numbers_becomes_text_in_one_step(folder, monkeypatch):
    calls, respell = [], Document.respell
    monkeypatch.setattr(Document, "respell", lambda *given: calls.append(1) or respell(*given))
    recipe = load(f"sources: [{{csv: {{path: a, names: {list(range(500))}}}}}]")
    assert (recipe.sources[0].names, len(calls)) == (tuple(map(str, range(500))), 1)
