"""Inference code for the stored models of earlier releases."""
