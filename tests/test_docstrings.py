"""Every public name says what it takes and gives, and has an example that runs."""

import doctest
import inspect

import numpy as np
import pytest

import skyscat

PUBLIC = {name: getattr(skyscat, name) for name in skyscat.__all__ if name != "simulate"}
PUBLIC |= {f"simulate.{name}": getattr(skyscat.simulate, name) for name in skyscat.simulate.__all__}


@pytest.mark.parametrize("name", [name for name, value in PUBLIC.items() if callable(value)])
def test_a_docstring_is_complete_and_its_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    public = PUBLIC[name]
    text = inspect.getdoc(public)
    if inspect.isfunction(public):
        assert "Parameters\n---" in text
        assert "Returns\n---" in text or inspect.signature(public).return_annotation is None
    elif public is not skyscat.InputError:
        assert "Parameters\n---" in text or "Attributes\n---" in text
    example = doctest.DocTestParser().get_doctest(text, {"np": np, "skyscat": skyscat}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed
