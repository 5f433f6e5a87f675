"""Finds what workers elsewhere need: shardmill, its dependencies and the user's modules."""

import os
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata, resources

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from shardmill import storage
from shardmill.dataset.folder import PRIVATE, DatasetFolder
from shardmill.errors import RecipeError, under
from shardmill.io_connectors.unbounded_source import UnboundedSource
from shardmill.pipelines.plan import Plan
from shardmill.pipelines.runners.options import Runner
from shardmill.recipe.model import Recipe
from shardmill.transforms.imports import Module, imported_by
from shardmill.transforms.ops.python import Python

# Markers are judged for the workers, whatever the launcher runs on.
_WORKER = {
    "sys_platform": "linux",
    "platform_system": "Linux",
    "platform_machine": "x86_64",
    "os_name": "posix",
}


@dataclass(frozen=True)
class Dependencies:
    """What a job uses besides shardmill itself."""

    modules: frozenset[str] = frozenset()
    """The user's own, or those of plugins."""
    base: str = ""
    """Where they are looked for first."""
    packages: frozenset[str] = frozenset()
    """Optional dependencies, by their names on PyPI."""
    files: frozenset[str] = frozenset()
    """Those that the recipe says its modules read."""


@dataclass
class StagedCode:
    files: dict[str, bytes] = field(default_factory=dict)
    """By their paths under site-packages."""
    packages: set[str] = field(default_factory=set)
    entry_points: str = ""
    """Those of the plugins among the files, as a wheel lists them."""


def code_to_stage(dependencies: Dependencies) -> StagedCode:
    """Follows the modules' imports. What came from an index is pinned, and the rest is copied.

    No other file of a package is taken, since keys and passwords lie in such folders.
    """
    contents, owners = (
        StagedCode(packages=set(dependencies.packages)),
        metadata.packages_distributions(),
    )

    def is_copied(module: Module) -> bool:
        names = owners.get(module.name.partition(".")[0], ()) if module.is_installed else ()
        contents.packages.update(indexed := list(filter(_is_from_an_index, names)))
        return not indexed

    named = [storage.resolve(path, dependencies.base) for path in dependencies.files]
    modules = imported_by(dependencies.modules, dependencies.base, is_copied).values()
    contents.files = {module.file: module.source for module in modules if module.file}
    contents.entry_points = _entry_points({module.name for module in modules})
    roots = sorted({os.path.join(module.root, "") for module in modules}, key=len, reverse=True)
    for path in named:
        if root := next((each for each in roots if path.startswith(each)), None):
            contents.files[path.removeprefix(root)] = storage.read_bytes(path)
    return contents


def _entry_points(modules: Collection[str]) -> str:
    """A stored transform names its ops, so a worker has to look them up."""
    tops, text = {name.partition(".")[0] for name in modules}, ""
    installed = metadata.entry_points()
    for group in sorted(name for name in installed.groups if name.startswith("shardmill.")):
        text += f"[{group}]\n"
        for each in installed.select(group=group):
            if each.module.partition(".")[0] in tops and (own := each.load()).__module__ in modules:
                text += f"{each.name} = {own.__module__}:{own.__qualname__}\n"
    return text


def own_files() -> dict[str, bytes]:
    """Those of shardmill, through the links of a checkout."""
    found, package = {}, str(resources.files("shardmill"))
    for parent, _, names in os.walk(package, followlinks=True):
        for path in (os.path.join(parent, name) for name in names if name.endswith(".py")):
            found[os.path.relpath(path, os.path.dirname(package))] = storage.read_bytes(path)
    return found


def _is_from_an_index(name: str) -> bool:
    found = metadata.distribution(name)
    return bool(found.read_text("RECORD")) and not found.read_text("direct_url.json")


