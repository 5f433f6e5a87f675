"""Builds, updates, opens and resumes a dataset of very many shards in a slow bucket.

python -m benchmarks.scale [--files 20000 200000] [--workers 4]

Each source file becomes one shard. The first build is killed half way, and the second finishes it.
Each command gets one core, which leaves the other to the bucket.
"""

import argparse
import json
import sys

from benchmarks.measuring import SHARDMILL, measure, print_machine, print_table
from benchmarks.slow_bucket import URL, SlowBucket

ROWS = 4
REQUESTS_A_FILE = 4
RECIPE = {
    "sources": [{"jsonl": {"path": f"{URL}/in"}}],
    "output": {"path": f"{URL}/out", "shard_size": 1000},
}
FIRST_BATCH = f"""
import itertools, json, sys
import shardmill
batches = iter(shardmill.open("{URL}/out").shuffle(0).batch(256))
if sys.argv[1:]:
    batches.load_state_dict(json.loads(sys.argv[1]))
batch = next(batches)
assert [int(text) for text in batch["text"]] == batch["id"].tolist()
print(json.dumps(batches.state_dict()), flush=True)
"""


def source(number):
    ids = range(number * ROWS, (number + 1) * ROWS)
    lines = (json.dumps({"id": n, "text": f"{n:0180d}"}) + "\n" for n in ids)
    return f"in/{number:07d}.jsonl", "".join(lines).encode()


def steps(files, workers):
    build = [*SHARDMILL, "build", f"{URL}/recipe.json", "--json", "--workers", workers]
    objects = [("recipe.json", json.dumps(RECIPE).encode()), *map(source, range(files))]
    with SlowBucket(objects).running() as bucket:

        def step(name, command, **how):
            before, run = bucket.counts, measure(command, cores=[0], **how)
            requests, *sizes = (b - a for a, b in zip(before, bucket.counts, strict=True))
            megabytes = (f"{each / 1e6:,.0f}" for each in sizes)
            line = [
                f"{files:,}",
                name,
                f"{run.seconds:,.1f}",
                f"{requests:,}",
                *megabytes,
                run.peak,
            ]
            return line, run.output

        def built(name, count, changed):
            line, output = step(name, build)
            found = json.loads(output)
            assert (found["shards"], found["rows_written"]) == (count, count * ROWS), found
            assert found["changed"] == changed
            return line

        half = files * REQUESTS_A_FILE // 2
        yield step("Build, until the kill", build, until=lambda: bucket.counts[0] > half)[0]
        yield built("Resume the build", files, True)
        yield built("Nothing to do", files, False)
        line, state = step("First batch", [sys.executable, "-c", FIRST_BATCH])
        yield line
        yield step("Resume the loader", [sys.executable, "-c", FIRST_BATCH, state])[0]
        for number in range(files, more := files + files // 1000):
            bucket.put(*source(number))
        yield built("Add 0.1% more files", more, True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--files", type=int, nargs="+", default=[20_000, 200_000])
    parser.add_argument("--workers", type=int, default=4)
    arguments = parser.parse_args()
    print_machine()
    print_table(
        ["Files", "Step", "Seconds", "Requests", "MB fetched", "MB sent", "Memory"],
        (line for files in arguments.files for line in steps(files, arguments.workers)),
    )


if __name__ == "__main__":
    main()
