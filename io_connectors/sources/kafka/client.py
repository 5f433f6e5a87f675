"""Wraps librdkafka's clients: metadata about topics, batches of records, and errors."""

import collections
import contextlib
import itertools
import operator
import re
import threading
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.chunks import Origin
from shardmill.errors import RecipeError, StorageError, printable
from shardmill.installation import import_extra
from shardmill.io_connectors.messages.format import TIME, MessageBatch

_DEFAULTS = {
    "client.id": "shardmill",
    # The client insists on one. No group is joined, and no offset is stored in it.
    "group.id": "shardmill",
    "log_level": 0,
    "reconnect.backoff.max.ms": 2000,
    "socket.keepalive.enable": True,
    "queued.max.messages.kbytes": 16 << 10,
    # By default a full queue stops fetching for a second, long after it has been emptied.
    "fetch.queue.backoff.ms": 10,
    "fetch.wait.max.ms": 100,
    "check.crcs": True,
}
FIXED = {
    "enable.auto.commit": False,
    "enable.auto.offset.store": False,
    "enable.partition.eof": True,
    "auto.offset.reset": "error",
    "isolation.level": "read_committed",
    "allow.auto.create.topics": False,
}
"""The settings that the guarantee of delivery rests on."""

_CONNECTION_LOST = re.compile("disconnected|transport failure|timed out", re.IGNORECASE)

_SECONDS_BETWEEN_ERRORS = 1
_NO_ID = "A" * 22

_RECORDS_AT_A_TIME = 1024
_MOST_RECORDS = 1 << 16
_YEAR_10000_IN_MS = 253402300800_000


def library(module: str = "confluent_kafka") -> Any:
    return import_extra(module, "kafka", "the kafka source")


@dataclass(frozen=True)
class Clients:
    brokers: str
    settings: Mapping[str, Any] = field(repr=False)
    """These include the password, so this object never leaves the process that made it."""

    def consumer(self, errors: collections.deque[Any]) -> Any:
        """Makes a consumer, which appends to `errors` whenever it is polled."""
        return self._made(library().Consumer, errors)

    def admin(self, errors: collections.deque[Any]) -> Any:
        return self._made(library("confluent_kafka.admin").AdminClient, errors)

    def _made(self, kind: Any, errors: collections.deque[Any]) -> Any:
        own = {"bootstrap.servers": self.brokers, "error_cb": errors.append}
        try:
            return kind({**_DEFAULTS, **self.settings, **FIXED, **own})
        except library().KafkaException as error:
            advice = "See CONFIGURATION.md of librdkafka."
            raise RecipeError(f"{reason_of(error.args[0])}. {advice}", ("settings",)) from None

    def raise_if_permanent(self, error: Any, topic: str | None = None) -> None:
        """Raises if an error is permanent, such as a failed login."""
        name, reason = error.name(), reason_of(error)
        if name == "TOPIC_AUTHORIZATION_FAILED":
            what = f"topic {topic}" if topic else "a topic"
            raise StorageError(
                f"Kafka at {self.brokers} denies access to {what}. Allow this user to "
                "Describe and Read it."
            )
        if "AUTHENTICATION" in name and not _CONNECTION_LOST.search(reason):
            raise StorageError(
                f"cannot log in to Kafka at {self.brokers}: {reason}. Check username, the "
                "password and mechanism."
            )
        if name == "_SSL" and re.search("certificate|unknown ca", reason, re.IGNORECASE):
            raise StorageError(
                f"no TLS connection to Kafka at {self.brokers}: {reason}. For a private "
                "authority, set ssl.ca.location under settings."
            )

    def waiting(self, error: Any) -> str:
        return f"waiting for the broker at {self.brokers} ({reason_of(error)})"


def reason_of(error: Any) -> str:
    reason = re.sub(r"^\S+:\d+/\w+: | \(after \d+ms in state .*", "", error.str())
    return printable(reason).rstrip(".")


class TopicPartition(NamedTuple):
    topic: str
    number: int

    def __str__(self) -> str:
        return f"topic {self.topic}, partition {self.number}"


@dataclass(frozen=True)
class Topic:
    partitions: int
    cluster: str | None
    id: str | None
    """The topic's id. Brokers before Kafka 2.8 give none."""
    spans: dict[int, tuple[int, int]]
    """The first offset and the one past the last, for each partition whose leader answered."""


