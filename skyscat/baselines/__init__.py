"""The descriptors with which scattering covariances are compared.

Each is a `descriptor.Descriptor` and returns a `statistics.Statistics`. `support` deals with edges
and holes, and `filtering` does the convolutions, on the transforms of `fourier`.
"""
