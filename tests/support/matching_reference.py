"""FedMA for sigmoid MLPs in NumPy and SciPy, from the papers' formulas. Its layers really change shape."""

import numpy as np
from scipy.optimize import linear_sum_assignment
from scipy.special import expit, softmax


def best_assignment(units, groups, clients, gamma, noise, variance, mean):
    """The best column for each unit. `groups` lists each global unit's members; later columns are new units."""

    def term(members):
        return np.sum((mean / variance + sum(members) / noise) ** 2) / (1 / variance + len(members) / noise)

    gains = [
        [term([*group, unit]) - term(group) + 2 * np.log(len(group) / (clients - len(group))) for group in groups]
        + [term([unit]) - term([]) + 2 * np.log(gamma / clients) - 2 * np.log(r + 1) for r in range(len(units))]
        for unit in units
    ]
    return linear_sum_assignment(gains, maximize=True)[1]


def match(all_units, **prior):
    """Clients join in order. Returns each client's assignment, and the members of each global unit."""
    groups, assignments = [], []
    for units in all_units:
        columns, known = best_assignment(units, groups, len(all_units), **prior), len(groups)
        for row, unit in enumerate(units):
            if columns[row] >= known:
                columns[row] = len(groups)
                groups.append([])
            groups[columns[row]].append(unit)
        assignments.append(columns)
    return assignments, groups


def activations(layers, x):
    """A layer is one matrix, with the biases as its last row."""
    seen = [x]
    for layer in layers[:-1]:
        seen.append(expit(seen[-1] @ layer[:-1] + layer[-1]))
    return [*seen, seen[-1] @ layers[-1][:-1] + layers[-1][-1]]


def train(layers, client, frozen, steps, rate, decay):
    layers = list(layers)
    for _ in range(steps):
        *seen, logits = activations(layers, client["x"].astype(float))
        error = (softmax(logits, axis=1) - np.eye(logits.shape[1])[client["y"]]) / len(logits)
        for index in reversed(range(frozen, len(layers))):
            gradient = np.vstack([seen[index].T @ error, error.sum(axis=0)])
            error = error @ layers[index][:-1].T * seen[index] * (1 - seen[index])
            layers[index] = layers[index] - rate * (gradient + decay * layers[index])
    return layers


def one_pass(networks, clients, schedule, bias_mean, **prior):
    """The global layers, and each client's slice of them. `schedule` has (steps, rate, decay) for each round."""
    networks, fused, assignments = [list(network) for network in networks], [], []
    for index, work in enumerate(schedule):
        networks = [train(network, client, index, *work) for network, client in zip(networks, clients, strict=True)]
        if index == len(schedule) - 1:
            break
        mean = np.append(np.zeros(len(networks[0][index]) - 1), bias_mean)
        slots, groups = match([network[index].T for network in networks], mean=mean, **prior)
        fused.append(np.array([np.mean(group, axis=0) for group in groups]).T)
        assignments.append(slots)
        for network, own in zip(networks, slots, strict=True):
            moved = np.zeros((len(groups) + 1, network[index + 1].shape[1]))
            moved[[*own, -1]] = network[index + 1]
            network[index : index + 2] = fused[-1], moved

    counts = np.array([np.bincount(client["y"], minlength=networks[0][-1].shape[1]) for client in clients], float)
    counts[:, counts.sum(axis=0) == 0] = 1
    fused.append(sum(network[-1] * own for network, own in zip(networks, counts / counts.sum(axis=0), strict=True)))

    def sliced(client):
        units = [range(len(fused[0]) - 1), *(slots[client] for slots in assignments), range(fused[-1].shape[1])]
        return [layer[[*units[i], -1]][:, units[i + 1]] for i, layer in enumerate(fused)]

    return fused, [sliced(client) for client in range(len(clients))]
