"""Where a dataset's rows are from, and the transform that made them."""

import contextlib
from dataclasses import dataclass, field
from typing import Any, Self

from shardmill.dataset.folder import DatasetFolder
from shardmill.dataset.manifest import StoredFit
from shardmill.errors import ShardmillError
from shardmill.installation import public_name

_MOST_BYTES_HELD = 8 << 20


@dataclass(frozen=True)
class Provenance:
    place: str
    data: bytes = field(default=b"", repr=False)
    """The transform's file, if it has been read."""
    allow_code: bool = False
    folder: DatasetFolder | None = None
    fit: StoredFit | None = None

    @classmethod
    def of(cls, folder: DatasetFolder, split: str, fit: StoredFit | None, allow_code: bool) -> Self:
        """A small transform is read now, since a build with an edited recipe deletes it."""
        data = b""
        if fit and not folder.is_remote and fit.file.size <= _MOST_BYTES_HELD:
            with contextlib.suppress(ShardmillError):
                data = folder.read(fit.file)
        return cls(f"{folder}, split {split}", data, allow_code, folder, fit)

    def transform(self) -> Any:
        """None if there is none."""
        data = self.data or (self.folder and self.fit and self.folder.read(self.fit.file))
        kind = public_name("shardmill", "Transform", "serving.transform", False) if data else None
        return kind and kind.of(data, self.allow_code, self.fit)
