"""The kafka source against Apache Kafka."""

import contextlib
import time

import confluent_kafka
import pytest

import shardmill
from shardmill.errors import DataError, StorageError
from tests.cluster.apache_kafka import PASSWORD, USER
from tests.io_connectors.sources.feeds import driven, numbers
from tests.io_connectors.sources.test_kafka import (  # noqa: F401
    frequent_looks,
    test_a_kill_loses_and_doubles_nothing,
    test_a_reject_names_its_offset_and_a_row_has_its_time,
    test_a_stream_equals_a_batch_build,
    test_a_topic_that_is_made_anew_in_mid_run_is_an_error,
    test_check_and_preview_sample_every_topic,
    test_it_goes_on_from_the_last_commit,
    test_latest_leaves_out_only_what_was_there_at_first,
    test_workers_share_the_partitions_of_several_topics,
)
from tests.pipelines.stream.running import streaming
from tests.services.servers import wait_until


def test_a_stream_outlasts_a_crash_of_the_broker(kafka, folder):
    kafka.send(numbers(500))
    recipe = {"sources": [kafka.source()], "output": {"path": "out", "roll_age": 0.1}}
    with streaming(recipe) as stream:
        stream.until_read(500)
        kafka.send(numbers(500, 1000))
        kafka.process.kill()
        kafka.stop()
        kafka.start()
        kafka.send(numbers(1000, 1500))
        stream.until_read(1500)
    assert sorted(row["n"] for row in shardmill.open("out")) == list(range(1500))


def test_added_partitions_are_read_from_their_start(kafka):
    kafka.create()
    kafka.send(numbers(5))
    with driven(kafka.source(start="latest")) as run:
        run.until(run.feed.positions).commit()
        kafka.add_partitions(3)
        kafka.send(numbers(5, 10), partition=2)
        assert run.until_given(5).numbers == list(range(5, 10))


@contextlib.contextmanager
def transaction(producer, values, end):
    producer.begin_transaction()
    for value in values:
        producer.produce("events", value)
    producer.flush(60)
    yield
    getattr(producer, f"{end}_transaction")(60)


def test_only_committed_transactions_are_read(kafka, folder):
    kafka.create()
    (producer := kafka.producer(**{"transactional.id": "t"})).init_transactions(60)
    store = {}
    for values, end in (
        ([b'{"secret": 1}'], "abort"),
        (numbers(3), "commit"),
        (numbers(9), "abort"),
    ):
        with transaction(producer, values, end):
            pass
    assert shardmill.preview({"sources": [kafka.source()]}).to_arrow().to_pydict() == {
        "n": [0, 1, 2]
    }
    with transaction(producer, numbers(100, 103), "abort"), driven(kafka.source(), store) as run:
        # This record lies behind the open transaction, so it has to wait.
        kafka.send(numbers(3, 4))
        run.until(lambda: len(run.rows) == 3 and run.feed.lag == 0).commit()
    with transaction(producer, numbers(4, 6), "commit"):
        pass
    with driven(kafka.source(), store) as run:
        assert (run.until_given(3).numbers, run.rejects) == ([3, 4, 5], [])


def held_by(kafka):
    """As a plain consumer finds them."""
    settings = {"group.id": "check", "enable.partition.eof": True, "enable.auto.commit": False}
    consumer = confluent_kafka.Consumer({"bootstrap.servers": kafka.brokers} | settings)
    with contextlib.closing(consumer):
        consumer.assign([confluent_kafka.TopicPartition("events", 0, -2)])
        found = []
        while not (record := consumer.poll(60)).error():
            found.append(record.value())
    return found


def test_what_compaction_has_removed_is_no_gap(kafka):
    eager = {"min.cleanable.dirty.ratio": "0", "segment.ms": "100"}
    kafka.create(**{"cleanup.policy": "compact"} | eager)
    store = {}
    kafka.send(numbers(10), key=b"a")
    with driven(kafka.source(), store) as run:
        run.until_given(10).commit()
    kafka.send(numbers(10, 20), key=b"a")
    # The segment that is being written to is never compacted.
    time.sleep(0.2)
    kafka.send(numbers(20, 21), key=b"b")
    wait_until(lambda: held_by(kafka) == numbers(19, 21))
    for start in (store, {}):
        with driven(kafka.source(), start) as run:
            assert (run.until_given(2).numbers, run.rejects) == ([19, 20], [])


def test_records_that_retention_has_deleted_are_a_gap(kafka):
    kafka.create()
    store = {}
    kafka.send(numbers(10))
    with driven(kafka.source(), store) as run:
        run.until_given(10).commit()
    kafka.send(numbers(10, 15))
    kafka.configure({"retention.ms": "1"})
    wait_until(lambda: kafka.first_offset() == 15)
    kafka.configure({"retention.ms": "-1"})
    time.sleep(1)
    kafka.send(numbers(15, 20))
    with (
        driven(kafka.source(), store) as run,
        pytest.raises(DataError, match="10 to 14: these were"),
    ):
        run.until_given(1)
    with driven(kafka.source(skip_gaps=True), store) as run:
        assert (run.until_given(6).numbers, len(run.rejects)) == (list(range(15, 20)), 1)


@pytest.mark.parametrize("mechanism", ["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"])
def test_a_login(kafka, mechanism, capfd):
    kafka.send(numbers(3), partition=0)
    login = {"brokers": kafka.with_login, "username": USER, "mechanism": mechanism, "tls": False}
    with driven(kafka.source(password=PASSWORD, **login)) as run:
        assert run.until_given(3).numbers == [0, 1, 2]
    wrong = kafka.source(password="hunter3", **login)
    with driven(wrong) as run, pytest.raises(StorageError, match="cannot log in") as error:
        run.until_given(1)
    assert "hunter" not in repr((error.value, capfd.readouterr()))
