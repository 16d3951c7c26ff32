"""Quantize any `nn.Module`. Its calibration samples are the arguments of calls, and the first serves as the example."""

import torch
from torch import nn

import qcompile

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(200, 512), nn.GELU(), nn.Linear(512, 512), nn.GELU(), nn.Linear(512, 10))
basis = torch.randn(24, 200)  # real features are correlated, which is what calibration makes use of


def features(count: int) -> torch.Tensor:
    return torch.randn(count, 24) @ basis


scheme = qcompile.Scheme(bits=3, group_size=40)
overrides = {"4": qcompile.Scheme(bits=8)}  # by the layer's name in the model
blind = qcompile.compile(model, scheme, example_inputs=(features(2),), overrides=overrides)
calibrated = qcompile.compile(model, scheme, calibration=[(features(256),) for _ in range(8)], overrides=overrides)
print(calibrated.report)

x = features(100)  # the batch size is free
with torch.no_grad():
    expected = model(x)
for name, quantized in (("no data", blind), ("calibrated", calibrated)):
    print(f"relative error, {name}: {(quantized(x) - expected).norm() / expected.norm():.4f}")
