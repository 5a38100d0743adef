"""Image decoding, resolution, grey conversion, resampling and cropping, shared by every command and class."""
