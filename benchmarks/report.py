"""Results as Markdown, ready for docs/performance.md."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Target(NamedTuple):
    name: str
    must: float
    toward: float  # above `must` where more is better
    unit: str  # a format

    def row(self, measured: Iterable[float]) -> list[str]:
        """Judged by the worst of the figures."""
        sign = 1 if self.toward > self.must else -1
        figures = sorted(measured)
        worst = figures[0 if sign > 0 else -1]
        span = dict.fromkeys(map(self.unit.format, (figures[0], figures[-1])))
        verdict = "met" if sign * worst >= sign * self.must else "**missed**"
        bounds = map(self.unit.format, (self.must, self.toward))
        return [self.name, " to ".join(span), *bounds, verdict]


Results = Iterator[list[str]]
"""What a benchmark yields for the summary, one `Target.row` each."""

TIMES = "{:.1f}\N{MULTIPLICATION SIGN}"


def start_table(title: str, *columns: str) -> None:
    print(f"\n### {title}\n")
    print_row(*columns)
    print("|---" * len(columns) + "|", flush=True)


def print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)
