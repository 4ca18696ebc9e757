"""The processors that kernels are compiled for: this very one, or any of its family."""

import os
import sys
from functools import cache
from typing import NamedTuple

#: Numba's settings that change the machine code, besides its bounds checks.
_SETTINGS = ("CPU_NAME", "CPU_FEATURES", "ENABLE_AVX", "OPT")


class Baseline(NamedTuple):
    """What a wheel's kernels ask of a processor, in LLVM's names."""

    cpu: str
    features: str

    def numba_settings(self) -> dict[str, str]:
        features = ",".join(f"+{name}" for name in self.features.split())
        return {"NUMBA_CPU_NAME": self.cpu, "NUMBA_CPU_FEATURES": features}


_X86_64_V2 = "cx16 popcnt sahf sse3 sse4.1 sse4.2 ssse3"
_BASELINES = {
    "x86_64": Baseline("x86-64-v3", f"{_X86_64_V2} avx avx2 bmi bmi2 f16c fma lzcnt movbe xsave"),
    "aarch64": Baseline("generic", ""),
    "arm64": Baseline("generic", ""),
}


class Host(NamedTuple):
    architecture: str
    cpu: str
    features: frozenset[str]
    llvmlite: str


@cache
def host() -> Host:
    import llvmlite
    from llvmlite import binding as llvm

    try:
        features = frozenset(name for name, has in llvm.get_host_cpu_features().items() if has)
    except RuntimeError:  # LLVM can't tell on some systems
        features = frozenset()
    architecture = llvm.get_process_triple().split("-")[0]
    return Host(architecture, llvm.get_host_cpu_name(), features, llvmlite.__version__)


def platform_name() -> str:
    """Name all else that object code assumes. A free-threaded Python has larger object headers."""
    return f"{sys.platform}-{host().architecture}-{object.__basicsize__}"


def native_target() -> str:
    """Describe the code that Numba would make in this process."""
    _, cpu, features, llvmlite = host()
    settings = [os.environ.get(f"NUMBA_{name}") for name in _SETTINGS]
    return f"{platform_name()} {cpu} {sorted(features)} {llvmlite} {checks_bounds()} {settings}"


def checks_bounds() -> bool:
    return os.environ.get("NUMBA_BOUNDSCHECK", "0") not in ("", "0")


def baseline() -> Baseline:
    return _BASELINES[host().architecture]


def why_not_baseline() -> str | None:
    """Say why this processor can't run a wheel's kernels, or return None if it can."""
    if host().architecture not in _BASELINES:
        return f"there are none for {host().architecture}"
    missing = [name for name in baseline().features.split() if name not in host().features]
    return f"this processor lacks {', '.join(missing)}" if missing else None
