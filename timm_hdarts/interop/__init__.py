"""Checkpoint conversion, ONNX export and the Hugging Face Hub."""