def pins(packages: Iterable[str]) -> list[str]:
    """The installed version of each package and of all that it needs, without shardmill's own."""
    versions: dict[str, str] = {}
    waiting, seen = [Requirement(name) for name in ("shardmill", *packages)], set()
    while waiting:
        wanted = waiting.pop()
        name = canonicalize_name(wanted.name)
        try:
            found = metadata.distribution(name)
        except metadata.PackageNotFoundError:
            # Only the workers' platform needs it, so pip chooses its version there.
            continue
        # An index has no local version, such as 2.1+cpu.
        versions[name] = found.version.partition("+")[0]
        for extra in {"", *wanted.extras}:
            if (name, extra) not in seen:
                seen.add((name, extra))
                needs = map(Requirement, found.requires or ())
                context = _WORKER | {"extra": extra}
                waiting += [n for n in needs if not n.marker or n.marker.evaluate(context)]
    return [f"{name}=={versions[name]}" for name in sorted(versions.keys() - {"shardmill"})]


def check_recipe(runner: Runner, recipe: Recipe, output: str | None) -> None:
    """`output` is the path that is written in the place of the recipe's own."""
    problems = []
    for source, at in recipe.all_sources() if runner.has_remote_workers else ():
        try:
            with recipe.locating(), under(*at):
                source.check_remote(recipe.base)
        except RecipeError as error:
            problems.append(str(error))
    features = [recipe.features or {}, *(each.features for each in recipe.variants.values())]
    for op in (op for own in features for each in own.values() for op in each.ops):
        if runner.has_remote_workers and isinstance(op, Python) and op.is_inline:
            problems.append(
                f"The function {op.title} would go into the job with every value that it refers "
                "to. Put it in a module, and name it as MODULE:NAME."
            )
    scratch = runner.temp_location
    if recipe.preprocessing_fn and runner.has_remote_workers and scratch[:5] in ("", "s3://"):
        problems.append(
            "The analyzers of a preprocessing_fn need a --temp_location that TensorFlow can write "
            "to on every worker: gs://, or a shared disk."
        )
    if runner.has_remote_workers and _lacks_a_private_folder(recipe):
        problems.append(
            "What must stay out of the dataset, such as the cache of statistics, is kept beside "
            "it, and workers cannot write there. Put the output one folder deeper."
        )
    paths = _paths(recipe) | ({"--output": output} if output else {})
    with recipe.locating():
        runner.check(paths, recipe.base, problems)


def _lacks_a_private_folder(recipe: Recipe) -> bool:
    forgets = any(isinstance(s, UnboundedSource) and s.forgets_rows for s in recipe.sources)
    if not recipe.output or (recipe.statistics.cache and not forgets):
        return False
    output = DatasetFolder(storage.resolve(recipe.output.path, recipe.base))
    return not output.private_root.startswith(os.path.join(os.path.dirname(output.root), PRIVATE))


def _paths(recipe: Recipe) -> dict[str, str]:
    paths = {}
    for source, at in recipe.all_sources():
        for position, path in enumerate(source.paths()):
            paths[".".join(map(str, (*at, "path", *[position] * bool(position))))] = path
    paths |= {"output.path": recipe.output.path} if recipe.output else {}
    return paths | ({"statistics.cache": cache} if (cache := recipe.statistics.cache) else {})


def dependencies_of(plan: Plan) -> Dependencies:
    recipe = plan.recipe
    places = (storage.resolve(path, recipe.base) for path in _paths(recipe).values())
    packages = {name for source, _ in recipe.all_sources() for name in source.requires}
    ops = (step.op for chain in plan.chains for step in chain.steps)
    files = {path for op in ops if isinstance(op, Python) for path in op.files}
    files.update(recipe.preprocessing_fn.files if recipe.preprocessing_fn else ())
    packages |= packages_for(*places)
    return Dependencies(
        frozenset(_modules(plan)), recipe.base, frozenset(packages), frozenset(files)
    )


def packages_for(*paths: str) -> frozenset[str]:
    return frozenset("boto3" for path in paths if path.startswith("s3://"))


def _modules(plan: Plan) -> Iterator[str]:
    recipe, ops = plan.recipe, [step.op for chain in plan.chains for step in chain.steps]
    yield from (type(plugin).__module__ for plugin in plan.inputs.plugins)
    references = [op.function for op in ops if isinstance(op, Python) and not op.is_inline]
    references += [recipe.preprocessing_fn.function] if recipe.preprocessing_fn else []
    yield from (reference.partition(":")[0] for reference in references)
