"""Measuring the error rates of matchers on labelled prints."""
