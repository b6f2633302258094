"""Every benchmark is a race: its baselines run between its rounds, and the ratios are saved with it."""

import ctypes
import platform
import statistics
import time
import warnings

import pytest
import torch

LONG_LAP = 12  # seconds for all sides. One such round averages the noise out by itself


def pytest_configure():
    """Have glibc keep freed memory. Otherwise page faults slow the references, by an amount that varies twofold."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_max = -1, -4
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)
        ctypes.CDLL(None).mallopt(mmap_max, 0)


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu")
    parser.addoption(
        "--compiled", action="store_true", help="also race torch.compile and the runtimes, and try the options"
    )
    parser.addoption("--seconds", type=float, default=3.0, help="to spend on each race, once it is warm")


def pytest_benchmark_update_machine_info(config, machine_info):
    device = torch.device(config.getoption("--device"))
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else machine_info["cpu"].get("brand_raw")
    machine_info["setting"] = f"{name}, {torch.get_num_threads()} threads, torch {torch.__version__}"


@pytest.fixture
def device(request):
    return torch.device(request.config.getoption("--device"))


@pytest.fixture
def compiled(request, device):
    """`torch.compile` as a user would apply it; None unless --compiled is given."""
    if not request.config.getoption("--compiled"):
        return None
    torch.compiler.reset()
    mode = "reduce-overhead" if device.type == "cuda" else None
    return lambda function, **options: torch.compile(function, mode=mode, **options)


@pytest.fixture
def race(benchmark, request, device):
    def seconds(function, repeats=1):
        begin = time.perf_counter()
        for _ in range(repeats):
            function()
        if device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - begin) / repeats

    def run(ours, **baselines):
        """Baselines that are None are left out."""
        sides = {name: function for name, function in baselines.items() if function} | {"ours": ours}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # Inductor's workers take the cores while they start, which would spoil the engine's trials.
            first = {name: seconds(sides[name]) for name in sorted(sides, key=lambda name: name == "compiled")}
            if benchmark.disabled:
                return benchmark(ours)
            warm = {
                name: seconds(function) if first[name] < 5 or name == "compiled" else first[name]
                for name, function in sides.items()
            }
            repeats = {name: max(1, int(0.01 / each)) for name, each in warm.items()}
            lap_seconds = sum(warm[name] * repeats[name] for name in sides)
            rounds = 1 if lap_seconds > LONG_LAP else max(3, int(request.config.getoption("--seconds") / lap_seconds))
            times = {name: [] for name in sides}

            def lap():
                for name, function in sides.items():
                    if name != "ours" or repeats[name] > 1:
                        times[name].append(seconds(function, repeats[name]))

            def timed():
                """What pytest-benchmark records: one call. A short call is also timed in a loop, above."""
                took = seconds(ours)
                if repeats["ours"] == 1:
                    times["ours"].append(took)

            benchmark.pedantic(timed, setup=lap, rounds=rounds)
        medians = {name: statistics.median(values) for name, values in times.items()}
        benchmark.extra_info.update(seconds=medians["ours"], first_call=first["ours"])
        benchmark.extra_info["ratios"] = {name: medians[name] / medians["ours"] for name in baselines if name in sides}

    return run
