"""The `kafka` source: its options, and the feed that reads on from the committed offsets."""

import collections
import contextlib
import itertools
import os
import re
import time
from collections.abc import Sequence
from concurrent import futures
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

import pyarrow as pa
from pydantic import AfterValidator, Field, StrictBool, model_validator

from shardmill import storage
from shardmill.chunks import Chunk, Fault, Origin, Reject
from shardmill.errors import DataError, RecipeError, quote
from shardmill.io_connectors.messages.format import MessageBatch, MessageDecoder
from shardmill.io_connectors.messages.source import (
    SAMPLE_BYTES,
    SAMPLE_MESSAGES,
    SAMPLE_SECONDS,
    MessageSample,
    MessageSource,
)
from shardmill.io_connectors.sources.kafka.client import (
    FIXED,
    Clients,
    ClusterMetadata,
    ConsumedBatch,
    MetadataClient,
    Topic,
    TopicPartition,
    assigned,
    consume_batch,
    library,
    origin_of,
    reason_of,
)
from shardmill.io_connectors.unbounded_source import Arrival, Feed, Positions, Subscription
from shardmill.limits import BATCH_BYTES
from shardmill.options import OneOrMore, PlainValue
from shardmill.secrets import Inline, Secret, SecretFile, SecretName, VariableName
from shardmill.threads import start_waiting

SECONDS_BETWEEN_REFRESHES = 5.0

_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_FOR_A_REFRESH = 10
_CUT_BACK = re.compile(r"log truncation detected.*end offset is (\d+)")
_UNREADABLE = ("_BAD_MSG", "_BAD_COMPRESSION", "_NOT_IMPLEMENTED", "INVALID_MSG")

_SECONDS_FOR_A_BATCH = 0.05

_REFUSED_SETTINGS = {
    r"password|passphrase|secret|jaas|key\.pem|ssl_key|oauthbearer\.config": (
        "settings are stored with the dataset, so they cannot hold a secret. Use password_env, "
        "password_file or password_secret, and ssl.key.location for a key."
    ),
    r"^(bootstrap\.servers|metadata\.broker\.list)$": "use the option brokers.",
    r"^(security\.protocol|sasl\.(username|mechanisms?))$": (
        "use the options username, mechanism and tls."
    ),
    r"^(topic\.)?auto\.offset\.reset$": "use the options start and skip_gaps.",
    rf"^(topic\.)?({'|'.join(FIXED)}|auto\.commit\..*)$|^default\.topic\.config$": (
        "exactly-once delivery rests on this setting, so it is fixed. Remove it."
    ),
    r"^(plugin\.|ssl\.(engine|providers)|test\.|logger$)|\.cmd$|_cb$": (
        "a recipe cannot make the client load or run code. Remove it."
    ),
}


@dataclass(frozen=True)
class Policy:
    topics: Sequence[str]
    starts_at_end: bool
    skips_gaps: bool


