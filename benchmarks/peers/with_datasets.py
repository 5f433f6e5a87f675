"""The workloads of text with Hugging Face `datasets`. It prints the paths of its Arrow files.

It takes `words` CSV OUTPUT, `subword` TEXT OUTPUT TOKENIZER [PROCESSES], or `corpus` FOLDER OUTPUT
TOKENIZER [FORM].
"""

import collections
import glob
import json
import os
import sys

os.environ["HF_HUB_OFFLINE"] = "1"

import datasets

VOCABULARY_SIZE = 30_000


def count(batch):
    counts = collections.Counter(" ".join(batch["text"]).lower().split())
    return {"word": list(counts), "count": list(counts.values())}


def look_up(batch, ids):
    return {"tokens": [[ids.get(word, 1) for word in t.lower().split()] for t in batch["text"]]}


def words(path, output):
    rows = datasets.Dataset.from_csv(path, cache_dir=output, keep_default_na=False)
    options = {"batched": True, "batch_size": 10_000, "num_proc": os.cpu_count()}
    parts = rows.map(count, remove_columns=rows.column_names, **options).data.table
    totals = parts.group_by("word").aggregate([("count", "sum")])
    kept = totals.sort_by([("count_sum", "descending"), ("word", "ascending")])["word"]
    ids = {word: number for number, word in enumerate(kept[:VOCABULARY_SIZE].to_pylist(), 2)}
    return rows.map(look_up, fn_kwargs={"ids": ids}, remove_columns="text", **options)


def subword(path, output, tokenizer_file, processes=None):
    import tokenizers

    compiled = []

    def encode(batch):
        if not compiled:
            compiled.append(tokenizers.Tokenizer.from_file(tokenizer_file).compile())
        (tokenizer,) = compiled
        return {"tokens": [each.ids for each in tokenizer.encode_batch(batch["text"])]}

    # Either the tokenizer's own threads use the cores, or processes do.
    os.environ["TOKENIZERS_PARALLELISM"] = "false" if processes else "true"
    rows = datasets.Dataset.from_text(path, cache_dir=output)
    options = {"num_proc": processes and int(processes), "new_fingerprint": "subword"}
    return rows.map(encode, batched=True, remove_columns="text", **options)


def corpus(folder, output, tokenizer_file, form="arrays"):
    """Ids pass to Arrow as `lists`, as is usual, or as `arrays` of 16 bits, which is faster."""
    import numpy as np
    import tokenizers

    compiled = []

    def encode(batch):
        if not compiled:
            compiled.append(tokenizers.Tokenizer.from_file(tokenizer_file).compile())
        end = np.uint16(compiled[0].token_to_id("<|endoftext|>"))
        encodings = compiled[0].encode_batch(batch["text"])
        if form == "lists":
            return {"tokens": [[*each.ids, int(end)] for each in encodings]}
        ids = (np.from_dlpack(each.ids_dlpack) for each in encodings)
        return {"tokens": [np.append(each.astype(np.uint16), end) for each in ids]}

    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    paths, processes = sorted(glob.glob(f"{folder}/*")), os.cpu_count()
    rows = datasets.Dataset.from_json(paths, cache_dir=output, num_proc=processes)
    options = {"num_proc": processes, "new_fingerprint": "corpus"}
    return rows.map(encode, batched=True, remove_columns=rows.column_names, **options)


if __name__ == "__main__":
    made = {"words": words, "subword": subword, "corpus": corpus}[sys.argv[1]](*sys.argv[2:])
    print(json.dumps([each["filename"] for each in made.cache_files]))
