"""Where generated source is to run, and what it may use there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    """An NVIDIA compute capability, as 90 for sm_90. With 0 the source is portable: for the interpreter, or for AMD."""

    capability: int = 0

    @property
    def name(self) -> str:
        return f"sm_{self.capability}" if self.capability else "portable"

    @property
    def ptx(self) -> bool:
        return self.capability >= 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it still runs (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def has_asynchronous_dots(self) -> bool:
        """Whether a dot can read shared memory while later loads run, which takes one more buffer."""
        return self.capability in (90, 100)

    @property
    def shared_bytes(self) -> int:
        """The most shared memory that one program may have."""
        return 1024 * {80: 163, 87: 163, 90: 227, 100: 227}.get(self.capability, 99 if self.ptx else 64)

    @property
    def float32_precision(self) -> str:
        """The `input_precision` of a float32 dot. Three TF32 products on tensor cores are as good as one in float32."""
        return "tf32x3" if self.ptx else "ieee"