class Offsets:
    """Tracks each partition's next offset, with the ids of the cluster and topic it belongs to."""

    def __init__(self, policy: Policy, subscription: Subscription, committed: Positions) -> None:
        self._policy = policy
        self._assignment = subscription.assignment
        self._prefix = f"kafka:{subscription.ordinal}:"
        self._stored = self._own(committed)
        self.changed: dict[str, Any] = {}
        self.next: dict[TopicPartition, int] = {}
        """The next offset of each partition that has been found."""
        self.gaps: list[Reject] = []
        """Rejects for skipped offsets. They must be delivered before `changed` is committed."""
        self._to_recheck: set[TopicPartition] = set()

    def advance(self, part: TopicPartition, offset: int) -> None:
        if offset > self.next[part]:
            self._move(part, offset)

    def recheck(self, part: TopicPartition) -> None:
        """Marks an offset that the broker refused, to be checked against the next metadata."""
        self._to_recheck.add(part)

    def align(self, name: str, topic: Topic) -> bool:
        """Checks the offsets against a topic's metadata.

        Returns whether the consumer must restart.
        """
        before, rank = dict(self.next), self._policy.topics.index(name)
        # Only the partitions that were there at first can hold what `start: latest` leaves out.
        first = self._value(self._prefix + name) or {"partitions": topic.partitions}
        if first != self._value(self._prefix + name):
            self.changed[self._prefix + name] = first
        is_new = False
        for number, span in topic.spans.items():
            if self._assignment.owns(rank + number):
                at_end = self._policy.starts_at_end and number < first["partitions"]
                is_new |= self._align(TopicPartition(name, number), topic, span, at_end)
        self.next = {
            part: offset
            for part, offset in self.next.items()
            if part.topic != name or part.number < topic.partitions
        }
        return is_new or self.next != before

    def skip(self, part: TopicPartition, what: str, problem: str, to: int) -> None:
        if not self._policy.skips_gaps:
            raise DataError(
                f"Kafka {part}: {what}: {problem}. Set skip_gaps: true to go on from offset {to} "
                "and have the gap noted in rejects, or start over with --overwrite."
            )
        fault = Fault(f"{problem}, so the stream went on from offset {to}")
        self.gaps.append(Reject(origin_of(part, what), fault))
        self._move(part, to)

    def committed(self) -> None:
        self._stored |= self.changed
        self.changed = {}

    def is_overtaken(self, news: Positions) -> bool:
        news = {key: own for key, own in self._own(news).items() if own != self._stored.get(key)}
        self._stored |= news
        return any(self._key(part) in news for part in self.next)

    def _align(
        self, part: TopicPartition, topic: Topic, span: tuple[int, int], at_end: bool
    ) -> bool:
        """Checks one partition.

        Returns whether its topic was recreated since the stored position.
        """
        (low, high), known = span, self._value(self._key(part))
        # A span that was asked for while records kept coming may be behind them.
        is_checked = part not in self.next or part in self._to_recheck
        self._to_recheck.discard(part)
        offset = self.next[part] = known["offset"] if known else high if at_end else low
        position = {"offset": offset, "cluster": topic.cluster, "id": topic.id}
        is_new = bool(known) and _is_another(known, topic)
        if is_new:
            problem = (
                "the topic has been made anew or is on another cluster, so this offset is void"
            )
            self.skip(part, f"offset {offset}", problem, low)
        elif is_checked and offset < low:
            problem = "these were deleted before they were read, most likely by retention"
            self.skip(part, f"offsets {offset} to {low - 1}", problem, low)
        elif is_checked and offset > high:
            problem = f"the partition ends at {high}, so it has been cut back or made anew"
            self.skip(part, f"offset {offset}", problem, high if topic.id else low)
        position["offset"] = self.next[part]
        if position != known:
            self.changed[self._key(part)] = position
        return is_new

    def _move(self, part: TopicPartition, offset: int) -> None:
        self.next[part] = offset
        self.changed[self._key(part)] = self._value(self._key(part)) | {"offset": offset}

    def _key(self, part: TopicPartition) -> str:
        return f"{self._prefix}{part.topic}:{part.number}"

    def _value(self, key: str) -> dict[str, Any]:
        return self.changed.get(key) or self._stored.get(key) or {}

    def _own(self, positions: Positions) -> dict[str, Any]:
        return {key: value for key, value in positions.items() if key.startswith(self._prefix)}


def _is_another(position: dict[str, Any], topic: Topic) -> bool:
    if position["id"] and topic.id:
        return bool(position["id"] != topic.id)
    return bool(position["cluster"] and topic.cluster and position["cluster"] != topic.cluster)


