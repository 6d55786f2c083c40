"""What a fix has counted so far, by name. Sizes are in bytes."""


class Figures(dict[str, int]):
    def add(self, name: str, count: int = 1) -> None:
        self[name] = self.get(name, 0) + count

    def keep_largest(self, name: str, size: int) -> None:
        self[name] = max(self.get(name, 0), size)
