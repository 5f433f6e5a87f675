"""Refuses row steps whose columns are missing, taken or of another kind than they seem."""

from collections.abc import Collection, Sequence

from shardmill.arrow.types import is_text
from shardmill.errors import (
    KeyPath,
    RecipeError,
    list_names,
    quote,
)
from shardmill.io_connectors.scan import Scan
from shardmill.pipelines.inputs import Inputs
from shardmill.transforms.ops.chat import json_columns, takes_conversations
from shardmill.transforms.rows.group import Group
from shardmill.transforms.rows.join import Join
from shardmill.transforms.rows.sourced import SourcedStep
from shardmill.transforms.rows.steps import RowStep
from shardmill.transforms.rows.text_filter import TextStep
from shardmill.transforms.rows.window import Window


def refuse_field_of_a_result(inputs: Inputs, name: str, at: KeyPath, seen: Collection[str]) -> None:
    """A dotted path is read from the source, where no step has touched it."""
    before = at[-2] if at[-3:-2] == ("rows",) and at[0] != "statistics" else None
    for step in inputs.shared_rows[: before if isinstance(before, int) else None]:
        for column in (each for each in step.adds() if name.startswith(f"{each}.")):
            if column in seen or name not in seen:
                field = name.rpartition(".")[2]
                raise RecipeError(
                    f"{quote(column)} comes from {step.name}, and a dotted path reaches only into "
                    f"a source's column. Take the field with derive: {{{field}: {quote(name)}}}.",
                    at,
                )


def refuse_unshared_columns(inputs: Inputs) -> None:
    for step, at in inputs.row_steps():
        is_shared = at[0] != "statistics" and at[-2] in range(len(inputs.shared_rows))
        if (step.adds() or isinstance(step, SourcedStep)) and not is_shared:
            raise RecipeError(
                "a step that adds columns, changes them or has a source belongs under the recipe's "
                "own rows, and a variant with rows of its own must start with the same steps up to "
                "that one.",
                at,
            )


def check_step(inputs: Inputs, scan: Scan, step: RowStep, number: int, present: list[str]) -> None:
    """`number` is its place among the shared steps, or lies beyond them."""
    earlier = inputs.shared_rows[:number]
    is_grouped = any(isinstance(each, Group) for each in earlier)
    # A source's column that the recipe does not read would still make the name ambiguous.
    taken = {*present, *(() if is_grouped or not isinstance(step, Join) else scan.columns_seen)}
    for name in step.adds() if number < len(inputs.shared_rows) and not step.replaces else ():
        if name in taken or name in (step.columns() or ()):
            advice = " Give the join a prefix, or list its columns."
            advice = advice if isinstance(step, Join) else " Choose another name."
            raise RecipeError(f"it adds the column {quote(name)}, which is there already.{advice}")
    for name in step.columns() or ():
        check_present(name, present, earlier)
    if isinstance(step, TextStep):
        _refuse_json_as_prose(inputs, scan, step.column)
    if is_grouped and step.columns() is None:
        raise RecipeError("the sources' columns are gone after group. Name some with by.")
    if isinstance(step, Window) and step.per_split and inputs.split:
        later = {name for each in inputs.shared_rows[number:] for name in each.adds()}
        needed = inputs.split.columns or scan.schema.names
        for name in (name for name in needed if name in later or name not in present):
            problem = f"the split goes by {quote(name)}, which must be made before this step."
            raise RecipeError(problem, ("per_split",))


def _refuse_json_as_prose(inputs: Inputs, scan: Scan, name: str) -> None:
    chains = (chain for view in inputs.views.values() for chain in view.chains)
    is_chat = any(takes_conversations(chain) and name in json_columns(chain) for chain in chains)
    if is_chat and name in scan.schema.names and is_text(scan.schema.field(name).type):
        raise RecipeError(
            f"{quote(name)} has the text of JSON, whose keys and escapes are no words. Take what "
            f"is said with derive: {{said: \"{name} ->> '$[*].content'\"}}, and name that.",
            ("column",),
        )


def check_present(name: str, present: Collection[str], earlier: Sequence[RowStep]) -> None:
    if name in present:
        return
    if any(isinstance(step, Group) for step in earlier):
        shown = list_names(each for each in present if not each.startswith("\0"))
        raise RecipeError(f"no column {quote(name)} is left after group. There are: {shown}.")
    raise RecipeError(f"the column {quote(name)} is added only by this step or a later one.")
