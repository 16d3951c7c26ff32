"""GPTQModel's side of test_gptqmodel.py. Importing it patches torch and transformers, so it has its own process."""

import sys
from pathlib import Path

import torch
import transformers
from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

work = Path(sys.argv[1])
ids = torch.load(work / "ids.pt")
VARIANTS = {
    "v1": {"format": "gptq", "desc_act": True, "dynamic": {r"+:.*down_proj": {"bits": 3}, r"-:.*o_proj": {}}},
    "v2": {"format": "gptq_v2", "desc_act": False, "dynamic": {r"+:.*down_proj": {"bits": 2}}},
}

for name, settings in VARIANTS.items():
    common = {"bits": 4, "group_size": 32, "sym": False, "act_group_aware": False, "offload_to_disk": False}
    model = GPTQModel.load(str(work / "float"), QuantizeConfig(**common, **settings, device="cpu"))
    rows = [{"input_ids": row, "attention_mask": torch.ones_like(row)} for row in ids]
    model.quantize(rows, batch_size=len(rows), backend=BACKEND.TORCH)
    model.save(str(work / f"theirs-{name}"))

results = {}
with torch.no_grad():
    for folder in sorted([*work.glob("theirs-*"), *work.glob("ours-*")]):
        backend = BACKEND.AWQ_TORCH if "awq" in folder.name else BACKEND.TORCH
        model = GPTQModel.load(str(folder), device="cpu", backend=backend, dtype=torch.float16).model
        packed = {name: x for name, x in model.named_modules() if hasattr(x, "dequantize_weight")}
        weights = {name: x.dequantize_weight().T.clone() for name, x in packed.items()}
        results[folder.name] = {"weights": weights, "logits": model(ids).logits}
        if folder.name.startswith("ours-") and "experts" not in folder.name:
            is_awq = "awq" in folder.name
            config = (
                transformers.AwqConfig(backend="torch_awq") if is_awq else transformers.GPTQConfig(4, backend="torch")
            )
            model = transformers.AutoModelForCausalLM.from_pretrained(
                folder, device_map="cpu", quantization_config=config
            )
            results[folder.name]["transformers"] = model(ids).logits
torch.save(results, work / "results.pt")
