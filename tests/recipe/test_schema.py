import json
import re
from pathlib import Path

import jsonschema
import pytest
import yaml

from shardmill import Recipe, RecipeError

pytestmark = pytest.mark.quick

DOCS = Path(__file__).parents[2] / "docs"
SCHEMA = json.loads((DOCS / "recipe.schema.json").read_text())
VALIDATOR = jsonschema.Draft7Validator(SCHEMA)
GOOD = [
    "features: {a: , b: {from: [x, y], ops: [z_score, {bucketize: {buckets: 4}}, {log1p: }]}}",
    "rows: [dedup, {filter: {column: a, in: [1, b]}}]",
    "output: {path: o, compression: gzip, shard_size: 64MiB, roll_age: 5m}",
    "output: {path: o, format: parquet, shards: {train: 2}}",
    "sources: [{watch: {path: in/*.csv, format: csv, delimiter: ;, null_values: -999}}]",
    "preprocessing_fn: code:fn",
]
BAD = [
    "sources: []",
    "sources: [csv]",
    "sources: [{csv: {path: a, delimeter: x}}]",
    "sources: [{csv: {path: a}, jsonl: {path: b}}]",
    "feature: {}",
    "features: {a: {ops: [lowercas]}}",
    "features: {a: {ops: [truncate]}}",
    "features: {a: {ops: [{vocabulary: {size: 0}}]}}",
    "output: {path: o, format: xml}",
    "output: {path: o, format: binary, delimiter: x}",
    "split: {fractions: {train: 2}}",
]


def recipe(text):
    return {"sources": [{"csv": {"path": "a.csv"}}]} | yaml.safe_load(text)


def test_the_published_schema_is_current(cli):
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    assert json.loads(cli("schema").out) == SCHEMA, "run: make reference"
    options = SCHEMA["definitions"]["op"]["anyOf"][-1]["properties"]["vocabulary"]["properties"]
    assert options["size"]["description"].startswith("How many tokens to keep.")


@pytest.mark.parametrize("text", GOOD)
def test_it_takes_what_shardmill_takes(text):
    VALIDATOR.validate(recipe(text))
    VALIDATOR.validate(Recipe.of(recipe(text)).options())


@pytest.mark.parametrize("text", BAD)
def test_it_refuses_what_shardmill_refuses(text):
    assert not VALIDATOR.is_valid(recipe(text))
    with pytest.raises(RecipeError):
        Recipe.of(recipe(text))


def test_it_takes_the_recipes_in_the_docs():
    pages = "".join(page.read_text() for page in DOCS.rglob("*.md"))
    blocks = re.findall(r"```yaml\n(?:#[^\n]*\n)?(sources:.*?)```", pages, re.DOTALL)
    assert len(blocks) > 3
    for block in blocks:
        VALIDATOR.validate(yaml.safe_load(block))


def test_a_recipes_repr_has_names_and_no_secret():
    source = {"sql": {"url": "postgresql://me:hunter2@localhost/shop", "table": "t"}}
    found = Recipe.of({"sources": [source], "features": {"a": {}}, "output": {"path": "o"}})
    assert repr(found) == '<Recipe from sql; features: a; splits: train; tfrecord in "o">'
    assert "hunter2" not in f"{found} {found.sources!r}"
