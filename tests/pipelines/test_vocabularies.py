"""Vocabularies that several features share, and ids that last from build to build."""

import collections
import json
from pathlib import Path

import numpy as np
import pytest

import shardmill
from shardmill import DatasetError, RecipeError
from tests.pipelines.small import build, column, recipe

pytestmark = [pytest.mark.quick, pytest.mark.usefixtures("folder")]


def events(*rows):
    return "".join(json.dumps({"seen": list(seen), "item": item}) + "\n" for seen, item in rows)


def both(**options):
    own = {"ops": [{"vocabulary": {"shared": "items", **options}}]}
    return {"seen": own, "item": own}


def tokens(feature, variant=None):
    return shardmill.load_transform("out", variant).vocabulary(feature)


@pytest.mark.parametrize("size", [None, 4])
def test_a_shared_vocabulary_is_counted_over_all_its_features(size):
    random = np.random.default_rng(0)
    rows = [(random.choice(list("abcdef"), 2).tolist(), "efgh"[n % 4]) for n in range(60)]
    features = both(size=size) | {"again": both(size=size)["item"] | {"from": "item"}}
    build(events(*rows), "a.jsonl", features=features)
    counts = collections.Counter(token for seen, item in rows for token in (*seen, item))
    expected = sorted(counts, key=lambda token: (-counts[token], token))[:size]
    assert tokens("seen")[2:] == tokens("item")[2:] == expected
    ids = collections.defaultdict(lambda: 1, {token: n for n, token in enumerate(expected, 2)})
    assert column("item") == [ids[item] for _, item in rows]
    assert column("seen") == [[ids[token] for token in seen] for seen, _ in rows]


def test_a_variant_shares_among_its_own_features():
    variants = {"alone": {"features": {"seen": {"ops": ["vocabulary"]}}}}
    build(events(("ab", "c")), "a.jsonl", features=both(), variants=variants)
    assert (tokens("item")[2:], tokens("item", "alone")[2:]) == (list("abc"), ["c"])


def test_features_that_cannot_share_are_refused():
    with pytest.raises(RecipeError, match=r"item.ops.0: .* has other options"):
        build(events(("a", "b")), "a.jsonl", features=both() | {"item": both(size=5)["item"]})
    with pytest.raises(RecipeError, match="Declare one type for both"):
        build(events(("a", 1)), "a.jsonl", features=both())


@pytest.mark.parametrize("bad_rows", [0, 5])
def test_a_later_build_keeps_every_id(bad_rows):
    features = both(keep_ids=True) | {
        "class": {"from": "item", "ops": [{"label": {"keep_ids": True}}]}
    }
    keys = {"features": features, "bad_rows": {"max": bad_rows}}
    build(events(("bb", "m"), ("c", "n")), "a.jsonl", **keys)
    assert tokens("item")[2:] == list("bcmn")
    build(events(("zzzy", "n"), ("zc", "a")), "a.jsonl", **keys)
    assert tokens("item")[2:] == tokens("seen")[2:] == list("bcmnzay")
    assert (tokens("class"), column("class"), column("item")) == (list("mna"), [1, 2], [5, 7])
    assert not shardmill.build(recipe("a.jsonl", **keys)).changed


def test_ids_outlast_an_edit_of_the_recipe_and_a_wider_type():
    build("k\n7\n7\n3\n", features={"k": {"ops": ["vocabulary"]}})
    kept = {"k": {"ops": [{"vocabulary": {"keep_ids": True, "size": 3}}]}}
    build("k\n3\nx\nx\ny\n", overwrite=True, features=kept)
    assert (tokens("k")[2:], column("k")) == (["7", "3", "x"], [3, 4, 4, 1])


def test_ids_are_not_given_anew_when_the_transform_is_lost():
    kept = {"k": {"ops": [{"vocabulary": {"keep_ids": True}}]}}
    build("k\na\n", features=kept)
    next(Path("out").rglob("*.zip")).write_bytes(b"damaged")
    with pytest.raises(DatasetError, match="keep_ids needs that transform"):
        build("k\nb\n", overwrite=True, features=kept)
