"""Comparing prints: one interface, with backends for trained recognizers, NBIS and ONNX files."""
