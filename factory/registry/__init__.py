"""Model cards, model loading, lineage, ONNX export and FPGAN-Control import."""