class KafkaFeed(Feed):
    """Reads records once.

    After an error it restarts its consumer, which might otherwise skip some.
    """

    def __init__(
        self,
        clients: Clients,
        policy: Policy,
        decoder: MessageDecoder,
        subscription: Subscription,
        committed: Positions,
    ) -> None:
        self._clients = clients
        self._decoder = decoder
        self._no_rows = pa.RecordBatch.from_pylist([], subscription.schema)
        self._offsets = Offsets(policy, subscription, committed)
        self._metadata_client = MetadataClient(clients, policy.topics)
        self._refresh: futures.Future[ClusterMetadata] | None = None
        self._is_refresh_stale = False
        self._next_refresh = 0.0
        self._consumer: Any = None
        self._assigned: set[TopicPartition] = set()
        self._errors = collections.deque[Any](maxlen=64)
        self._behind: dict[TopicPartition, float] = {}
        """The time of the last record given, for each partition that has more."""

    def poll(self, seconds: float) -> list[Arrival]:
        deadline = time.monotonic() + seconds
        self._refresh_metadata(seconds)
        seconds, arrivals = max(deadline - time.monotonic(), 0), []
        if self._consumer is None:
            time.sleep(seconds)
        else:
            consumed = consume_batch(self._consumer, seconds, BATCH_BYTES)
            arrivals = self._arrivals(consumed)
            self._handle_errors(consumed.failure)
        self.lag = max(time.time() - min(self._behind.values()), 0) if self._behind else 0
        if gaps := self._offsets.gaps:
            arrivals.append(Arrival(Chunk(self._no_rows, lambda _: Origin(""), gaps)))
            self._offsets.gaps = []
        return arrivals

    def positions(self) -> Positions:
        return dict(self._offsets.changed)

    def committed(self) -> None:
        self._offsets.committed()

    def is_overtaken(self, news: Positions) -> bool:
        return self._offsets.is_overtaken(news)

    def close(self) -> None:
        self._metadata_client.is_closed.set()
        self._drop_consumer()

    def _refresh_metadata(self, seconds: float) -> None:
        if self._refresh is None and time.monotonic() >= self._next_refresh:
            self._refresh = start_waiting(self._metadata_client.fetch, _SECONDS_FOR_A_REFRESH)
            self._is_refresh_stale = False
        refresh = self._refresh
        if refresh and futures.wait([refresh], seconds if self._consumer is None else 0).done:
            self._refresh = None
            if not self._is_refresh_stale:
                self._apply_metadata(refresh.result())

    def _apply_metadata(self, metadata: ClusterMetadata) -> None:
        self.trouble = metadata.trouble
        pause = _SECONDS_BETWEEN_TRIES if metadata.trouble else SECONDS_BETWEEN_REFRESHES
        self._next_refresh = time.monotonic() + pause
        changes = [self._offsets.align(name, topic) for name, topic in metadata.topics.items()]
        # What is out of sight is not read, since it may come back as another topic.
        wanted = {
            part
            for part in self._offsets.next
            if part.topic in metadata.topics and part.number in metadata.topics[part.topic].spans
        }
        if self._consumer is None or any(changes) or wanted != self._assigned:
            self._drop_consumer()
            self._assigned = wanted
            if offsets := [(part, self._offsets.next[part]) for part in sorted(wanted)]:
                self._consumer = assigned(self._clients.consumer(self._errors), offsets)

    def _arrivals(self, consumed: ConsumedBatch) -> list[Arrival]:
        runs = consumed.runs
        chunks = (
            self._decoder.decode(consumed.messages, [run.start for run in runs[1:]]) if runs else []
        )
        for run in runs:
            self._offsets.advance(run.part, run.next_offset)
            if run.last_time is not None:
                self._behind[run.part] = run.last_time
        for part, end in consumed.ends.items():
            # It may lie past the last record, behind the markers of transactions.
            self._offsets.advance(part, end)
            if end == self._offsets.next[part]:
                self._behind.pop(part, None)
        return [Arrival(chunk, str(run.part)) for chunk, run in zip(chunks, runs, strict=True)]

    def _handle_errors(self, failure: Any) -> None:
        errors = [self._errors.popleft() for _ in range(len(self._errors))]
        for error in errors:
            self._clients.raise_if_permanent(error)
        if failure is not None:
            self._fail(failure)
        elif down := [error for error in errors if error.name() == "_ALL_BROKERS_DOWN"]:
            self._start_over(self._clients.waiting(down[0]))

    def _fail(self, event: Any) -> None:
        error, part = event.error(), TopicPartition(event.topic(), event.partition())
        self._clients.raise_if_permanent(error, part.topic)
        if error.name() in _UNREADABLE and part in self._offsets.next:
            offset = self._offsets.next[part]
            problem = f"the client cannot unpack this record ({reason_of(error)})"
            self._offsets.skip(part, f"offset {offset}", problem, offset + 1)
        elif (cut := _CUT_BACK.search(error.str())) and part in self._offsets.next:
            # A new consumer would not know of it once the partition has grown again.
            problem = "a new leader has replaced records that were read already"
            self._offsets.skip(part, f"offset {self._offsets.next[part]}", problem, int(cut[1]))
        self._offsets.recheck(part)
        self._start_over(self._clients.waiting(error))

    def _start_over(self, trouble: str) -> None:
        self._drop_consumer()
        self.trouble, self._is_refresh_stale = trouble, True
        self._next_refresh = time.monotonic() + _SECONDS_BETWEEN_TRIES

    def _drop_consumer(self) -> None:
        consumer, self._consumer = self._consumer, None
        if consumer is not None:
            consumer.close()
        self._errors.clear()


