"""The `pubsub` source: a pull subscription whose messages are acknowledged once committed."""

import contextlib
import queue
import re
import time
from collections.abc import Sequence
from typing import Annotated, Any, ClassVar

from pydantic import AfterValidator, Field

from shardmill.io_connectors.messages.format import MessageDecoder
from shardmill.io_connectors.messages.source import (
    SAMPLE_BYTES,
    SAMPLE_MESSAGES,
    MessageSample,
    MessageSource,
)
from shardmill.io_connectors.sources.pubsub.client import (
    Lease,
    LeaseManager,
    PulledMessages,
    Subscriber,
    ack_ids_of,
    received_by,
)
from shardmill.io_connectors.sources.pubsub.duplicates import Deduplicator
from shardmill.io_connectors.unbounded_source import Arrival, Feed, Positions, Subscription
from shardmill.limits import BATCH_BYTES
from shardmill.units import Seconds

MOST_HELD = 500_000
"""Messages that wait for their acknowledgement. Each one's ack id takes about 200 bytes."""

_PULLS_AT_ONCE = 8
_SECONDS_FOR_A_PULL = 60
_SECONDS_BETWEEN_TRIES = 0.5
_SECONDS_AFTER_NOTHING = 0.05
_QUIET_SECONDS_WHEN_CAUGHT_UP = 1

_SECONDS_FOR_FIRST_MESSAGES = 3
_SECONDS_FOR_MORE = 0.3
_MOST_PULLS = 4


class PubSubFeed(Feed):
    """Reads a subscription.

    Only `poll` starts pulls, so a slow writer leaves the backlog queued.
    """

    def __init__(
        self, subscriber: Subscriber, decoder: MessageDecoder, duplicates: Deduplicator
    ) -> None:
        self._subscriber = subscriber
        self._decoder = decoder
        self._duplicates = duplicates
        self._leases = LeaseManager(subscriber)
        self._pulls: set[Any] = set()
        self._answers = queue.SimpleQueue[tuple[Any, Sequence[Any], Lease | None]]()
        self._given: list[Lease] = []
        self._next_pull = 0.0
        self._last_poll = self._last_message = time.monotonic()

    def poll(self, seconds: float) -> list[Arrival]:
        deadline = time.monotonic() + seconds
        pulled = PulledMessages(self._subscriber.subscription)
        self._start_pulls()
        with contextlib.suppress(queue.Empty):
            while pulled.size < BATCH_BYTES:
                wait = 0 if pulled.ids else max(deadline - time.monotonic(), 0)
                pull, received, lease = self._answers.get(timeout=wait)
                self._finish_pull(pull, received)
                if lease is not None:
                    self._given.append(lease)
                    pulled.add(received)
        self._start_pulls()
        self._keep_time(pulled)
        fresh = self._duplicates.admit(pulled.ids) if pulled.ids else []
        return list(map(Arrival, self._decoder.decode(pulled.messages(fresh)))) if fresh else []

    def positions(self) -> Positions:
        return self._duplicates.positions()

    def committed(self) -> None:
        given, self._given = self._given, []
        self._duplicates.committed(lambda: not any(map(self._leases.is_held, given)))
        self._leases.acknowledge(given)

    def is_overtaken(self, news: Positions) -> bool:
        return self._duplicates.learn(news)

    def close(self) -> None:
        for pull in self._pulls:
            pull.cancel()
        # Each one's messages, if it got any, must be held before they can be given back.
        while self._pulls:
            self._pulls.discard(self._answers.get()[0])
        self._leases.close()
        self._subscriber.close()

    def _start_pulls(self) -> None:
        if time.monotonic() < self._next_pull or self._leases.messages >= MOST_HELD:
            return
        # A pull that waits for messages would not show that the service is back.
        is_probe = self.trouble is not None
        for _ in range((1 if is_probe else _PULLS_AT_ONCE) - len(self._pulls)):
            self._pulls.add(pull := self._subscriber.pull(_SECONDS_FOR_A_PULL, at_once=is_probe))
            pull.add_done_callback(self._hold)

    def _hold(self, pull: Any) -> None:
        """Runs in gRPC's thread, so the leases are kept however late the next poll is."""
        received = received_by(pull)
        lease = self._leases.hold(ack_ids_of(received)) if received else None
        self._answers.put((pull, received, lease))

    def _finish_pull(self, pull: Any, received: Sequence[Any]) -> None:
        self._pulls.discard(pull)
        self.trouble = self._subscriber.trouble_of(pull)
        pause = _SECONDS_BETWEEN_TRIES if self.trouble else _SECONDS_AFTER_NOTHING
        self._next_pull = 0 if received else time.monotonic() + pause

    def _keep_time(self, pulled: PulledMessages) -> None:
        now = time.monotonic()
        # While the service is away, it can neither take acknowledgements nor send duplicates.
        if self.trouble is None:
            self._duplicates.pass_time(now - self._last_poll)
        self._last_poll = now
        if pulled.ids:
            self.lag, self._last_message = max(time.time() - pulled.published, 0), now
        elif self._pulls and now - self._last_message > _QUIET_SECONDS_WHEN_CAUGHT_UP:
            self.lag = 0


def _subscription_name(name: str) -> str:
    if not re.fullmatch(r"projects/[\w.:-]+/subscriptions/[\w.~+%-]+", name, re.ASCII):
        advice = ". Create one for this topic with `gcloud pubsub subscriptions create`"
        raise ValueError(
            "expected projects/PROJECT/subscriptions/NAME" + advice * ("/topics/" in name)
        )
    return name


class PubSub(MessageSource):
    """Google Pub/Sub, at least once. Duplicates within `dedupe_horizon` are dropped."""

    name: ClassVar[str] = "pubsub"
    forgets_rows: ClassVar[bool] = True
    incidental: ClassVar[tuple[str, ...]] = ("dedupe_horizon",)

    subscription: Annotated[str, AfterValidator(_subscription_name)]
    """`projects/PROJECT/subscriptions/NAME`, of the pull kind, for this dataset alone."""

    dedupe_horizon: Annotated[Seconds, Field(gt=0)] = 600
    """For how many seconds after its commit a message's id is remembered, or a duration."""

    def open(self, subscription: Subscription, committed: Positions) -> Feed:
        decoder = self.decoder(subscription.schema, subscription.is_closed)
        known = Deduplicator(
            self.subscription, self.dedupe_horizon, subscription.assignment, committed
        )
        return PubSubFeed(Subscriber(self.subscription), decoder, known)

    def partitions(self, base: str) -> list[MessageSample]:
        """Samples messages by pulling and then releasing them, since Pub/Sub has no peek."""
        pulled = PulledMessages(self.subscription)
        with (
            contextlib.closing(Subscriber(self.subscription)) as subscriber,
            contextlib.closing(LeaseManager(subscriber)) as leases,
        ):
            for _ in range(_MOST_PULLS):
                pull = subscriber.pull(
                    _SECONDS_FOR_MORE if pulled.ids else _SECONDS_FOR_FIRST_MESSAGES
                )
                if subscriber.trouble_of(pull) or not (received := received_by(pull)):
                    break
                leases.hold(ack_ids_of(received))
                pulled.add(received)
                if len(pulled.ids) >= SAMPLE_MESSAGES or pulled.size >= SAMPLE_BYTES:
                    break
        batch = pulled.messages(list({own: n for n, own in enumerate(pulled.ids)}.values()))
        places = ((batch, place) for place in range(len(batch.texts)))
        return MessageSample.of(f"pubsub:{self.subscription}", places)
