"""Writes batches as shards, with no pipeline and no commit."""

import numpy as np
import pyarrow as pa

from shardmill.dataset.folder import STAGED, DatasetFolder
from shardmill.dataset.reader import StoredSplit
from shardmill.dataset.shards import ShardSeries
from shardmill.io_connectors.format import SINKS

FORMATS = {name: {"format": name} for name in SINKS.built_in if name != "megatron"}
FORMATS["gzip"] = {"format": "tfrecord", "compression": "gzip"}


def sink_named(name):
    options = dict(FORMATS[name])
    return SINKS.get(options.pop("format"))(**options)


def write(path, sink, batches, shard_size=1 << 30):
    folder = DatasetFolder.at(path)
    series = ShardSeries(folder, "train", "00000", sink, batches[0].schema, shard_size)
    for batch in batches:
        series.write(batch)
    return StoredSplit(DatasetFolder(folder.path(STAGED)), sink, batches[0].schema, series.finish())


def paths_of(stored):
    return [stored.folder.path(shard.data.path) for shard in stored.shards]


def read_all(stored):
    return stored.read(np.arange(len(stored)), stored.schema.names)


def numbered(rows, start=0):
    ids = np.arange(start, start + rows)
    return pa.record_batch({"id": ids, "tokens": [list(range(row % 7)) for row in ids]})