@dataclass(frozen=True)
class ClusterMetadata:
    topics: dict[str, Topic]
    trouble: str | None = None


class MetadataClient:
    """Fetches metadata about topics. Its calls block, so a feed runs them in another thread."""

    def __init__(self, clients: Clients, topics: Sequence[str]) -> None:
        self._clients = clients
        self._topics = topics
        self._errors = collections.deque[Any](maxlen=64)
        self._admin = clients.admin(self._errors)
        self._last_error: Any = None
        self.is_closed = threading.Event()

    def fetch(self, seconds: float) -> ClusterMetadata:
        self._deadline = time.monotonic() + seconds
        topics, trouble = {}, None
        for name in self._topics:
            try:
                cluster = self._metadata(name)
                found = cluster.topics[name]
                if found.error:
                    self._clients.raise_if_permanent(found.error, name)
                    trouble = f"waiting for topic {name} ({found.error.str()})"
                    continue
                topic_id, spans = self._id(cluster, name), self._spans(name, found.partitions)
            except library().KafkaException as error:
                self._clients.raise_if_permanent(error.args[0], name)
                return ClusterMetadata({}, self._clients.waiting(self._last_error or error.args[0]))
            topics[name] = Topic(len(found.partitions), cluster.cluster_id, topic_id, spans)
            for number in sorted(found.partitions.keys() - spans)[:1]:
                trouble = f"waiting for the leader of {TopicPartition(name, number)}"
        return ClusterMetadata(topics, trouble)

    @property
    def _seconds_left(self) -> float:
        return max(self._deadline - time.monotonic(), _SECONDS_BETWEEN_ERRORS)

    def _metadata(self, topic: str) -> Any:
        """Polls for metadata in short calls, as the client reports errors only between them."""
        while True:
            try:
                cluster = self._admin.list_topics(topic, timeout=_SECONDS_BETWEEN_ERRORS)
            except library().KafkaException:
                is_down = self._handle_errors()
                if is_down or self.is_closed.is_set() or time.monotonic() >= self._deadline:
                    raise
            else:
                self._admin.poll(0)
                self._errors.clear()
                self._last_error = None
                return cluster

    def _handle_errors(self) -> bool:
        """Handles reported errors. Returns whether all brokers are down."""
        self._admin.poll(0)
        errors = [self._errors.popleft() for _ in range(len(self._errors))]
        for error in errors:
            self._clients.raise_if_permanent(error)
            if error.name() != "_ALL_BROKERS_DOWN":
                self._last_error = error
        return any(error.name() == "_ALL_BROKERS_DOWN" for error in errors)

    def _id(self, cluster: Any, topic: str) -> str | None:
        # The client puts this question only to a controller.
        if cluster.controller_id not in cluster.brokers:
            return None
        asked = library().TopicCollection([topic])
        answers = self._admin.describe_topics(asked, request_timeout=self._seconds_left)
        found = str(answers[topic].result().topic_id)
        return None if found == _NO_ID else found

    def _spans(self, topic: str, partitions: dict[int, Any]) -> dict[int, tuple[int, int]]:
        spec = library("confluent_kafka.admin").OffsetSpec
        by_leader = collections.defaultdict(list)
        for number, partition in partitions.items():
            if partition.leader >= 0:
                by_leader[partition.leader].append(number)
        # One leader that is away would fail the answers of all the others in the same question.
        asked = [
            self._offsets(topic, numbers, end)
            for end in (spec.earliest(), spec.latest())
            for numbers in by_leader.values()
        ]
        ends = collections.defaultdict(list)
        for part, answer in (each for answers in asked for each in answers.items()):
            with contextlib.suppress(library().KafkaException):
                ends[part.partition].append(answer.result().offset)
        return {n: (own[0], own[1]) for n, own in ends.items() if len(own) == 2 and min(own) >= 0}

    def _offsets(self, topic: str, numbers: list[int], end: Any) -> dict[Any, Any]:
        kafka = library()
        return self._admin.list_offsets(
            {kafka.TopicPartition(topic, number): end for number in numbers},
            isolation_level=kafka.IsolationLevel.READ_UNCOMMITTED,
            request_timeout=self._seconds_left,
        )


