"""A model as a file that other tools run: ONNX, or a named `state_dict`."""
