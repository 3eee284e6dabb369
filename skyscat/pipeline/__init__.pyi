from .survey import Reading as Reading
