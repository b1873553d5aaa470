"""PyTorch with all of a client's work in one CUDA graph, and several clients at once on streams of their own.

A graph has fixed shapes, so there is one for each number of steps, and only a client's last batch is padded. That
rules out BatchNorm. The host never waits within a round. On a CPU the same functions are called in place of replays.
"""

import copy
import heapq
from functools import partial

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from contenders import torch_loop
from contenders.torch_model import Model

PADDING = -100
"""The label of the row that pads batches, which the loss leaves out of its mean."""
_ALIGNMENT = 64  # In floats. cuBLAS and cuDNN have faster kernels for aligned weights.
_WARM_UPS = 3


def flatten(model):
    """Move the model's weights into one vector, so that one kernel resets them and one adds them up."""
    params = list(model.parameters())
    lengths = [-(-p.numel() // _ALIGNMENT) * _ALIGNMENT for p in params]
    vector = params[0].new_zeros(sum(lengths))
    for p, part in zip(params, vector.split(lengths), strict=True):
        p.data = part.as_strided(p.shape, p.stride()).copy_(p.detach())
    return vector


class Lane:
    """A stream with its own copy of the model. It trains one client after another, and sums their weighted models."""

    def __init__(self, simulator, total):
        self.workload = simulator.workload
        self.x = simulator.x
        self.y = simulator.y
        self.server = simulator.server
        self.model = copy.deepcopy(simulator.model)
        self.total = total
        self.stream = simulator.backend.Stream()
        self.weights = flatten(self.model)
        self.params = list(self.model.parameters())
        self.rows = torch.zeros(simulator.most_rows, dtype=torch.long, device=self.x.device)
        counts = np.unique(simulator.steps).tolist()
        self.work = {steps: partial(self.train, steps) for steps in counts}
        if self.x.is_cuda:
            self.capture()

    def train(self, steps):
        """Train on the examples in `rows`, from the server's model."""
        batch = self.workload.batch
        x, y = (column.index_select(0, self.rows[: steps * batch]) for column in (self.x, self.y))
        self.weights.copy_(self.server)
        for inputs, labels in zip(x.split(batch), y.split(batch), strict=True):
            gradients = torch.autograd.grad(
                cross_entropy(self.model(inputs), labels, ignore_index=PADDING), self.params
            )
            with torch.no_grad():
                torch._foreach_add_(self.params, gradients, alpha=-self.workload.learning_rate)
        self.total.addcmul_(self.weights, (y != PADDING).sum(dtype=self.total.dtype))

    def capture(self):
        """Replace each function of `work` with a replay.

        The graphs share their scratch memory, since they run one at a time and leave no result in it.
        """
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            for _ in range(_WARM_UPS):  # cuDNN chooses its kernels now, which it cannot do during a capture.
                self.train(1)
        pool = torch.cuda.graph_pool_handle()
        for steps in sorted(self.work, reverse=True):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool=pool, stream=self.stream, capture_error_mode="thread_local"):
                self.train(steps)
            self.work[steps] = graph.replay
        torch.cuda.synchronize()


class Simulator:
    """`model` holds the server's weights."""

    def __init__(self, workload, clients, model, device, streams):
        self.workload = workload
        self.model = model
        self.backend = torch.get_device_module(device)
        self.sizes = np.array(workload.sizes)
        self.server = flatten(model)
        self.starts = np.cumsum(self.sizes) - self.sizes
        self.steps = -(-self.sizes // workload.batch)
        self.most_rows = int(self.steps.max()) * workload.batch
        padding = {"x": np.zeros((1, *workload.input_shape), np.float32), "y": np.array([PADDING], np.int64)}
        self.x, self.y = (
            torch.from_numpy(np.concatenate([each[name] for each in (*clients, padding)])).to(device) for name in "xy"
        )
        self.totals = self.server.new_zeros((min(streams, workload.cohort), len(self.server)))
        self.lanes = [Lane(self, total) for total in self.totals]

    def play_round(self, cohort, orders):
        """One round on the clients with these ids, each visiting its examples in its order."""
        table = self.rows_of(cohort, orders)
        main = self.backend.current_stream()
        self.totals.zero_()
        for lane in self.lanes:
            lane.stream.wait_stream(main)
        # The longest client goes first, each to the lane with the fewest steps so far.
        steps = self.steps[cohort].tolist()
        loads = [(0, index) for index in range(len(self.lanes))]
        for place in sorted(range(len(cohort)), key=steps.__getitem__, reverse=True):
            load, index = loads[0]
            heapq.heapreplace(loads, (load + steps[place], index))
            lane = self.lanes[index]
            with self.backend.stream(lane.stream):
                lane.rows.copy_(table[place])
                lane.work[steps[place]]()
        for lane in self.lanes:
            main.wait_stream(lane.stream)
        torch.div(self.totals.sum(dim=0), int(self.sizes[cohort].sum()), out=self.server)

    def rows_of(self, cohort, orders):
        """For each client the rows of the data that it visits, and then the padding's. They travel in one copy."""
        table = torch.empty((len(cohort), self.most_rows), dtype=torch.long, pin_memory=self.x.is_cuda)
        rows = table.numpy()
        rows.fill(len(self.y) - 1)
        for own, client, order in zip(rows, cohort, orders, strict=True):
            own[: len(order)] = self.starts[client] + order
        return table.to(self.x.device, non_blocking=True)


def draw_round(workload, rng):
    cohort = rng.choice(len(workload.sizes), workload.cohort, replace=False)
    return cohort, [rng.permutation(workload.sizes[client]) for client in cohort]


def prepare(workload, clients, device="cpu", streams=1, channels_last=True):
    simulator = Simulator(workload, clients, Model(workload, channels_last).to(device), device, streams)
    rng = np.random.default_rng(0)

    def play(rounds):
        for _ in range(rounds):
            simulator.play_round(*draw_round(workload, rng))
        assert simulator.server.isfinite().all().item()  # It also waits for a GPU.

    return play


def distance_from_loop(workload, clients, device="cpu", streams=1):
    """The distance from the eager loop's weights after the same rounds, relative to how far those moved.

    Both run in float64, since in float32 one ReLU that rounds to its other side can hide a small fault.
    """

    def weights(model):
        return torch.cat([p.detach().reshape(-1) for p in model.parameters()])

    torch.manual_seed(0)
    clients = [{**each, "x": each["x"].astype(np.float64)} for each in clients]
    rng = np.random.default_rng(0)
    eager = Model(workload).to(device, torch.float64)
    tensors = torch_loop.as_tensors(clients, device)
    simulator = Simulator(workload, clients, copy.deepcopy(eager), device, streams)
    start = weights(eager)
    for _ in range(workload.rounds):
        cohort, orders = draw_round(workload, rng)
        simulator.play_round(cohort, orders)
        orders = [torch.from_numpy(order).to(device) for order in orders]
        torch_loop.play_round(eager, [tensors[client] for client in cohort], orders, workload)
    return float((weights(simulator.model) - weights(eager)).norm() / (weights(eager) - start).norm())
