"""`merge`, `split` and `reshard`: new datasets from the rows of built ones."""

import functools
import os
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.dataset.folder import JOBS, DatasetFolder
from shardmill.errors import RecipeError, UsageError, quote
from shardmill.io_connectors.format import Sink
from shardmill.io_connectors.output import Output
from shardmill.io_connectors.savers.saver import PathLike, positive
from shardmill.pipelines.derived import (
    Derived,
    Original,
    claimed,
    refuse_unlike,
    refuse_unlike_splits,
)
from shardmill.pipelines.progress import OnProgress, watched
from shardmill.pipelines.regroup import (
    Regrouping,
    Written,
    even_ranges,
    receipts_in,
    regroup_stages,
    shard_pieces,
)
from shardmill.pipelines.result import BuildResult
from shardmill.pipelines.runners.dependencies import Dependencies, packages_for
from shardmill.pipelines.runners.launcher import Launcher
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.stages import Reduce, State


def merge(
    datasets: Iterable[PathLike],
    output: PathLike,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
) -> BuildResult:
    """Joins datasets split by split, in the order given and in the format of the first.

    They must have the same schema and the same fitted transform. The other arguments are `build`'s.
    """
    return Copier(overwrite, workers, beam_args).merge(datasets, output)


def split(
    dataset: PathLike,
    output: PathLike,
    parts: int,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
) -> list[BuildResult]:
    """Writes the datasets `part0`, `part1` and so on, each with an even run of every split."""
    return Copier(overwrite, workers, beam_args).split(dataset, output, parts)


def reshard(
    dataset: PathLike,
    output: PathLike,
    *,
    overwrite: bool = False,
    workers: int | None = None,
    beam_args: Sequence[str] = (),
    **options: Any,
) -> BuildResult:
    """Writes a dataset's rows again, as other shards.

    `options` are what a recipe has under `output`: `format` and its own options, `shard_size` or
    `shards`, and `shuffle`. Without `format`, the dataset keeps its own.
    """
    return Copier(overwrite, workers, beam_args).reshard(dataset, output, options)


@dataclass(frozen=True)
class Copier:
    overwrite: bool
    workers: int | None
    beam_args: Sequence[str]
    on_progress: OnProgress | None = None
    started: float = field(default_factory=time.monotonic)

    def merge(self, datasets: Iterable[PathLike], output: PathLike) -> BuildResult:
        if isinstance(datasets, str | os.PathLike):
            raise UsageError(f"merge takes a list of datasets, not the one path {quote(datasets)}.")
        if not (originals := [Original.at(DatasetFolder.at(path)) for path in datasets]):
            raise UsageError("merge was given no datasets. Check the list.")
        refuse_unlike_splits(originals)
        for other in originals[1:]:
            refuse_unlike(originals[0], other)
        folder, sink = DatasetFolder.at(output), originals[0].format
        target = _target(folder, sink, originals)
        sources = [source for original in originals for source in original.sources()]
        pieces = [
            piece
            for number, source in enumerate(sources)
            for piece in shard_pieces(folder, sink, source, number, range(len(source.rows)))
        ]
        return self._run(Regrouping.of(sink, sources, pieces), [target])[0]

    def split(self, dataset: PathLike, output: PathLike, parts: int) -> list[BuildResult]:
        original, parts = Original.at(DatasetFolder.at(dataset)), positive("parts", parts)
        root, sink, sources = DatasetFolder.at(output), original.format, original.sources()
        *folders, beyond = (DatasetFolder(root.path(f"part{n}")) for n in range(parts + 1))
        if beyond.has_manifest():
            raise UsageError(
                f"{beyond} is left from a split into more parts, and would repeat their rows. "
                "Remove the parts from there on, or choose another output path."
            )
        pieces = [
            piece
            for number, source in enumerate(sources)
            for folder, rows in zip(folders, even_ranges(len(source.rows), parts), strict=True)
            for piece in shard_pieces(folder, sink, source, number, rows)
        ]
        targets = [_target(folder, sink, [original], folder == folders[0]) for folder in folders]
        return self._run(Regrouping.of(sink, sources, pieces), targets)

    def reshard(self, dataset: PathLike, path: PathLike, options: Mapping[str, Any]) -> BuildResult:
        original, folder = Original.at(DatasetFolder.at(dataset)), DatasetFolder.at(path)
        if "format" not in options:
            options = {"format": original.format.name, **original.format.options(), **options}
        output, sources = Output(path=folder.root, **options), original.sources()
        if output.pack:
            raise UsageError("reshard does not pack. Use output.pack in a recipe, or the loader's.")
        output.check_splits(list(original.contents.splits))
        target = _target(folder, output.format, [original])
        output.check_schema(target.schema)
        return self._run(Regrouping.into(folder, output, sources), [target], output)[0]

    def _run(
        self, plan: Regrouping, targets: Sequence[Derived], output: Output | None = None
    ) -> list[BuildResult]:
        if self.workers is not None:
            positive("workers", self.workers)
        outputs = [target.folder for target in targets]
        roots = [each.root for each in (*(one.folder for one in targets[0].originals), *outputs)]
        runner = Runner(self.beam_args)
        runner.check({f"dataset {n}": root for n, root in enumerate(roots, 1)}, os.getcwd())
        with claimed(outputs, self.overwrite) as locked, watched() as monitor:
            targets = [replace(each, folder=own) for each, own in zip(targets, locked, strict=True)]
            stages = regroup_stages(outputs[0], output, "Writing")
            stages.append(Reduce(functools.partial(_commit, targets), "Committing"))
            needs = Dependencies(
                frozenset({type(targets[0].sink).__module__}), "", packages_for(*roots)
            )
            launcher = Launcher(
                runner,
                self.workers,
                monitor,
                self.on_progress,
                outputs[0],
                needs,
                outputs[0].path(JOBS),
            )
            launcher.run(stages, State(regrouping=plan))
            seconds = time.monotonic() - self.started
            if monitor.is_detached:
                return [BuildResult.pending(folder, seconds, monitor.link) for folder in outputs]
            return [BuildResult.of(folder, True, True, 0, seconds) for folder in outputs]


def _commit(targets: Sequence[Derived], written: list[list[Written]], state: State) -> State:
    for target in targets:
        target.commit(receipts_in(target.folder, written))
    return state


def _target(
    folder: DatasetFolder, sink: Sink, originals: Sequence[Original], takes_leftovers: bool = True
) -> Derived:
    target = Derived(folder, sink, originals, takes_leftovers)
    try:
        sink.check(target.schema)
    except RecipeError as error:
        reason = error.problem.rpartition(". ")[0]
        raise UsageError(f"{originals[0].folder}: {reason}. Choose another format.") from None
    return target
