"""Kills builds, appends, copies, exchanges and streams, or fails their writes, and checks the rest.

python -m benchmarks.kills [--kills 1000] [--seed 0] [--scenes build stream] [--bucket]

Each time the output must be the earlier dataset or the new one, whole. Running again must then
give exactly the new one, and leave no stale file.
"""

import argparse
import collections
import contextlib
import errno
import itertools
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import shardmill
from benchmarks.measuring import print_table
from benchmarks.slow_bucket import URL, SlowBucket
from shardmill import retry, storage
from shardmill.dataset import lock
from shardmill.dataset.folder import INDEXES, RECEIPTS, STAGED, DatasetFolder
from shardmill.dataset.retention import retired_objects
from shardmill.dataset.verify import problems_in
from shardmill.pipelines import exchange

OUTPUTS = [
    {"format": "tfrecord", "shard_size": "20kB"},
    {"format": "binary", "shard_size": "10kB"},
    {"format": "parquet", "shards": 4},
    {"format": "tar", "shard_size": "1MB"},
    {"format": "sequence_example", "compression": "gzip", "shards": 4},
]
FILES, ROWS = 4, 300
_CHANGES = ("open", "os.rename", "os.remove", "os.mkdir", "os.rmdir", "os.link")

# Forked from a process that has run the same job, a run spends no time on imports and kernels.
PROCESSES = multiprocessing.get_context("fork")


class Build:
    """Some of its sources change before each run."""

    def __init__(self, folder, output, url=None):
        (folder / "in").mkdir(parents=True)
        self.folder, self.output = folder, output
        self.out = f"{url}/{folder.name}/out" if url else str(folder / "out")
        self.ids, self.version = {}, 0
        self.write(range(FILES))

    def write(self, numbers):
        for number in numbers:
            self.version += 1
            ids = self.ids[number] = self.version * ROWS + np.arange(ROWS)
            table = pa.table({"id": ids, "tokens": [[n] * (n % 9) for n in ids]})
            parquet.write_table(table, self.folder / "new")
            (self.folder / "new").rename(self.folder / f"in/{number}.parquet")

    def change(self, seeded):
        self.write(seeded.sample(range(FILES), seeded.randint(1, FILES)))

    def recipe(self, **more):
        # Each source is a task of its own.
        sources = [{"parquet": {"path": f"{self.folder}/in/{n}.parquet"}} for n in self.ids]
        return {"sources": sources, "output": {"path": str(self.out), **self.output}} | more

    def run(self):
        shardmill.build(self.recipe())

    def expected(self):
        return np.concatenate(list(self.ids.values())).tolist()

    def found(self):
        if not (folder := DatasetFolder.at(self.out)).has_manifest():
            return None
        assert not (problems := problems_in(folder, lambda rows: None)), problems
        rows = shardmill.open(self.out).to_arrow().to_pydict()
        assert rows["tokens"] == [[n] * (n % 9) for n in rows["id"]]
        return rows["id"]

    def is_whole(self, earlier):
        return self.found() in (earlier, self.expected())

    def stale_files(self):
        folder = DatasetFolder.at(self.out)
        named = {file.path for each in folder.receipts(folder.manifest()) for file in each.files()}
        files = {path[len(self.out) + 1 :] for path in storage.files_under(self.out)}
        places = ("train", INDEXES, STAGED, RECEIPTS)
        unnamed = files - named - set(retired_objects(folder) if folder.is_remote else ())
        return [path for path in unnamed if path.startswith(places) or path.endswith(".partial")]


class Append(Build):
    def change(self, seeded):
        self.write([len(self.ids)])

    def run(self):
        shardmill.build(self.recipe(sources=[{"parquet": {"path": f"{self.folder}/in"}}]))


class Copy(Build):
    def write(self, numbers):
        super().write(numbers)
        shardmill.build(self.recipe(output={"path": f"{self.folder}/origin", "format": "binary"}))

    def run(self):
        shardmill.reshard(self.folder / "origin", self.out, shards=5, overwrite=True)


class Exchange(Build):
    """Each row is there twice. The rows that stay are shuffled."""

    def run(self):
        exchange._MOST_BYTES_INLINE = 0
        twice = {"parquet": {"path": f"{self.folder}/again.parquet"}}
        recipe = self.recipe(rows=[{"dedup": {"by": "id"}}])
        output = recipe["output"] | {"shuffle": 1}
        shardmill.build(recipe | {"sources": [*recipe["sources"], twice], "output": output})

    def write(self, numbers):
        super().write(numbers)
        parquet.write_table(parquet.read_table(self.folder / "in"), self.folder / "again.parquet")

    def found(self):
        return (ids := super().found()) and sorted(ids)

    def expected(self):
        return sorted(super().expected())


