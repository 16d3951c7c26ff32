"""The stages of a plan: generated kernels, with what it takes to launch them, and calls of torch's own."""

from dataclasses import dataclass

from qcompile.codegen.triton.source import Source


@dataclass(frozen=True)
class Stage:
    """A kernel that reads contiguous rows from `x`, and writes `width` elements for each to `out`."""

    source: Source
    width: int
    tiles: int  # programs for each `rows` rows
    rows: int = 1
    splits: int = 1
    scratch: tuple[tuple[str, int], ...] = ()  # the other tensors that it writes, with their elements for each row
    sort: Source | None = None  # for experts whose rows come sorted, the kernel that sorts the choices

    @property
    def is_routed(self) -> bool:
        """Whether it is the product of experts, which has `tiles` programs for each entry of `chosen`."""
        return "chosen" in dict(self.source.pointers)

    def grid(self, rows: int) -> tuple[int, int]:
        return self.tiles * -(-rows // self.rows), self.splits


@dataclass(frozen=True)
class FloatStage:
    """Torch's own matmul or lookup. A packed weight is first expanded to floats, by a `lookup` of all its rows."""

    lookup: Stage | None = None


Plan = tuple[Stage | FloatStage, ...]


def sources_of(stages: Plan) -> list[Source]:
    kernels = (stage if isinstance(stage, Stage) else stage.lookup for stage in stages)
    return [source for kernel in kernels if kernel for source in (kernel.sort, kernel.source) if source]


def warps_for(elements: int, each_thread: int) -> int:
    return max(1, min(16, elements // (32 * each_thread)))
