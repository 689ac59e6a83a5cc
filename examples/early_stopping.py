"""An observer that stops a run once it no longer improves. Run it as it is, or under either launcher."""

import math
import sys

import xbench


class EarlyStopping(xbench.Observer):
    """Stops when the last `patience` evaluations have not beaten the best before them by `gain`."""

    def __init__(self, patience: int, gain: float = 0.0) -> None:
        self.patience, self.gain = patience, gain

    def on_start(self, start) -> bool:
        # A resumed run is told its earlier evaluations, so it stops where an unbroken one would.
        self.metric, self.evals = start.best_by, start.evals
        return self.has_stalled()

    def on_evaluation(self, line) -> bool:
        self.evals.append(line)
        return self.has_stalled()

    def has_stalled(self) -> bool:
        sign, scores = 1 if self.metric.higher_is_better else -1, [line[self.metric.name] for line in self.evals]
        merits = [-math.inf if score is None or math.isnan(score) else sign * score for score in scores]
        earlier, recent = merits[: -self.patience], merits[-self.patience :]
        return bool(earlier) and max(recent) <= max(earlier) + self.gain


if __name__ == "__main__":
    config = xbench.load_config("demo", ["train.epochs=30", *sys.argv[1:]])
    result = xbench.fit(config, observers=[EarlyStopping(patience=2, gain=2.0)])
