"""Conversion of users' real prints to the dataset format."""
