"""The benchmark workloads, each with its Optax baselines."""

import dataclasses
import functools
from collections.abc import Callable
from dataclasses import replace

import jax
import jax.numpy as jnp
import optax

import optax_biascorr as bc

RATE = optax.cosine_decay_schedule(1e-3, 10**6)
MICROBATCHES = 8
BF16 = jnp.bfloat16
INT8 = {"mu_dtype": "int8", "nu_dtype": "int8"}


def take_optax_step(tx, gradients, state, params):
    updates, state = tx.update(gradients, state, params)
    return optax.apply_updates(params, updates), state


@dataclasses.dataclass(frozen=True)
class StepConfig:
    """One implementation of an optimizer update."""

    tx: optax.GradientTransformation
    step: Callable = take_optax_step
    gradient: Callable = jax.value_and_grad  # for trees that have a loss
    calls: int = 1  # each with its fraction of the batch
    flushes: bool = False  # whether the last call is marked by a static argument
    fuses: bool = False  # whether fuse_update replaces gradient and step

    def take_step(self, loss, params, state, batch, **keywords):
        """Returns the new params, the new state and the loss."""
        if self.fuses:
            return bc.fuse_update(loss, self.tx)(params, state, batch)
        value, gradients = self.gradient(loss)(params, batch)
        return *self.step(self.tx, gradients, state, params, **keywords), value

    def get_keywords(self):
        """Returns one entry per call."""
        return [{"flush": n == 1} if self.flushes else {} for n in range(self.calls, 0, -1)]


configure_biascorr = functools.partial(StepConfig, step=bc.apply_gradients)


def configure_fused(layer_count, offload=False):
    guarded = bc.guard(bc.adamw(RATE, **INT8), (layer_count + 1) ** -0.5)
    return StepConfig(bc.map_layers(guarded, "layers", offload=offload), fuses=True)


def add_clipping(tx):
    return optax.chain(optax.clip_by_global_norm(1.0), tx)


def scan_gradient(loss, dtype=jnp.float32):
    """Returns a function that averages the gradients by a scan over the microbatches."""

    def compute_gradient(params, rows):
        def add_microbatch(total, microbatch):
            return optax.tree.add(total, jax.value_and_grad(loss)(params, microbatch)), None

        microbatches = rows.reshape(-1, MICROBATCHES, rows.shape[-1]).swapaxes(0, 1)
        zeros = 0.0, optax.tree.zeros_like(params, dtype)
        return optax.tree.scale(
            1 / MICROBATCHES, jax.lax.scan(add_microbatch, zeros, microbatches)[0]
        )

    return compute_gradient


def configure_two_functions(tx):
    """One jitted function adds a microbatch's gradient, and the other also updates."""

    def apply_step(_, gradients, state, params, flush):
        total = optax.tree.add(state[0], gradients)
        if not flush:
            return params, (total, state[1])
        params, inner = take_optax_step(
            tx, optax.tree.scale(1 / MICROBATCHES, total), state[1], params
        )
        return params, (optax.tree.zeros_like(total), inner)

    with_total = tx._replace(init=lambda params: (optax.tree.zeros_like(params), tx.init(params)))
    return StepConfig(with_total, apply_step, calls=MICROBATCHES, flushes=True)


def configure_param_average(tx):
    def apply_step(_, gradients, state, params):
        params, inner = take_optax_step(tx, gradients, state[1], params)
        wide = optax.tree.cast(params, jnp.float32)
        return params, (optax.incremental_update(wide, state[0], 0.001), inner)

    def init(params):
        wide = optax.tree.cast(params, jnp.float32)
        return optax.tree.zeros_like(wide), tx.init(wide)

    return StepConfig(tx._replace(init=init), apply_step)


def get_last_two_axes(params):
    return jax.tree.map(lambda _: optax.contrib.MuonDimensionNumbers(-2, -1), params)


@dataclasses.dataclass
class Workload:
    """``baselines`` maps names to Optax configurations. The fastest one is reported."""

    candidate: StepConfig
    baselines: dict[str, StepConfig]
    dtype: type = jnp.float32  # of the params in this library's configuration
    baseline_dtype: type = jnp.float32


