"""Compile a round for an H100 that is only described, and count its launches, its bytes and its waits for the host.

It needs no GPU, only the compiler that `make cuda-compiler` installs. `--record` stores the counts in census.json,
which the tests hold them to.
"""

import argparse
import json
import os
import sys
from pathlib import Path

COMPILER = Path(sys.prefix) / "cuda-compiler"
RECORD = Path(__file__).with_name("census.json")
if not COMPILER.is_dir():
    raise SystemExit("Run `make cuda-compiler` first.")
sys.path.append(str(COMPILER))
os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "32", "TF_CPP_MIN_LOG_LEVEL": "2"}

import jax  # noqa: E402
import numpy as np  # noqa: E402
from contenders.ours import Stock  # noqa: E402
from hlo import Module  # noqa: E402
from jax.experimental import topologies  # noqa: E402
from jax.sharding import NamedSharding, SingleDeviceSharding  # noqa: E402
from workloads import WORKLOADS  # noqa: E402

import fedjax_lib as fj  # noqa: E402
from fedjax_lib import algorithms, datasets  # noqa: E402
from fedjax_lib.core.placement.devices import EVERYWHERE, data_specs, mesh_of  # noqa: E402

H100 = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 65536,
    "registers_per_core_limit": 65536,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 65535,
    "block_dim_limit_z": 65535,
    "shared_memory_per_block": 48 * 2**10,
    "shared_memory_per_block_optin": 227 * 2**10,
    "shared_memory_per_core": 228 * 2**10,
    "l2_cache_size": 50 * 2**20,
    "device_memory_size": 84_929_347_584,
    "memory_bandwidth": 3_352_320_000_000,
    "cuda_compute_capability": "{ major: 9 }",
}
POD = 32
POD_CLIENTS = 3200
# What a chip is assumed to do in a second, for the share of perfect scaling.
FLOPS = 50e12
MEMORY_BYTES = 3e12
LINK_BYTES = 50e9
METHODS = {
    "fedprox": algorithms.fedprox,
    "scaffold": algorithms.scaffold,
    "momentum": lambda task, rate: algorithms.fedavg(task, rate, momentum=0.9),
    "private": algorithms.dp_fedavg,
}
VARIANTS = ["bfloat16", *METHODS, "evaluated", "4 rates"]
CASES = [*WORKLOADS, *(f"cifar/{variant}" for variant in VARIANTS), "mlp/4 rates", "resnet18/width 1"]
POD_CASES = ["mlp/pod 512", "resnet18/pod 32", "resnet18/pod 512"]


def described(hosts=1, per_host=1):
    jax.devices()  # Loads the plugin.
    target = (
        f"gpu_device_info {{ {' '.join(f'{field}: {value}' for field, value in H100.items())} }} "
        'platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3" '
        "dnn_version_info { major: 9 minor: 7 } runtime_version { major: 12 minor: 9 }"
    )
    return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x{hosts}x{per_host}").devices


def federation(workload, sizes, devices):
    """Only the shapes of the workload's data, on one device or sharded over several."""

    def labels(sizes):
        return {"y": np.zeros(sum(sizes), np.int32)}, np.array(sizes)

    def with_inputs(split):
        inputs = jax.ShapeDtypeStruct((len(split.examples["y"]), *workload.input_shape), np.float32)
        return split.replace(examples={**split.examples, "x": inputs})

    data = datasets.from_flat(*labels(sizes), test=labels([10] * len(sizes)))
    data = (fj.shard(data) if len(devices) > 1 else data).map_splits(with_inputs)
    data = data.replace(example={**data.example, "x": np.zeros((1, *workload.input_shape), np.float32)})
    return data.replace(mesh=mesh_of(devices)) if len(devices) > 1 else data


def compiled(workload, variant="", devices=None, sizes=None, cohort=None):
    """Ten rounds of the public `simulate`, with the options that it gives the compiler when it is called by itself."""
    devices = devices or described()
    data = federation(workload, sizes or workload.sizes, devices)
    key = jax.random.key(0)
    task = fj.classification(Stock(workload.layers), compute_dtype="bfloat16" if variant == "bfloat16" else None)
    method = METHODS.get(variant, algorithms.fedavg)
    options = {"rounds": 10, "cohort_size": cohort or workload.cohort, "batch_size": workload.batch, "devices": 1}
    options |= {"evaluated": {"eval_every": 10}, "width 1": {"chunk_width": 1}}.get(variant, {})

    def play(state, data, key, rate=workload.learning_rate):
        return fj.simulate(method(task, rate), state, data, key=key, **options)

    def sweep(*arguments):
        return jax.vmap(lambda rate: play(*arguments, rate))(np.float32([0.01, 0.03, 0.1, 0.3]))

    def placed(leaf, spec=EVERYWHERE):
        sharding = SingleDeviceSharding(devices[0]) if data.mesh is None else NamedSharding(data.mesh, spec)
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding)

    state = jax.eval_shape(method(task, workload.learning_rate).init, key, data.as_example())
    arguments = jax.tree.map(placed, state), jax.tree.map(placed, data, data_specs(data)), placed(key)
    program = jax.jit(sweep if variant == "4 rates" else play, compiler_options=fj.DETERMINISTIC)
    return program.lower(*arguments).compile()


def steps_of_the_busiest(workload):
    """In the median round."""
    rng = np.random.default_rng(0)
    largest = [rng.choice(workload.sizes, workload.cohort, replace=False).max() for _ in range(1001)]
    return -(-int(np.median(largest)) // workload.batch)


def count(case):
    name, _, variant = case.partition("/")
    workload = WORKLOADS[name]
    if variant.startswith("pod"):
        return count_on_a_pod(workload, int(variant.split()[1]))
    program = compiled(workload, variant)
    module = Module(program.as_text())
    counts = module.per_round(steps_of_the_busiest(workload))
    return {
        "launches": counts["launches"],
        "GB moved": round(counts["bytes"] / 1e9, 3),
        "waits": counts["waits"],
        "unordered scatters": len(module.unordered_float_scatters()),
        "GB of working memory": round(program.memory_analysis().temp_size_in_bytes / 1e9, 3),
    }


def count_on_a_pod(workload, cohort):
    """Each device's program beside that of one device with an even share of the cohort. Neither depends on the draw."""
    sizes = workload.sizes[:1] * POD_CLIENTS
    share = cohort // POD
    pod = Module(compiled(workload, "", described(POD // 8, 8), sizes, cohort).as_text()).per_round()
    alone = Module(compiled(workload, cohort=share).as_text()).per_round()
    perfect = max(workload.flops_per_round() / workload.cohort * share / FLOPS, alone["bytes"] / MEMORY_BYTES)
    work = pod["bytes"] / alone["bytes"]
    return {
        "work over an even share": round(work, 3),
        "MB over the network": round(pod["network_bytes"] / 1e6, 1),
        "waits": pod["waits"],
        "share of perfect scaling": round(perfect / (perfect * work + pod["network_bytes"] / LINK_BYTES), 3),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=CASES + POD_CASES, help=f"any of {CASES + POD_CASES}")
    parser.add_argument("--record", action="store_true")
    arguments = parser.parse_args()
    for case in arguments.cases:
        print(json.dumps(result := {case: count(case)}), flush=True)
        if arguments.record:
            recorded = json.loads(RECORD.read_text()) if RECORD.exists() else {}
            RECORD.write_text(json.dumps(recorded | result, indent=2) + "\n")


if __name__ == "__main__":
    main()