class Stream(Append):
    def change(self, seeded):
        self.write(range(len(self.ids), len(self.ids) + 2))

    def run(self):
        watch = {"path": f"{self.folder}/in/*.parquet", "poll": 0.01, "settle": 0}
        output = {"path": str(self.out), "format": self.output["format"], "roll_age": 0.02}
        stop, folder, rows = threading.Event(), DatasetFolder.at(self.out), len(self.expected())

        def stop_at_the_end():
            while not (folder.has_manifest() and folder.manifest().contents.counts.read >= rows):
                time.sleep(0.01)
            stop.set()

        threading.Thread(target=stop_at_the_end, name="check", daemon=True).start()
        shardmill.build({"sources": [{"watch": watch}], "output": output}, stop=stop)

    def is_whole(self, earlier):
        """Each commit is whole, so it has gone some way from the earlier rows to the new ones."""
        found = self.found() or []
        return len(found) >= len(earlier or ()) and found == self.expected()[: len(found)]

    def stale_files(self):
        """A stream clears up as it compacts."""
        return []


SCENES = {each.__name__.lower(): each for each in (Build, Append, Copy, Exchange, Stream)}


def _child(scene, fault, at, delay, count):
    """Counts the changes to files, and has the fault at one of them."""
    numbers = itertools.count(1)

    def watch(event, arguments):
        if event == "http.client.send":
            # A reset is tried again, so it takes more of them to end a run.
            if bytes(arguments[1][:4]) in (b"PUT ", b"POST", b"DELE"):
                change(ConnectionResetError(), 12)
        elif event in _CHANGES and str(arguments[0]).startswith(str(scene.folder)):
            is_read = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if not is_read and threading.current_thread().name != "check":
                change(OSError(errno.EIO, os.strerror(errno.EIO), arguments[0]), 3)

    def change(error, times):
        count.value = number = next(numbers)
        if fault == "error" and at <= number < at + times:
            raise error
        if fault == "kill" and number == at:
            if delay:
                threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()
            else:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
    try:
        scene.run()
    except shardmill.ShardmillError:
        if fault != "error":
            raise
        os._exit(2)
    os._exit(0)


def attempt(scene, fault=None, at=0, delay=0.0):
    """Returns whether the fault has ended the run, and how many changes that made."""
    count = PROCESSES.Value("i", 0, lock=False)
    (process := PROCESSES.Process(target=_child, args=(scene, fault, at, delay, count))).start()
    process.join(120)
    code = process.exitcode
    process.kill()
    assert code in (0, -signal.SIGKILL, 2), f"{scene.folder.name}: exit code {code} ({fault}, {at})"
    return bool(code), count.value


def play(scene, twin, kills, seeded):
    """`twin` shows how many changes a run makes, so that the first build can be killed too."""
    twin.run()
    twin.change(seeded)
    tally, changes = collections.Counter(), attempt(twin)[1]
    while tally["kill"] < kills:
        earlier = scene.found()
        scene.change(seeded)
        fault = seeded.choice(["kill"] * 4 + ["error"])
        delay = seeded.choice([0, seeded.uniform(0, 0.01)])
        has_ended, made = attempt(scene, fault, seeded.randint(1, changes), delay)
        changes = changes if has_ended else made
        tally[fault] += has_ended
        tally["committed"] += has_ended and scene.found() != earlier
        tally["damaged"] += not scene.is_whole(earlier)
        attempt(scene)
        tally["wrong"] += scene.found() != scene.expected()
        tally["stale"] += len(scene.stale_files())
    return tally


def tally_of(name, kills, seed, url=None):
    seeded, total = random.Random(f"{name} {seed}"), collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        # Short plays keep the datasets small.
        for number, start in enumerate(range(0, kills, 10)):
            output = OUTPUTS[number % len(OUTPUTS)]
            pair = (SCENES[name](Path(folder, f"{name}-{number}{n}"), output, url) for n in "ab")
            total.update(play(*pair, min(10, kills - start), seeded))
    return total


@contextlib.contextmanager
def in_a_bucket():
    """With short waits, since each run has to outlast the lease of the killed one."""
    retry.WAITS, lock.RENEW_SECONDS, lock.LEASE_SECONDS = (0.001,) * len(retry.WAITS), 0.1, 0.5
    with SlowBucket(delay=0).running():
        yield URL


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=1000)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scenes", nargs="+", choices=SCENES, default=list(SCENES))
    parser.add_argument("--bucket", action="store_true", help="write to an emulator of S3")
    arguments = parser.parse_args()
    kills = arguments.kills // len(arguments.scenes)
    with in_a_bucket() if arguments.bucket else contextlib.nullcontext() as url:
        found = {name: tally_of(name, kills, arguments.seed, url) for name in arguments.scenes}
    columns = {"kill": "Kills", "error": "Storage errors", "committed": "After a commit"}
    failures = {"damaged": "Not whole", "wrong": "Wrong after a rerun", "stale": "Stale files"}
    print_table(
        ["Scene", *(columns | failures).values()],
        ([name, *(own[key] for key in columns | failures)] for name, own in found.items()),
    )
    return int(any(own[key] for own in found.values() for key in failures))


if __name__ == "__main__":
    sys.exit(main())
