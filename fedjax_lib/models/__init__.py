"""Ready models. They are ordinary Flax linen modules, and get no speed that yours would not."""

from fedjax_lib.models.basic import CNN, MLP, Linear
from fedjax_lib.models.hypernetwork import Hypernetwork, mlp_hypernetwork

MODELS = {"linear": Linear, "mlp": MLP, "cnn": CNN}

__all__ = ["CNN", "MLP", "MODELS", "Hypernetwork", "Linear", "mlp_hypernetwork"]
