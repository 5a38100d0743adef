"""Measures a dataset's realism, finds duplicate fingers in it, and searches it for leaked real fingers.

The verifier is the matcher that confirms the candidates of the embedding search. Its recipe key is `judge`.
"""
