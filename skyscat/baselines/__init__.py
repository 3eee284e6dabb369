"""The descriptors with which scattering covariances are compared.

Each is a `descriptor.Baseline`, and returns a `statistics.Statistics`. `support` deals with edges and holes,
and `filtering` convolves, on the transforms of `fourier`.
"""
