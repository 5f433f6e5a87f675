"""Builds on a Flink cluster, through Beam's own runner."""

import pytest

import shardmill
from tests.cluster import engines
from tests.cluster.jobs import result_of
from tests.io_connectors.sources.feeds import numbers
from tests.pipelines.stream.running import rows_read
from tests.services.servers import wait_until


@pytest.fixture
def flink(tmp_path_factory):
    with engines.flink(tmp_path_factory.mktemp("flink")) as started:
        yield started


def test_a_build_outlasts_the_loss_of_a_task_manager(flink, job):
    def lose_one(launcher):
        parents = [{each.pid for each in own.parents()} for own in job.writers(launcher, 2)]
        assert all(any(each.pid in own for own in parents) for each in flink.managers)
        engines.kill(flink.managers[0])
        flink.add_manager()
        (job.signals / "hold").unlink()

    (job.signals / "hold").touch()
    job.check([*flink.flags, *job.worker_flags], lose_one)
    (ended,) = flink.ask("jobs")["jobs"]
    assert flink.ask(f"jobs/{ended['id']}")["timestamps"]["RESTARTING"]


def test_a_kafka_stream_outlasts_that_too_and_ends_when_it_is_cancelled(flink, job, kafka):
    def until_read(rows):
        wait_until(lambda: launcher.poll() is not None or rows_read(output) >= rows, 240)
        assert launcher.poll() is None, launcher.communicate()

    kafka.send(numbers(1000))
    recipe = {"sources": [kafka.source()], "output": {"roll_age": 0.5}}
    flags = [*flink.flags, *job.worker_flags, "--checkpointing_interval=2000"]
    launcher = job.start(recipe, output := f"{job.bucket.url}/data/out", *flags)
    try:
        until_read(1000)
        kafka.send(numbers(1000, 2000))
        engines.kill(flink.managers[0])
        flink.add_manager()
        kafka.send(numbers(2000, 3000))
        until_read(3000)
        flink.ask(f"jobs/{flink.ask('jobs')['jobs'][0]['id']}?mode=cancel", "PATCH")
        assert result_of(launcher)["rows_written"] == 3000
    finally:
        launcher.kill()
    assert sorted(row["n"] for row in shardmill.open(output)) == list(range(3000))
