"""Made-up reviews with known faults. The picture in the docs is of these."""

import json

import numpy as np

RECIPE = """\
sources:
  - jsonl: {path: train.jsonl, split: train}
  - jsonl: {path: eval.jsonl, split: eval}
columns: {price: float64}
features:
  tokens: {from: text, ops: [words, {vocabulary: {size: 60}}, {truncate: {length: 24}}]}
  price: {ops: [z_score]}
  stars: {}
  shop: {}
output: {path: out/reviews}
bad_rows: {max: 5}
"""
HOSTILE = '</script><img src=x onerror="alert(1)">\x1b\u202e'
_COMMON = ["the", "a", "is", "good", "and", "very", "not", "great"]


def make_rows(count, seed, mean_price=30):
    random = np.random.default_rng(seed)
    words = [*_COMMON, *(f"word{number}" for number in range(400))]
    weights = 1 / np.arange(1, len(words) + 1)
    lengths = random.gamma(4, 5, count).astype(int) + 1
    return [
        {
            "text": " ".join(random.choice(words, length, p=weights / weights.sum())),
            "price": None if random.random() < 0.04 else random.gamma(5, mean_price / 5),
            "stars": int(random.integers(1, 6)),
            "shop": "main",
        }
        for length in lengths
    ]


def write_reviews(folder):
    train = make_rows(2000, 0)
    held_out = make_rows(300, 1) + train[:7]
    bad = [train[0] | {"price": text} for text in ("n/a", HOSTILE)]
    for name, rows in (("train", train + bad), ("eval", held_out)):
        write_rows(folder / f"{name}.jsonl", rows)
    (folder / "reviews.yaml").write_text(RECIPE)
    return train, held_out


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
