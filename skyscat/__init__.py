"""Scattering covariances of the sky, and a classifier on top."""

import lazy_loader

from skyscat.work.environment import bound_pools, provide_cache

provide_cache()
bound_pools()

from skyscat.work.mpi import end_job_with_this_rank  # noqa: E402  it loads NumPy, which starts its threads

__version__ = "0.3.0"

# The names of __init__.pyi are imported on first use, so a program pays only for the libraries it needs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# A rank may fail before its first call to skyscat.
end_job_with_this_rank()
