"""A build on Spark."""

import pytest

import shardmill
from tests.cluster import engines


def test_a_build_outlasts_the_loss_of_an_executor(job, tmp_path_factory):
    def lose_one(launcher):
        parents = job.writers(launcher, 1)[0].parents()
        executor = next(each for each in parents if each.name() == "java")
        assert "ExecutorBackend" in " ".join(executor.cmdline())
        engines.kill(executor)
        (job.signals / "hold").unlink()

    (job.signals / "hold").touch()
    with engines.spark(tmp_path_factory.mktemp("spark")) as flags:
        job.check([*flags, *job.worker_flags], lose_one)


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
