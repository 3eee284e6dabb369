"""scikit-learn's estimator protocol, without importing scikit-learn, which takes over a second."""

import inspect
from typing import Any, Self

from skyscat.errors import InputError, check_choice


class Estimator:
    """An object whose constructor only stores its parameters, under their own names."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the parameters; if `deep`, also those of parameters, as ``outer__inner``."""
        params = {name: getattr(self, name) for name in inspect.signature(type(self)).parameters}
        for name, value in list(params.items()):
            if deep and isinstance(value, Estimator):
                params |= {f"{name}__{key}": inner for key, inner in value.get_params().items()}
        return params

    def set_params(self, **params: Any) -> Self:
        """Change parameters."""
        for key in sorted(params, key=lambda key: "__" in key):
            check_choice("a parameter", key, self.get_params())
            name, _, inner = key.partition("__")
            if inner:
                getattr(self, name).set_params(**{inner: params[key]})
            else:
                setattr(self, name, params[key])
        return self

    def _check_fitted(self) -> None:
        if not any(name.endswith("_") for name in vars(self)):
            raise InputError(f"the {type(self).__name__} is not trained: call fit first")

    def __sklearn_tags__(self) -> Any:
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
