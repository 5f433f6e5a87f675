"""From a raw corpus to tokens, beside datatrove and `datasets`.

python -m benchmarks.language_models [--megabytes 1000] [--jobs cleaning tokenizing copies]
"""

import argparse
import collections
import json

import pyarrow as pa

import shardmill
from benchmarks.corpus import SHARES, TOKENIZER, write_corpus
from benchmarks.measuring import SHARDMILL, WORK, fresh, print_machine, print_table, remove_output
from benchmarks.peers.environment import peer_command

OURS, THEIRS = WORK / "ours", WORK / "theirs"
STEPS = [
    {"language": {"keep": "en"}},
    {"quality": {"rules": "gopher"}},
    {"decontaminate": {"source": {"jsonl": {"path": "questions.jsonl"}}}},
    {"dedup": {"by": "text"}},
    {"near_dedup": {"threshold": 0.8}},
]
_OPS = [{"tokenizer": {"pretrained": str(TOKENIZER), "add_eos": "<|endoftext|>"}}]
TOKENS = {"tokens": {"from": "text", "ops": _OPS}}
OUTPUTS = {
    "Shuffled, to `megatron`": {"format": "megatron", "shuffle": 0},
    "Shuffled and packed, to `binary`": {
        "format": "binary",
        "shuffle": 0,
        "pack": {"length": 2048},
    },
}


def build(folder, rows, output, path="pages", features=TOKENS):
    recipe = {"sources": [{"jsonl": {"path": path}}], "rows": rows, "features": features}
    (folder / "recipe.json").write_text(
        json.dumps(recipe | {"output": {"path": str(OURS), **output}})
    )
    return fresh(OURS, [*SHARDMILL, "build", folder / "recipe.json"])


def beside(runs, peer):
    for name, run in runs.items():
        busy, ratio = run.cpu_seconds / run.seconds, peer.seconds / run.seconds
        yield name, f"{run.seconds:.0f} s", run.peak, f"{busy:.1f}", f"{ratio:.1f}×"


def cleaning(folder):
    runs = {name: build(folder, STEPS, output) for name, output in OUTPUTS.items()}
    runs["From one file"] = build(folder, STEPS, next(iter(OUTPUTS.values())), "all.jsonl.gz")
    command = peer_command("with_datatrove.py", folder, THEIRS, TOKENIZER, requirements="datatrove")
    runs["datatrove"] = peer = fresh(THEIRS, command)
    print_table(["Cleaning", "Time", "Memory", "Busy cores", "Speed"], beside(runs, peer))
    ids = []
    for rows in ([], STEPS):
        build(folder, rows, {"format": "parquet"}, features={"id": {}})
        ids.append(set(shardmill.open(OURS).to_arrow()["id"].to_pylist()))
    (every, ours), theirs = ids, set(peer.output.splitlines())
    parts = every, ours & theirs, ours - theirs, theirs - ours
    counts = [collections.Counter(each.split()[0] for each in part) for part in parts]
    print_table(
        ["Pages", "All", "Both keep", "Only shardmill", "Only datatrove"],
        ([kind, *(f"{own[kind]:,}" for own in counts)] for kind in SHARES),
    )


def tokenizing(folder):
    runs = {
        f"To `{name}`": build(folder, [], {"format": name}) for name in ("tfrecord", "megatron")
    }
    runs["From one file"] = build(folder, [], {"format": "megatron"}, "all.jsonl.gz")
    command = peer_command("with_datasets.py", "corpus", folder / "pages", THEIRS, TOKENIZER)
    runs["`datasets`, with lists"] = fresh(THEIRS, [*command, "lists"])
    runs["`datasets`, with arrays"] = peer = fresh(THEIRS, command)
    rows, start = shardmill.open(OURS), 0
    for path in json.loads(peer.output):
        for batch in pa.ipc.open_stream(path):
            own = rows.skip(start).take(len(batch)).to_arrow()["tokens"].combine_chunks()
            assert own.equals(batch["tokens"].cast(own.type))
            start += len(batch)
    assert start == len(rows)
    print_table(["Tokenizing", "Time", "Memory", "Busy cores", "Speed"], beside(runs, peer))


def copies(folder):
    """One page many times, each time with its number."""
    page = " ".join(json.loads((folder / "questions.jsonl").open().readline())["text"].split() * 3)

    def measured(count):
        with (folder / "copies.jsonl").open("w") as file:
            file.writelines(json.dumps({"text": f"{page} {n}"}) + "\n" for n in range(count))
        run = build(folder, ["near_dedup"], {"format": "parquet"}, "copies.jsonl", {"text": {}})
        return f"{count:,}", len(shardmill.open(OURS)), f"{run.seconds:.0f} s", run.peak

    print_table(["Copies", "Kept", "Time", "Memory"], map(measured, (10**5, 10**6)))


if __name__ == "__main__":
    jobs = {job.__name__: job for job in (cleaning, tokenizing, copies)}
    parser = argparse.ArgumentParser()
    parser.add_argument("--megabytes", type=int, default=1000)
    parser.add_argument("--jobs", nargs="+", choices=jobs, default=list(jobs))
    arguments = parser.parse_args()
    print_machine()
    # An install's first build compiles the kernels.
    build(write_corpus(2), STEPS, {})
    for name in arguments.jobs:
        jobs[name](write_corpus(arguments.megabytes))
    for output in (OURS, THEIRS):
        remove_output(output)
