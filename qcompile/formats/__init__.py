"""Read and write models: float checkpoints, qcompile's artifact, and other tools' quantized checkpoints."""

MODEL_TYPE = "qcompile"  # in an artifact's config.json
