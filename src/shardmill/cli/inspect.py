"""`shardmill inspect`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

import numpy as np

from shardmill.arrow.types import type_name
from shardmill.chunks import how_filtered, how_joined, how_ruled
from shardmill.cli.check import describe_chain
from shardmill.cli.terminal import print_json
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.dataset.reader import open_split
from shardmill.display import brief, notes_table, table
from shardmill.io_connectors.source import TRAIN
from shardmill.pipelines.plan import variant_of
from shardmill.transforms.transform import FittedTransform
from shardmill.units import count_of, format_size


def inspect(arguments: Namespace) -> None:
    folder = DatasetFolder.at(arguments.dataset)
    manifest = folder.manifest()
    found = {"path": folder.root, "format_version": manifest.format_version}
    found |= {"features": _features(folder, manifest, arguments.variant)}
    found |= {"variants": list(manifest.transform.variants) if manifest.transform else []}
    if contents := manifest.contents:
        split = arguments.split or (
            TRAIN if TRAIN in contents.splits else next(iter(contents.splits))
        )
        stored = open_split(folder, manifest, split)
        rows = stored.read(np.arange(min(arguments.rows, len(stored))), stored.schema.names)
        found |= contents.model_dump(include={"format", "splits", "counts"})
        found |= {"sample": {"split": split, "rows": rows.to_pylist()}}
    if arguments.json:
        print_json(found)
    else:
        _print_summary(folder, found)


def _features(
    folder: DatasetFolder, manifest: Manifest, variant: str | None
) -> dict[str, dict[str, Any]]:
    columns = manifest.contents.columns if manifest.contents else {}
    features: dict[str, dict[str, Any]] = {name: {"type": kind} for name, kind in columns.items()}
    if fit := variant_of(manifest.transform, variant):
        transform, features = FittedTransform(folder.read(fit.file)), {}
        for name, chain in transform.chains.items():
            fitted = [step for step in chain.steps if step.key in transform.known]
            features[name] = {
                "type": type_name(transform.served_schema.field(name).type),
                "steps": describe_chain(chain),
                "statistics": {step.op.name: transform.known[step.key].values for step in fitted},
            } | ({} if chain.is_stored else {"store": False})
    return features


def _print_summary(folder: DatasetFolder, found: Mapping[str, Any]) -> None:
    print(f"{folder}: {found.get('format', 'a fitted transform, and no rows yet')}")
    if "splits" in found:
        print("Splits", table(_split_line(*each) for each in found["splits"].items()), sep="\n")
        counts = found["counts"]
        filtered = "".join(
            f" + {n:,} filtered {how_filtered(key)}" for key, n in counts["filtered"].items()
        )
        more = (counts.get("added") or {}).items()
        added = "".join(f" + {n:,} added {how_filtered(key)}" for key, n in more)
        print(
            f"  {counts['read']:,} read{added} = {counts['written']:,} written{filtered}"
            f" + {counts['rejected']:,} rejected"
        )
        for step, rows in (counts.get("joins") or {}).items():
            print(f"  {how_joined(step, *rows)}")
        for each in (counts.get("rules") or {}).items():
            print(f"  {how_ruled(*each)}")
        if counts.get("packed") is not None:
            print(f"  the written rows are packed into {counts['packed']:,}")
    print("Features", table(_feature_line(*each) for each in found["features"].items()), sep="\n")
    if found["variants"]:
        print(
            "Variants, which share the stored rows below",
            table((n,) for n in found["variants"]),
            sep="\n",
        )
    if notes := found.get("counts", {}).get("notes"):
        print("Changed or left out", notes_table(notes), sep="\n")
    for number, row in enumerate(found.get("sample", {}).get("rows", ())):
        print(f"Row {number} of {found['sample']['split']}")
        print(table((name, brief(value)) for name, value in row.items()))


def _split_line(name: str, size: Mapping[str, int]) -> list[str]:
    return [
        name,
        count_of(size["rows"], "row"),
        count_of(size["shards"], "shard"),
        format_size(size["bytes"]),
    ]


def _feature_line(name: str, feature: Mapping[str, Any]) -> list[str]:
    facts = [
        f"{key} {value:,}" if isinstance(value, int) else f"{key} {value:.6g}"
        for values in feature.get("statistics", {}).values()
        for key, value in values.items()
        if isinstance(value, int | float) and key not in ("count", "first_id")
    ]
    facts += ["not stored"] * ("store" in feature)
    return [name, feature["type"], feature.get("steps", ""), ", ".join(facts)]
