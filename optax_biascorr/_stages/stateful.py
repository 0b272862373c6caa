"""A user-defined stage with per-element state."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import optax

from .._average import storage
from .._states.schema import Field, Role, register_state
from .._trees.arrays import cast_like
from .._trees.paths import Tree
from .moments import Moments, expect_moments

type Fields = dict[str, Tree]


@register_state(required_fields=["per_element"], per_element=Field(Role.MOMENT_DICT))
class StageState(NamedTuple):
    """State of every ``stateful_stage``. The state tools recognize it without the user's code.

    Attributes:
        per_element: Each of the stage's fields by name, as a tree like the params.
    """

    per_element: Fields


def stateful_stage(
    fields: Iterable[str],
    advance: Callable[[Fields, Moments], Fields],
    read: Callable[[Fields, Moments], Tree],
    *,
    real: bool = False,
) -> optax.GradientTransformation:
    """Creates a stage that stores its own values for each element of the params.

    The values start at zero, and change only where ``Moments.observed`` is true. So the stage
    respects ``lazy`` and the wrappers, and every state tool treats its fields like the moments.

    Args:
        fields: The names of the values. Each is a tree like the params, in at least float32.
            ``transfer`` matches them by these names.
        advance: Maps the fields, as a dict, and the ``Moments`` to the new fields.
        read: Maps the new fields and the ``Moments`` to the stage's output: ``Moments``, or
            updates from ``Moments.to_updates``.
        real: Whether the values are real even for complex params.

    Returns:
        A transformation to chain after ``track_moments``.

    Examples:
        >>> total = bc.stateful_stage(
        ...     ["total"],
        ...     lambda old, moments: {"total": optax.tree.add(old["total"], moments.gradient)},
        ...     lambda new, moments: moments.to_updates(lambda mu, nu, x: x, new["total"]),
        ... )
        >>> tx = optax.chain(bc.track_moments(), total)
        >>> _, state = tx.update(jnp.array(2.0), tx.init(jnp.array(0.0)))
        >>> print(tx.update(jnp.array(3.0), state)[0])
        5.0
    """
    names = [fields] if isinstance(fields, str) else list(fields)

    def init(params: Tree) -> StageState:
        return StageState({name: storage.create_zeros(params, real=real) for name in names})

    def update(updates: Tree, state: StageState, params: Tree = None) -> tuple[Tree, StageState]:
        moments = expect_moments(updates, f"The stateful_stage with the fields {names}")
        old_fields = state.per_element
        result = advance(dict(old_fields), moments)
        if not isinstance(result, dict) or result.keys() != old_fields.keys():
            raise ValueError(
                f"advance must return a dict with the keys {names}, got {result!r:.80}."
            )
        new_fields = {
            name: moments.where_observed(
                cast_like(result[name], old_fields[name]), old_fields[name]
            )
            for name in names
        }
        return read(dict(new_fields), moments), StageState(new_fields)

    return optax.GradientTransformation(init, update)
