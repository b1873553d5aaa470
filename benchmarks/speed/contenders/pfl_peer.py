"""Apple's pfl on PyTorch, with tensors made in advance and no evaluation after the first round."""

import contextlib
import io

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.data.sampling import get_user_sampler
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel

from contenders.torch_loop import as_tensors
from contenders.torch_model import Model


class Scored(Model):
    def loss(self, x, y):
        return torch.nn.functional.cross_entropy(self(x), y)

    def metrics(self, x, y):
        return {}


def prepare(workload, clients, threads):
    torch.set_num_threads(threads)
    module = Scored(workload)
    tensors = as_tensors(clients, "cpu")
    model = PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), 1.0))
    data = FederatedDataset(lambda k: Dataset(tensors[k]), get_user_sampler("random", list(range(len(clients)))))
    backend = SimulatedBackend(data, data)
    training = NNTrainHyperParams(
        local_num_epochs=1, local_learning_rate=workload.learning_rate, local_batch_size=workload.batch
    )

    def play(rounds):
        schedule = NNAlgorithmParams(
            rounds, evaluation_frequency=10**9, train_cohort_size=workload.cohort, val_cohort_size=0
        )
        with contextlib.redirect_stdout(io.StringIO()):
            FederatedAveraging().run(
                schedule,
                backend,
                model,
                training,
                NNEvalHyperParams(local_batch_size=None),
                send_metrics_to_platform=False,
            )

    return play
