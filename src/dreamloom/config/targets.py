"""Building a model, a task or an algorithm from the name or class path that a config gives."""

import inspect
from collections.abc import Sequence
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import Any, get_type_hints

from dreamloom.config.layers import as_plain
from dreamloom.config.resolve import name_recipe_with
from dreamloom.config.schema import Config
from dreamloom.config.typed import check_fields
from dreamloom.core.errors import UserError, import_user_module, suggest


@dataclass(frozen=True)
class Targets:
    """The classes that a section's `target` can name, and the arguments that they are offered beside `params`."""

    section: str
    builtin: dict[str, str]  # paths of the form module:Class
    offered: tuple[str, ...]
    bases: tuple[str, ...] = ("torch.nn:Module",)
    keys: tuple[str, str] = ("{}.target", "{}.params")  # where users write the class's name and its parameters

    def find(self, config: Config) -> Any:
        """Return the built-in class of the section's name, or import a subclass of one of `bases` by its path."""
        target, key = getattr(config, self.section).target, self.keys[0].format(self.section)
        if target in self.builtin:
            return resolve_name(self.builtin[target])
        module_name, _, name = target.replace(":", ".").rpartition(".")
        if not module_name:
            raise UserError(
                f"{key} must be {' or '.join(self.builtin)} or a class path such as my_package.MyClass, "
                f"but is '{target}'.{suggest(target, self.builtin)}"
            )
        module = import_user_module(module_name, key)
        cls = getattr(module, name, None)
        if not (isinstance(cls, type) and issubclass(cls, tuple(map(resolve_name, self.bases)))):
            kind = " or ".join(base.removeprefix("dreamloom:").replace(":", ".") for base in self.bases)
            advice = suggest(name, dir(module)) if cls is None else ""
            raise UserError(f"{key}: '{module_name}' has no {kind} subclass '{name}'.{advice}")
        if missing := sorted(getattr(cls, "__abstractmethods__", ())):
            raise UserError(f"{key}: {name} must define {', '.join(missing)}.")
        return cls

    def takes(self, config: Config, argument: str) -> bool:
        """Return whether the target's constructor has this argument."""
        return argument in inspect.signature(self.find(config)).parameters

    def resolve(self, config: Config, *also_offered: str) -> None:
        """Check `params`, and add a built-in class's defaults so that a stored run keeps them if they change."""
        getattr(config, self.section).params = as_plain(self._params(config, {*self.offered, *also_offered}))

    def build(self, config: Config, /, *arguments: Any, **offered: Any) -> Any:
        """Call the target with `arguments`, its `params`, and each offered argument that its signature names."""
        taken = {name: value for name, value in offered.items() if self.takes(config, name)}
        return self.find(config)(*arguments, **taken, **self._params(config, {*self.offered, *offered}))

    def _params(self, config: Config, offered: set[str]) -> dict[str, Any]:
        cls, section, key = self.find(config), getattr(config, self.section), self.keys[1].format(self.section)
        parameters = inspect.signature(cls).parameters.values()
        named = {each.name: each for each in parameters if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)}
        try:
            hints = get_type_hints(cls.__init__, include_extras=True)
        except NameError:  # Annotations that exist only for a type checker.
            hints = {}
        settable = {name: hints.get(name, Any) for name in named if name not in offered}
        if any(each.kind is each.VAR_KEYWORD for each in parameters):
            settable = dict.fromkeys(section.params, Any) | settable
        for name in [name for name in section.params if name not in settable and name not in offered]:
            if owners := [
                each for each, path in self.builtin.items() if name in inspect.signature(resolve_name(path)).parameters
            ]:
                advice = name_recipe_with(f"{self.section}.target", *owners, near=config.recipe)
                advice = advice or f" {self.section}.target={owners[0]} has it."
                raise UserError(f"{key}.{name} is no parameter of {section.target}.{advice}")
        params = check_fields(settable, section.params, key)
        for name in [name for name in settable if name not in params]:
            if named[name].default is inspect.Parameter.empty:
                raise UserError(f"{section.target} needs the argument '{name}'. Set {key}.{name}.")
            if section.target in self.builtin:
                params[name] = named[name].default
        return params


def require_attributes(module: object, section: str, names: Sequence[str]) -> None:
    if missing := [name for name in names if not hasattr(module, name)]:
        raise UserError(f"{section}.target lacks {', '.join(missing)}. docs/config.md lists what it must offer.")
