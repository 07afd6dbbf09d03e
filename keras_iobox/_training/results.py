"""What each stage found."""

from dataclasses import dataclass, field

from keras_iobox._methods.box import Mixture
from keras_iobox._methods.genetic import Generation


@dataclass(frozen=True, kw_only=True)
class StageResult:
    """What every stage reports.

    Attributes:
        skipped: Why each chosen layer or kernel was left alone, by name.
        epoch: Epochs trained before the stage; fractional if it fell inside one.
        recovered: False if the model could not adapt: training had ended, or the learning rate
            had fallen to zero.
        adopted: The zeros and shared values that a chosen kernel came with, from a file or another
            tool, and that the fit kept; by the kernel's name.
    """

    skipped: dict[str, str]
    epoch: float = 0.0
    recovered: bool = False
    adopted: dict[str, str] = field(default_factory=dict)

    def summary(self) -> str:
        raise NotImplementedError

    def line(self) -> str:
        """The summary, and how many names there are to look up."""
        counts = {"skipped": len(self.skipped), "adopted": len(self.adopted)}
        notes = ", ".join(f"{count} {word}" for word, count in counts.items() if count)
        return f"{self.summary()} ({notes})" if notes else self.summary()


@dataclass(frozen=True, kw_only=True)
class KernelBox:
    """The box of one kernel.

    Attributes:
        mixture: The two Gaussians over the magnitudes of its unpruned weights.
        p1: The outer bound: weights that matter are at least this large.
        p2: The inner bound.
        outer_share: The share of weights at or above `p1` when the box was set.
        inner_share: The share at or below `p2`.
        shrinkage: What the light phase took off small weights, in units of the weights' rms.
        fallback: Which bounds had no exact root and are the closest attainable, if any.
    """

    mixture: Mixture
    p1: float
    p2: float
    outer_share: float
    inner_share: float
    shrinkage: float
    fallback: str | None


@dataclass(frozen=True, kw_only=True)
class BoxResult(StageResult):
    """`kernels` has each boxed kernel by name. With only one, `p1`, `p2` and `mixture` are its."""

    kernels: dict[str, KernelBox]

    def _only(self) -> KernelBox:
        if len(self.kernels) != 1:
            raise AttributeError(
                f"Each of the kernels {list(self.kernels)} has its own box. "
                "Use `result.kernels[name]`."
            )
        return next(iter(self.kernels.values()))

    @property
    def p1(self) -> float:
        return self._only().p1

    @property
    def p2(self) -> float:
        return self._only().p2

    @property
    def mixture(self) -> Mixture:
        return self._only().mixture

    def summary(self) -> str:
        if len(self.kernels) != 1:
            return f"boxed {len(self.kernels)} kernels"
        return (
            f"boxed {next(iter(self.kernels))} with p1={self.p1:.3g} and p2={self.p2:.3g}; "
            f"{self._only().outer_share:.0%} of its weights lie outside"
        )


@dataclass(frozen=True, kw_only=True)
class LayerUnits:
    """One layer's `width` as built, its dead units' indices, and each unit's badness if used."""

    width: int
    removed: tuple[int, ...]
    badness: tuple[float, ...] | None


@dataclass(frozen=True, kw_only=True)
class PruningResult(StageResult):
    """The units that were masked.

    Attributes:
        layers: Each eligible layer, by name.
        distance: How far the outputs moved on withheld rows, with `fraction=None`.
        history: The genetic algorithm's generations, by layer name.
    """

    layers: dict[str, LayerUnits]
    distance: float | None
    history: dict[str, tuple[Generation, ...]] = field(repr=False)

    def summary(self) -> str:
        removed = sum(len(layer.removed) for layer in self.layers.values())
        width = sum(layer.width for layer in self.layers.values())
        moved = "" if self.distance is None else f"; the outputs moved by {self.distance:.3f}"
        return f"masked {removed} of {width} units{moved}"


@dataclass(frozen=True, kw_only=True)
class ClusteringResult(StageResult):
    """`kernels` has the number of distinct values in each kernel when it was clustered."""

    kernels: dict[str, int]

    def summary(self) -> str:
        return f"tied {len(self.kernels)} kernels to at most {max(self.kernels.values())} values"


@dataclass(frozen=True, kw_only=True)
class SparsityResult(StageResult):
    """The share of zeros in each of the `kernels`, by name, and their overall `sparsity`."""

    kernels: dict[str, float]
    sparsity: float

    def summary(self) -> str:
        return f"pruned {self.sparsity:.1%} of the weights in {len(self.kernels)} kernels"


@dataclass(frozen=True, kw_only=True)
class RateResult(StageResult):
    """The grid step of each of the `kernels`, by name, and their cost when they were rounded."""

    kernels: dict[str, float]
    bits_per_weight: float

    def summary(self) -> str:
        return f"rounded {len(self.kernels)} kernels to {self.bits_per_weight:.2f} bits a weight"
