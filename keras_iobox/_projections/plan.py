"""The plan: which projections this package has put on each variable.

It is kept beside the variables and not on them, so that a saved model is a stock Keras model.
"""

import weakref
from collections.abc import Iterable

import keras

from keras_iobox._data import to_numpy
from keras_iobox._projections.projection import Narrow, Projection

# By id, since a variable compares by value. An entry goes when its variable does.
_plan: dict[int, tuple[Projection, ...]] = {}


def write(variable: keras.Variable, projections: Iterable[Projection]) -> None:
    if id(variable) not in _plan:
        weakref.finalize(variable, _plan.pop, id(variable))
    _plan[id(variable)] = tuple(projections)


def read(variable: keras.Variable) -> list[Projection]:
    """The variable's projections, as far as its weights still satisfy them."""
    recorded = _plan.get(id(variable))
    if not recorded:
        return []
    values = to_numpy(variable)
    left = (projection.left_in(values) for projection in recorded)
    return [projection for projection in left if projection is not None]


def find[Kind: Projection](variable: keras.Variable, kind: type[Kind]) -> Kind | None:
    return next((found for found in read(variable) if isinstance(found, kind)), None)


def copy(source: keras.Variable, target: keras.Variable, narrow: Narrow) -> None:
    """Give `target`, a copy of `source` with maybe fewer units, the same projections."""
    if projections := read(source):
        write(target, (projection.narrowed(narrow) for projection in projections))
