"""The totals of some consecutive iterations."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Span:
    """Some consecutive iterations. `norms` has each parameter's largest gradient norm in them."""

    start: int
    loss_sum: float = 0.0
    losses: int = 0
    updates: int = 0
    clipped: int = 0
    skipped: int = 0
    norms: list[float] = field(default_factory=list)  # a small net's step would feel NumPy's calls

    def add_norms(self, norms: list[float]) -> None:
        longer = max(self.norms, norms, key=len)
        self.norms = [*map(max, self.norms, norms), *longer[min(len(self.norms), len(norms)) :]]

    def merge(self, other: "Span") -> None:
        for name in ("loss_sum", "losses", "updates", "clipped", "skipped"):
            setattr(self, name, getattr(self, name) + getattr(other, name))
        self.add_norms(other.norms)
