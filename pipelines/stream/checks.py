"""Refuses what a stream cannot do, before anything is written."""

from shardmill.arrow.types import parse_type, schema_from_text
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import Manifest
from shardmill.errors import RecipeError, UsageError, quote
from shardmill.frameworks import importing
from shardmill.pipelines.inputs import Inputs
from shardmill.pipelines.replacing import refuse_other_recipe
from shardmill.pipelines.runners.options import Runner
from shardmill.pipelines.unbounded import check_unbounded
from shardmill.pipelines.update import Settings
from shardmill.recipe.model import Recipe, stored_identity
from shardmill.transforms.feature import chains_of, kinds_of
from shardmill.transforms.transform_file import TransformFile


def check_stream(recipe: Recipe, settings: Settings, runner: Runner) -> None:
    with recipe.locating():
        check_unbounded(recipe)
    if settings.variant is not None:
        raise UsageError(
            "a stream writes the one copy that its variants share. Build it without --variant, "
            "and open it with variant=NAME."
        )
    if runner.only_stages and settings.overwrite:
        raise UsageError(
            "--overwrite empties a stream's dataset at once, though this job is only to be staged. "
            "Leave it out, or choose another output path."
        )
    if not (runner.is_local or runner.is_dataflow):
        with importing():
            from shardmill.pipelines.runners.remote import is_spark
        if is_spark(runner):
            raise UsageError(
                "Beam's runner for Spark cannot pause a step that never ends, so it cannot run a "
                "stream. Use Flink or Dataflow, or leave out Beam's flags."
            )
    if runner.is_local and runner.flags.direct_running_mode == "multi_processing":
        raise UsageError(
            "a local stream runs in one process, where Ctrl-C reaches it. Leave out "
            "--direct_running_mode, and set the number of threads with --workers."
        )


def refuse_unfitted(inputs: Inputs) -> None:
    """For a recipe that has no bounded source to fit on."""
    chains = (chain for view in inputs.views.values() for chain in view.chains)
    needy = [
        f"{step.op.name} in {quote(chain.name)}"
        for chain in chains
        for step in chain.steps
        if step.needs_a_pass
    ]
    needy += ["preprocessing_fn"] * bool(inputs.preprocessing)
    if needy and not inputs.frozen:
        with inputs.recipe.locating():
            raise RecipeError(
                f"{needy[0]} needs statistics from a full pass, which an unbounded source never "
                "finishes. Add a bounded source to fit on first, or run `shardmill fit` on bounded "
                "data and name its output here: statistics: {frozen: PATH}.",
                ("sources",),
            )


def refuse_other_stream(recipe: Recipe, folder: DatasetFolder, earlier: Manifest) -> None:
    """A recipe may come to name the features and the types that its stream has had all along."""
    bounded = recipe.bounded()
    ignored = [] if bounded.sources else ["sources"]
    if earlier.stream and earlier.transform:
        kinds = kinds_of(schema_from_text(earlier.stream.input_schema))
        if all(kinds.get(name) == parse_type(kind) for name, kind in recipe.columns.items()):
            ignored.append("columns")
        stored = TransformFile(folder.read(earlier.transform.file)).description.features
        named = {chain.name: chain.entry for chain in chains_of(recipe.features or {})}
        if named == {name: each.entry for name, each in stored.items()}:
            ignored.append("features")
    theirs = stored_identity(earlier.recipe)
    ours = bounded.identity() | {key: theirs.get(key) for key in ignored}
    refuse_other_recipe(folder, ours, earlier)
