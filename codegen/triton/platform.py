"""The GPU that generated source is to run on, and what the source may use there."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Platform:
    """A GPU's architecture and limits. The runtime asks the driver, and `PLATFORMS` lists known ones."""

    name: str  # "sm_90" for NVIDIA's, "gfx942" for AMD's
    shared_bytes: int  # the most shared memory that one program may have
    processors: int  # streaming multiprocessors, or compute units

    @property
    def capability(self) -> int:
        """NVIDIA's compute capability, as 90 for sm_90. It is 0 for any other maker."""
        return int(self.name[3:]) if self.name.startswith("sm_") else 0

    @property
    def warp_size(self) -> int:
        return 64 if self.name.startswith("gfx9") else 32

    @property
    def ptx(self) -> bool:
        """Whether the inline PTX of `ptx.py` runs here."""
        return self.capability >= 80

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton uses any. Before sm_80 its float dots are plain multiplications, and it has no int8 dot."""
        return not 0 < self.capability < 80

    @property
    def overlaps_launches(self) -> bool:
        """Whether a kernel can start while the one before it still runs (programmatic dependent launch)."""
        return self.capability >= 90

    @property
    def has_asynchronous_dots(self) -> bool:
        """Whether a dot can read shared memory while later loads run, which takes one more buffer."""
        return 90 <= self.capability < 120

    @property
    def float32_precision(self) -> str:
        """The `input_precision` of a float32 dot. Three TF32 products on tensor cores are as good as one in float32."""
        return "tf32x3" if self.ptx else "ieee"


INTERPRETER = Platform("interpreter", 163 * 1024, 108)

PLATFORMS = {
    name: Platform(name, 1024 * kilobytes, processors)
    for name, kilobytes, processors in [
        ("sm_75", 64, 40),  # T4
        ("sm_80", 163, 108),  # A100
        ("sm_86", 99, 82),  # RTX 3090
        ("sm_87", 163, 16),  # Jetson AGX Orin
        ("sm_89", 99, 128),  # RTX 4090
        ("sm_90", 227, 132),  # H100
        ("sm_100", 227, 148),  # B200
        ("sm_120", 99, 170),  # RTX 5090
        ("gfx942", 64, 304),  # MI300X
    ]
}
