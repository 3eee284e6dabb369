from .runner import Runner as Runner
