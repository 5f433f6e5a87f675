"""Files that a build has written and not yet committed. They lie where no reader looks."""

import functools

from pydantic import ValidationError

from shardmill import storage
from shardmill.dataset.folder import INDEXES, RECEIPTS, STAGED, TRANSFORMS, DatasetFolder
from shardmill.dataset.manifest import Receipt, StoredFile, StoredFit
from shardmill.limits import BATCH_BYTES
from shardmill.threads import map_waiting


class StagedFile(storage.NewFile):
    """A new file of a dataset. Its name ends in its checksum, so a name never changes meaning."""

    def __init__(self, folder: DatasetFolder, subfolder: str) -> None:
        super().__init__(folder.staging.path(subfolder))
        self._dataset = folder
        self._subfolder = subfolder

    def keep(self, stem: str, suffix: str, checksum: str | None = None) -> StoredFile:
        """Files that must have one name are given a `checksum` that covers them all."""
        name = f"{stem}-{(checksum or self.checksum)[:16]}{suffix}"
        if self._dataset.is_remote and self._subfolder != INDEXES:
            # The mark tells it from a user's object, even after a kill. No index is a user's.
            storage.write_atomically(self._dataset.path(STAGED, self._subfolder, name), b"")
        self.finish(name)
        return StoredFile(path=f"{self._subfolder}/{name}", size=self.size, sha256=self.checksum)


def staged_objects(folder: DatasetFolder) -> set[str]:
    """On object storage: the paths that have been marked since the last clearing up."""
    marks = folder.path(STAGED)
    return {path[len(marks) + 1 :] for path in storage.files_under(marks)}


def stage(folder: DatasetFolder, subfolder: str, stem: str, suffix: str, data: bytes) -> StoredFile:
    with StagedFile(folder, subfolder) as file:
        file.write(data)
        return file.keep(stem, suffix)


def stage_copy(
    origin: DatasetFolder,
    file: StoredFile,
    folder: DatasetFolder,
    subfolder: str,
    stem: str,
    suffix: str,
) -> StoredFile:
    """Copies a file of another dataset, unless it is damaged."""
    with StagedFile(folder, subfolder) as copy, storage.open_read(origin.find(file)) as source:
        while data := source.read(BATCH_BYTES):
            copy.write(data)
        if copy.checksum != file.sha256:
            raise origin.altered(file)
        return copy.keep(stem, suffix)


def has_files_of(folder: DatasetFolder, receipt: Receipt) -> bool:
    check = functools.partial(is_at_hand, folder)
    files = folder.unlisted(list(receipt.files()))
    return all((map_waiting if folder.is_remote else map)(check, files))


def is_at_hand(folder: DatasetFolder, file: StoredFile) -> bool:
    """What a failed run has left behind is checked in full, since no reader has ever seen it."""
    staged = folder.path(STAGED, file.path)
    # An object is different: the service has checked its upload.
    if not folder.is_remote and storage.is_file(staged):
        return storage.checksum_of(staged) == file.sha256
    return storage.size_of(folder.path(file.path)) == file.size


def read_staged(folder: DatasetFolder, file: StoredFile) -> bytes:
    """Reads a file whether or not it has been committed."""
    staged = folder.staging
    return (staged if storage.is_file(staged.path(file.path)) else folder).read(file)


def save_receipt(folder: DatasetFolder, receipt: Receipt) -> None:
    """Lets the next run skip this task if this run is killed."""
    path = folder.path(RECEIPTS, f"{receipt.key}.json")
    storage.write_atomically(path, receipt.model_dump_json().encode())


def saved_receipt(folder: DatasetFolder, key: str) -> Receipt | None:
    path = folder.path(RECEIPTS, f"{key}.json")
    if not storage.is_file(path):
        return None
    try:
        return Receipt.model_validate_json(storage.read_bytes(path))
    except ValidationError:
        return None


def stage_fit_copy(origin: DatasetFolder, fit: StoredFit, folder: DatasetFolder) -> StoredFit:
    """Takes another dataset's transform over, with those of its variants."""
    file = stage_copy(origin, fit.file, folder, TRANSFORMS, "0", ".zip")
    variants = {name: stage_fit_copy(origin, each, folder) for name, each in fit.variants.items()}
    return fit.model_copy(update={"file": file, "inputs_key": "", "variants": variants})
