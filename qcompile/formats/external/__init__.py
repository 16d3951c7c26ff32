"""Read and write other tools' quantized checkpoints, one format a file."""
