"""Building a model, a task or an algorithm from the name or class path that a config gives."""

import inspect
from dataclasses import dataclass
from typing import Any, get_type_hints

from torch import nn

from dreamloom.config.schema import Config
from dreamloom.config.typed import check_fields
from dreamloom.core.errors import UserError, suggest
from dreamloom.core.imports import import_user_module


@dataclass(frozen=True)
class Targets:
    """The classes that a section's `target` can name, and the arguments that they are offered beside `params`."""

    section: str
    builtin: dict[str, type]
    offered: tuple[str, ...]
    bases: tuple[type, ...] = (nn.Module,)

    def find(self, config: Config) -> Any:
        return find_class(getattr(config, self.section).target, f"{self.section}.target", self.builtin, self.bases)

    def takes(self, config: Config, argument: str) -> bool:
        """Whether the target's constructor has this argument."""
        return argument in inspect.signature(self.find(config)).parameters

    def resolve(self, config: Config, *also_offered: str) -> None:
        """Check `params`, and add a built-in class's defaults so that a stored run keeps them if they change."""
        getattr(config, self.section).params = self._params(config, {*self.offered, *also_offered})

    def build(self, config: Config, **offered: Any) -> Any:
        """Call the target with its `params`, and with each offered argument that its signature names."""
        taken = {name: value for name, value in offered.items() if self.takes(config, name)}
        return self.find(config)(**taken, **self._params(config, set(offered)))

    def _params(self, config: Config, offered: set[str]) -> dict[str, Any]:
        cls, section = self.find(config), getattr(config, self.section)
        parameters = inspect.signature(cls).parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        try:
            hints = get_type_hints(cls.__init__, include_extras=True)
        except NameError:  # Annotations that exist only for a type checker.
            hints = {}
        settable = {name: hints.get(name, Any) for name in named if name not in offered}
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            settable = dict.fromkeys(section.params, Any) | settable
        params = check_fields(settable, section.params, f"{self.section}.params")
        for name in [name for name in settable if name not in params]:
            if named[name].default is inspect.Parameter.empty:
                raise UserError(f"{section.target} needs the argument '{name}'. Set {self.section}.params.{name}.")
            if section.target in self.builtin:
                params[name] = named[name].default
        return params


def find_class(target: str, key: str, builtin: dict[str, Any], bases: tuple[type, ...]) -> Any:
    """Return the built-in class of that name, or import a subclass of one of `bases` by its path."""
    if target in builtin:
        return builtin[target]
    module_name, _, name = target.replace(":", ".").rpartition(".")
    if not module_name:
        raise UserError(
            f"{key} must be {' or '.join(builtin)} or a class path such as my_package.MyClass, "
            f"but is '{target}'.{suggest(target, builtin)}"
        )
    module = import_user_module(module_name, key)
    cls = getattr(module, name, None)
    if not (isinstance(cls, type) and issubclass(cls, bases)):
        kind = " or ".join("torch.nn.Module" if base is nn.Module else base.__name__ for base in bases)
        advice = suggest(name, dir(module)) if cls is None else ""
        raise UserError(f"{key}: '{module_name}' has no {kind} subclass '{name}'.{advice}")
    if missing := sorted(getattr(cls, "__abstractmethods__", ())):
        raise UserError(f"{key}: {name} must define {', '.join(missing)}.")
    return cls
