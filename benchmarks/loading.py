"""The loader beside tf.data, Grain and Hugging Face datasets; its mixing, packing and memory."""

import argparse
import itertools
import json
import os
import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet

import shardmill
from benchmarks import workloads
from benchmarks.measuring import SHARDMILL, WORK, measure, print_machine, print_table
from benchmarks.peers.environment import peer_command
from benchmarks.peers.loaders import DATASETS, GRAIN, speed
from shardmill.arrow.arrays import pack_lists, pack_tensors
from shardmill.chunks import Counts
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest, Receipt
from shardmill.dataset.shards import ShardSeries
from shardmill.dataset.writer import DatasetWriter
from shardmill.frameworks import tf
from shardmill.io_connectors.format import SINKS

DATA = WORK / "loading"
BATCH_SIZES = {"table": 256, "words": 256, "tokens": 32, "tensors": 16}
TITLES = {"tokens": "4,096 tokens", "tensors": "1 MB tensors"}
SHARD_SIZE = 16 << 20
TUNED, NAIVE = "Hand-tuned `tf.data`", "`tf.data`, parsing each record"
RIVALS = {
    "tokens": {
        "`to_tf()`, `tfrecord`": TUNED,
        "`to_tf()`, `binary`": DATASETS,
        "NumPy, `binary`": DATASETS,
    },
    "tensors": dict.fromkeys(
        ["`to_tf()`, `binary`", "NumPy, `binary`", "NumPy, `tfrecord`"], GRAIN
    ),
}

# The kernel's own peak, since a child's `ru_maxrss` starts from its parent's.
ONE_EPOCH = """
import sys, shardmill
rows = shardmill.open(sys.argv[1]).shuffle(0)
for _ in {steps}:
    pass
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def batches_of(workload):
    random = np.random.default_rng(0)
    if workload == "tokens":
        for _ in range(20):
            ids = pa.array(2 + workloads.zipf(random, 1.15, workloads.VOCABULARY_SIZE, 4096 * 1000))
            tokens = pack_lists(ids, np.arange(1001) * 4096)
            yield pa.record_batch({"label": random.integers(0, 2, 1000), "tokens": tokens})
    elif workload == "tensors":
        for _ in range(40):
            tensors = pack_tensors(pa.array(random.random(10 << 18, np.float32)), 10, (1 << 18,))
            yield pa.record_batch({"label": random.integers(0, 2, 10), "tensor": tensors})
    else:
        built = DATA / f"{workload}-built"
        if not (built / "manifest.json").exists():
            recipe = workloads.recipe_file(WORK, workload, workloads.ROWS[workload], built)
            measure([*SHARDMILL, "build", recipe])
        yield from shardmill.open(built).to_arrow().to_batches()


def stored(name, batches, format="tfrecord", **options):
    """Opens a dataset of those batches, which it first writes unless it is there."""
    folder, sink = DatasetFolder.at(DATA / name), SINKS.get(format)(**options)
    if not folder.has_manifest():
        series = None
        for batch in batches:
            series = series or ShardSeries(folder, "train", "0", sink, batch.schema, SHARD_SIZE)
            series.write(batch)
        shards = tuple(series.finish())
        rows = sum(shard.rows for shard in shards)
        receipts = [Receipt(shards=shards, counts=Counts(read=rows, written=rows))]
        DatasetWriter(folder, sink, batch.schema, ["train"]).commit(receipts, Manifest())
    return shardmill.open(folder.root)


def features_of(dataset, workload):
    features = {}
    for name, value in dataset[0].items():
        dtype = tf.float32 if value.dtype.kind == "f" else tf.int64
        varies = workload == "words" and value.ndim
        features[name] = (
            tf.io.FixedLenSequenceFeature([], dtype, allow_missing=True)
            if varies
            else tf.io.FixedLenFeature(value.shape, dtype)
        )
    return features


def shuffled_records(dataset):
    files = tf.data.Dataset.from_tensor_slices(dataset.files).shuffle(len(dataset.files)).repeat()
    records = files.interleave(
        tf.data.TFRecordDataset, num_parallel_calls=tf.data.AUTOTUNE, deterministic=False
    )
    return records.shuffle(min(10_000, len(dataset)))


def tuned(dataset, features, size):
    batches = shuffled_records(dataset).batch(size)
    parsed = batches.map(lambda each: tf.io.parse_example(each, features), tf.data.AUTOTUNE)
    return parsed.prefetch(tf.data.AUTOTUNE)


def naive(dataset, features, size):
    rows = shuffled_records(dataset).map(lambda each: tf.io.parse_single_example(each, features))
    return rows.padded_batch(size).prefetch(tf.data.AUTOTUNE)


def peer_speeds(workload, dataset, seconds, *names):
    path = DATA / f"{workload}.parquet"
    if not path.exists():
        parquet.write_table(dataset.to_arrow(), path, use_dictionary=False, compression="none")
    command = peer_command("loaders.py", path, BATCH_SIZES[workload], seconds, *names)
    return json.loads(measure(command).output)


def contenders_for(workload):
    size, records = BATCH_SIZES[workload], stored(workload, batches_of(workload))
    binary = stored(f"{workload}-binary", batches_of(workload), "binary")
    features = features_of(records, workload)
    return records, {
        TUNED: tuned(records, features, size),
        NAIVE: naive(records, features, size),
        "`to_tf()`, `tfrecord`": records.shuffle(0).repeat().batch(size).to_tf(),
        "`to_tf()`, `binary`": binary.shuffle(0).repeat().batch(size).to_tf(),
        "NumPy, `tfrecord`": records.shuffle(0).repeat().batch(size),
        "NumPy, `binary`": binary.shuffle(0).repeat().batch(size),
    }


def speeds(workload, seconds, with_peers):
    (records, contenders), size = contenders_for(workload), BATCH_SIZES[workload]
    found = {name: speed(batches, size, seconds) for name, batches in contenders.items()}
    return found | (peer_speeds(workload, records, seconds) if with_peers else {})


def long_row_lines(workload, seconds, rounds):
    """Each round measures all in turn, so that a machine's slow spell hits both sides."""
    (records, contenders), size = contenders_for(workload), BATCH_SIZES[workload]

    def measured(name):
        if name in contenders:
            return speed(contenders[name], size, seconds)
        return peer_speeds(workload, records, seconds, name)[name]

    names = dict.fromkeys(name for pair in RIVALS[workload].items() for name in pair)
    results = [{name: np.array(measured(name)) for name in names} for _ in range(rounds)]
    for ours, rival in RIVALS[workload].items():
        rates = (f"{np.median([each[name][0] for each in results]):,.0f}" for name in (ours, rival))
        ratios = np.median([each[ours] / each[rival] for each in results], axis=0)
        yield TITLES[workload], ours, rival, *rates, *(f"{ratio:.2f}×" for ratio in ratios)


