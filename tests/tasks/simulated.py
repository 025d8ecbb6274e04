"""A tuner that measures nothing, for tests and benchmarks of what surrounds tuning. It replaces `pipeline.Tuner`."""

import time

from compiler.tune.records import Trial


class Tuner:
    """Each trial waits `seconds_per_trial`, then reports 1 ms for the default schedule."""

    seconds_per_trial = 0.0

    def __init__(self, target, device):
        self.target = target

    def search(self, task, state, trials, prior=()):
        return Search(self, task, state, len(trials))

    def judge(self, graphs, progress, seconds, stop):
        return {}

    def close(self):
        pass


class Search:
    def __init__(self, tuner, task, state, done):
        self.tuner, self.default, self.state, self.done = tuner, task.info.default, state, done

    def run(self, limit, seconds, stop=lambda: False):
        deadline = time.monotonic() + seconds
        for _ in range(limit):
            if stop() or time.monotonic() > deadline:
                return
            time.sleep(self.tuner.seconds_per_trial)
            self.done += 1
            yield Trial(self.default, "ok", "time", 1.0, "default" if self.done == 1 else "search")

    def retime(self):
        return iter(())

    def measure(self, schedule):
        return Trial(schedule, "ok", "time", 1.0, "requested")
