"""How metrics are named, and how names and numbers are put to a reader."""

import math
import re

from fedjax_lib.experiment.stored.scores import NAMES

MISSING = "\N{EN DASH}"

_SCORE = re.compile(r"(?:global|personal|held_out)_(.+?)(?:_(?:mean|std|pooled|worst_tenth))?")
_FROM_TRAINING = ("train_loss", "_diverged")
_SHARES = {"accuracy", "recall", "f1", "success"}
_PHRASES = {
    r"personal_(.+)_mean": r"personal \1",
    r"personal_(.+)_worst_tenth": r"\1, worst tenth",
    r"held_out_(.+)_mean": r"held-out \1",
    r"held_out_(.+)_(std|pooled|worst_tenth)": r"held-out \1, \2",
    r"personal_(.+)_(std|pooled)": r"personal \1, \2",
    r"(.*)train_loss": r"\1training loss",
    "bytes_down": "sent to clients",
    "bytes_up": "sent from clients",
    r"bytes_(.+)": r"sent: \1",
    "replies": "usable replies",
    "dropouts": "dropped out",
    "rejected": "not finite",
    "applied": "round applied",
    "steps": "local steps",
}
_SPELT_OTHERWISE = re.compile(rf"(?<![^\W_])(?:{'|'.join(NAMES)})(?![^\W_])")
_BYTE_UNITS = ("B", "kB", "MB", "GB", "TB", "PB")
# Controls, halves of surrogate pairs, overrides of the writing direction, and what XML forbids.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def metric_of(score: str) -> str | None:
    """The task's metric behind a score, such as "accuracy"; None for what is measured in training."""
    match = _SCORE.fullmatch(score)
    return match[1] if match and not score.endswith(_FROM_TRAINING) else None


def forms_of(metric: str) -> list[str]:
    """The scores of the global model, of the mean client, and of the worst tenth of clients."""
    return [f"global_{metric}", f"personal_{metric}_mean", f"personal_{metric}_worst_tenth"]


def is_share(name: str) -> bool:
    """Whether a metric is shown in percent."""
    return not _SHARES.isdisjoint(name.split("_"))


def words(name: str) -> str:
    phrases = (match.expand(phrase) for pattern, phrase in _PHRASES.items() if (match := re.fullmatch(pattern, name)))
    return _SPELT_OTHERWISE.sub(lambda found: NAMES[found[0]], next(phrases, name)).replace("_", " ")


def heading(name: str) -> str:
    return capital(words(name)) + unit(name)


def unit(name: str) -> str:
    return " (%)" if is_share(name) else ""


def capital(text: str) -> str:
    return text[:1].upper() + text[1:]


def plain(text: object) -> str:
    """One line that any format and any terminal can hold."""
    return _UNPRINTABLE.sub(lambda found: " " if found[0].isspace() else "\N{REPLACEMENT CHARACTER}", str(text))


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def number(value: float) -> str:
    if not math.isfinite(value):
        return MISSING if math.isnan(value) else "\N{INFINITY}"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e9 else f"{value:.4g}"


def epsilon(value: float, is_private: bool) -> str:
    return number(value) + (" (NOT private)" if not is_private else "")


def estimate(name: str, mean: float, deviation: float = math.nan) -> str:
    """A mean, with its deviation to the same decimal place. A share is in percent, without the sign."""
    if is_share(name) and math.isfinite(mean):
        mean = 100 * mean
        deviation = 100 * deviation
        style = ".1f"
    elif math.isfinite(deviation) and 1e-3 <= (size := max(abs(mean), deviation)) < 1e6:
        style = f",.{max(0, 2 - math.floor(math.log10(size)))}f"
    else:
        return number(mean) if math.isnan(deviation) else f"{mean:.3g} ± {deviation:.1g}"
    return f"{mean:{style}}" + ("" if math.isnan(deviation) else f" ± {deviation:{style}}")


def amount(name: str, value: float) -> str:
    return f"{100 * value:.6g}%" if is_share(name) else f"{value:.6g}"


def byte_unit(count: float) -> tuple[float, str]:
    """The size and the name of the unit that suits so many bytes."""
    power = min(int(math.log10(max(float(f"{count:.3g}"), 1))) // 3, len(_BYTE_UNITS) - 1)
    return 1000.0**power, _BYTE_UNITS[power]


def byte_count(count: float) -> str:
    if math.isnan(count):
        return MISSING
    size, symbol = byte_unit(count)
    return f"{count / size:.3g} {symbol}"


def setting(value: object) -> str:
    """A config's value, as the command line takes it."""
    if isinstance(value, list | tuple):
        return ",".join(map(setting, value))
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
