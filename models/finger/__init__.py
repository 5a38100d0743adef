"""The procedural finger, after the method published for SFinGe (Cappelli et al.).

Lengths are pixels at 500 dpi. The origin is the centre of the image, and y points down.
"""
