"""The adaptation methods that `adapt` can run, by name."""

import inspect
from dataclasses import MISSING, fields, is_dataclass
from typing import TypeVar

from redcube.adaptation.base import AdaptationMethod
from redcube.utils.errors import RedcubeError
from redcube.utils.registry import Registry

MethodT = TypeVar("MethodT", bound=type[AdaptationMethod])

METHODS: Registry[type[AdaptationMethod]] = Registry(
    "method",
    [
        "redcube.adaptation.crosscheck.method:Crosscheck",
        "redcube.adaptation.methods.disco:Disco",
        "redcube.adaptation.methods.disco:UnfilteredDisco",
        "redcube.adaptation.methods.fixmatch:FixMatch",
        "redcube.adaptation.methods.tent:Tent",
        "redcube.adaptation.methods.control:SupervisedControl",
        "redcube.adaptation.methods.batchnorm:BatchNormOnly",
    ],
)


def register_method(method_type: MethodT) -> MethodT:
    """Make `method_type` available to `adapt` by its `name`, and return it. Usable as a decorator.

    Raises:
        RedcubeError: If `method_type` is not a complete subclass of `AdaptationMethod`.
    """
    if not (inspect.isclass(method_type) and issubclass(method_type, AdaptationMethod)):
        raise RedcubeError(f"{method_type!r} is not a subclass of AdaptationMethod.")
    class_name = method_type.__name__
    if not isinstance(vars(method_type).get("name"), str):
        raise RedcubeError(f"{class_name} must set the class attribute `name` to a string.")
    if inspect.isabstract(method_type):
        missing = ", ".join(sorted(method_type.__abstractmethods__))
        raise RedcubeError(f"{class_name} must override {missing}.")
    if not is_dataclass(method_type.Config):
        raise RedcubeError(f"{class_name}.Config must be a dataclass.")
    for field in fields(method_type.Config):
        if field.default is MISSING and field.default_factory is MISSING:
            raise RedcubeError(f"{class_name}.Config.{field.name} must have a default.")
    METHODS.register(method_type)
    return method_type
