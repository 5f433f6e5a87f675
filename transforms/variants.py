"""One stored copy of the rows for all variants: what it holds, and the way on from there."""

import functools
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
import pyarrow as pa

from shardmill.arrow.arrays import Mask, batch_of, offsets_of, pack_lists
from shardmill.arrow.hashing import digest
from shardmill.arrow.types import element_type
from shardmill.chunks import Chunk, Fault
from shardmill.dataset.manifest import Placement
from shardmill.transforms import program
from shardmill.transforms.decoder import Decoder
from shardmill.transforms.feature import Chain, Known, kinds_of
from shardmill.transforms.transform import Applied, FittedTransform

EXCLUDED_TYPE = pa.list_(pa.bool_())
"""Null in a variant's rows, and one item in any other row. As a list it shows in the index."""

_WORTH_A_GRAPH = 0.8
"""Finished features give way to their raw column only below this share of their size."""


def choose_stops(
    variants: Mapping[str, Sequence[Chain]],
    sample: pa.RecordBatch,
    known: Known,
    size_of: Callable[[pa.RecordBatch], int],
) -> dict[str, int]:
    """For each feature, how many steps to do before storing: all that are shared, or none."""
    kinds, by_name = kinds_of(sample.schema), dict[str, list[Chain]]()
    for chain in itertools.chain(*variants.values()):
        by_name.setdefault(chain.name, []).append(chain)
    stops = {
        name: _shared_steps(own, kinds, known) if len(own) == len(variants) else 0
        for name, own in by_name.items()
    }
    done = {name: (by_name[name][0], stop) for name, stop in stops.items() if stop}
    routes = program.partial_routes(done, kinds, known)
    decoder = Decoder(routes.values(), (chain for chain, _ in done.values()))
    sample = next(decoder.pieces(Chunk.of(sample))).batch
    values = program.run_routes(routes, sample).columns
    for column in dict.fromkeys(chain.column for chain, _ in done.values()):
        chains = [chain for own in by_name.values() for chain in own if chain.column == column]
        raw = {name: sample[name] for chain in chains for name in chain.columns_after(0)}
        still_raw = {name for chain in chains for name in chain.columns_after(stops[chain.name])}
        advanced = {f"{chain.name}@": values[chain.name] for chain in chains if stops[chain.name]}
        advanced |= {name: raw[name] for name in still_raw}
        is_finished = all(stops[chain.name] == len(chain.steps) for chain in chains)
        margin = _WORTH_A_GRAPH if is_finished else 1
        if size_of(pa.record_batch(raw)) < margin * size_of(pa.record_batch(advanced)):
            stops |= {chain.name: 0 for chain in chains}
    return stops


def _shared_steps(chains: Sequence[Chain], kinds: Mapping[str, pa.DataType], known: Known) -> int:
    keys = zip(*([step.key for step in chain.steps] for chain in chains), strict=False)
    stop = len(list(itertools.takewhile(lambda own: len(set(own)) == 1, keys)))
    ending = [chain for chain in chains if len(chain.steps) == stop]
    if stop and ending and len(ending) < len(chains):
        # One variant's finished floats are rounded, and the others go on from unrounded ones.
        kind = element_type(ending[0].types(kinds, known)[-1].type.kind)
        return stop - (ending[0].is_kept or pa.types.is_floating(kind))
    return stop


def place(
    variants: Mapping[str, Sequence[Chain]], stops: Mapping[str, int], selections: Mapping[str, str]
) -> dict[str, Placement]:
    """Names the stored columns. Variants with the same rows have equal `selections`."""
    chains = list(itertools.chain(*variants.values()))
    unfinished = {chain.name for chain in chains if stops[chain.name] < len(chain.steps)}
    names = {
        name: f"{name}@{stop}" if name in unfinished else name
        for name, stop in stops.items()
        if stop
    }
    excluded, placements = excluding_columns(selections), {}
    for variant, own in variants.items():
        raw = (name for chain in own for name in chain.columns_after(stops[chain.name]))
        placements[variant] = Placement(
            features={c.name: (names[c.name], stops[c.name]) for c in own if c.name in names},
            columns={name: f"{name}@0" if name in names.values() else name for name in raw},
            excluded=excluded[variant],
        )
    return placements


