"""Recipes: validated settings from defaults, a YAML file and flags."""