def sample_topics(clients: Clients, topics: Sequence[str], newest: bool) -> list[MessageSample]:
    """Samples every partition equally, so that no topic's columns are missed."""
    deadline = time.monotonic() + SAMPLE_SECONDS
    metadata = MetadataClient(clients, topics).fetch(SAMPLE_SECONDS - 1)
    spans = {
        TopicPartition(name, number): span
        for name, topic in metadata.topics.items()
        for number, span in topic.spans.items()
        if span[0] < span[1]
    }
    if not spans:
        return []
    share = max(SAMPLE_MESSAGES // len(spans), 1)
    starts = {
        part: max(high - share, low) if newest else low for part, (low, high) in spans.items()
    }
    found: dict[TopicPartition, list[tuple[MessageBatch, int]]] = {
        part: [] for part in sorted(spans)
    }
    left = set(spans)
    with contextlib.closing(clients.consumer(collections.deque(maxlen=1))) as consumer:
        assigned(consumer, starts.items())
        while left and time.monotonic() < deadline:
            consumed = consume_batch(consumer, _SECONDS_FOR_A_BATCH, SAMPLE_BYTES)
            stops = [*(run.start for run in consumed.runs[1:]), len(consumed.messages.texts)]
            for run, stop in zip(consumed.runs, stops, strict=False):
                places = range(run.start, stop)[: share - len(found[run.part])]
                found[run.part] += [(consumed.messages, place) for place in places]
            done = {part for part in left if part in consumed.ends or len(found[part]) == share}
            consumer.pause([library().TopicPartition(*part) for part in done])
            left -= done
            if (failure := consumed.failure) is not None:
                clients.raise_if_permanent(failure.error(), failure.topic())
                break
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*found.values()))
    return MessageSample.of(f"kafka:{','.join(topics)}", filter(None, in_turns))


def _addresses(brokers: tuple[str, ...]) -> tuple[str, ...]:
    addresses = tuple(each.strip() for listed in brokers for each in listed.split(","))
    # The value is not shown, since what is wrong with it may be a password.
    if not all(re.fullmatch(r"([\w.-]+|\[[0-9a-fA-F:.]+\])(:[0-9]{1,5})?", a) for a in addresses):
        raise ValueError("expected HOST:PORT or a list of them, with no scheme and no login")
    return addresses


def _topic_names(names: tuple[str, ...]) -> tuple[str, ...]:
    for name in names:
        if not re.fullmatch(r"[A-Za-z0-9._-]{1,249}", name) or name in (".", ".."):
            raise ValueError(f"{quote(name)} cannot name a topic. Use letters, digits, ., _ and -")
    return tuple(dict.fromkeys(names))


def _harmless(settings: dict[str, Any]) -> dict[str, Any]:
    for key in settings:
        for pattern, problem in _REFUSED_SETTINGS.items():
            if re.search(pattern, key, re.IGNORECASE):
                raise RecipeError(problem, (key,))
    return settings


