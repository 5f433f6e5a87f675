"""`shardmill preview`."""

import os
import shutil
import sys
from argparse import Namespace

from shardmill.cli.recipes import plan_of
from shardmill.cli.terminal import print_json
from shardmill.pipelines.costs import refuse_costly_queries
from shardmill.reports.preview import Preview, sample_for


def preview(arguments: Namespace) -> None:
    plan = plan_of(arguments)
    if not arguments.run_queries:
        refuse_costly_queries(plan)
    sample = sample_for(plan, arguments.variant)
    for reject in sample.rejects:
        print(f"warning: bad row: {reject}", file=sys.stderr)
    shown = Preview(sample, arguments.rows)
    if arguments.json:
        rows = [row.as_json() for row in shown.rows]
        print_json({"rows": rows, "sampled": sample.tally.read, "rejected": sample.tally.rejected})
        return
    in_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    for row in shown.rows:
        print(row.as_text(in_colour, shutil.get_terminal_size((120, 24)).columns))
    print(shown.caveats, file=sys.stderr)
