"""The temporary folder that a run's trials share, for prepared data and compiled kernels."""

from pathlib import Path

SCRATCH_VARIABLE = "TRAINSWEEP_SCRATCH"
SHARED = "shared"
"""The part of it that a script's trials may write to."""


def cache_variables(scratch: Path, case_number: int) -> dict[str, str]:
    """Return variables that give a case its own compile cache, so its first trial starts cold."""
    folder = scratch / SHARED / f"compiled-{case_number}"
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder), "TRITON_CACHE_DIR": str(folder / "triton")}
