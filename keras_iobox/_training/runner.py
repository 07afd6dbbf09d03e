"""Running the stages of a fit as its time passes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from keras_iobox._graph.layers import non_finite
from keras_iobox._training.checkpoints import Level
from keras_iobox._training.schedule import Schedule
from keras_iobox._training.siblings import Siblings
from keras_iobox._training.stage import Stage
from keras_iobox._training.state import FitState


class Runner:
    """Applies each stage when it is due, and keeps the kernels' projections up to date.

    Time is counted in epochs. Making a runner checks the stages, and changes nothing.

    Attributes:
        schedule: None until the first epoch begins. A fit of no epochs applies every stage.
        changed_at: When a stage last changed the model.
    """

    def __init__(
        self, stages: Sequence[Stage], fit: FitState, siblings: Siblings, epochs: int
    ) -> None:
        self.stages, self.fit, self._siblings, self._epochs = stages, fit, siblings, epochs
        # The last comes first, since it may ask something of the stages before it.
        self._kernels = [stage.prepare(fit) for stage in reversed(stages)][::-1]
        for stage in stages:
            stage.result, stage.ramp_state = None, {}
        self._signatures = tuple(stage.signature(fit.model) for stage in stages)
        self.schedule: Schedule | None = None
        self.now = self.changed_at = self._updated_at = 0.0

    def begin(self) -> None:
        """Take up what was done to the model before."""
        self._adopted = self.fit.start(kernel for own in self._kernels for kernel in own)
        are_met = (stage.is_met(self.fit) for stage in self.stages)
        self._came_finished = self._siblings.keeps_best and all(are_met)
        self._siblings.begin(came_compressed=any(state.projections for state in self.fit.states))
        self.announce_level()

    def begin_epoch(self, epoch: int) -> None:
        self.now = self._updated_at = float(epoch)
        if self.schedule is None:
            self.schedule, self.changed_at = self._schedule_from(self.now), self.now
        self.announce_level()

    def _schedule_from(self, start: float) -> Schedule:
        moments = [stage.moments for stage in self.stages]
        return Schedule(moments, start, self._epochs, self._siblings.shortest_plateau)

    def pending(self) -> list[int]:
        """The indices of the stages that have not been applied, the next first."""
        pending = [index for index, stage in enumerate(self.stages) if stage.result is None]
        return sorted(pending, key=self.schedule.due) if self.schedule else pending

    def pending_in_this_fit(self) -> list[int]:
        return [i for i in self.pending() if not (self.schedule and self.schedule.waits(i))]

    def due(self) -> list[int]:
        return [i for i in self.pending() if self.schedule and self.schedule.due(i) <= self.now]

    def _progress(self, index: int, time: float) -> float:
        return self.schedule.progress(index, time) if self.schedule else 0.0

    def update(self, is_ending: bool) -> None:
        """Do the work that the free steps since the last call have made necessary."""
        for state in self.fit.states:
            state.update(is_ending)
        for stage in self.stages:
            if stage.result is not None:
                stage.update(self.fit, is_ending)
        for index in self.pending():
            stage, progress = self.stages[index], self._progress(index, self.now)
            before = self._progress(index, self._updated_at)
            if progress and stage.is_gradual:
                self._siblings.before_change(starts_anew=before == 0)
            if progress:
                stage.ramp(self.fit, progress, progress - before)
        self._updated_at = self.now
        self.announce_level()

    def apply(self, index: int, recovered: bool) -> None:
        stage = self.stages[index]
        if broken := non_finite(self.fit.model):
            raise ValueError(
                f"{type(stage).__name__} needs finite weights, but {broken[0]} holds NaN or "
                f"infinite values after {self.now:g} epochs. Lower the learning rate, clip the "
                "gradients, or look for gaps in the data."
            )
        self._siblings.before_change(starts_anew=True)
        names = (kernel.name for kernel in self._kernels[index])
        adopted = {name: self._adopted[name] for name in names if name in self._adopted}
        result = stage.apply(self.fit)
        stage.result = replace(result, epoch=self.now, recovered=recovered, adopted=adopted)
        self.changed_at = self.now
        self.announce_level()
        self.fit.restart_averages()

    def announce_level(self) -> None:
        """Tell the checkpoints how far the model is compressed."""
        missing = [] if self._came_finished else self.pending()
        reached = tuple(name for index, name in enumerate(self._signatures) if index not in missing)
        ramps = (index for index in missing if self.stages[index].is_gradual)
        progress = sum(self._progress(index, self.now) for index in ramps)
        self._siblings.enter(Level(reached, progress, is_final=not missing))

    def entries(self) -> dict[str, Any]:
        """What `resume` needs."""
        assert self.schedule is not None
        return {
            "stages": self._signatures,
            "epochs": self._epochs,
            "start": self.schedule.start,
            "times": self.schedule.times,
            "results": [stage.result for stage in self.stages],
            "ramps": [stage.ramp_state for stage in self.stages],
            "plan": self.fit.plan(),
            "adopted": self._adopted,
        }

    def can_resume(self, entries: dict[str, Any]) -> bool:
        return entries["stages"] == self._signatures

    def resume(self, entries: dict[str, Any], same_times: bool) -> None:
        """Carry on from a backup of this fit, whose times still hold, or from the fit before."""
        self.schedule = self._schedule_from(entries["start"])
        if same_times:
            self.schedule.times = list(entries["times"])
        self.fit.resume(entries["plan"])
        self._adopted = entries["adopted"]
        saved = zip(self.stages, entries["results"], entries["ramps"], strict=True)
        for stage, result, ramp_state in saved:
            stage.result, stage.ramp_state = result, dict(ramp_state)
            if result is not None:
                stage.resume(self.fit, result)
                self.changed_at = max(self.changed_at, result.epoch)
        self.announce_level()
