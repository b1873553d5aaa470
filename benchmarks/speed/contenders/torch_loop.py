"""A tight PyTorch loop: one model, fused updates, no optimiser object and no data loader."""

import numpy as np
import torch

from contenders.torch_model import Model


def as_tensors(clients, device):
    return [(torch.from_numpy(c["x"]).to(device), torch.from_numpy(c["y"]).long().to(device)) for c in clients]


def play_round(model, clients, orders, workload):
    """One round on `clients`, each visiting its examples in its order."""
    params = list(model.parameters())
    server = [p.detach().clone() for p in params]
    change = [torch.zeros_like(p) for p in params]
    total = sum(len(y) for _, y in clients)
    for (x, y), order in zip(clients, orders, strict=True):
        for inputs, labels in zip(x[order].split(workload.batch), y[order].split(workload.batch), strict=True):
            gradients = torch.autograd.grad(torch.nn.functional.cross_entropy(model(inputs), labels), params)
            with torch.no_grad():
                torch._foreach_add_(params, gradients, alpha=-workload.learning_rate)
        with torch.no_grad():
            torch._foreach_add_(change, params, alpha=len(y) / total)
            torch._foreach_copy_(params, server)
    with torch.no_grad():
        torch._foreach_copy_(params, change)


def prepare(workload, clients, threads=None, device="cpu", channels_last=True):
    if threads:
        torch.set_num_threads(threads)
    model = Model(workload, channels_last).to(device)
    clients = as_tensors(clients, device)
    rng = np.random.default_rng(0)

    def play(rounds):
        for _ in range(rounds):
            cohort = [clients[k] for k in rng.choice(len(clients), workload.cohort, replace=False)]
            play_round(model, cohort, [torch.randperm(len(y), device=device) for _, y in cohort], workload)
        assert next(model.parameters()).isfinite().all().item()  # It also waits for a GPU.

    return play


def replay(workload, clients, record, device="cpu"):
    """The distance from the recorded final weights, relative to how far those moved."""
    model = Model(workload).to(device)
    clients = as_tensors(clients, device)

    def recorded(moment):
        for name, layer in model.layers.items():
            flax_names = {"weight": "scale" if isinstance(layer, torch.nn.GroupNorm) else "kernel", "bias": "bias"}
            for part, _ in layer.named_parameters():
                array = torch.from_numpy(record[f"{moment}/{name}/{flax_names[part]}"])
                yield array.permute(3, 2, 0, 1) if array.ndim == 4 else array.t()

    with torch.no_grad():
        torch._foreach_copy_(list(model.parameters()), [tensor.to(device) for tensor in recorded("start")])
    for cohort, orders in zip(record["cohorts"], record["orders"], strict=True):
        orders = [torch.from_numpy(order[order >= 0]).long().to(device) for order in orders]
        play_round(model, [clients[k] for k in cohort], orders, workload)
    start, end, ours = (
        torch.cat([tensor.detach().cpu().reshape(-1) for tensor in tensors])
        for tensors in (recorded("start"), recorded("end"), model.parameters())
    )
    return float((ours - end).norm() / (end - start).norm())