def print_long_rows(chosen, seconds, rounds):
    header = ["Long rows", "shardmill", "Against", "Rows/s", "Its rows/s", "Ratio", "By CPU time"]
    lines = (long_row_lines(each, seconds, rounds) for each in chosen if each in RIVALS)
    print_table(header, itertools.chain.from_iterable(lines))


def print_speeds(chosen, seconds, with_peers):
    results = [speeds(workload, seconds, with_peers) for workload in chosen]
    titles = [TITLES.get(workload, f"`{workload}`") for workload in chosen]

    def line(name, base, clock):
        cells = (f"{r[name][clock]:,.0f} ({r[name][clock] / r[base][clock]:.2f}×)" for r in results)
        return name, *cells

    for clock, unit in enumerate(["Rows/s", "Rows a CPU second"]):
        header = [f"{unit} (× hand-tuned)", *titles]
        print_table(header, (line(name, TUNED, clock) for name in results[0]))
    ours = [name for name in results[0] if "to_tf" in name]
    print_table(["Rows/s (× parsing each record)", *titles], (line(n, NAIVE, 0) for n in ours))


def mixing_line(name, order, rows):
    """For rows sorted into 100 classes."""
    classes = np.sort((order * 100 // rows)[: len(order) // 256 * 256].reshape(-1, 256))
    distinct = 1 + np.count_nonzero(np.diff(classes), axis=1)
    pairs = [(order, np.arange(len(order))), (order[1:], order[:-1])]
    correlations = [f"{np.corrcoef(*pair)[0, 1]:.3f}" for pair in pairs]
    return name, *correlations, f"{distinct.mean():.1f}"


def print_mixing(rows=1_000_000):
    dataset = stored("sorted", [pa.record_batch({"id": np.arange(rows)})], "binary")
    row_bytes = sum(map(os.path.getsize, dataset.files)) / rows
    shuffles = {"`shuffle()`": dataset.shuffle(0)}
    for blocks in 16, 64, 256:
        in_blocks = dataset.shuffle(0, block_size=round(400 * row_bytes), blocks=blocks)
        shuffles[f"`blocks={blocks}`, of 2,500"] = in_blocks
    orders = {name: each.to_arrow()["id"].to_numpy() for name, each in shuffles.items()}
    buffered = tf.data.Dataset.range(rows).shuffle(10_000, seed=0).batch(rows)
    orders["A buffer of 10,000 rows"] = next(buffered.as_numpy_iterator())
    header = [f"{rows:,} sorted rows", "Correlation with the file", "With the row before"]
    lines = (mixing_line(name, order, rows) for name, order in orders.items())
    print_table([*header, "Classes in a batch of 256, of 100"], lines)


def print_compressed(seconds):
    dataset = stored("words-gzip", batches_of("words"), compression="gzip")
    shuffles = {
        "`shuffle()`": dataset.shuffle(0),
        '`shuffle(block_size="256kB", blocks=16)`': dataset.shuffle(
            0, block_size="256kB", blocks=16
        ),
    }
    rates = ((name, speed(s.repeat().batch(256), 256, seconds)[0]) for name, s in shuffles.items())
    print_table(["`words`, gzip", "Rows/s"], ((name, f"{rate:,.0f}") for name, rate in rates))


def print_packing():
    data = Path(os.environ.get("SHARDMILL_TEST_DATA", WORK.parents[2] / "shared/data"))
    if not data.is_dir():
        print("\nTo measure packing, set SHARDMILL_TEST_DATA to the folder of public data sets.")
        return
    with (data / "gsm8k/train.jsonl").open(encoding="utf-8") as file:
        texts = [" ".join(json.loads(line).values()) for line in file]
    lines = []
    for name, pattern in {"words": r"\S+", "words and marks": r"[A-Za-z]+|\S"}.items():
        tokens = [np.ones(len(re.findall(pattern, text)), np.int32) for text in texts]
        rows = stored(f"gsm8k-{name}", [pa.record_batch({"tokens": tokens})]).shuffle(0)
        packed = [rows.pack("tokens", 512, mode=mode) for mode in ("whole", "cut")]
        fills = [np.mean([row["tokens"].mean() for row in each]) for each in packed]
        lines.append([name, *(f"{fill:.2%}" for fill in fills)])
    print_table(["GSM8K in rows of 512, by", 'Filled, `mode="whole"`', '`mode="cut"`'], lines)


def print_memory():
    once = stored("words", batches_of("words"))
    stored("words-10", once.to_arrow().to_batches() * 10)

    def line(steps):
        command = [sys.executable, "-c", ONE_EPOCH.format(steps=steps)]
        peaks = [int(measure([*command, DATA / name]).output) for name in ("words", "words-10")]
        return (
            f"`{steps}`",
            *(f"{peak / 1024:.0f} MiB" for peak in peaks),
            f"{peaks[1] / peaks[0]:.2f}×",
        )

    chains = ["rows.batch(256)", "rows.batch(256).to_tf()", 'rows.pack("tokens", 512).batch(32)']
    header = ["Peak memory, one epoch of `words`", f"{len(once):,} rows", "Ten times", "Ratio"]
    print_table(header, map(line, chains))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["speed", "peers", "long", "mixing", "packing", "memory"]
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--workloads", nargs="+", choices=list(BATCH_SIZES), default=BATCH_SIZES)
    parser.add_argument("--seconds", type=float, default=2, help="for each speed")
    parser.add_argument("--rounds", type=int, default=3, help="for the part `long`")
    parser.add_argument("--fresh", action="store_true", help="writes the data again")
    arguments = parser.parse_args()
    if arguments.fresh:
        shutil.rmtree(DATA, ignore_errors=True)
    os.environ["HF_HUB_OFFLINE"] = "1"
    print_machine()
    if {"speed", "peers"} & set(arguments.parts):
        print_speeds(arguments.workloads, arguments.seconds, "peers" in arguments.parts)
    if "long" in arguments.parts:
        print_long_rows(arguments.workloads, arguments.seconds, arguments.rounds)
    if "mixing" in arguments.parts:
        print_mixing()
        print_compressed(arguments.seconds)
    if "packing" in arguments.parts:
        print_packing()
    if "memory" in arguments.parts:
        print_memory()


if __name__ == "__main__":
    main()
