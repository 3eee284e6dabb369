"""The one door: whatever a user passes becomes a `Field` here, and is masked and treated."""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
