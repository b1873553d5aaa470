"""PyTorch with `torch.func.vmap` over the whole cohort, each client padded to the cohort's largest."""

import numpy as np
import torch
from torch.func import functional_call, grad, vmap

from contenders.torch_model import Model


def prepare(workload, clients, device="cpu"):
    model = Model(workload).to(device, memory_format=torch.contiguous_format)
    rng = np.random.default_rng(0)
    x, y = (torch.from_numpy(np.concatenate([c[name] for c in clients])).to(device) for name in "xy")
    sizes = np.array(workload.sizes)
    starts = np.cumsum(sizes) - sizes
    server = {name: p.detach() for name, p in model.named_parameters()}

    def loss(params, inputs, labels, mask):
        losses = torch.nn.functional.cross_entropy(functional_call(model, params, inputs), labels, reduction="none")
        return (losses * mask).sum() / mask.sum().clamp(min=1)

    gradients = vmap(grad(loss), randomness="different")

    def play(rounds):
        for _ in range(rounds):
            cohort = rng.choice(len(sizes), workload.cohort, replace=False)
            size, start = (torch.from_numpy(array[cohort, None]).to(device) for array in (sizes, starts))
            real = torch.arange(int(sizes[cohort].max()), device=device) < size
            rows = start + (torch.rand(real.shape, device=device) - 2.0 * real).argsort(dim=1) * real
            params = {name: p.expand(len(cohort), *p.shape).clone() for name, p in server.items()}
            for batch, mask in zip(rows.split(workload.batch, 1), real.split(workload.batch, 1), strict=True):
                step = gradients(params, x[batch], y[batch].long(), mask)
                torch._foreach_add_(list(params.values()), list(step.values()), alpha=-workload.learning_rate)
            server.update({name: torch.tensordot(size[:, 0] / size.sum(), p, 1) for name, p in params.items()})
        assert next(iter(server.values())).isfinite().all().item()  # It also waits for a GPU.

    return play
