"""Compares 8-bit moments with those of torchao and bitsandbytes, against float32."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import bitsandbytes
import jax
import numpy as np
import torch
import torchao.optim

import optax_biascorr as bc

SHAPE = (64, 256)


def generate_noisy_gradients(steps):
    return np.random.default_rng(0).standard_normal((steps, *SHAPE), np.float32)


def generate_shrinking_gradients():
    gradients = generate_noisy_gradients(6000)
    gradients[1000:, :, ::2] /= 5
    return gradients


def generate_sparse_gradients():
    rng = np.random.default_rng(1)
    return generate_noisy_gradients(500) * np.float32(
        10 ** rng.uniform(-5, 5, SHAPE) * (rng.random((500, *SHAPE)) < 0.05)
    )


def run_jax_optimizer(dtype):
    def compute_updates(gradients, b2):
        tx = bc.adam(1.0, b2=b2, mu_dtype=dtype, nu_dtype=dtype)
        start = tx.init(gradients[0])
        return np.asarray(jax.lax.scan(lambda s, g: tx.update(g, s)[::-1], start, gradients)[1])

    return compute_updates


def run_torch_optimizer(kind):
    def compute_updates(gradients, b2):
        param, matched = torch.zeros(SHAPE, requires_grad=True), []
        optimizer = kind([param], lr=1.0, betas=(0.9, b2), eps=1e-8, weight_decay=0)
        for gradient in gradients:
            param.data.zero_()
            param.grad = torch.tensor(gradient)
            optimizer.step()
            matched.append(param.detach().numpy().copy())
        return np.stack(matched)

    return compute_updates


OPTIMIZERS = {
    "ours": run_jax_optimizer("int8"),
    "torchao": run_torch_optimizer(torchao.optim.AdamW8bit),
    "bitsandbytes": run_torch_optimizer(bitsandbytes.optim.AdamW8bit),
}


def main():
    cases = [
        (generate_noisy_gradients(3000), 0.999),
        (generate_shrinking_gradients(), 0.999),
        (generate_sparse_gradients(), 0.95),
    ]
    expected = [run_jax_optimizer(None)(*case) for case in cases]
    print(f"torchao {torchao.__version__}, bitsandbytes {bitsandbytes.__version__}\n")
    print("| | error in norm | mean size | after a fivefold fall | largest sparse step |")
    print("| --- | --- | --- | --- | --- |")
    for name, steps in OPTIMIZERS.items():
        pairs = [np.stack([steps(*case), e]) for case, e in zip(cases, expected, strict=True)]
        steady = pairs[0][:, -100:]
        ratios = [
            abs(steady).mean((1, 2, 3)),
            abs(pairs[1][:, -100:, :, ::2]).mean((1, 2, 3)),
            abs(pairs[2]).max((1, 2, 3)),
        ]
        error = np.linalg.norm(np.subtract(*steady)) / np.linalg.norm(steady[1])
        print(
            f"| {name} | {error:.1%} | {' | '.join(f'{a / b:.4g}' for a, b in ratios)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