@dataclass(frozen=True)
class PartitionRun:
    """The records of one partition, which are neighbours in their batch."""

    part: TopicPartition
    start: int
    next_offset: int
    last_time: float | None
    """In seconds since 1970."""


@dataclass(frozen=True)
class ConsumedBatch:
    messages: MessageBatch
    runs: list[PartitionRun]
    ends: dict[TopicPartition, int]
    """The offsets at which partitions were found to have no more."""
    failure: Any = None
    """The first error event. Later records were dropped, so the consumer must be replaced."""


def assigned(consumer: Any, offsets: Iterable[tuple[TopicPartition, int]]) -> Any:
    consumer.assign([library().TopicPartition(*part, offset) for part, offset in offsets])
    return consumer


def origin_of(part: TopicPartition, offsets: str) -> Origin:
    return Origin(f"kafka:{part.topic}/{part.number}", member=offsets)


def consume_batch(consumer: Any, seconds: float, most_bytes: int) -> ConsumedBatch:
    record = library().Message
    columns = _Columns()
    ends: dict[TopicPartition, int] = {}
    size, failure = 0, None
    while size < most_bytes and len(columns.values) < _MOST_RECORDS and failure is None:
        events = consumer.consume(_RECORDS_AT_A_TIME, 0 if columns.values else seconds)
        is_drained = len(events) < _RECORDS_AT_A_TIME
        if any(map(record.error, events)):
            events, failure = _without_errors(events, ends)
        columns.add(events)
        size += sum(map(len, events))
        if is_drained:
            break
    return ConsumedBatch(*columns.by_partition(), ends, failure)


def _without_errors(events: list[Any], ends: dict[TopicPartition, int]) -> tuple[list[Any], Any]:
    records = []
    for event in events:
        if (error := event.error()) is None:
            records.append(event)
        elif error.name() == "_PARTITION_EOF":
            ends[TopicPartition(event.topic(), event.partition())] = event.offset()
        # The client looks for its group's coordinator, though it never needs one.
        elif error.name() != "GROUP_AUTHORIZATION_FAILED":
            return records, event
    return records, None


class _Columns:
    """Records by column. Keeping an object for each would load the garbage collector."""

    def __init__(self) -> None:
        self.values: list[bytes | None] = []
        self._topics: list[str] = []
        self._partitions: list[int] = []
        self._offsets: list[int] = []
        self._times: list[int] = []

    def add(self, records: list[Any]) -> None:
        record = library().Message
        self.values += map(record.value, records)
        self._topics += map(record.topic, records)
        self._partitions += map(record.partition, records)
        self._offsets += map(record.offset, records)
        self._times += map(operator.itemgetter(1), map(record.timestamp, records))

    def by_partition(self) -> tuple[MessageBatch, list[PartitionRun]]:
        topics = pa.array(self._topics, pa.string()).dictionary_encode()
        names, ranks = topics.dictionary.to_pylist(), topics.indices.to_numpy().astype(np.int64)
        keys = ranks << 32 | np.array(self._partitions, np.int64)
        order = np.argsort(keys, kind="stable")
        keys, offsets = keys[order], np.array(self._offsets, np.int64)[order]
        times = np.array(self._times, np.int64)[order]
        is_unset = (times < 0) | (times >= _YEAR_10000_IN_MS)

        def part(place: int) -> TopicPartition:
            rank, number = divmod(int(keys[place]), 1 << 32)
            return TopicPartition(names[rank], number)

        def run(start: int, stop: int) -> PartitionRun:
            time = None if is_unset[stop - 1] else int(times[stop - 1]) / 1000
            return PartitionRun(part(start), start, int(offsets[stop - 1]) + 1, time)

        messages = MessageBatch(
            pa.array(self.values, pa.large_binary()).take(order),
            lambda place: origin_of(part(place), f"offset {offsets[place]}"),
            lambda: pa.array(times * 1000, TIME, mask=is_unset),
        )
        bounds = [*np.flatnonzero(np.diff(keys, prepend=-1)).tolist(), len(keys)]
        return messages, list(itertools.starmap(run, itertools.pairwise(bounds)))
