"""Procedural and fitted sensors, and the generators that render master prints on them."""