class Kafka(MessageSource):
    """Apache Kafka, exactly once."""

    name: ClassVar[str] = "kafka"
    requires: ClassVar[tuple[str, ...]] = ("confluent-kafka",)
    incidental: ClassVar[tuple[str, ...]] = (
        *("brokers", "start", "skip_gaps", "username", "mechanism", "tls", "settings"),
        *("password", "password_env", "password_file", "password_secret"),
    )

    brokers: Annotated[OneOrMore, AfterValidator(_addresses)]
    """`HOST:PORT`, or a list of them."""

    topic: Annotated[OneOrMore, AfterValidator(_topic_names)]
    """A name, or a list of them."""

    start: Literal["earliest", "latest"] = "earliest"
    """Where to begin. The first commit fixes `latest`, and a partition that is added later is read
    from its start.
    """
    skip_gaps: StrictBool = False
    """Goes on past records that are gone, and notes the gap as a reject. Otherwise it fails."""
    username: str | None = None
    """Logs in with SASL."""

    password: Inline | None = None
    """The password itself, which remote workers cannot be given."""

    password_env: VariableName | None = None
    """The environment variable that has the password, for a local run."""

    password_file: SecretFile | None = None
    """A file that has the password."""

    password_secret: SecretName | None = None
    """The password's name in Secret Manager."""

    mechanism: Literal["PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512"] = "PLAIN"
    """SASL's mechanism."""

    tls: StrictBool | None = None
    """Whether to use TLS. By default it is on if there is a `username` or a setting of `ssl.`."""
    settings: Annotated[dict[str, PlainValue], AfterValidator(_harmless)] = Field({})
    """Further settings of librdkafka, such as `ssl.ca.location`. Paths are relative to the recipe.
    Secrets are refused, and so are settings that would break the guarantee or run code.
    """

    @model_validator(mode="after")
    def _has_whole_login(self) -> Self:
        if (self.username is None) != (Secret.among(self, "password") is None):
            raise ValueError(
                "a login needs username, and one of password, password_env, password_file and "
                "password_secret"
            )
        return self

    @property
    def skips_backlog(self) -> bool:
        return self.start == "latest"

    def open(self, subscription: Subscription, committed: Positions) -> Feed:
        policy = Policy(self.topic, self.start == "latest", self.skip_gaps)
        decoder = self.decoder(subscription.schema, subscription.is_closed)
        return KafkaFeed(self._clients(subscription.base), policy, decoder, subscription, committed)

    def partitions(self, base: str) -> list[MessageSample]:
        return sample_topics(self._clients(base), self.topic, self.start == "latest")

    def check_remote(self, base: str) -> None:
        if password := Secret.among(self, "password"):
            password.check_remote()
        for key in self._relative_files():
            raise RecipeError(
                "remote workers do not have the recipe's folder. Give an absolute path that this "
                "machine and every worker has, or a certificate's text, as in ssl.ca.pem.",
                ("settings", key),
            )

    def _relative_files(self) -> dict[str, str]:
        paths = {key: str(own) for key, own in self.settings.items() if key.endswith(".location")}
        # This word makes the client look for the system's certificates.
        return {key: own for key, own in paths.items() if own != "probe" and not os.path.isabs(own)}

    def _clients(self, base: str) -> Clients:
        files = {key: storage.resolve(path, base) for key, path in self._relative_files().items()}
        settings, password = self.settings | files, Secret.among(self, "password")
        is_implied = password is not None or any(key.startswith("ssl.") for key in settings)
        protocol = "SSL" if (is_implied if self.tls is None else self.tls) else "PLAINTEXT"
        if password:
            protocol = f"SASL_{protocol}"
            settings["sasl.mechanism"], settings["sasl.username"] = self.mechanism, self.username
            settings["sasl.password"] = password.reveal(base)
        return Clients(",".join(self.brokers), settings | {"security.protocol": protocol})
