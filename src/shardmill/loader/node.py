"""A link in a chain of loading steps, and a cursor that reads exact numbers of items from one."""

import abc
import bisect
import sys
from collections import Counter, deque
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import add
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Ints
from shardmill.errors import UsageError
from shardmill.loader.epochs import Epoch
from shardmill.loader.gaps import Gap
from shardmill.loader.provenance import Provenance
from shardmill.loader.read_ahead import rows_within, stop_if_abandoned
from shardmill.loader.rows import Rows

_ROWS_PLANNED = 8192

State = Any
"""A little JSON from which a node can go on. None is its start."""

StateAfter = Callable[[int], State]


class Items(Protocol):
    """Rows, or batches of rows."""

    def __len__(self) -> int: ...

    def take(self, positions: Ints) -> Any: ...

    def followed_by(self, others: Sequence[Any]) -> Any: ...


T = TypeVar("T", bound=Items)
U = TypeVar("U", bound=Items)


@dataclass(frozen=True)
class Block(Generic[T]):
    items: T
    state_after: StateAfter
    """The state once so many of the items are consumed, from 1 to all of them.

    It must not depend on where blocks begin and end, which differs with the number of ranks.
    """


Blocks = Generator[Block[T], None, State]
"""It may return its state at the very end, if more has happened since its last item."""


@dataclass
class Demand:
    """How many items the reader of a node lacks just now. A block may have more or fewer."""

    count: int = 1


@dataclass(frozen=True)
class Shuffle:
    """The arguments of `shuffle`."""

    seed: int
    block_size: int | None = None
    blocks: int = 1


class RankRows(NamedTuple):
    """How many rows this rank has, and the ranks that have the fewest and the most."""

    own: int
    fewest: int
    most: int


class Node(abc.ABC, Generic[T]):
    """A root that can only be read in order needs just the abstract methods and `shuffled`."""

    gaps: Sequence[Gap] = ()
    """For a root, what has parted rows that were neighbours in the source."""
    provenance: Provenance | None = None
    """For a root."""

    @property
    @abc.abstractmethod
    def schema(self) -> pa.Schema: ...

    @property
    @abc.abstractmethod
    def row_bytes(self) -> float:
        """About how large a row is. Windows are sized by it, so every run must find the same."""

    @abc.abstractmethod
    def describe(self) -> str:
        """The call that made this node, with every argument that affects what it gives."""

    @abc.abstractmethod
    def blocks(self, state: State, epoch: Epoch, demand: Demand) -> Blocks[T]: ...

    @property
    def inputs(self) -> Sequence["Node[Any]"]:
        return ()

    @property
    def content(self) -> str:
        """For a root, a key that changes when its rows do, and not when they move."""
        return ""

    @property
    def files(self) -> list[str]:
        return [file for node in self.inputs for file in node.files]

    @property
    def length(self) -> int | None:
        """None if there is no end, or if only reading would tell."""
        return None

    @property
    def is_one_ranks(self) -> bool:
        """For a root: whether other ranks read other rows. `rank_rows` may take a pass."""
        return False

    @property
    def rank_rows(self) -> RankRows | None:
        """Where each rank reads rows of its own, and their numbers are known."""
        return None

    @property
    def endless(self) -> bool:
        return False

    @property
    def waits(self) -> bool:
        """Whether its next items may not exist yet, so that a large read would hold others back."""
        return any(node.waits for node in self.inputs)

    @property
    def loads_independently(self) -> bool:
        """Whether any thread may load its rows at any time, into memory that nothing shares."""
        return bool(self.inputs) and all(node.loads_independently for node in self.inputs)

    @property
    def workers(self) -> int:
        """How many rows it works on at once."""
        return 1

    @property
    def indexed(self) -> bool:
        """Whether `at` works."""
        return False

    @property
    def in_order(self) -> bool:
        """Whether the rows still follow one another as in the source."""
        return all(node.in_order for node in self.inputs)

    @property
    def rows_unused(self) -> Counter[str]:
        """Rows that are known from the start to be left out, by reason."""
        return Counter()

    def at(self, positions: Ints, epoch: Epoch) -> Rows:
        raise NotImplementedError

    def dropped(self, state: State) -> Counter[str]:
        """What was left out on the way to a state, by reason."""
        return Counter()

    def check_shared(self, user: str, is_copied: bool) -> None:
        """For a root: raises `UsageError` unless several processes would read the very same rows.

        They have copies of this object if `is_copied`, and else each has opened its own.
        """
        return

    def shuffled(self, how: Shuffle) -> "Node[T]":
        raise UsageError(
            f"shuffle cannot follow {self.describe()} here, where rows can be read only in order. "
            "Call shuffle before it."
        )

    def in_blocks(self, how: Shuffle) -> tuple["Node[T]", int]:
        """If indexed and in order: the same rows read by blocks, and how many a block gives."""
        raise NotImplementedError

    def walk(self) -> Iterator["Node[Any]"]:
        """Every node of the chain, inputs first."""
        for node in self.inputs:
            yield from node.walk()
        yield self

    def chain(self) -> str:
        return self.describe()


