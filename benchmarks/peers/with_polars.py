"""The workloads in Polars, to Parquet: with_polars.py table|words CSV FOLDER [memory]

It streams the file once for the statistics and once to write, or with `memory` it reads the file
once and holds it.
"""

import sys
from pathlib import Path

import polars as pl

VOCABULARY_SIZE = 30_000
UNKNOWN_ID, FIRST_ID = 1, 2


def ranked(rows, column, size=None):
    """The commonest first, and ties by their text."""
    counts = rows.group_by(column).len().with_columns(pl.col(column).cast(pl.String))
    counts = counts.sort("len", column, descending=[True, False])
    return counts if size is None else counts.head(size)


def ids(values, tokens):
    return values.cast(pl.Enum(tokens), strict=False).to_physical().cast(pl.Int64) + FIRST_ID


def table(path, in_memory):
    names = pl.scan_csv(path).collect_schema().names()
    numbers, categories = ([name for name in names if name[0] == first] for first in "nc")
    if in_memory:
        kinds = {name: pl.Categorical(name) for name in categories}
        rows = pl.read_csv(path, schema_overrides=kinds).lazy()
    else:
        rows = pl.scan_csv(path)
    logs = pl.col(numbers).log1p()
    queries = [rows.select(logs.mean()), rows.select(logs.std(ddof=0))]
    queries += [ranked(rows, name) for name in categories]
    means, deviations, *counts = pl.collect_all(queries, engine="streaming")
    scaled = [(pl.col(n).log1p() - means[n].item()) / deviations[n].item() for n in numbers]
    return rows.select(
        "label",
        *(each.cast(pl.Float32) for each in scaled),
        *(ids(pl.col(name), own[name]) for name, own in zip(categories, counts, strict=True)),
    )


def words(path, in_memory):
    tokens = pl.col("text").str.to_lowercase().str.split(" ")
    rows = pl.scan_csv(path).select("label", tokens=tokens)
    if in_memory:
        rows = rows.cast({"tokens": pl.List(pl.Categorical)}).collect(engine="streaming").lazy()
    kept = ranked(rows.select(pl.col("tokens").explode()), "tokens", VOCABULARY_SIZE)
    found = ids(pl.element(), kept.collect(engine="streaming")["tokens"]).fill_null(UNKNOWN_ID)
    return rows.with_columns(pl.col("tokens").list.eval(found))


if __name__ == "__main__":
    workload, path, output, *options = sys.argv[1:]
    Path(output).mkdir(parents=True)
    rows = {"table": table, "words": words}[workload](path, "memory" in options)
    rows.sink_parquet(Path(output) / "rows.parquet", compression="zstd", compression_level=1)
