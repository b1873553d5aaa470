import gc
import os
import sys
from pathlib import Path

import jax
import pytest

# The checkout's `datasets/` and `algorithms/` must not be importable under those names.
ROOT = Path(__file__).parents[1]
sys.path[:] = [entry for entry in sys.path if Path(entry).resolve() != ROOT]

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS", "cpu"))
jax.config.update("jax_traceback_in_locations_limit", 0)  # Only profilers read these, and they slow lowering.
jax.config.update("jax_include_full_tracebacks_in_locations", False)


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    """Tests share compiled programs with one another, and with earlier runs if JAX_COMPILATION_CACHE_DIR is set."""
    base = tmp_path_factory.getbasetemp()
    cache = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "cache"
    os.environ["FEDJAX_LIB_CACHE"], os.environ["FEDJAX_LIB_KEYS"] = str(cache), str(base / "keys")
    jax.config.update("jax_compilation_cache_dir", os.environ.get("JAX_COMPILATION_CACHE_DIR", str(cache / "programs")))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


@pytest.fixture(scope="module", autouse=True)
def _compiler(request):
    """Most tests are tiny and spend their time compiling, so they compile without optimising machine code.

    Afterwards the programs are freed: each takes hundreds of memory mappings, and Linux allows 65,530.
    """
    jax.config.update("jax_disable_most_optimizations", not getattr(request.module, "OPTIMISED", False))
    yield
    jax.clear_caches()


@pytest.fixture(scope="module", autouse=True)
def _one_code_path(request):
    """Under a test's own `jax.jit` both code paths are traced. The engine's tests cover that, and the rest spare it."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name not in ("core", "experiment"):
            patch.setenv("FEDJAX_LIB_CODE_PATH", os.environ.get("FEDJAX_LIB_CODE_PATH", "cpu"))
        yield


@pytest.fixture
def drawn(monkeypatch):
    """The charts of a page, which are not drawn."""
    charts = []
    monkeypatch.setattr(
        "fedjax_lib.experiment.report.page.draw", lambda chart, _: charts.append(chart) or ("<svg/>", b"", b"")
    )
    return charts


def pytest_collection_finish():
    """Tracing makes many objects, and each full collection would go through all the imported modules again."""
    gc.freeze()
    gc.set_threshold(100_000, 50, 100)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("real_data"):
        folder = os.environ.get("FEDJAX_LIB_DATA")
        if missing := [name for name in marker.args if not (folder and Path(folder, name).is_dir())]:
            report = pytest.fail if os.environ.get("REQUIRE_REAL_DATA") else pytest.skip
            report(f"FEDJAX_LIB_DATA has no {', '.join(missing)}")
