"""Access to what qcompile runs on: memory, the terminal, and the private names of torch and transformers."""
