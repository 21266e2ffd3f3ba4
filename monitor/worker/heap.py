"""The hints of `_heap.c`, or none where there was no compiler to build it."""

from monitor.model.event import Event

__all__ = ["prefetch", "use_huge_pages"]

try:
    from monitor.worker._heap import prefetch, use_huge_pages
except ImportError:

    def use_huge_pages() -> None:
        pass

    def prefetch(events: list[Event], /) -> None:
        pass
