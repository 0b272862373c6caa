"""All wrappers and options together, with ``reset`` and ``reindex``, against float64."""

import copy
import functools

import jax
import numpy as np
import optax
import pytest
from helpers import ReferenceAdam, assert_close, create_small_tree, take_optax_step

import optax_biascorr as bc

PARAMS, GRADIENTS = create_small_tree(), create_small_tree(6, seed=1)


HALF_LIFE, DECAY = 500.0, 0.8


class ReferenceModel:
    """A float64 reference, with a separate Adam for each update group."""

    def __init__(self, lazy):
        self.lazy, self.window, self.count, self.norms = lazy, [], 0, 0
        self.params = {name: np.array(value, float) for name, value in PARAMS.items()}
        self.average, self.weight = dict.fromkeys(PARAMS, 0.0), 0.0
        by_element = lazy == (0, 1)
        rows = [(r,) for r in range(4)] if lazy == "row" else [()]
        self.adams = {
            ("b", part): ReferenceAdam() for part in (np.ndindex(3) if by_element else [()])
        }
        self.adams |= {
            ("w", part): ReferenceAdam() for part in (np.ndindex(4, 3) if by_element else rows)
        }

    def reset(self, where):
        for name, part in self.adams:
            if np.broadcast_to(where[name], PARAMS[name].shape)[part].all():
                self.adams[name, part] = ReferenceAdam()

    def reindex(self, rows):
        old = dict(self.adams)
        for name, part in old:
            if name == "w" and part:
                self.adams[name, part] = copy.deepcopy(old[name, (rows[part[0]], *part[1:])])
            elif name == "w":
                for moment in "mv":
                    setattr(
                        old[name, part],
                        moment,
                        (np.zeros((4, 3)) + getattr(old[name, part], moment))[rows],
                    )
        for tree in (self.params, self.average, *(g for g, _ in self.window)):
            tree["w"] = (np.zeros((4, 3)) + tree["w"])[rows]

    def is_spike(self, norm):
        """The test's spikes are so large that the reference needs no norm statistics."""
        is_spike = self.norms >= 20 and norm > 1e15
        self.norms += bool(norm > 0 and not is_spike)
        return is_spike

    def step(self, gradient, weight, flush, b1, b2):
        self.window.append((dict(gradient), weight))
        if len(self.window) < 3 and not flush:
            return
        window, self.window = [(g, w) for g, w in self.window if w], []
        if not window:
            return
        total = sum(w for _, w in window)
        mean = {k: sum(g[k].astype(float) * w for g, w in window) / total for k in self.params}
        norm = np.sqrt(sum((g**2).sum() for g in mean.values()))
        if not np.isfinite(norm) or self.is_spike(norm):
            return
        for (name, part), adam in self.adams.items():
            g, p = mean[name][part] * 2 / max(norm, 2), self.params[name][part]
            if g.any() or not self.lazy:
                direction = adam(g, b1, b2 or 2 ** (-total / HALF_LIFE))
                self.params[name][part] = p - 0.1 / (1 + self.count) * (direction + 0.3 * p)
        self.count, self.weight = self.count + 1, DECAY * self.weight + 1 - DECAY
        self.average = {
            k: DECAY * self.average[k] + (1 - DECAY) * p for k, p in self.params.items()
        }


@pytest.mark.parametrize(
    ("lazy", "by_tokens"),
    [(None, False), (None, True), ("leaf", False), ("row", True), ((0, 1), False)],
)
def test_random_operation_sequences_match_the_reference(lazy, by_tokens):
    def create_optimizer(b1=0.9, b2=0.9):
        def get_learning_rate(count):
            return 0.1 / (1 + count.astype(float))

        b2 = bc.half_life(HALF_LIFE) if by_tokens else b2
        adamw = bc.adamw(get_learning_rate, b1, b2, weight_decay=0.3, lazy=lazy)
        return bc.accumulate(
            bc.guard(optax.chain(adamw, bc.average_params(DECAY)), 2.0, spike=15), 3
        )

    @functools.partial(jax.jit, donate_argnums=1)
    def step_with_update(params, state, gradient, betas, **extra):
        return take_optax_step(create_optimizer(*betas), params, state, gradient, **extra)

    @functools.partial(jax.jit, donate_argnums=1)
    def step_with_apply_gradients(params, state, gradient, betas, **extra):
        return bc.apply_gradients(create_optimizer(*betas), gradient, state, params, **extra)

    reset, reindex, spikes = jax.jit(bc.reset), jax.jit(bc.reindex), 0
    for seed in range(10):
        rng, model = np.random.default_rng(seed), ReferenceModel(lazy)
        params, state, betas = PARAMS, create_optimizer().init(PARAMS), [0.5, 0.99]
        for _ in range(150):
            if rng.random() < 0.1:
                betas = np.float32(
                    [rng.choice([0, 0.5, 0.9]), rng.choice([0.5, 0.9, 0.999])]
                ).tolist()
            if rng.random() < 0.05:
                shapes = {"b": (), "w": {"row": (4, 1), (0, 1): (3,)}.get(lazy, ())}
                where = {k: rng.random(s) < (0.5 if lazy else 1) for k, s in shapes.items()}
                state = reset(state, where if lazy else None)
                model.reset(where)
            if rng.random() < 0.05:
                rows = rng.integers(4, size=4)
                params, state = (
                    params | {"w": params["w"][rows]},
                    reindex(state, {"b": None, "w": rows}),
                )
                model.reindex(rows)
            gradient = {
                "b": np.float32(rng.standard_normal(3) * (rng.random() < 0.4)),
                "w": np.float32(rng.standard_normal((4, 3)) * (rng.random((4, 1)) < 0.4)),
            }
            if rng.random() < 0.08:
                gradient["b"][1] = rng.choice([np.nan, np.inf] + [1e30] * (model.norms >= 20))
                spikes += gradient["b"][1] == np.float32(1e30)
            extra = {"weight": int(rng.choice([0, 0, 1, 7, 300])), "flush": rng.random() < 0.1}
            take_step = rng.choice([step_with_update, step_with_apply_gradients])
            params, state = take_step(params, state, gradient, betas, **extra)
            model.step(gradient, *extra.values(), betas[0], None if by_tokens else betas[1])
        assert bc.step_count(state) == model.count
        assert_close(params, model.params, atol=1e-5)
        assert_close(
            bc.averaged_params(state, params),
            optax.tree.scale(1 / model.weight, model.average),
            atol=1e-5,
        )
    assert spikes
