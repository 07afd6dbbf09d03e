"""Best-only checkpoints, in which a model competes only with equally compressed ones."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from keras_iobox._keras_internals.callbacks import (
    best_score,
    has_seen_an_epoch,
    saves_after_batch,
    set_best_score,
    skip_save,
)
from keras_iobox._training.stores import Store

type Logs = dict[str, Any] | None


class Level(NamedTuple):
    """How far a model is compressed.

    Attributes:
        stages: The signatures of the stages that have had their effect.
        ramp: The progress of the gradual stages that are under way.
        is_final: Whether no stage of the fit is still to come.
    """

    stages: tuple[str, ...]
    ramp: float = 0
    is_final: bool = False


UNCOMPRESSED = Level(())
_CAME_COMPRESSED = Level(("before this fit",))


@dataclass
class _Record:
    """What one checkpoint has on disk, over all the fits that it has been in.

    Attributes:
        threshold: Its `initial_value_threshold`.
        scores: The best score of each level that has a file.
        current: The level whose best model is at the checkpoint's own path.
        labels: For each level that is worth keeping, its name when it lies beside that path.
        best: What was last left in the checkpoint's `best`.
    """

    threshold: float | None
    scores: dict[Level, float] = field(default_factory=dict)
    current: Level | None = None
    labels: dict[Level, str] = field(default_factory=lambda: {UNCOMPRESSED: "uncompressed"})
    best: float | None = None

    @property
    def is_reserved(self) -> bool:
        """Whether the path may hold a finished model, which only another may replace."""
        return self.threshold is not None or any(level.is_final for level in self.labels)


_records: weakref.WeakKeyDictionary[Any, _Record] = weakref.WeakKeyDictionary()


class BestOnly:
    """Stands in the callback list for a checkpoint, and gives it a best score for each level.

    The checkpoint is changed only while its hook runs, because Keras calls nothing after an
    exception, and it may be used again in a fit without these callbacks.
    """

    def __init__(self, store: Store) -> None:
        self._store, self._checkpoint = store, store.checkpoint

    def __getattr__(self, name: str) -> Any:
        return getattr(self._checkpoint, name)

    def begin(self, came_compressed: bool) -> None:
        store, record = self._store, _records.get(self._checkpoint)
        if record is None or record.best is not best_score(self._checkpoint):
            record = _records[self._checkpoint] = self._new_record(record)
        self._record = record
        is_kept = store.is_written(store.beside("uncompressed"))
        self._first_level = _CAME_COMPRESSED if came_compressed and is_kept else UNCOMPRESSED

    def _new_record(self, outdated: _Record | None) -> _Record:
        """For a checkpoint that is new, or whose last fit had no stage."""
        store, best = self._store, best_score(self._checkpoint)
        may_have_saved = store.is_pattern or store.is_written(store.path)
        if best is None or not (has_seen_an_epoch(self._checkpoint) and may_have_saved):
            return _Record(threshold=best, best=best)
        threshold = outdated.threshold if outdated else None
        return _Record(threshold, {UNCOMPRESSED: best}, UNCOMPRESSED, best=best)

    def enter(self, level: Level) -> None:
        self._level = self._first_level if level == UNCOMPRESSED else level

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if not saves_after_batch(self._checkpoint, batch):
            self._checkpoint.on_train_batch_end(batch, logs)
        elif path := self._destination():
            self._compete(path, lambda: self._checkpoint.on_train_batch_end(batch, logs))
        else:
            skip_save(self._checkpoint, batch)

    def on_epoch_end(self, epoch: int, logs: Logs = None) -> None:
        if self._checkpoint.save_freq != "epoch":
            self._checkpoint.on_epoch_end(epoch, logs)
        elif path := self._destination():
            self._compete(path, lambda: self._checkpoint.on_epoch_end(epoch, logs))

    def keep_uncompressed(self) -> None:
        """Called before each change. Before the first, see that the model is kept as it was."""
        record, store = self._record, self._store
        if self._level != UNCOMPRESSED or store.is_pattern:
            return
        if record.current == UNCOMPRESSED:
            store.copy(store.path, self._beside(UNCOMPRESSED))
        elif UNCOMPRESSED not in record.scores and record.threshold is None:
            with store.writing_to(self._beside(UNCOMPRESSED)):
                store.save_unscored(0, 0)

    def save_if_stale(self, epoch: int, batch: int) -> None:
        """A finished model that no epoch has scored is saved only if it has nothing to beat."""
        record, level = self._record, self._level
        if not level.is_final:
            return
        if level in record.scores:
            self._take_path()
        elif record.threshold is None:
            self._take_path()
            self._store.save_unscored(epoch, batch)
            self._note_saved()
        self._leave_best()

    def _destination(self) -> str | None:
        """Where this level's best model goes. A half-compressed one may have no place."""
        record, level = self._record, self._level
        if level.is_final or not record.is_reserved:
            return self._store.path
        return self._beside(level) if level == UNCOMPRESSED else None

    def _compete(self, path: str, hook: Callable[[], None]) -> None:
        record, level, store = self._record, self._level, self._store
        if path == store.path:
            self._take_path()
        to_beat = record.scores.get(level, record.threshold)
        set_best_score(self._checkpoint, to_beat)
        try:
            with store.writing_to(path):
                hook()
            score = best_score(self._checkpoint)
            if score is not None and score is not to_beat and not math.isnan(score):
                record.scores[level] = score
                if path == store.path:
                    self._note_saved()
        finally:
            self._leave_best()

    def _take_path(self) -> None:
        """Put the last level's best model aside, and bring back this level's if it has one."""
        record, level, store = self._record, self._level, self._store
        if record.current == level:
            return
        if record.current in record.labels:
            store.copy(store.path, self._beside(record.current))
        elif record.current is not None:
            del record.scores[record.current]
        record.current = None
        if level in record.scores:
            store.copy(self._beside(level), store.path)
            record.current = level

    def _note_saved(self) -> None:
        record, level = self._record, self._level
        record.current = level
        if level.is_final:
            record.labels.setdefault(level, f"compressed-{len(record.labels)}")

    def _leave_best(self) -> None:
        """Leave `best` as stock Keras has it: the score of the file at the checkpoint's path."""
        record = self._record
        best = record.threshold
        if record.current is not None:
            best = record.scores.get(record.current, best)
        record.best = best
        set_best_score(self._checkpoint, best)

    def _beside(self, level: Level) -> str:
        return self._store.beside(self._record.labels[level])
