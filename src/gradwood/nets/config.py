"""The Trainer's settings."""

from dataclasses import dataclass
from numbers import Integral, Real
from os import PathLike
from typing import Any, Literal

import torch

from gradwood.runtime.errors import GradwoodError
from gradwood.runtime.files import StrPath

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


class _Unset:
    def __repr__(self) -> str:
        return "None"


_UNSET: Any = _Unset()  # like None, except that a resumed run keeps its checkpoint's clipping


@dataclass(frozen=True)
class TrainConfig:
    """How a Trainer trains. `device=None` leaves the parameters where they are."""

    max_grad_norm: float | None = _UNSET
    gradient_accumulation_steps: int = 1
    log_interval: int = 10
    device: str | torch.device | None = None
    precision: str | torch.dtype = "float32"
    seed: int | None = None
    on_nonfinite: Literal["raise", "skip"] = "raise"
    save_failed_step: bool | StrPath = True

    def __post_init__(self) -> None:
        object.__setattr__(self, "_says_clipping", self.max_grad_norm is not _UNSET)
        if self.max_grad_norm is _UNSET:
            object.__setattr__(self, "max_grad_norm", None)
        rules = {
            "max_grad_norm": (
                self.max_grad_norm is None
                or (isinstance(self.max_grad_norm, Real) and self.max_grad_norm > 0),
                "above 0, or None for no clipping",
            ),
            "gradient_accumulation_steps": (
                _is_count(self.gradient_accumulation_steps, 0),
                "a whole number, 0 or more",
            ),
            "log_interval": (_is_count(self.log_interval, 1), "a whole number, 1 or more"),
            "precision": (
                self.precision in (*PRECISIONS, *PRECISIONS.values()),
                "'float32', 'bfloat16' or 'float16'",
            ),
            "seed": (
                self.seed is None or (_is_count(self.seed, 0) and self.seed < 2**64),
                "a whole number from 0 to 2**64 - 1, or None",
            ),
            "on_nonfinite": (self.on_nonfinite in ("raise", "skip"), "'raise' or 'skip'"),
            "save_failed_step": (
                isinstance(self.save_failed_step, bool | str | PathLike),
                "True, False or a folder",
            ),
        }
        for name, (holds, rule) in rules.items():
            if not holds:
                raise GradwoodError(f"{name} must be {rule}, not {getattr(self, name)!r}.")

    @property
    def dtype(self) -> torch.dtype:
        """The precision as PyTorch's type."""
        return PRECISIONS[self.precision] if isinstance(self.precision, str) else self.precision


def clipping_on_resume(config: TrainConfig, saved: float | None) -> float | None:
    """Return the norm to clip to, given the one that the checkpoint's run clipped to."""
    return config.max_grad_norm if vars(config).get("_says_clipping", True) else saved


def _is_count(value: object, minimum: int) -> bool:
    return isinstance(value, Integral) and int(value) >= minimum
