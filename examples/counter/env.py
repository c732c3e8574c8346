"""An environment as TRL's environment_factory takes it: its public methods are the tools."""


class Counter:
    def reset(self, start, target, **row):
        self.value, self.target = start, target
        return f" It is at {start}."

    def add(self, amount: int) -> int:
        """Changes the counter, and returns its new value.

        Args:
            amount: What to add. It may be negative.
        """
        self.value += amount
        return self.value

    def get_reward(self):
        return float(self.value == self.target)
