"""Times `shardmill build` beside its peers, as whole commands, and checks that they agree."""

import argparse
import functools
import json
import shutil
import sys
from collections.abc import Callable
from dataclasses import dataclass

from benchmarks import agreement, subword, workloads
from benchmarks.measuring import SHARDMILL, WORK, fresh, median, print_machine, print_table, warm_up
from benchmarks.peers.environment import peer_command

OURS, THEIRS = WORK / "shardmill", WORK / "peer"
WORKLOADS = ["table", "words", "pretrained", "wordpiece"]
TITLES = {"pretrained": "`subword`, pretrained", "wordpiece": "`subword`, in-graph WordPiece"}


@dataclass(frozen=True)
class Peer:
    name: str
    commands: dict[str, list]
    """Ways to run it, of which the fastest counts."""
    agreement: Callable
    format: str = "tfrecord"
    """What shardmill writes beside it."""


def stock(workload, data, workers):
    command = [sys.executable, "-m", "benchmarks.peers.stock", workload, data, THEIRS]
    ways = {f", {n} worker{'s' * (n > 1)}": [*command, n] for n in workers}
    return Peer("Stock", ways, agreement.with_stock)


def contest(workload, scale, stock_workers):
    """Gives shardmill's recipe, and the peers."""
    if workload in TITLES:
        recipe = subword.recipe_file(workload, scale, OURS)
        text = subword.subword_input(subword.SUBWORD_BYTES * scale)
        command = peer_command("with_datasets.py", "subword", text, THEIRS, subword.TOKENIZER)
        ways = {", threads": command, ", processes": [*command, 2]}
        return recipe, [Peer("`datasets`", ways, agreement.with_datasets)]
    rows = workloads.ROWS[workload] * scale
    data = workloads.input_file(WORK, workload, rows)
    if workload == "table":
        command = peer_command("with_ray.py", data, THEIRS)
        ways = {", lazy reads": command, ", materialize": [*command, "materialize"]}
        other = Peer("Ray Data", ways, agreement.with_ray)
    else:
        command = peer_command("with_datasets.py", "words", data, THEIRS)
        other = Peer("`datasets`", {"": command}, agreement.with_datasets)
    polars, duckdb = (
        peer_command(f"with_{n}.py", workload, data, THEIRS) for n in ("polars", "duckdb")
    )
    ways = {", streaming": polars}, {", in memory": [*polars, "memory"]}
    peers = [Peer("Polars", way, agreement.with_parquet, "parquet") for way in ways]
    peers.append(Peer("DuckDB", {"": duckdb}, agreement.with_parquet, "parquet"))
    recipe = workloads.recipe_file(WORK, workload, rows, OURS)
    return recipe, [*peers, stock(workload, data, stock_workers), other]


def compare(workload, scale, runs, stock_workers, names):
    recipe, peers = contest(workload, scale, stock_workers)

    @functools.cache
    def build(format):
        command = [*SHARDMILL, "build", recipe, "--set", f"output.format={format}"]
        return median(fresh(OURS, command) for _ in range(runs))

    for peer in (each for each in peers if not names or each.name.strip("`") in names):
        ours, tried, said = build(peer.format), {}, {}
        for way, command in peer.commands.items():
            tried[way] = fresh(THEIRS, command)
            said[way] = peer.agreement(OURS, THEIRS, tried[way])
        way = min(tried, key=lambda way: tried[way].seconds)
        theirs = median([tried[way], *(fresh(THEIRS, peer.commands[way]) for _ in range(runs - 1))])
        others = [f"{run.seconds:.1f} s with{own[1:]}" for own, run in tried.items() if own != way]
        yield {
            "Workload": TITLES.get(workload, f"`{workload}`"),
            "Peer": peer.name + way,
            "Its time": f"{theirs.seconds:.1f} s" + "".join(f" ({each})" for each in others),
            "shardmill": f"{ours.seconds:.1f} s to `{peer.format}`",
            "Faster by": f"{theirs.seconds / ours.seconds:.2f}×",
            "Its peak": theirs.peak,
            "shardmill's": ours.peak,
            "Outputs": said[way],
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--scale", type=int, default=1, help="times the usual size")
    parser.add_argument(
        "--runs", type=int, help="for a median: by default 3, or 1 at another scale"
    )
    parser.add_argument("--stock-workers", nargs="+", type=int, default=[1, 2])
    parser.add_argument("--peers", nargs="+", default=[], help="such as Polars. By default all")
    arguments = parser.parse_args()
    runs, found = arguments.runs or (3 if arguments.scale == 1 else 1), []
    options = arguments.scale, runs, arguments.stock_workers, arguments.peers

    def rows():
        for workload in arguments.workloads:
            for row in compare(workload, *options):
                found.append(row)
                yield row.values()

    print_machine()
    warm_up()
    header = ["Workload", "Peer", "Its time", "shardmill", "Faster by", "Its peak", "shardmill's"]
    print_table([*header, "Outputs"], rows())
    (WORK / f"building-{arguments.scale}.json").write_text(json.dumps(found))
    shutil.rmtree(THEIRS)


if __name__ == "__main__":
    main()
