"""Saving and restoring a training run."""

import contextlib
import logging
import os
import warnings
from collections.abc import Hashable, Iterator
from typing import NamedTuple, Self

import jax
from orbax.checkpoint import v1 as ocp

from .._trees import checks
from .._trees.paths import Leaf, Path, Tree, convert_subtree_name
from .._trees.placement import get_sharding
from . import errors, health, hosts, snapshot
from .directory import DEFAULT_TIMEOUT, Directory
from .errors import DamageError
from .formats import Manifest
from .interrupts import defer_interrupt
from .reader import PrunedError, Reader

_logger = logging.getLogger("optax_biascorr")


class Restored(NamedTuple):
    """The result of ``Checkpointer.restore``: the three arguments of ``save``."""

    step: int
    tree: Tree
    extra: Tree


class Checkpointer:
    """Saves checkpoints with checksums, and restores them exactly or raises an error.

    Inside a ``with`` block, saves finish in the background, and leaving the block waits for
    them. Outside one, ``save`` returns when the checkpoint is complete.

    Args:
        directory: A local path, or a URL that Orbax supports. Other files in it are not modified.
        keep: How many of the newest checkpoints to keep; ``None`` for all. The newest healthy
            one and the one with the best score are kept in addition.
        keep_every: Steps that are multiples of it are milestones. They are never deleted, even by
            a later job without this argument.
        timeout: The seconds after which a save fails, by default 1,200. With several processes, it
            is also how long the others wait for one whose write has failed.

    Examples:
        >>> params = {"w": jnp.ones(2)}
        >>> tree = params, bc.adam(1e-3).init(params)
        >>> with bc.Checkpointer("checkpoints") as checkpoints:
        ...     checkpoints.save(100, tree, extra={"epoch": 2})
        ...     step, tree, extra = checkpoints.restore(like=tree)
        >>> step, extra
        (100, {'epoch': 2})
    """

    def __init__(
        self,
        directory: str | os.PathLike[str],
        keep: int | None = 3,
        keep_every: int | None = None,
        *,
        timeout: int = DEFAULT_TIMEOUT,
    ) -> None:
        self._directory = Directory(
            directory, checks.validate_integer("timeout", timeout, minimum=1)
        )
        self._keep = None if keep is None else checks.validate_integer("keep", keep, minimum=1)
        self._keep_every = (
            None
            if keep_every is None
            else checks.validate_integer("keep_every", keep_every, minimum=1)
        )
        self._milestone_cache: dict[int, Manifest] = {}  # Pruning does not read these again.
        self._is_async = False
        self._pending_save: tuple[int, ocp.AsyncResponse] | None = None
        self._corrupt_steps: set[int] = set()  # Found by restore, and verified by the next save
        self._has_restored = False

    def __enter__(self) -> Self:
        self._is_async = True
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_async = False
        self.wait()

    def save(self, step: Leaf, tree: Tree, extra: Tree = None, score: Leaf = None) -> None:
        """Saves a checkpoint. The arrays may be donated or modified as soon as this returns.

        Args:
            step: A non-negative integer, above that of every intact checkpoint in the directory.
            tree: Any pytree of arrays and Python scalars. Adam's moments in it must be finite.
            extra: Any JSON value, such as the data position. NumPy values become Python values,
                and tuples become lists.
            score: A number such as the validation loss. The checkpoint with the lowest is kept.
                NaN counts as no score.

        Raises:
            OSError: If the previous save failed. This one is still started.
            BlockingIOError: If another ``Checkpointer`` is saving to the directory.
        """
        step = checks.validate_integer("step", step, minimum=0)
        # Under the caller's mesh, JAX cannot compute with a leaf that is on other devices.
        with defer_interrupt(step), jax.set_mesh(None):
            try:
                self.wait()
            except OSError:
                self._start_save(step, tree, extra, score)
                raise
            self._start_save(step, tree, extra, score)
            if not self._is_async:
                self.wait()

    def restore(
        self,
        like: Tree,
        step: Leaf = None,
        *,
        part: Hashable | tuple[Hashable, ...] = None,
        cast: bool = False,
    ) -> Restored:
        """Reads a checkpoint, and verifies every leaf that it reads.

        Args:
            like: A tree with the saved structure, shapes and dtypes. It may be abstract, which
                takes no memory. The result has its shardings, which need not be the saved ones.
                With ``None``, the result is nested dicts of NumPy arrays.
            step: The checkpoint to read. By default the newest intact one, with a warning for each
                corrupt one after it.
            part: A key, or a tuple of keys, of the only subtree to read. ``like`` is that subtree.
            cast: Whether to cast floating-point leaves to the dtypes of ``like``, rounding to
                nearest. They are verified as saved and cast in batches, to limit memory.

        Returns:
            A named tuple ``(step, tree, extra)``.

        Raises:
            FileNotFoundError: If there is no such checkpoint.
            DamageError: If it is corrupt, and no other checkpoint can replace it.
            ValueError: If it does not match ``like``.
            OSError: For a transient read error.
        """
        step = None if step is None else checks.validate_integer("step", step, minimum=0)
        subtree_path = () if part is None else convert_subtree_name(part)
        if cast and like is None:
            raise ValueError("cast=True takes the dtypes from like, so like cannot be None.")
        like = jax.tree.map(_resolve_abstract_sharding, like)
        while True:
            try:
                with jax.set_mesh(None):
                    return self._restore_newest_intact(like, step, subtree_path, cast)
            except PrunedError:
                continue  # The writer has saved a newer checkpoint by now.

    def steps(self) -> list[int]:
        """Returns the steps of the complete checkpoints in ascending order, without verifying them.

        Raises:
            ValueError: If there are none, but the directory is itself a checkpoint, or contains a
                run of plain Orbax.
        """
        self.wait()
        steps = self._directory.list_steps()
        if not steps and (problem := self._directory.explain_wrong_directory()):
            raise ValueError(problem)
        if not steps and (uncommitted_steps := self._directory.list_uncommitted_steps()):
            _logger.warning(
                "The checkpoints %s were never committed, and are ignored.", uncommitted_steps
            )
        return steps

    def latest_step(self) -> int | None:
        """Returns the last of ``steps()``, or ``None`` if there is none."""
        return max(self.steps(), default=None)

    def best_step(self) -> int | None:
        """Returns the earliest step with the lowest score, or ``None`` if none has a score."""
        while True:
            try:
                return health.find_best_step(self._read_manifests(self.steps()))
            except PrunedError:
                continue

    def wait(self) -> None:
        """Waits for the save in progress, and raises ``OSError`` if it failed."""
        if self._pending_save is None:
            return
        step, response = self._pending_save
        with defer_interrupt(step), self._unlock_unless_pending():
            try:
                response.result()
                if not hosts.run_on_primary_process(lambda: self._directory.is_complete(step)):
                    raise FileNotFoundError(f"Orbax did not write the commit file of step {step}.")
            except Exception as error:
                raise self._abort_save(step, error) from error
            self._pending_save = None
            self._prune_checkpoints()

    def _start_save(self, step: int, tree: Tree, extra: Tree, score: Leaf) -> None:
        manifest, checkpointables = snapshot.take_snapshot(
            step,
            tree,
            extra,
            score,
            is_milestone=self._is_milestone(step),
            read_previous_manifest=lambda: self._read_previous_manifest(step),
            copy=self._is_async,
            keys_are_file_names=not self._directory.uses_ocdbt,
        )
        self._directory.acquire_lock()
        with self._unlock_unless_pending():
            self._quarantine_blocking_checkpoints(step)
            try:
                self._pending_save = step, self._directory.start_writing(step, checkpointables)
            except Exception as error:
                raise self._abort_save(step, error) from error
        _log_checkpoint("Saving", manifest)

    @contextlib.contextmanager
    def _unlock_unless_pending(self) -> Iterator[None]:
        """The lock covers a save from its first cleanup until its pruning is done."""
        try:
            yield
        finally:
            if self._pending_save is None:
                self._directory.release_lock()

    def _abort_save(self, step: int, error: Exception) -> OSError:
        """Cleans up after a failed save, and returns the error to raise."""
        self._pending_save = None
        if (
            jax.process_count() == 1
        ):  # Other processes may not have failed, and would not take part.
            self._directory.remove_incomplete_checkpoints()
        return OSError(
            f"Saving checkpoint {step} failed; earlier ones are unchanged: "
            + errors.format_root_cause(error)
        )

    def _restore_newest_intact(
        self, like: Tree, step: int | None, subtree_path: Path, cast: bool
    ) -> Restored:
        steps = self.steps()
        candidates = [candidate for candidate in reversed(steps) if step in (None, candidate)]
        if not candidates:
            raise FileNotFoundError(
                f"{self._directory.root} has no checkpoint{'' if step is None else f' {step}'}; "
                f"its steps are {steps}. For a run that has not started, latest_step() is None."
            )
        problems = [
            f"Checkpoint {self._directory.get_path(other)} is corrupt or incomplete: it was not "
            "committed"
            for other in self._directory.list_uncommitted_steps()
            if step is None and other > steps[-1]
        ]
        for candidate in candidates:
            try:
                reader = Reader(self._directory, candidate)
                tree = reader.read_tree(like, subtree_path, cast)
            except DamageError as error:
                self._corrupt_steps.add(candidate)
                if step is not None:
                    raise
                problems.append(str(error))
                continue
            for problem in problems:
                warnings.warn(f"{problem}. Restored step {candidate} instead.", stacklevel=3)
            _log_checkpoint("Restored", reader.manifest)
            self._has_restored = True
            return Restored(candidate, tree, reader.manifest["extra"])
        raise DamageError(
            "\n".join([f"No checkpoint is intact in {self._directory.root}.", *problems])
        )

    def _quarantine_blocking_checkpoints(self, step: int) -> None:
        """Renames unusable checkpoints that would block ``step`` or count towards ``keep``."""
        corrupt_steps, unhealthy_steps = [], []
        for other in self._directory.list_steps():
            if other < step and other not in self._corrupt_steps:
                continue
            try:
                manifest = Reader(self._directory, other).verify_leaves()
            except DamageError:
                corrupt_steps.append(other)
                continue
            if other >= step and self._has_restored and (manifest["nan_at"] or manifest["skips"]):
                unhealthy_steps.append(other)
            elif other >= step:
                raise ValueError(
                    f"Cannot save step {step}: {self._directory.root} already has an intact "
                    f"checkpoint {other}. Save a later step, or use a new directory to branch off."
                )
        self._directory.quarantine_checkpoints(corrupt_steps, "damaged")
        self._directory.quarantine_checkpoints(unhealthy_steps, "unhealthy")
        self._directory.remove_incomplete_checkpoints()
        self._corrupt_steps.clear()
        self._has_restored = False

    def _is_milestone(self, step: int) -> bool:
        return self._keep_every is not None and step % self._keep_every == 0

    def _read_previous_manifest(self, step: int) -> Manifest | None:
        """Returns the newest intact manifest before ``step``."""
        for other in reversed(self._directory.list_steps()):
            if other < step and (manifests := self._read_manifests([other])):
                return manifests[other]
        return None

    def _read_manifests(self, steps: list[int]) -> dict[int, Manifest]:
        """Returns the manifests of ``steps`` that are intact."""
        manifests = {}
        for step in steps:
            with contextlib.suppress(DamageError):
                manifests[step] = Reader(self._directory, step).manifest
        return manifests

    def _prune_checkpoints(self) -> None:
        if self._keep is None:
            return
        try:
            steps, cache = self._directory.list_steps(), self._milestone_cache
            manifests = {step: cache[step] for step in steps[: -self._keep] if step in cache}
            manifests |= self._read_manifests([step for step in steps if step not in manifests])
            self._milestone_cache = {
                step: manifest | {"leaves": [], "skeleton": None}
                for step, manifest in manifests.items()
                if manifest.get("is_milestone") or self._is_milestone(step)
            }
            kept_steps = (
                health.select_steps_to_keep(manifests, self._keep) | self._milestone_cache.keys()
            )
            self._directory.remove_checkpoints(
                [step for step in manifests if step not in kept_steps]
            )
            corrupt_steps = [step for step in steps if step not in manifests]
            self._directory.quarantine_checkpoints(corrupt_steps, "damaged")
        except (OSError, errors.NewerFormatError) as error:
            _logger.warning("Pruning failed, and will be retried after the next save: %s", error)


def _resolve_abstract_sharding(leaf: Leaf) -> Leaf:
    """Binds the sharding of an abstract ``leaf`` to the devices of the current mesh."""
    if not isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    # leaf.update would raise for the layout that a compiled program's out_info has.
    return jax.ShapeDtypeStruct(
        leaf.shape, leaf.dtype, sharding=get_sharding(leaf), weak_type=leaf.weak_type
    )


def _log_checkpoint(action: str, manifest: Manifest) -> None:
    step, count = manifest["step"], manifest["count"]
    if not manifest["has_optimizer"]:
        _logger.info("%s checkpoint %d, which has no optimizer in it.", action, step)
    else:
        _logger.info("%s checkpoint %d, at optimizer count %s.", action, step, count)
    if problem := health.describe_problem(manifest):
        _logger.warning(
            "Checkpoint %d is unhealthy: %s. Consider restoring an older one.", step, problem
        )
