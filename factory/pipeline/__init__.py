"""Runs a sequence of commands from one recipe. The caller supplies the command registry."""
