"""Several writers of one dataset, as a runner has them: moved, doubled and cut off."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import apache_beam as beam
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.test_pipeline import TestPipeline as Pipeline

import shardmill
from shardmill.dataset import compaction
from shardmill.dataset.writer import Superseded
from shardmill.pipelines.stream import endless
from shardmill.pipelines.stream import start as starting
from shardmill.pipelines.stream.worker import StreamWorker
from tests.dataset.datasets import ids_of, problems_of
from tests.pipelines.stream.running import rows_read
from tests.services.servers import wait_until


@pytest.fixture
def start(gcs, monkeypatch):
    """Gives the job that a launcher would hand to its runner."""

    def job_with(workers):
        jobs = []
        source = {"watch": {"path": f"{gcs.url}/in/*.jsonl", "poll": 0.01}}
        output = {"path": f"{gcs.url}/out", "roll_age": 0.05}
        keys = {"columns": {"id": "int64"}, "features": {"id": {}}}
        with monkeypatch.context() as patch:
            patch.setattr(starting, "run_until_stopped", lambda job, *_: jobs.append(job))
            shardmill.build({"sources": [source], "output": output} | keys)
        return replace(jobs[0], workers=workers)

    return job_with


def arrive(gcs, ids):
    for n in ids:
        gcs.put(f"in/{n}.jsonl", json.dumps({"id": n}) + "\n")


def test_workers_and_their_twins_commit_each_row_once_through_faults(gcs, start, monkeypatch):
    monkeypatch.setattr(compaction, "FAN_IN", 3)
    job, seeded = start(2), random.Random(1)
    writers = [StreamWorker(job, number) for number in (0, 0, 1, 1)]
    with ThreadPoolExecutor(4) as pool:
        for first in range(0, 24, 4):
            gcs.proxy.fault = lambda request: None
            arrive(gcs, range(first, first + 4))
            gcs.proxy.fault = lambda request: seeded.choice([None] * 20 + [429, "reset", "cut"])
            while rows_read(job.folder.root) < first + 4:
                list(pool.map(StreamWorker.step, writers))
        list(pool.map(StreamWorker.close, writers))
    assert sorted(ids_of(job.folder.root)) == list(range(24))
    assert not problems_of(job.folder.root)


def test_a_commit_costs_the_same_requests_however_many_came_before(gcs, start):
    writer, costs = StreamWorker(start(1), 0), []
    for n in range(6):
        arrive(gcs, [n])
        gcs.proxy.log.clear()
        while not writer.step().written:
            pass
        costs.append(sum("out" in f"{each.path} {each.body}" for each in gcs.proxy.log))
    writer.close()
    assert len(set(costs[1:])) == 1


def test_a_store_that_goes_away_is_waited_for(gcs, start):
    writer = StreamWorker(job := start(1), 0)
    arrive(gcs, [1])
    gcs.proxy.fault = lambda request: 503 if request.method == "POST" else None
    assert not writer.step().written
    gcs.proxy.fault = lambda request: None
    while not writer.step().written:
        pass
    writer.close()
    assert ids_of(job.folder.root) == [1]


def test_an_earlier_job_cannot_commit_once_a_new_one_has_started(gcs, start):
    writer = StreamWorker(job := start(1), 0)
    writer.step()
    start(1)
    arrive(gcs, [1])
    with pytest.raises(Superseded, match="another run has taken this dataset over"):
        [writer.step() for _ in range(100)]
    writer.close()
    assert rows_read(job.folder.root) == 0


def test_the_step_for_remote_runners_goes_on_after_each_commit(gcs, start, monkeypatch):
    job, real = start(2), StreamWorker.step
    arrive(gcs, [0])

    def step(writer):
        if (count := rows_read(job.folder.root)) == 4:
            raise shardmill.DataError("enough")
        if (counts := real(writer)).written:
            arrive(gcs, [count + 1] * (count < 3))
        return counts

    monkeypatch.setattr(StreamWorker, "step", step)
    with pytest.raises(shardmill.DataError, match="enough"), Pipeline(FnApiRunner()) as steps:
        steps | beam.Create([0, 1]) | beam.ParDo(endless._MicroBatches(job))
    assert ids_of(job.folder.root) == [0, 1, 2, 3]


def test_a_worker_that_the_runner_has_moved_gives_its_messages_back(pubsub, gcs, monkeypatch):
    jobs, output = [], {"path": f"{gcs.url}/data/out", "roll_age": 0.05}
    monkeypatch.setattr(starting, "run_until_stopped", lambda job, *_: jobs.append(job))
    monkeypatch.setattr(endless, "IDLE_SECONDS", 0.5)
    keys = {"columns": {"id": "int64"}, "features": {"id": {}}, "output": output}
    shardmill.build({"sources": [pubsub.source()]} | keys)
    old, new = (endless._MicroBatches(jobs[0]) for _ in range(2))
    old.setup()
    new.setup()
    old._step(0)
    # The pulls that it has left open get these.
    pubsub.send([json.dumps({"id": n}).encode() for n in range(5)])
    wait_until(lambda: new._step(0) and rows_read(output["path"]) == 5, 20)
    old.teardown()
    new.teardown()
    assert sorted(ids_of(output["path"])) == list(range(5))
