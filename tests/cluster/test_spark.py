"""A build on Spark."""

import pytest

import shardmill
from tests.cluster import engines


def test_the_rows_are_those_of_a_local_build(job, tmp_path_factory):
    with engines.spark(tmp_path_factory.mktemp("spark")) as flags:
        job.check([*flags, *job.worker_flags])


def test_a_stream_is_refused_before_anything_is_written(gcs, tmp_path_factory):
    recipe = {
        "sources": [{"watch": {"path": f"{gcs.url}/in/*.jsonl"}}],
        "output": {"path": f"{gcs.url}/a/out"},
    }
    with (
        engines.spark(tmp_path_factory.mktemp("spark")) as flags,
        pytest.raises(shardmill.UsageError, match="Spark cannot"),
    ):
        shardmill.build(recipe, beam_args=flags)
    assert not gcs.keys()
