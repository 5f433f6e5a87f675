"""Made-up prose, and builds of it."""

import json
import random
import re
from pathlib import Path

import shardmill
from tests.pipelines import small

_SYLLABLES = [a + b for a in "bdfgklmnprstvz" for b in "aeiou"]


def words(count, seed):
    rng = random.Random(seed)
    return ["".join(rng.choices(_SYLLABLES, k=3)) for _ in range(count)]


def prose(seed, sentences=12):
    """It passes Gopher's and C4's rules."""
    lines = (words(6, f"{seed} {n}") for n in range(sentences))
    return "\n".join("The {} {} of {} {} {} and {}.".format(*each) for each in lines)


def write(path, texts, name="text"):
    lines = (json.dumps({"n": n, name: text}) + "\n" for n, text in enumerate(texts))
    Path(path).write_text("".join(lines))


def build(texts, *steps, **keys):
    write("a.jsonl", texts)
    return shardmill.build(small.recipe("a.jsonl", rows=list(steps), **keys), overwrite=True)


def kept(texts, *steps):
    build(texts, *steps)
    return small.column("n")


def shingles(text):
    own = re.findall(r"\w+", text.lower())
    return {tuple(own[n : n + 5]) for n in range(len(own) - 4)}


def jaccard(a, b):
    a, b = shingles(a), shingles(b)
    return len(a & b) / len(a | b)
