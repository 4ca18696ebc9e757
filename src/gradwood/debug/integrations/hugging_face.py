"""The guard for Hugging Face's Trainer."""

from typing import Any

import torch

from gradwood.debug.steps.guarding import Guard
from gradwood.runtime.errors import import_extra
from gradwood.runtime.files import StrPath

Callback: Any = import_extra("transformers", "transformers", "HuggingFaceGuard").TrainerCallback


class HuggingFaceGuard(Callback):
    """Guards each `train`. `guard` is the latest one's, and has its `health`.

    A callback never sees the batch, so the guard takes it from the call of the model.
    """

    def __init__(self, directory: StrPath | None = ".") -> None:
        self.directory = directory
        self.guard: Guard | None = None

    def on_train_begin(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        if self.guard is not None:
            self.guard.detach()  # a run that failed had no on_train_end
        optimizer = parts["optimizer"]
        inner = getattr(optimizer, "optimizer", optimizer)  # within Accelerate's wrapper
        self.guard = Guard(parts["model"], inner, self.directory)
        self.guard.autocast = torch.bfloat16 if args.bf16 else torch.float16 if args.fp16 else None
        self.guard.iteration = state.global_step * args.gradient_accumulation_steps - 1

    def on_train_end(self, args: Any, state: Any, control: Any, **parts: Any) -> None:
        assert self.guard is not None
        self.guard.close()