@dataclass(frozen=True, eq=False)
class UnaryNode(Node[T], Generic[U, T]):
    """A node with one input."""

    upstream: Node[U]

    @property
    def inputs(self) -> Sequence[Node[Any]]:
        return (self.upstream,)

    @property
    def schema(self) -> pa.Schema:
        return self.upstream.schema

    @property
    def row_bytes(self) -> float:
        return self.upstream.row_bytes

    @property
    def endless(self) -> bool:
        return self.upstream.endless

    def in_blocks(self, how: Shuffle) -> tuple[Node[T], int]:
        upstream, block_rows = self.upstream.in_blocks(how)
        return self.over(upstream), block_rows

    def chain(self) -> str:
        return f"{self.upstream.chain()}.{self.describe()}"

    def over(self, upstream: Node[U]) -> Self:
        return replace(self, upstream=upstream)


def blocks_by_position(node: Node[Any], state: State, epoch: Epoch, demand: Demand) -> Blocks[Rows]:
    """The blocks of an indexed node, whose state is simply a position."""
    start, length = state or 0, node.length
    # A shuffled order costs about the same for a few positions as for thousands.
    # A window is many rows of the root, so fewer of those are planned.
    root_bytes = next(node.walk()).row_bytes
    ahead, planned = rows_within(int(_ROWS_PLANNED * root_bytes), node.row_bytes), range(0)
    while length is None or start < length:
        wanted = range(start, length or sys.maxsize)
        stop = wanted[: demand.count].stop
        if stop > planned.stop:
            planned = wanted[: max(demand.count, ahead)]
            rows = node.at(np.arange(planned.start, planned.stop), epoch)
        yield Block(rows.take(np.arange(start, stop) - planned.start), partial(add, start))
        start = stop


def places_of(node: Node[Any]) -> str:
    places = dict.fromkeys(each.provenance.place for each in node.walk() if each.provenance)
    return f" of {' and '.join(places)}" if places else ""


def transform_of(node: Node[Any]) -> Any:
    found: list[Any] = [
        each.provenance and each.provenance.transform() for each in node.walk() if not each.inputs
    ]
    if None in found:
        raise UsageError(
            f"these rows{places_of(node)} have no transform. Only `build` and `fit` store one."
        )
    if len({each.fitted.key for each in found}) > 1:
        raise UsageError(
            "the datasets of this mix have different transforms. Ask one of those for its own."
        )
    return found[0]


def call(method: str, *arguments: object, **options: object) -> str:
    """Spells a call for `describe`, without the options that are None."""
    named = [f"{name}={value!r}" for name, value in options.items() if value is not None]
    return f"{method}({', '.join([*map(str, arguments), *named])})"


def function_name(function: Callable[..., object]) -> str:
    # Without its module, which for a script is named differently in a worker process.
    while isinstance(function, partial):
        function = function.func
    return getattr(function, "__qualname__", type(function).__qualname__)


class Cursor(Generic[T]):
    def __init__(self, node: Node[T], state: State, epoch: Epoch) -> None:
        self.state = state
        """After the items consumed so far."""
        self._demand = Demand()
        self._blocks = node.blocks(state, epoch, self._demand)
        self._waiting: deque[Block[T]] = deque()
        self._used_of_first = 0
        self._available = 0
        self._ended = False
        self._last_state: State = None

    def peek(self, count: int) -> Block[T] | None:
        """The next items: fewer only at the end, and None after it. `state_after(0)` works too."""
        self.available(count)
        parts: list[T] = []
        starts, origins, found, skipped = [], [], 0, self._used_of_first
        for block in self._waiting:
            if found == count:
                break
            size = min(len(block.items) - skipped, count - found)
            is_whole = size == len(block.items)
            parts.append(block.items if is_whole else block.items.take(skipped + np.arange(size)))
            starts.append(found)
            origins.append((block.state_after, skipped - found))
            found, skipped = found + size, 0
        if not parts:
            return None
        items = parts[0].followed_by(parts[1:]) if len(parts) > 1 else parts[0]
        return Block(items, partial(_state_after, self.state, starts, origins))

    def advance(self, count: int) -> None:
        """Consumes items that `peek` has shown."""
        self._available -= count
        while count:
            block = self._waiting[0]
            size = min(len(block.items) - self._used_of_first, count)
            self._used_of_first += size
            count -= size
            if not count:
                self.state = block.state_after(self._used_of_first)
            if self._used_of_first == len(block.items):
                self._waiting.popleft()
                self._used_of_first = 0

    def read(self, count: int) -> Block[T] | None:
        if block := self.peek(count):
            self.advance(len(block.items))
        return block

    def skip(self, count: int, at_a_time: int) -> int:
        """Consumes up to `count` items, and says how many there were."""
        skipped = 0
        while skipped < count and (block := self.read(min(count - skipped, at_a_time))):
            skipped += len(block.items)
        return skipped

    def finish(self) -> State:
        """Moves past whatever the node dropped after its last item, if that has been consumed."""
        if self._last_state is not None and not self._available:
            self.state = self._last_state
        return self.state

    def available(self, count: int) -> int:
        """How many of the next `count` items there are."""
        while self._available < count and not self._ended:
            stop_if_abandoned()
            self._demand.count = count - self._available
            try:
                block = next(self._blocks)
            except StopIteration as end:
                self._ended, self._last_state = True, end.value
            else:
                if len(block.items):
                    self._waiting.append(block)
                    self._available += len(block.items)
        return min(self._available, count)


def _state_after(
    before: State, starts: Sequence[int], origins: Sequence[tuple[StateAfter, int]], count: int
) -> State:
    if not count:
        return before
    state_after, shift = origins[bisect.bisect_left(starts, count) - 1]
    return state_after(count + shift)
