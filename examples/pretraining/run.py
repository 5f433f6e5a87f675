"""Cleans a made-up crawl, and packs its tokens. `shardmill report` shows what was dropped."""

import gzip
import json
import os
import random
from pathlib import Path

import shardmill

os.chdir(Path(__file__).parent)

random.seed(0)
THINGS = [
    "miller",
    "river",
    "wheel",
    "stone",
    "baker",
    "village",
    "harvest",
    "bridge",
    "garden",
    "winter",
    "market",
    "family",
]
DEEDS = [
    "watches",
    "follows",
    "remembers",
    "reaches",
    "changes",
    "helps",
    "passes",
    "needs",
    "finds",
    "leaves",
]
QUESTION = "If one sack of wheat gives twelve loaves, how many loaves do seven sacks of wheat give?"


def page():
    parts = ((random.choice(DEEDS), *random.sample(THINGS, 3)) for _ in range(20))
    lines = (
        f"{a.title()} {deed} the {b} with {random.randint(2, 999)} {c}s." for deed, a, b, c in parts
    )
    return " ".join(lines)


good = [page() for _ in range(1000)]
pages = [
    *good,
    *good[:100],
    *(f"Share this page! {each}" for each in good[100:150]),
    *["Der Müller öffnet früh am Morgen das Tor, und das Wasser dreht das Rad."] * 30,
    *["Please sign in to your account to read the rest of this story."] * 20,
    *(f"{page()} {QUESTION.upper()}" for _ in range(10)),
]
Path("data").mkdir(exist_ok=True)
Path("data/quiz.jsonl").write_text(json.dumps({"question": QUESTION}))
with gzip.open("data/pages.jsonl.gz", "wt") as file:
    file.writelines(json.dumps({"text": each}) + "\n" for each in pages)

result = shardmill.build("recipe.yaml")
print(result.rules)
batch = next(iter(shardmill.open("out/pages").batch(8).next_tokens()))
print(
    f"{result.rows_written:,} of {result.rows_read:,} pages, in batches of {batch['labels'].shape}"
)
