"""An earlier fit that a recipe uses in place of a new one."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa

from shardmill import storage
from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import StoredFit
from shardmill.errors import DatasetError, RecipeError, list_names, quote
from shardmill.recipe.model import Recipe
from shardmill.recipe.variants import BASE
from shardmill.transforms.derivations import Derivations
from shardmill.transforms.feature import Chain, kinds_of
from shardmill.transforms.op import ArrowOp
from shardmill.transforms.transform import FittedTransform
from shardmill.transforms.transform_file import TransformFile
from shardmill.transforms.variants import excluding_columns

_AT = ("statistics", "frozen")


@dataclass(frozen=True)
class Frozen:
    folder: DatasetFolder
    fit: StoredFit
    is_own: bool
    """Whether it lies in the recipe's own output."""

    @classmethod
    def of(cls, recipe: Recipe) -> "Frozen | None":
        """None also for `frozen: true` before the first fit, which is then made as usual."""
        where = recipe.statistics.frozen
        if isinstance(where, str):
            folder = DatasetFolder(storage.resolve(where, recipe.base))
            try:
                fit = folder.manifest().transform
            except DatasetError as error:
                raise RecipeError(str(error), _AT) from None
            if fit is None:
                raise RecipeError(f"{folder} has no transform. Name a folder that has.", _AT)
            return cls(folder, fit, is_own=False)
        if not (where and recipe.output):
            return None
        folder = DatasetFolder(storage.resolve(recipe.output.path, recipe.base))
        fit = folder.manifest().transform if folder.has_manifest() else None
        return cls(folder, fit, is_own=True) if fit else None

    @functools.cached_property
    def input_types(self) -> dict[str, pa.DataType]:
        """New data must fit these, since a wider type would need another graph."""
        kinds = kinds_of(FittedTransform(self.folder.read(self.fit.file)).input_schema)
        return {name: kind for name, kind in kinds.items() if not pa.types.is_null(kind)}

    @functools.cached_property
    def derivations(self) -> dict[str, Derivations | None]:
        files = {name: fit.file for name, fit in {BASE: self.fit, **self.fit.variants}.items()}
        return {
            n: TransformFile(self.folder.read(f)).description.derivations for n, f in files.items()
        }

    @property
    def derived_from(self) -> dict[str, pa.DataType]:
        """The types that its expressions were given."""
        columns = (each for own in self.derivations.values() if own for each in own.inputs)
        return {each.name: each.type for each in columns if not pa.types.is_null(each.type)}

    def check_derivations(self, ours: Mapping[str, Derivations | None]) -> None:
        """Serving would go on with the stored expressions."""
        for name, own in ours.items():
            found, stored = (
                [(column.name, str(column)) for column in (each.columns if each else ())]
                for each in (own, self.derivations[name])
            )
            if unlike := sorted({column for column, _ in set(found) ^ set(stored)}):
                raise RecipeError(
                    f"the transform in {self.folder} derives {list_names(unlike)} in another way. "
                    "Use the same steps, or take frozen out.",
                    _AT,
                )

    def check(
        self,
        chains: Mapping[str, Sequence[Chain]],
        selections: Mapping[str, str],
        schema: pa.Schema,
    ) -> None:
        excluded = excluding_columns(selections)
        fits = {BASE: self.fit, **self.fit.variants}
        unlike = [f"the variant {quote(name)}" for name in chains.keys() ^ fits.keys()]
        for name in chains.keys() & fits.keys():
            transform = FittedTransform(self.folder.read(fits[name].file))
            ours = {chain.name: chain.entry for chain in chains[name]}
            theirs = {chain.name: chain.entry for chain in transform.chains.values()}
            unlike += [quote(key) for key in ours | theirs if ours.get(key) != theirs.get(key)]
            if (placement := fits[name].placement) and placement.excluded != excluded[name]:
                unlike.append("which variants have the same rows")
            if not unlike:
                transform.check_columns(schema)
                for chain in transform.chains.values():
                    _check_code(transform, chain)
        if unlike:
            raise RecipeError(
                f"the transform in {self.folder} was fitted with other features (they differ in "
                f"{list_names(sorted(set(unlike)))}). Use the same ones, or take frozen out.",
                _AT,
            )


def _check_code(transform: FittedTransform, chain: Chain) -> None:
    """An op refuses to start with other code than it was fitted with."""
    for position, step in enumerate(chain.steps):
        if isinstance(step.op, ArrowOp) and step.op.runs_user_code:
            step.op.prepare(transform.types(chain.name)[position])
