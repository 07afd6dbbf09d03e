"""The settings objects that `PruneHiddenUnits` takes."""

import math
from dataclasses import KW_ONLY, dataclass
from typing import Literal

from keras_iobox._arguments import check_between, check_choice, check_integer


@dataclass(frozen=True)
class Budget:
    """How much to remove.

    Args:
        fraction: The share to remove, with units that are already dead counted in. With None,
            the most units that keep the outputs within `distance`.
        of: What `fraction` is a share of: `"each_layer"`, or the whole model's removable
            `"units"`, `"parameters"` or `"flops"`, spent where it costs least.
        distance: The root mean square change of the outputs, over their standard deviation
            across examples, on rows withheld from the refit. The default shrinks for a regressor,
            to a quarter of its own error on the labels of `fit`. Any other value holds as given.
        multiple_of: Pruned layers end at widths that are multiples of this. A head counts as its
            channels.

    Example:

    ```python
    iobox.PruneHiddenUnits(x, fraction=iobox.Budget(0.5, of="flops", multiple_of=8))
    ```
    """

    fraction: float | None = None
    _: KW_ONLY
    of: Literal["each_layer", "units", "parameters", "flops"] = "each_layer"
    distance: float = 0.08
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if self.fraction is not None:
            check_between("fraction", self.fraction, 0, 1)
        check_choice("of", self.of, ("each_layer", "units", "parameters", "flops"))
        check_between("distance", self.distance, 0, math.inf)
        check_integer("multiple_of", self.multiple_of, 1)


@dataclass(frozen=True, kw_only=True)
class Badness:
    """Rank units by the sum of their squared back-propagated error. Needs labels.

    The paper's settings are `Badness(error="paper", remove="highest")`.

    Args:
        error: `"loss"` propagates the gradient of the compiled loss. `"paper"` propagates
            (t - o) * o * (1 - o) from a softmax or sigmoid output layer.
        remove: The end of the ranking to remove. `"highest"` does worse than a random choice,
            because error flows back through the units that the outputs rely on.
    """

    error: Literal["loss", "paper"] = "loss"
    remove: Literal["lowest", "highest"] = "lowest"

    def __post_init__(self) -> None:
        check_choice("error", self.error, ("loss", "paper"))
        check_choice("remove", self.remove, ("lowest", "highest"))


@dataclass(frozen=True, kw_only=True)
class Genetic:
    """Search binary masks of each layer by selection, crossover and mutation.

    The paper's settings are `Genetic(fitness="accuracy", selection="proportional", free=True)`.

    Args:
        fitness: `"residual"` is minus the output error left after the refit, and needs no
            labels. `"accuracy"` is the masked classifier's accuracy on the data.
            `"accuracy+badness"` adds a tenth of the kept units' mean badness rank, from 0 to 1.
        selection: `"tournament"` (best of three) or `"proportional"` to the fitness.
        free: Let the search choose the number of units too. Needs `fraction=None`, and the
            budget's distance is then reported but not enforced.
        population: Masks in a generation.
        generations: Generations for each layer.
    """

    fitness: Literal["residual", "accuracy", "accuracy+badness"] = "residual"
    selection: Literal["tournament", "proportional"] = "tournament"
    free: bool = False
    population: int = 64
    generations: int = 40

    def __post_init__(self) -> None:
        check_choice("fitness", self.fitness, ("residual", "accuracy", "accuracy+badness"))
        check_choice("selection", self.selection, ("tournament", "proportional"))
        check_choice("free", self.free, (False, True))
        check_integer("population", self.population, 2)
        check_integer("generations", self.generations, 1)
