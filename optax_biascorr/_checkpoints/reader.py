"""Reading and verifying one checkpoint."""

import contextlib
import enum
from collections.abc import Callable, Iterator

from etils import epath

from .._trees.paths import Leaf, Path, Tree, flatten_to_dict, format_paths, replace_leaves
from .._trees.placement import get_sharding
from . import errors, formats, hosts, leaves
from .checksum import compute_digests
from .directory import Directory
from .errors import DamageError
from .formats import Manifest

_BATCH_BYTES = 2**27  # The size of one read, unless a single array is larger


class _ReadStatus(enum.IntEnum):
    """The outcome of a read. Across processes, the largest value applies."""

    SUCCEEDED = 0
    CORRUPT = 1
    FAILED = 2
    PRUNED = 3


class PrunedError(FileNotFoundError):
    """A writer removed the checkpoint while it was being read."""


class Reader:
    """Reads the checkpoint ``step`` of ``directory``. The constructor reads its ``manifest``."""

    def __init__(self, directory: Directory, step: int) -> None:
        self._directory, self._step, self._path = directory, step, directory.get_path(step)
        self.manifest = self._run_read(self._read_manifest)

    def read_tree(self, like: Tree, subtree_path: Path, cast: bool) -> Tree:
        """Returns the subtree at ``subtree_path``, in the form of ``like`` or else as dicts."""
        entries, depth = self.manifest["leaves"], len(subtree_path)
        indices = {
            entry["path"][depth:]: index
            for index, entry in enumerate(entries)
            if entry["path"][:depth] == subtree_path
        }
        if subtree_path and not indices:
            available_paths = dict.fromkeys(entry["path"][:depth] for entry in entries)
            raise ValueError(
                f"Checkpoint {self._step} has no part {format_paths(subtree_path)}. It has "
                f"{format_paths(*available_paths)}."
            )
        like_leaves = flatten_to_dict(like)
        # Earlier releases dropped every key "value". Without siblings, only like shows that.
        indices = {
            (*path, "value") if (*path, "value") in like_leaves else path: index
            for path, index in indices.items()
        }
        if like is not None:
            saved_entries = {path: entries[index] for path, index in indices.items()}
            leaves.check_entries_match(
                saved_entries, like, self._step, cast=cast, is_subtree=bool(subtree_path)
            )
        targets = {index: like_leaves.get(path) for path, index in indices.items()}
        for index, target in targets.items():
            leaves.check_not_truncated(entries[index], target)

        restored = self._read_leaves(targets)
        new_leaves = {path: restored[index] for path, index in indices.items()}
        return (
            leaves.unflatten_to_dicts(new_leaves)
            if like is None
            else replace_leaves(like, new_leaves)
        )

    def verify_leaves(self, indices: list[int] | None = None) -> Manifest:
        """Verifies the entries at ``indices``, by default all, and returns the manifest."""
        all_indices = range(len(self.manifest["leaves"]))
        for _ in self._iterate_arrays(dict.fromkeys(all_indices if indices is None else indices)):
            pass
        return self.manifest

    def _read_manifest(self) -> Manifest:
        self._directory.invalidate_cache()
        manifest = formats.decode_manifest((self._path / "manifest" / "data.json").read_bytes())
        if manifest["step"] != self._step:
            raise DamageError(f"it was saved as step {manifest['step']}")
        return manifest

    def _read_leaves(self, targets: dict[int, Leaf]) -> dict[int, Leaf]:
        """Returns the leaf for each entry index in ``targets``, in the form of its target."""
        entries = self.manifest["leaves"]
        try:
            return {
                index: leaves.deserialize_leaf(entries[index], array, targets[index])
                for index, array in self._iterate_arrays(targets)
            }
        except OverflowError as error:
            raise ValueError(str(error)) from None
        except ValueError as error:
            if not any(map(get_sharding, targets.values())):
                raise
            self.verify_leaves(list(targets))  # If this passes, the shardings are the cause.
            raise ValueError(
                f"Checkpoint {self._step} is intact, but cannot be loaded with the shardings of "
                f"like: {errors.format_root_cause(error)}"
            ) from error.__cause__

    def _iterate_arrays(self, targets: dict[int, Leaf]) -> Iterator[tuple[int, Leaf]]:
        """Yields each entry index with its verified array, or with None for a Python scalar."""
        entries = self.manifest["leaves"]
        templates = {
            index: leaves.create_template(entries[index], target)
            for index, target in targets.items()
            if "stored" in entries[index]
        }
        batches: dict[int, dict[int, Leaf]] = {}
        byte_count = 0
        for index in targets:
            if (template := templates.get(index)) is None or not template.size:
                yield index, None if template is None else template.copy()
            else:
                byte_count += template.size * template.dtype.itemsize
                batches.setdefault(byte_count // _BATCH_BYTES, {})[index] = template
        for batch in batches.values():
            arrays = self._read_batch(batch)
            while arrays:
                yield arrays.popitem()  # The host array is freed once it is on its device.

    def _read_batch(self, templates: dict[int, Leaf]) -> dict[int, Leaf]:
        def load_arrays() -> dict[int, Leaf]:
            with self._directory.create_context():
                return formats.load_arrays(self._path, self.manifest, templates)

        def verify_checksums() -> None:
            entries = [self.manifest["leaves"][index] for index in arrays]
            pairs = zip(
                entries, compute_digests([*arrays.values()], finds_non_finite=False), strict=True
            )
            if paths := [
                entry["path"] for entry, digest in pairs if digest.checksum != entry["checksum"]
            ]:
                raise DamageError(f"wrong checksum at {format_paths(*paths)}")

        try:
            arrays = self._run_read(load_arrays)
        except DamageError:
            # Orbax reports some files that it could not open as missing, so the read is retried.
            arrays = self._run_read(load_arrays)
        # This is a separate step, since every process must have loaded before a sharded checksum.
        self._run_read(verify_checksums)
        return arrays

    def _run_read[T](self, read: Callable[[], T]) -> T:
        """Calls ``read``. If it fails in any process, all raise the same type of error."""
        local_error, status = None, _ReadStatus.SUCCEEDED
        try:
            result = read()
        except (errors.NewerFormatError, MemoryError):
            raise
        except Exception as error:  # Orbax has no single exception type for unreadable files.
            local_error, status = self._classify_error(error)
        if (status := _ReadStatus(hosts.all_reduce_max(status))) is _ReadStatus.SUCCEEDED:
            return result
        cause = (
            "another process failed to read it"
            if local_error is None
            else errors.format_root_cause(local_error)
        )
        if status is _ReadStatus.PRUNED:
            raise PrunedError(f"Checkpoint {self._path} was deleted while it was being read.")
        if status is _ReadStatus.CORRUPT:
            raise DamageError(f"Checkpoint {self._path} is corrupt: {cause}") from local_error
        if isinstance(local_error, OSError):
            raise local_error
        raise OSError(
            f"Checkpoint {self._path} is temporarily unreadable: {cause}"
        ) from local_error

    def _classify_error(self, error: Exception) -> tuple[Exception, _ReadStatus]:
        try:
            if not self._directory.is_complete(self._step):
                return error, _ReadStatus.PRUNED
            if errors.is_transient(error):
                return error, _ReadStatus.FAILED
            _open_every_file(self._path)
        except Exception as access_error:  # The other processes wait for a status from this one.
            is_pruned = False
            with contextlib.suppress(OSError):
                is_pruned = not self._directory.is_complete(self._step)
            return access_error, _ReadStatus.PRUNED if is_pruned else _ReadStatus.FAILED
        return error, _ReadStatus.CORRUPT


def _open_every_file(path: epath.Path) -> None:
    for child in path.iterdir():
        if child.is_dir():
            _open_every_file(child)
        elif child.exists():
            with child.open("rb") as file:
                file.read(1)
