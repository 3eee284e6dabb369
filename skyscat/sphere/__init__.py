"""All that knows HEALPix: pixels, harmonics, resampling and smoothing."""
