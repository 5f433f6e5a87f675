"""How a worker in another process tells the launcher of its counts and its errors.

Counts go through Beam's metrics, where a runner's console shows them too. A runner keeps only the
text of an exception, so an error goes through a file.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any

import apache_beam as beam

from shardmill import errors, storage
from shardmill.chunks import Counts
from shardmill.errors import ShardmillError, StorageError
from shardmill.io_connectors.scan import SummaryLost, TypesWidened, survey_from_json, survey_to_json
from shardmill.pipelines.job import KernelsDiffer
from shardmill.pipelines.progress import is_watched, monitor_of
from shardmill.storage.objects import Unavailable

_NAMESPACE = "shardmill"
_ROWS_SCANNED = "rows_scanned"


def count_rows(scanned: int, counts: Counts | None) -> None:
    """`counts` are for rows that have been written."""
    numbers = {_ROWS_SCANNED: scanned}
    if counts:
        numbers |= {"rows_read": counts.read, "rows_written": counts.written}
        numbers |= {
            "rows_filtered": sum(counts.filtered.values()),
            "rows_rejected": counts.rejected,
        }
    for name, number in numbers.items():
        beam.metrics.Metrics.counter(_NAMESPACE, name).inc(number)


def rows_scanned_by(result: Any) -> int:
    wanted = beam.metrics.MetricsFilter().with_namespace(_NAMESPACE).with_name(_ROWS_SCANNED)
    return sum(counter.result or 0 for counter in result.metrics().query(wanted)["counters"])


def _kinds() -> dict[str, Any]:
    return vars(errors) | {
        each.__name__: each for each in (TypesWidened, SummaryLost, KernelsDiffer)
    }


@contextlib.contextmanager
def passing_errors_on(run_id: str, error_file: str) -> Iterator[None]:
    """A user's own pipeline has no file, and no launcher that would read it.

    What may pass is left to the runner's retries, and must not be taken for the job's end.
    """
    try:
        yield
    except ShardmillError as error:
        if not error_file:
            raise
        if isinstance(error, Unavailable) and not is_watched(run_id):
            raise RuntimeError(str(error)) from None
        monitor_of(run_id).error = error
        if not is_watched(run_id):
            kind = next(each.__name__ for each in type(error).__mro__ if each.__name__ in _kinds())
            surveys = list(map(survey_to_json, getattr(error, "surveys", ())))
            with contextlib.suppress(StorageError):
                storage.write_atomically(
                    error_file, json.dumps([kind, str(error), surveys]).encode()
                )
        # Beam makes a new exception of the same class, which most of ours do not allow.
        raise RuntimeError(str(error)) from None


def take_error(error_file: str) -> ShardmillError | None:
    """Reads and removes what `passing_errors_on` has left."""
    try:
        kind, message, surveys = json.loads(storage.read_bytes(error_file))
        storage.remove(error_file)
    except StorageError:
        return None
    return _kinds()[kind](list(map(survey_from_json, surveys)) or message)
