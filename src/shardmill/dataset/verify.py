"""Checks every count and checksum of a dataset."""

from collections.abc import Callable, Iterator

from shardmill.chunks import Counts
from shardmill.dataset.folder import MANIFEST, RESTORE, DatasetFolder
from shardmill.dataset.manifest import Contents, Receipt, Shard
from shardmill.dataset.reader import StoredSplit, sink_of
from shardmill.dataset.writer import split_sizes
from shardmill.errors import DatasetError, StorageError
from shardmill.limits import BATCH_BYTES
from shardmill.storage import shown


def problems_in(folder: DatasetFolder, on_rows: Callable[[int], None]) -> list[str]:
    """Goes on after a damaged file, so that all of them are named."""
    manifest = folder.manifest()
    problems = [found for file in manifest.files() for found in _failure(folder.check, file)]
    if manifest.contents is None:
        return problems
    try:
        receipts = folder.receipts(manifest)
    except DatasetError as error:
        return list(dict.fromkeys([*problems, str(error)]))
    problems += _wrong_counts(folder, manifest.contents, receipts)
    for receipt in receipts:
        if receipt.rejects:
            problems += _failure(folder.check, receipt.rejects)
        for shard in receipt.shards:
            problems += _failure(_check_shard, folder, manifest.contents, shard, on_rows)
    return problems


def _failure(check: Callable[..., None], *arguments: object) -> list[str]:
    try:
        check(*arguments)
    except (DatasetError, StorageError) as error:
        return [str(error)]
    return []


def _check_shard(
    folder: DatasetFolder, contents: Contents, shard: Shard, on_rows: Callable[[int], None]
) -> None:
    for file in shard.files():
        folder.check(file)
    stored = StoredSplit(folder, sink_of(folder, contents), contents.row_schema, [shard])
    for rows in stored.runs(BATCH_BYTES):
        stored.read_encoded(rows, stored.schema.names)
        on_rows(len(rows))


def _wrong_counts(
    folder: DatasetFolder, contents: Contents, receipts: list[Receipt]
) -> Iterator[str]:
    counts, sizes = contents.counts, split_sizes(list(contents.splits), receipts)
    written = sum(shard.rows for receipt in receipts for shard in receipt.shards)
    accounted = counts.written + sum(counts.filtered.values()) + counts.rejected - counts.rows_added
    stored = counts.written if counts.packed is None else counts.packed
    checks = {
        "the sizes of the splits are not those of their shards": sizes == contents.splits,
        "the counts are not the sum of the segments'": counts
        == Counts.total(r.counts for r in receipts),
        f"{stored:,} rows were written, but the shards have {written:,}": stored == written,
        f"{counts.read:,} rows were read, but {accounted:,} are accounted for": counts.read
        == accounted,
    }
    path = shown(folder.path(MANIFEST))
    return (f"{path}: {problem}. {RESTORE}" for problem, holds in checks.items() if not holds)
