"""Read AutoRound's own format, which is GPTQ's or AWQ's tensors under another config."""

import functools

from qcompile.formats.external.awq import awq_layer
from qcompile.formats.external.gptq import gptq_layer
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.settings import Settings, UnsupportedError
from qcompile.formats.external.sites import Site
from qcompile.ir.layers import QuantizedLayer
from qcompile.scheme import FLOAT_BITS

_GPTQ_1 = ("auto_round:auto_gptq", "auto_round:gptq", "auto")
_GPTQ_2 = ("auto_round", "auto_round:gptqmodel")
_AWQ = ("auto_round:auto_awq", "auto_round:awq")


class AutoRoundReader(Reader):
    marker, halves_experts = "qweight", True

    def check_settings(self) -> None:
        _check_types(self.settings)
        self.packing = self.settings.one_of("packing_format", (*_GPTQ_1, *_GPTQ_2, *_AWQ), _GPTQ_1[0])
        self.overrides = self.settings.parts("extra_config")

    @functools.cached_property
    def _expressions(self) -> list[str]:
        """The keys of `extra_config` that name no layer, which are regular expressions."""
        layers = {self.skeleton.own_name(key).rpartition(".")[0] for key in self.tensors.file_keys.values()}
        return [key for key in self.overrides if self.skeleton.own_name(f"{key}.")[:-1] not in layers]

    def _settings_of(self, name: str) -> Settings:
        """A layer's settings, as overridden by its own entry, or else by the first expression found in its name."""
        settings, names = self.settings, self.skeleton.names_of(name)
        keys = [known for known in names if known in self.overrides]
        keys = keys or [
            x for x in self._expressions if any(settings.matches(x, known, anywhere=True) for known in names)
        ]
        if not keys:
            return settings
        changes = self.overrides[keys[0]]
        return Settings(settings.data | {key: x for key, x in changes.data.items() if x is not None}, changes.path)

    def layer(self, name: str, site: Site) -> QuantizedLayer:
        _check_types(settings := self._settings_of(name))
        if self.packing in _AWQ:
            bits = settings.one_of("bits", range(4, 8))
            return awq_layer(self.tensors, name, site, bits, settings.group_size(site.columns))
        bits = settings.one_of("bits", range(2, 9))
        return gptq_layer(self.tensors, name, site, bits, settings, is_version_1=self.packing in _GPTQ_1)


def _check_types(settings: Settings) -> None:
    settings.one_of("data_type", ("int", "int_sym", "int_asym"), "int")
    if (bits := settings.get("act_bits", int, FLOAT_BITS)) <= 8:
        raise UnsupportedError(f"{settings.path}.act_bits is {bits}, and qcompile reads only AutoRound's float inputs")
    for key in ("rotation_config", "spinquant_config"):
        if settings.data.get(key):
            raise UnsupportedError(f"it has a {key}, whose rotations qcompile does not read")
