"""The stages that collect statistics."""

import collections
import functools
from collections.abc import Sequence
from dataclasses import replace

from shardmill.io_connectors.scan import Task
from shardmill.pipelines.analyzers import analyzer_stages
from shardmill.pipelines.exchange import Spill
from shardmill.pipelines.job import Job, TaskReport, Work, with_sample
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.stages import Reduce, Stage, State
from shardmill.pipelines.summaries import merge_stages, spill_summaries
from shardmill.pipelines.summary_cache import CachedPass
from shardmill.pipelines.tally import Tally
from shardmill.transforms.feature import Chain
from shardmill.transforms.statistics.passes import FitPass


def fit_stages(job: Job, plan: Plan, tasks: Sequence[Task], writes: bool) -> list[Stage]:
    """They add the statistics to the state."""
    split, files = plan.recipe.statistics.split, plan.inputs.statistics_files
    own = [task for task in tasks if job.processor.may_have(split, task.source)]
    is_whole, passes, stages = len(own) == len(tasks) and files is None, plan.passes, list[Stage]()
    for number, each in enumerate(passes, 1):
        name = "Statistics" + (f", pass {number} of {len(passes)}" if passes[1:] else "")
        cached = CachedPass(job, split, files, plan.chains, each, number, writes and number == 1)
        stages += [
            job.each_task(
                name, own, functools.partial(_summarize, cached), _run_in_a_pass(plan.chains)
            ),
            Reduce(functools.partial(_settle, job, each, is_whole)),
            *merge_stages(each, job.spill),
        ]
    if plan.inputs.preprocessing:
        stages += analyzer_stages(job, plan, own, is_whole)
    return stages


def _run_in_a_pass(chains: Sequence[Chain]) -> list[Chain]:
    """Of a feature that is not stored, no pass runs the last op."""
    return [each if each.is_stored else replace(each, steps=each.steps[:-1]) for each in chains]


def _summarize(
    cached: CachedPass, work: Work, tally: Tally, state: State, spill: Spill
) -> dict[str, int]:
    if cached.fit_pass.is_skipped(state.known):
        return {}
    summaries = cached.summarize(work, tally, state)
    return spill_summaries(cached.fit_pass.needs, summaries, work.task.number, spill)


def _settle(
    job: Job, fit_pass: FitPass, is_whole: bool, reports: list[TaskReport], state: State
) -> State:
    if fit_pass.is_skipped(state.known):
        return state
    total, sizes = job.settle(reports, is_whole), collections.Counter[str]()
    for report in reports:
        sizes.update(report.result)
    state = with_sample(state, reports)
    return replace(state, summary_bytes=sizes, bad_rows=(total.rejected, total.first_reject))
