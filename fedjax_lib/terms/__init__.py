"""Additions to the clients' loss. A method takes them as `terms=[...]`, and gains whatever state they need."""

from fedjax_lib.core.step.solver import proximal
from fedjax_lib.terms.contrast import model_contrastive
from fedjax_lib.terms.distillation import not_true_distillation
from fedjax_lib.terms.prototypes import prototype_contrastive

__all__ = ["model_contrastive", "not_true_distillation", "prototype_contrastive", "proximal"]
