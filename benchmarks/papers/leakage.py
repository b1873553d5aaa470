"""What gradient inversion recovers of eight MNIST digits, with and without DP: a table, and docs/leakage.png.

The model is an untrained MLP of 784-64-10. A single example's label is read from the change; a batch's are known.
"""

from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from PIL import Image

import fedjax_lib as fj
from fedjax_lib import algorithms, datasets, models, privacy

DIGITS = 8
RATE = 0.1
KEY = jax.random.key(0)
TASK = fj.classification(models.MLP(10, (64,)))
# The noise multiplier, if there is DP; a client's examples; and its steps, among which they are divided.
CASES = {
    "No DP": (None, 1, 1),
    "No DP, a batch of 8": (None, 8, 1),
    "No DP, 4 steps of 2": (None, 8, 4),
    "Clipping alone": (0.0, 1, 1),
    "DP, z = 0.01": (0.01, 1, 1),
    "DP, z = 0.1": (0.1, 1, 1),
    "DP, z = 1": (1.0, 1, 1),
}

released_change = jax.jit(privacy.released_change, static_argnums=0)


@jax.jit
def invert(model: dict, gradient: dict, labels: jax.Array) -> jax.Array:
    return privacy.invert(TASK, model, gradient, labels, (28, 28, 1), key=KEY)


def attack(x: np.ndarray, y: np.ndarray, noise: float | None, examples: int, steps: int) -> tuple:
    """Each digit's ratio and its recovered image, and the epsilon of one round."""
    data = datasets.from_flat({"x": x, "y": y}, [examples] * (DIGITS // examples))
    stages = [] if noise is None else [privacy.central(clip=0.1, noise_multiplier=noise)]
    algorithm = algorithms.fedavg(TASK, RATE, uplink=stages)
    state = algorithm.init(KEY, data)
    results = []
    for client in range(data.num_clients):
        key = jax.random.key(client)
        own = data.train.client(client)
        cohort = fj.make_cohort(data, [client], key=key, batch_size=examples // steps)
        gradient = fj.trees.scale(released_change(algorithm, state, cohort), -1)
        labels = own["y"] if examples > 1 else privacy.read_label(gradient["head"]["bias"])[None]
        results.append(privacy.psnr(invert(algorithm.global_model(state), gradient, labels), own["x"]))
    spent = algorithm.report(jax.jit(algorithm.round)(state, cohort), data)["epsilon"] if noise else np.inf
    return *map(np.concatenate, zip(*results, strict=True)), spent


def draw(rows: dict[str, np.ndarray], path: Path) -> None:
    figure = Figure(figsize=(5.6, 0.45 * len(rows)))
    axes = figure.add_axes((0.36, 0, 0.64, 1), frame_on=False, xticks=[])
    axes.imshow(np.vstack([np.hstack(images[..., 0]) for images in rows.values()]), cmap="gray_r", vmin=0, vmax=1)
    axes.set_yticks(28 * np.arange(len(rows)) + 14, rows)
    axes.tick_params(length=0)
    figure.savefig(path, dpi=62)
    Image.open(path).convert("L").save(path, optimize=True)


if __name__ == "__main__":
    train = datasets.mnist().train
    chosen = [np.argmax(train["y"] == digit) for digit in range(DIGITS)]
    x = (train["x"][chosen] / 255).astype(np.float32)
    y = train["y"][chosen].astype(np.int32)
    rows = {"The clients' digits": x}
    guess, _ = privacy.psnr(np.broadcast_to(train["x"].mean(axis=0) / 255, x.shape), x)
    print(f"| Case | Epsilon | PSNR (dB) |\n|---|---|---|\n| The mean image | | {guess.mean():.1f} |")
    for name, case in CASES.items():
        ratios, rows[name], spent = attack(x, y, *case)
        print(f"| {name} | {spent:.4g} | {ratios.mean():.1f} ± {ratios.std(ddof=1):.1f} |", flush=True)
    draw(rows, Path(__file__).parents[2] / "docs/leakage.png")
