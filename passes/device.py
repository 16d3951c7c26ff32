"""The passes of `Stage.DEVICE`. They are listed apart, so that loading a model imports no other pass."""

from qcompile.passes.absorb_latents import absorb_latents
from qcompile.passes.expand_tables import expand_tables
from qcompile.passes.fuse import fuse
from qcompile.passes.lower import lower

DEVICE_PASSES = (absorb_latents, expand_tables, lower, fuse)
