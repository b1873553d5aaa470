"""Which score matters, and which way is up. This module must not import JAX."""

import re
from collections.abc import Collection

from fedjax_lib.experiment.stored.json_files import Row

_MAIN_METRICS = {"accuracy": ".1%", "return": ".4g", "loss": ".4g"}
_LOWER_IS_BETTER = {
    "loss", "error", "mse", "rmse", "mae", "perplexity", "success", "std", "gap", "forgetting", "epsilon", "distance",
}  # fmt: skip
_SHOWN_IF_PRIVATE = re.compile(
    r"(global|personal|held_out)_(?!train_loss).+|forgetting|epsilon|clip_bound|noise_multiplier"
)


def main_score_among(names: Collection[str], personalised: bool) -> str:
    """The accuracy, or else the return or the loss: of the clients' own models if `personalised`."""
    forms = ("personal_{}_mean", "global_{}") if personalised else ("global_{}", "personal_{}_mean")
    candidates = (form.format(metric) for metric in _MAIN_METRICS for form in forms)
    return next((name for name in candidates if name in names), "train_loss")


def higher_is_better(score: str) -> bool:
    return _LOWER_IS_BETTER.isdisjoint(score.split("_"))


def is_shown_if_private(name: str) -> bool:
    """Whether a private run's metric may leave its folder round by round. The others show who was in a round."""
    return _SHOWN_IF_PRIVATE.fullmatch(name) is not None


def headline(scores: Row) -> str:
    """The main scores in a few words, with epsilon and a backdoor's success; empty if `scores` has none."""
    scores = {name: float("nan") if value is None else value for name, value in scores.items()}
    risks = [f"epsilon {_epsilon(scores['epsilon'])} at delta {scores['delta']:.3g}"] if "epsilon" in scores else []
    if (success := scores.get("global_backdoor_success", scores.get("personal_backdoor_success_pooled"))) is not None:
        risks.append(f"backdoor success {success:.1%}")
    for metric, style in _MAIN_METRICS.items():
        labels = {
            f"global_{metric}": f"global {metric}",
            f"personal_{metric}_mean": f"personal {metric}",
            f"personal_{metric}_worst_tenth": "worst tenth",
            f"held_out_{metric}_mean": "held-out clients",
        }
        if scores.get("clients") == 1 and f"global_{metric}" in scores and not scores.get("personalised"):
            labels = {f"global_{metric}": metric}
        if parts := [f"{label} {scores[name]:{style}}" for name, label in labels.items() if name in scores]:
            return ", ".join(parts + risks)
    return ", ".join(risks)


def closing_line(summary: Row) -> str:
    """How a run that has a model ended, and what that model scores."""
    verb = "Stopped early after" if summary["status"] == "stopped" else "Finished"
    line = f"{verb} {summary['rounds']} rounds"
    if "best_round" in summary:
        line += f", and kept the model of round {summary['best_round']}"
    scores = headline(summary | summary.get("test", {}))
    return f"{line}. On test data: {scores}." if scores else f"{line}."


def _epsilon(value: float) -> str:
    """JSON holds an infinite one as null."""
    return f"{value:.3g}".replace("nan", "inf")