def excluding_columns(selections: Mapping[str, str]) -> dict[str, str | None]:
    """For each variant, the column that marks the rows which only others have."""
    distinct = list(dict.fromkeys(selections.values()))
    return {
        variant: f"excluded@{distinct.index(key)}" if key and distinct[1:] else None
        for variant, key in selections.items()
    }


class Finisher:
    """Makes one variant's features of the stored columns."""

    def __init__(self, transform: FittedTransform, placement: Placement) -> None:
        self.transform = transform
        self.placement = placement

    def start_of(self, feature: str) -> int:
        return self.placement.features.get(feature, ("", 0))[1]

    def stored_columns(self, features: Iterable[str]) -> list[str]:
        names = []
        for feature in features:
            chain, start = self.transform.chains[feature], self.start_of(feature)
            names += [self.placement.features[feature][0]] if start else []
            names += [self.placement.columns[name] for name in chain.columns_after(start)]
        return list(dict.fromkeys(names))

    def run(self, stored: pa.RecordBatch, features: Sequence[str]) -> program.Outcome:
        present, routes = set(stored.schema.names), {}
        columns = {
            name: stored[own] for name, own in self.placement.columns.items() if own in present
        }
        for feature in features:
            routes[feature] = self.transform.route(feature)
            if start := self.start_of(feature):
                # No source column has a NUL in its name.
                columns[f"\0{feature}"] = stored[self.placement.features[feature][0]]
                routes[feature] = routes[feature].after(start, f"\0{feature}")
        return program.run_routes(routes, batch_of(columns, len(stored)))


class SharedCopy:
    """Makes the stored columns of source rows."""

    def __init__(self, variants: Mapping[str, Finisher]) -> None:
        self._variants = variants
        first = next(iter(variants.values()))
        self._first, self._advanced = first.transform, first.placement.features
        placements = [each.placement for each in variants.values()]
        self._raw = {own: name for each in placements for name, own in each.columns.items()}
        self._excluded = {each.placement.excluded: name for name, each in variants.items()}
        self._excluded.pop(None, None)
        self.rows_at_a_time = min(each.transform.rows_at_a_time for each in variants.values())

    @functools.cached_property
    def decoder(self) -> Decoder:
        return Decoder(self._routes().values(), self._first.chains.values())

    def _routes(self) -> dict[str, program.Route]:
        return {
            name: self._first.route(name).until(stop) for name, (_, stop) in self._advanced.items()
        }

    @property
    def output_schema(self) -> pa.Schema:
        kinds = kinds_of(self._first.input_schema)
        return pa.schema(
            {
                own: program.kind_after(self._first.types(name), stop)
                for name, (own, stop) in self._advanced.items()
            }
            | {own: kinds[name] for own, name in self._raw.items()}
            | dict.fromkeys(self._excluded, EXCLUDED_TYPE)
        )

    def apply(self, batch: pa.RecordBatch, members: Mapping[str, Mask]) -> Applied:
        """`members` marks each variant's rows. A row that any of its variants refuses is bad."""
        outcome = program.run_routes(self._routes(), batch)
        columns = {own: outcome.columns[name] for name, (own, _) in self._advanced.items()}
        columns |= {own: batch[name] for own, name in self._raw.items()}
        for own, variant in self._excluded.items():
            absent = ~members[variant]
            columns[str(own)] = pack_lists(pa.array(absent[absent]), offsets_of(absent), ~absent)
        outcome.columns = columns
        outcome.faults[""] = self._later_faults(batch_of(columns, len(batch)), members)
        return Applied.of(outcome, len(batch))

    def _later_faults(
        self, stored: pa.RecordBatch, members: Mapping[str, Mask]
    ) -> dict[int, Fault]:
        """Tries the steps that are left for the loader and that can refuse a row, each once."""
        faults, tried = dict[int, Fault](), set[str]()
        for name, variant in self._variants.items():
            transform, risky = variant.transform, []
            for feature, own in transform.archive.description.features.items():
                key = digest(feature, own.entry, own.statistics, variant.placement.excluded)
                is_risky = any(end > variant.start_of(feature) for end in own.refusing)
                if key not in tried and is_risky and transform.chains[feature].is_stored:
                    tried.add(key)
                    risky.append(feature)
            rows = np.flatnonzero(members[name])
            for found in variant.run(stored.take(rows), risky).faults.values() if risky else ():
                faults = {int(rows[row]): fault for row, fault in found.items()} | faults
        return faults
