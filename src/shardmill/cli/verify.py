"""`shardmill verify`, which reads all of a dataset and checks it."""

import sys
from argparse import Namespace

from shardmill.cli.terminal import ProgressLine, print_json
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.verify import problems_in
from shardmill.pipelines.progress import Monitor
from shardmill.units import count_of


def verify(arguments: Namespace) -> int:
    folder, monitor = DatasetFolder.at(arguments.dataset), Monitor()
    monitor.enter("Verifying")
    with ProgressLine() as line:

        def on_rows(rows: int) -> None:
            monitor.advance(rows)
            line.show(monitor.stages)

        problems = problems_in(folder, on_rows)
    if arguments.json:
        print_json({"ok": not problems, "rows": monitor.rows_scanned, "problems": problems})
    for problem in problems:
        print(f"error: {problem}", file=sys.stderr)
    if not problems:
        rows = count_of(monitor.rows_scanned, "row")
        print(f"{folder} is whole: {rows}, and every count and checksum holds.", file=sys.stderr)
    return 1 if problems else 0
