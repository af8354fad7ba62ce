"""The result of `ask` and the execution trace of a program, as JSON-serializable values."""

from dataclasses import dataclass, field

NO_REFERENT = "no single referent"
NO_SUCH_OBJECT = "no such object"


@dataclass(frozen=True)
class DetectedObject:
    box: list[float]
    """Left, top, right and bottom, as fractions of the image size."""
    description: str
    """The most probable value of each attribute, such as "small red metal cube"."""


@dataclass(frozen=True)
class TraceStep:
    token: str
    """The program node, such as `filter_color[red]`."""
    attention: list[list[float]] | None = None
    """An attention map [height][width] over the whole image, with values from 0 to 1."""
    weights: list[float] | None = None
    """The selection probability of each object in `Trace.objects`."""
    value: str | None = None
    """The most probable result of a step that returns a word or a number, or `NO_REFERENT`."""

    @property
    def outcome(self) -> str:
        """The value, or the numbers of the objects that are selected, counting from 1."""
        if self.weights is None or self.value:
            return self.value or ""
        selected_numbers = [
            str(number) for number, weight in enumerate(self.weights, 1) if weight > 0.5
        ]
        noun = "objects" if len(selected_numbers) > 1 else "object"
        return f"{noun} {', '.join(selected_numbers)}" if selected_numbers else "no object"


@dataclass(frozen=True)
class Trace:
    steps: list[TraceStep]
    """In the order of `Program.nodes`."""
    objects: list[DetectedObject] = field(default_factory=list)

    def describe_missing_referent(self) -> str | None:
        """Describe the first step that has no single referent, if there is one."""
        for index, step in enumerate(self.steps):
            if step.value != NO_REFERENT:
                continue
            input_step = self.steps[index - 1]  # The input of `unique` directly precedes it.
            if step.token == "unique" and input_step.weights is not None:
                return f"{input_step.token} selects {input_step.outcome}: {NO_REFERENT}"
            return f"{step.token} has {NO_REFERENT}"
        return None


@dataclass(frozen=True)
class AskResult:
    answer: str
    probability: float | None
    """The probability of `answer`. None for `NO_SUCH_OBJECT`, which is not a model output."""
    entropy: float
    trace: Trace | None = None
    reason: str | None = None
    """Why `answer` is `NO_SUCH_OBJECT`, if it is."""
