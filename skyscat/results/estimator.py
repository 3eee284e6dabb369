"""scikit-learn's estimator protocol, without importing scikit-learn until it is in use.

Deriving from its ``BaseEstimator`` would take a cold ``skyscat stats`` at nside 256 from 1.8 to 3.0 s
of processor time.
"""

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Self

from skyscat.arrays import Array
from skyscat.errors import InputError, check_choice

if TYPE_CHECKING:
    from sklearn.utils import Tags
    from sklearn.utils.metadata_routing import MetadataRequest

_ROUTED = ("fit", "transform", "predict", "predict_proba", "score")


@functools.cache
def _not_fitted_error() -> type[InputError]:
    from sklearn.exceptions import NotFittedError

    return type("NotFittedError", (InputError, NotFittedError), {"__module__": __name__})


def __getattr__(name: str) -> type[InputError]:
    """Let pickle find that error by its name, in a process that has yet to make it."""
    if name != "NotFittedError":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return _not_fitted_error()


def _request_setter(method: str) -> Callable[..., Any]:
    def set_request(self: "Estimator", **aliases: bool | str | None) -> "Estimator":
        routing = self.get_metadata_routing()
        requests = getattr(routing, method)
        for name, alias in aliases.items():
            check_choice(f"an argument of {method}", name, requests.requests)
            requests.add_request(param=name, alias=alias)
        self._metadata_request = routing
        return self

    set_request.__doc__ = f"Say which arguments, such as ``mask=True``, a pipeline passes to `{method}`."
    return set_request


class Estimator:
    """An object whose constructor only stores its parameters, under their own names."""

    _metadata_request: "MetadataRequest"  # `sklearn.clone` copies these two by name
    _sklearn_output_config: dict[str, str]

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the parameters; if `deep`, also those of parameters, as ``outer__inner``."""
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and isinstance(value, Estimator):
                params |= {f"{name}__{key}": inner for key, inner in value.get_params().items()}
        return params

    def set_params(self, **params: object) -> Self:
        """Change parameters."""
        for key in sorted(params, key=lambda key: "__" in key):
            check_choice("a parameter", key, self.get_params())
            name, _, inner = key.partition("__")
            if inner:
                getattr(self, name).set_params(**{inner: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def check_fitted(self) -> None:
        """Raise an `InputError` that is also scikit-learn's ``NotFittedError``, before `fit`."""
        if not self.__sklearn_is_fitted__():
            raise _not_fitted_error()(f"the {type(self).__name__} is not trained: call fit first")

    def get_metadata_routing(self) -> "MetadataRequest":
        """Tell scikit-learn which arguments each method takes beside X and y, and which it wants."""
        from sklearn.utils.metadata_routing import MetadataRequest

        if hasattr(self, "_metadata_request"):
            return copy.deepcopy(self._metadata_request)
        routing = MetadataRequest(owner=type(self).__name__)
        for method in filter(functools.partial(hasattr, self), _ROUTED):
            for name, parameter in inspect.signature(getattr(self, method)).parameters.items():
                if name not in ("X", "y") and parameter.kind != parameter.VAR_KEYWORD:
                    getattr(routing, method).add_request(param=name, alias=None)
        return routing

    set_fit_request = _request_setter("fit")
    set_transform_request = _request_setter("transform")
    set_predict_request = _request_setter("predict")
    set_predict_proba_request = _request_setter("predict_proba")
    set_score_request = _request_setter("score")

    def set_output(self, *, transform: str | None = None) -> Self:
        """Make `transform` give a "pandas" or a "polars" table, or arrays by "default"."""
        check_choice("transform", transform, (None, "default", "pandas", "polars"))
        if transform is not None:
            self._sklearn_output_config = {"transform": transform}
        return self

    def _as_output(self, columns: Array, names: Callable[[], Array], samples: object) -> Array:
        """Put the columns in the container that `set_output`, or scikit-learn's setting, asks for."""
        configured = (
            sys.modules["sklearn"].get_config()["transform_output"] if "sklearn" in sys.modules else ""
        )
        container = getattr(self, "_sklearn_output_config", {}).get("transform", configured)
        if container in ("", "default"):
            return columns
        from sklearn.preprocessing import FunctionTransformer

        rows = columns.reshape(-1, columns.shape[-1])
        wrapper = FunctionTransformer(lambda _: rows, feature_names_out=lambda *_: names())
        # A pandas column lends its index to the table.
        return wrapper.set_output(transform=container).fit_transform(
            samples if hasattr(samples, "iloc") else rows
        )

    def __sklearn_is_fitted__(self) -> bool:
        return any(name.endswith("_") and not name.startswith("_") for name in vars(self))

    def __sklearn_tags__(self) -> "Tags":
        from sklearn import utils

        classifies = hasattr(self, "predict")
        return utils.Tags(
            estimator_type="classifier" if classifies else None,
            target_tags=utils.TargetTags(required=classifies),
            transformer_tags=utils.TransformerTags() if hasattr(self, "transform") else None,
            classifier_tags=utils.ClassifierTags() if classifies else None,
            input_tags=utils.InputTags(allow_nan=True),
        )

    def __repr__(self) -> str:
        defaults = inspect.signature(type(self)).parameters
        params = {name: repr(value) for name, value in self.get_params(deep=False).items()}
        changed = [f"{name}={text}" for name, text in params.items() if text != repr(defaults[name].default)]
        return f"{type(self).__name__}({', '.join(changed)})"