ADAMW = {"adamw": StepConfig(optax.adamw(RATE))}
CLIPPED = add_clipping(optax.adamw(RATE))
FINITE = optax.apply_if_finite(CLIPPED, 10)
_skipping = functools.partial(optax.MultiSteps, should_skip_update_fn=optax.skip_not_finite)
SKIPPING = {
    "apply_if_finite": StepConfig(FINITE),
    "skip_not_finite": StepConfig(_skipping(CLIPPED, 1)),
}
ACCUMULATION_BASELINES = {
    "two functions": configure_two_functions(FINITE),
    "MultiSteps": StepConfig(_skipping(CLIPPED, MICROBATCHES), calls=MICROBATCHES),
}
# These only clip. Skipping non-finite gradients would make them slower.
WHOLE_STEP_BASELINES = {
    "scan": StepConfig(CLIPPED, gradient=scan_gradient),
    "two functions": configure_two_functions(CLIPPED),
    "MultiSteps": StepConfig(optax.MultiSteps(CLIPPED, MICROBATCHES), calls=MICROBATCHES),
}
MUON = {
    "muon": StepConfig(optax.contrib.muon(RATE, muon_weight_dimension_numbers=get_last_two_axes))
}
AVERAGE = {"incremental_update": configure_param_average(optax.adamw(RATE))}

GUARDED, GUARDED_INT8 = (bc.guard(bc.adamw(RATE, **options), 1.0) for options in ({}, INT8))
AVERAGED = configure_biascorr(optax.chain(bc.adamw(RATE), bc.average_params(0.999)))
WINDOW = configure_biascorr(bc.accumulate(GUARDED, MICROBATCHES), calls=MICROBATCHES)
accumulate_gradient = functools.partial(bc.value_and_grad, microbatches=MICROBATCHES)
create_muon = functools.partial(bc.muon, RATE, weight_dimension_numbers=get_last_two_axes)

WORKLOADS = {
    "whole step": Workload(
        configure_biascorr(GUARDED, gradient=accumulate_gradient), WHOLE_STEP_BASELINES
    ),
    "low-memory step": Workload(
        configure_biascorr(
            GUARDED_INT8, gradient=functools.partial(accumulate_gradient, dtype=BF16)
        ),
        WHOLE_STEP_BASELINES,
        BF16,
    ),
    "adamw": Workload(configure_biascorr(bc.adamw(RATE)), ADAMW),
    "guard": Workload(configure_biascorr(GUARDED), SKIPPING),
    "spike": Workload(configure_biascorr(bc.guard(bc.adamw(RATE), 1.0, spike=6)), SKIPPING),
    "accumulate": Workload(WINDOW, ACCUMULATION_BASELINES),
    "accumulate with flush": Workload(
        replace(WINDOW, tx=bc.accumulate(GUARDED), flushes=True), ACCUMULATION_BASELINES
    ),
    "bf16 accumulator": Workload(
        replace(WINDOW, tx=bc.accumulate(GUARDED, MICROBATCHES, dtype=BF16)), ACCUMULATION_BASELINES
    ),
    "bf16 moments": Workload(
        configure_biascorr(bc.adamw(RATE, mu_dtype=BF16, nu_dtype=BF16)),
        {"adamw, bf16 mu": StepConfig(optax.adamw(RATE, mu_dtype=BF16))} | ADAMW,
    ),
    "bf16 throughout": Workload(
        configure_biascorr(bc.adamw(RATE, mu_dtype=BF16, nu_dtype=BF16)), ADAMW, BF16, BF16
    ),
    "int8 moments": Workload(configure_biascorr(bc.adamw(RATE, **INT8)), ADAMW),
    "int8 with guard": Workload(
        configure_biascorr(GUARDED_INT8), {"clipping": StepConfig(CLIPPED)}, BF16
    ),
    "muon": Workload(configure_biascorr(create_muon()), MUON),
    "int8 muon": Workload(configure_biascorr(create_muon(mu_dtype="int8")), MUON),
    "track_mean": Workload(
        configure_biascorr(bc.track_mean(0.9)), {"ema": StepConfig(optax.ema(0.9))}
    ),
    "half_life": Workload(configure_biascorr(bc.adamw(RATE, b2=bc.half_life(1e7))), ADAMW),
    "averaged": Workload(AVERAGED, AVERAGE),
    "averaged bf16": Workload(AVERAGED, AVERAGE, BF16, BF16),
    "lazy leaf": Workload(configure_biascorr(bc.adamw(RATE, lazy="leaf")), ADAMW),
    "lazy row": Workload(configure_biascorr(bc.adamw(RATE, lazy="row")), ADAMW),
    "lazy column": Workload(configure_biascorr(bc.adamw(RATE, lazy=(-1,))), ADAMW),
}
