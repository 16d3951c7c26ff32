"""A format is one module and one entry of `FORMATS`, and its module is imported only when the format is used."""

import subprocess
import sys
from pathlib import Path

import torch
from checkpoints import small_model
from models import relative_error, tokens

import qcompile
from qcompile.formats import external
from qcompile.formats.external.checkpoint import packed_layer, unpack
from qcompile.formats.external.encoding_limits import IntLimits
from qcompile.formats.external.limits import Limits
from qcompile.formats.external.reading import Reader
from qcompile.formats.external.writing import Writer
from qcompile.ir.encodings import IntEncoding, Zero


class ToyReader(Reader):
    """Symmetric 4-bit codes, one to a byte."""

    marker = "codes"

    def check_settings(self):
        self.settings.one_of("bits", (4,))

    def layer(self, name, site):
        form = IntEncoding(site.rows, site.columns, 4, self.settings.group_size(site.columns), Zero.IMPLIED)
        codes = self.tensors.take(f"{name}.codes", (form.rows, form.columns), [torch.uint8])
        scales = self.tensors.take(f"{name}.scales", (form.rows, form.groups), [torch.float16])
        return packed_layer(form, lambda: form.pack(codes.load(), scales.load()))


class ToyWriter(Writer):
    limits = Limits((IntLimits(bits=(), symmetric_bits=(4,)),), one_scheme=True, served=False)

    def layer_tensors(self, name, checkpoint, dtype):
        codes, scales, _ = unpack(checkpoint.layers[name])
        yield "codes", codes
        yield "scales", scales

    def quantization_config(self, checkpoint, skeleton):
        return {"quant_method": "toy", "bits": 4, "group_size": max(checkpoint.group_sizes().values())}


def test_a_new_format_is_a_target_and_is_written_and_read(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, f"{external.__name__}.toy", sys.modules[__name__])
    monkeypatch.setitem(external.READERS, "toy", "toy:ToyReader")
    monkeypatch.setitem(external.WRITERS, "toy", "toy:ToyWriter")
    model = qcompile.compile(small_model(), target="toy", method="rtn", kernels="reference")
    model.export(tmp_path, "toy")
    loaded = qcompile.load(tmp_path, kernels="reference")
    assert {layer.method for layer in loaded.report.layers} == {"from toy"}
    assert relative_error(loaded(tokens()).logits, model(tokens()).logits) < 1e-5


def test_every_entry_names_a_class_of_its_kind():
    for entries, base in ((external.READERS, Reader), (external.WRITERS, Writer)):
        assert all(issubclass(external.import_class(entry), base) for entry in entries.values())


def test_loading_an_artifact_does_not_import_gguf():
    code = "import sys, qcompile; qcompile.load(sys.argv[1], kernels='reference'); assert 'gguf' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, Path(__file__).with_name("version1") / "artifact"], check=True)
