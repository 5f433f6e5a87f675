"""Prints the speed of Grain and of Hugging Face datasets. It runs in their own environment."""

import gc
import json
import sys
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow import parquet


def speed(batches, size, seconds):
    """Rows a second, by the clock and by CPU time, once the first batches are out."""
    iterator = iter(batches)
    next(iterator)
    # The first full collection after a large import would take a good part of one contender's time.
    gc.collect()
    warm = time.perf_counter() + seconds / 2
    while time.perf_counter() < warm:
        next(iterator)
    count, started, cpu_started = 0, time.perf_counter(), time.process_time()
    while time.perf_counter() < started + seconds:
        next(iterator)
        count += size
    return count / (time.perf_counter() - started), count / (time.process_time() - cpu_started)


def padded(lists):
    batch = np.zeros((len(lists), max(map(len, lists))), lists[0].dtype)
    for row, values in zip(batch, lists, strict=True):
        row[: len(values)] = values
    return batch


def grain_batches(path, size):
    """Records are raw NumPy bytes, which favours Grain: there is nothing to parse."""
    import grain
    from array_record.python.array_record_module import ArrayRecordWriter

    table, records = parquet.read_table(path), path.with_suffix(".array_record")
    lists = [each for each in table.schema if pa.types.is_nested(each.type)]
    frame = table.drop_columns([each.name for each in lists]).to_pandas().to_records(index=False)
    if not records.exists():
        writer = ArrayRecordWriter(str(records), "group_size:1,uncompressed")
        for number, head in enumerate(frame):
            tail = [table[each.name][number].values.to_numpy().tobytes() for each in lists]
            writer.write(b"".join([head.tobytes(), *tail]))
        writer.close()

    def decode(rows):
        heads = np.frombuffer(b"".join(row[: frame.itemsize] for row in rows), frame.dtype)
        batch = {name: heads[name].copy() for name in frame.dtype.names}
        for each in lists:
            kind = each.type.value_type.to_pandas_dtype()
            batch[each.name] = padded(
                [np.frombuffer(row, kind, -1, frame.itemsize) for row in rows]
            )
        return batch

    rows = grain.MapDataset.source(grain.sources.ArrayRecordDataSource(str(records)))
    batches = rows.shuffle(seed=0).repeat().batch(size, batch_fn=decode)
    return batches.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))


def hugging_face_batches(path, size):
    import datasets

    datasets.disable_progress_bars()
    folder = path.with_suffix(".datasets")
    if not folder.exists():
        datasets.Dataset(parquet.read_table(path)).save_to_disk(folder)
    rows = datasets.load_from_disk(folder).shuffle(seed=0, keep_in_memory=True).with_format("numpy")
    while True:
        for batch in rows.iter(size, drop_last_batch=True):
            yield {name: padded(v) if v.dtype == object else v for name, v in batch.items()}


GRAIN, DATASETS = "Grain, ArrayRecord", "Hugging Face `datasets`"

if __name__ == "__main__":
    path, size, seconds = Path(sys.argv[1]), int(sys.argv[2]), float(sys.argv[3])
    peers = {GRAIN: grain_batches, DATASETS: hugging_face_batches}
    chosen = sys.argv[4:] or peers
    print(json.dumps({name: speed(peers[name](path, size), size, seconds) for name in chosen}))
