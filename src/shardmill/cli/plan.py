"""`shardmill plan`."""

from argparse import Namespace
from collections.abc import Mapping
from typing import Any

from shardmill.cli.recipes import plan_of
from shardmill.cli.terminal import print_json
from shardmill.display import table
from shardmill.estimate import estimate
from shardmill.pipelines.costs import costs_of, describe_cost
from shardmill.units import count_of, format_size

_HEADER = ["", "rows", "written out", "build", "rows/s written out", "shared", "streamed"]


def plan(arguments: Namespace) -> None:
    checked = plan_of(arguments)
    costs = costs_of(checked)
    may_read = arguments.run_queries or not any(cost["is_query"] for cost in costs)
    found = estimate(checked, arguments.workers) if may_read else {}
    if arguments.json:
        print_json(found | {"billed": costs})
        return
    for cost in costs:
        print(describe_cost(cost))
    if found:
        _print_estimate(found, arguments.workers)
    else:
        print("No query was run. To run it and estimate sizes and times, pass --run-queries.")


def _print_estimate(found: Mapping[str, Any], workers: int | None) -> None:
    sample, source = count_of(found["sampled_rows"], "row"), format_size(found["source_bytes"])
    where = f"{count_of(workers, 'core')} like this machine's" if workers else "this machine"
    print(f"Estimated for {where} from {sample} of {source}. Starting is not included.")
    if workers and workers > found["tasks"]:
        print(f"The job has {count_of(found['tasks'], 'task')}, so the other workers stay idle.")
    variants = {"(the recipe's own)": found["recipe"], **found["variants"]}
    print(table([_HEADER, *(_line(name, each) for name, each in variants.items())]))
    if shared := found["shared"]:
        apart = format_size(sum(each["bytes"] for each in variants.values()))
        print(
            f"One shared copy takes {format_size(shared['bytes'])} and "
            f"{_duration(shared['build_seconds'])}. All written out take {apart}."
        )
    print(f"Streaming stores no rows, and takes {_duration(found['fit_seconds'])} to fit.")


def _line(name: str, found: Mapping[str, Any]) -> list[str]:
    rates = [
        f"{float(f'{rate:.2g}'):,.0f}" if rate else "-"
        for rate in found["rows_per_second"].values()
    ]
    size, time = format_size(found["bytes"]), _duration(found["build_seconds"])
    return [name, f"{found['rows']:,}", size, time, *rates]


def _duration(seconds: float) -> str:
    unit, size = ("h", 3600) if seconds > 5400 else ("min", 60) if seconds > 90 else ("s", 1)
    return f"{seconds / size:,.1f} {unit}"
