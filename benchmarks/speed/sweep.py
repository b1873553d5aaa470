"""A sweep of 32 learning rates on the default experiment, beside the same 32 runs made one by one.

Both start without compiled programs, and the single runs keep theirs for one another. The sweep draws its report, and
the single runs are spared theirs. It also prints how far their results lie apart.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import fedjax_lib as fj


def seconds_of(cache, *arguments):
    started = time.perf_counter()
    command = [sys.executable, "-P", "-m", "fedjax_lib", *map(str, arguments)]
    subprocess.run(command, check=True, capture_output=True, env=os.environ | {"FEDJAX_LIB_CACHE": str(cache)})
    return time.perf_counter() - started


with tempfile.TemporaryDirectory() as temporary:
    folder = Path(temporary)
    rates = "algorithm.learning_rate=log:0.003:0.3:32"
    together = seconds_of(folder / "first cache", "sweep", "--vary", rates, "--out", folder / "sweep")
    print(f"Sweep: {together:.0f} s", flush=True)
    apart = 0.0
    gaps = []
    same = 0
    for (member,) in fj.load(folder / "sweep").runs.values():
        config = member.path / "config.toml"
        out = folder / member.path.name
        apart += seconds_of(folder / "second cache", "run", config, "output.report=false", "--out", out)
        alone = fj.load(out).summary
        gaps.append(abs(alone["validation"]["global_loss"] - member.summary["validation"]["global_loss"]))
        same += alone["params_sha256"] == member.summary["params_sha256"]
    print(f"One by one: {apart:.0f} s, of which the sweep is {together / apart:.2f}")
    print(f"{same} of {len(gaps)} end on the same bits. The largest gap in validation loss is {max(gaps):.1e}")
