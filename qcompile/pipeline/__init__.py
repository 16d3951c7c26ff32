"""Take a request to a quantized model: check the options, choose a recipe, calibrate, and run the passes."""
