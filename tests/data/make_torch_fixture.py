"""Records real PyTorch runs in torch.json, so that the tests need no PyTorch.

Run it with the ``torch`` extra: ``python tests/data/make_torch_fixture.py``.
"""

import copy
import json
from pathlib import Path

import numpy as np

STEPS, SPLIT = 120, 20

RUNS = {
    "adam": ("Adam", {}),
    "adamw": ("AdamW", {"weight_decay": 0.1}),
    "coupled": ("Adam", {"weight_decay": 0.1}),
    "amsgrad": ("Adam", {"amsgrad": True}),
}


def generate_batches():
    return np.random.default_rng(0).standard_normal((STEPS, 8, 3)).astype(np.float32)


def train_model(kind, options, uneven=False, dtype="float32"):
    """Trains a two-layer network with a square kernel.

    Returns its params at three steps, and the optimizer state at the middle one. If ``uneven``, the
    biases have their own group and betas, ``hidden.bias`` is frozen, and ``out.weight`` is unfrozen
    at step 5.
    """
    import torch

    torch.manual_seed(0)
    dtype = getattr(torch, dtype)
    layers = {"hidden": torch.nn.Linear(3, 3), "out": torch.nn.Linear(3, 2)}
    model = torch.nn.ModuleDict(layers).to(dtype)
    named = list(model.named_parameters())
    groups = [{"params": named}]
    if uneven:
        groups = [{"params": named[1::2], "betas": (0.8, 0.9)}, {"params": named[::2]}]
        model.hidden.bias.requires_grad_(False)
    optimizer = getattr(torch.optim, kind)(groups, lr=0.01, betas=(0.9, 0.99), **options)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 63 / 64)

    weights, state = {}, None
    for step, x in enumerate([*torch.tensor(generate_batches(), dtype=dtype), None]):
        if step in (0, SPLIT, STEPS):
            weights[str(step)] = {name: p.tolist() for name, p in named}
        if step == SPLIT:
            state = copy.deepcopy(optimizer.state_dict())
        if x is not None:
            model.out.weight.requires_grad_(not uneven or step >= 5)
            optimizer.zero_grad()
            ((model.out(model.hidden(x).tanh()) - x[:, :2].sin()) ** 2).mean().backward()
            optimizer.step()
            schedule.step()
    return {"weights": weights, "state_dict": state}


if __name__ == "__main__":
    runs = {name: train_model(*settings) for name, settings in RUNS.items()}
    runs["uneven"] = train_model(*RUNS["adamw"], uneven=True)
    text = json.dumps(runs, default=lambda tensor: tensor.tolist())
    Path(__file__).with_name("torch.json").write_text(text + "\n")
