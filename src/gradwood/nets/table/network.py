"""The layers. Every tensor has an axis for the folds, whose nets share nothing but their steps."""

import math
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import Module, Parameter

from gradwood.nets.table.inputs import InputMap, Inputs

# Adam moves every weight at about one speed, so a multiplier makes its weights learn faster.
_RAMP_SPEED = 12.0
_SLOT_SPEED = 8.0
_SCALE_SPEED = 4.0


@dataclass(frozen=True)
class Shape:
    folds: int
    members: int
    width: int
    depth: int
    embedding: int
    outputs: int


class Network(Module):
    """Embeddings, then for each fold an ensemble of perceptrons that share their weights.

    A member differs only in the factors and biases that it puts around each shared matrix, and
    in its head. Rows lie along the last axis, which keeps the thin products of embeddings fast.
    """

    def __init__(self, inputs: InputMap, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        folds, members, width, later = shape.folds, shape.members, shape.width, shape.depth - 1
        n_embedded, n_categorical = len(inputs.embedded), len(inputs.categorical)
        n_values = len(inputs.numeric) + len(inputs.flagged)
        n_inputs = n_values + (n_embedded + n_categorical) * shape.embedding
        self._n_sources = n_values + n_embedded + n_categorical

        used = np.diff(inputs.knots, axis=1) > 0
        speeds = _RAMP_SPEED * used / np.sqrt(np.maximum(used.sum(axis=1, keepdims=True), 1))
        self._ramp_speeds = torch.from_numpy(speeds.astype(np.float32))[:, None]
        self._ramp_starts = torch.from_numpy(np.arange(used.shape[1], dtype=np.float32))[:, None]

        def zeros(*size: int) -> Parameter:
            return Parameter(torch.zeros(size, dtype=torch.float32))

        self.ramps = zeros(folds, n_embedded, shape.embedding, used.shape[1])
        self.slots = zeros(folds, shape.embedding, n_categorical + len(inputs.known))
        self.input_scales = zeros(folds, 1, n_inputs)
        self.first = zeros(folds, width, n_inputs)
        self.first_factors = zeros(folds, members, width, 1)
        self.first_biases = zeros(folds, members, width, 1)
        self.hidden = zeros(later, folds, 1, width, width)
        self.in_factors = zeros(later, folds, members, 1, width)
        self.out_factors = zeros(later, folds, members, width, 1)
        self.biases = zeros(later, folds, members, width, 1)
        self.heads = zeros(folds, members, shape.outputs, width)
        self.head_biases = zeros(folds, members, shape.outputs, 1)

    @torch.no_grad()
    def randomize(self, generator: torch.Generator, start: Tensor) -> None:
        """Draw the initial weights, such that the margins are near `start`.

        Embeddings stay 0, so a category that a fold never trains on adds nothing.
        """
        self.first.normal_(0, 1 / math.sqrt(self._n_sources), generator=generator)
        self.first_factors.normal_(generator=generator).sign_()  # what sets members apart
        self.first_biases.normal_(0, 0.3, generator=generator)
        self.hidden.normal_(0, 1 / math.sqrt(self.shape.width), generator=generator)
        self.in_factors.fill_(1)
        self.out_factors.fill_(1)
        self.heads.normal_(0, 0.1 / math.sqrt(self.shape.width), generator=generator)
        self.head_biases.copy_(start[:, None])

    def forward(self, inputs: Inputs) -> Tensor:
        """Return margins as (folds, members, outputs, rows). A lone set of rows goes to all."""
        first = self.first * (1 + _SCALE_SPEED * self.input_scales)
        shared = (first @ self._embed(inputs))[:, None]
        units = torch.addcmul(self.first_biases, shared, self.first_factors).relu_().flatten(0, 1)
        matrices = (self.hidden * self.in_factors * self.out_factors).flatten(1, 2)
        for matrix, bias in zip(matrices, self.biases, strict=True):
            units = torch.bmm(matrix, units).add_(bias.flatten(0, 1)).relu_()
        margins = torch.baddbmm(self.head_biases.flatten(0, 1), self.heads.flatten(0, 1), units)
        return margins.unflatten(0, (self.shape.folds, self.shape.members))

    def _embed(self, inputs: Inputs) -> Tensor:
        """Return (folds, inputs, rows). A number's embedding is linear between its knots."""
        values, places, slots = (part.mT.contiguous() for part in inputs)
        folds, size = self.shape.folds, self.shape.embedding
        parts = [values.expand(folds, -1, -1)]
        if places.shape[1]:
            ramps = (places[:, :, None] - self._ramp_starts).clamp_(0, 1).sub_(0.5)
            parts.append(((self.ramps * self._ramp_speeds) @ ramps).flatten(1, 2))
        if slots.shape[1]:
            vectors = self.slots.gather(2, slots.flatten(1)[:, None].expand(folds, size, -1))
            parts.append(_SLOT_SPEED * vectors.view(folds, size * slots.shape[1], -1))
        return torch.cat(parts, dim=1)
