"""Makes up web pages from GPT-2's words, with planted copies, junk and benchmark questions."""

import gzip
import json
import shutil
from concurrent.futures import ProcessPoolExecutor

import huggingface_hub
import numpy as np
import tokenizers

from benchmarks.measuring import WORK
from benchmarks.workloads import zipf

FILES = 16
TOKENIZER = WORK / "gpt2.json"
SHARES = {
    "plain": 0.80,
    "copy": 0.03,
    "close": 0.04,
    "distant": 0.02,
    "short": 0.04,
    "repetitive": 0.02,
    "german": 0.048,
    "contaminated": 0.002,
}
"""A close copy has one word in 200 changed, and a distant one has one in 15."""
GERMAN = """der die und in den von zu das mit sich des auf für ist im dem nicht ein eine als auch es
an werden aus er hat dass sie nach wird bei einer um am sind noch wie einem über einen so zum war
haben nur oder aber vor zur bis mehr durch man sein wurde sei Jahr Zeit Stadt Wasser Mühle"""
_COMMON = "the of and to a in is that for it with as was on be by at this have from or are not"


def english():
    ids = tokenizers.Tokenizer.from_file(str(TOKENIZER)).compile().get_vocab()
    tokens = (each[1:] for each in sorted(ids, key=ids.get) if each[0] == "Ġ")
    words = [each for each in tokens if len(each) > 3 and each.isascii() and each.isalpha()]
    # The rarest are compounds, which take several tokens.
    compounds = [a + b.lower() for a in words[:500] for b in words[500:900]]
    return np.array([*_COMMON.split(), *words, *compounds], object)


def sentences(random, words):
    """In paragraphs of about five."""
    starts = np.flatnonzero(random.random(len(words)) < 1 / 18)
    words = words.copy()
    words[starts] = [each.capitalize() for each in words[starts]]
    words[starts - 1] += np.where(random.random(len(starts)) < 0.2, ".\n", ".").astype(object)
    return " ".join(words).replace("\n ", "\n\n")


def questions(known):
    ranks = zipf(np.random.default_rng(0), 1.0, len(known), (5000, 40))
    return [" ".join(known[each]) for each in ranks]


def pages(number, size):
    random, known, german = np.random.default_rng(number + 1), english(), np.array(GERMAN.split())
    asked, originals = questions(known), []
    supply = known[zipf(random, 1.0, len(known), size // 4 + 20_000)]
    for page in range(size):
        kind = random.choice(list(SHARES), p=list(SHARES.values())) if originals else "plain"
        length = 30 if kind == "short" else int(np.clip(random.lognormal(6.1, 0.7), 80, 20_000))
        words, supply = supply[:length], supply[length:]
        if kind in ("copy", "close", "distant"):
            own = originals[random.integers(len(originals))].split(" ")
            changes = {"copy": 0, "close": len(own) // 200 + 1, "distant": len(own) // 15}[kind]
            for place, word in zip(random.integers(len(own), size=changes), words, strict=False):
                own[place] = word
            text = " ".join(own)
        elif kind == "german":
            text = sentences(random, random.choice(german, length).astype(object))
        else:
            text = sentences(
                random, np.resize(words[:40], length) if kind == "repetitive" else words
            )
        text += f" {asked[random.integers(len(asked))]}?" * (kind == "contaminated")
        originals += [text] * (kind == "plain")
        yield {"id": f"{kind} {number} {page}", "text": text}
        if (size := size - len(text)) < 0:
            return


def write_file(path, number, size):
    with gzip.open(path, "wt", compresslevel=6, encoding="utf-8") as file:
        file.writelines(json.dumps(page) + "\n" for page in pages(number, size))


def write_corpus(megabytes):
    """The folder has `pages/*.jsonl.gz`, the same as one file, and `questions.jsonl`."""
    folder = WORK / f"corpus-{megabytes}"
    if (folder / "questions.jsonl").exists():
        return folder
    (folder / "pages").mkdir(parents=True, exist_ok=True)
    shutil.copy(
        huggingface_hub.hf_hub_download("openai-community/gpt2", "tokenizer.json"), TOKENIZER
    )
    paths = [folder / "pages" / f"{number:02}.jsonl.gz" for number in range(FILES)]
    with ProcessPoolExecutor() as pool:
        list(pool.map(write_file, paths, range(FILES), [megabytes * 10**6 // FILES] * FILES))
    (folder / "all.jsonl.gz").write_bytes(b"".join(path.read_bytes() for path in paths))
    lines = (json.dumps({"text": each}) + "\n" for each in questions(english()))
    (folder / "questions.jsonl").write_text("".join(lines))
    return folder
