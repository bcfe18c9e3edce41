"""Models from nnU-Net, the block inside it, and ONNX."""
