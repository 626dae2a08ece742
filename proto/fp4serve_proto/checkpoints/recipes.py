"""Finds a checkpoint's quantisation recipes, and refuses whatever is not known to be harmless.

A recipe can change what the weights mean and leave no trace in the tensors, as rotations do.
"""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from fp4serve_proto.checkpoints import recipe_keys
from fp4serve_proto.checkpoints.recipe_keys import Keys, Named, OneOf, Rule, Unset

CONFIG = "config.json"
SIDE_FILES = ("hf_quant_config.json", "quantization_config.json")  # ModelOpt's and AutoRound's.

_RECIPE_KEYS = ("quantization_config", "compression_config", "quant_config", "quantization")
_MAX_SHOWN = 60
_EXPORT = "export the model as plain NVFP4"
_REMEDY = (
    "It may change what the weights compute. If you are sure that it does not, remove it from a "
    f"local copy of the file. Otherwise, {_EXPORT}"
)


class Section(NamedTuple):
    """A JSON object that knows where it is, so that an error can name a key's whole path."""

    file: str
    path: tuple[str, ...]
    entries: Mapping[str, Any]

    def get(self, key: str) -> Any:
        return self.entries.get(key)

    def child(self, key: str) -> "Section":
        """Return the object under a key. One that is absent or null is empty."""
        return self.below(key, self.get(key))

    def below(self, step: str, value: Any) -> "Section":
        if value and not isinstance(value, Mapping):
            raise ValueError(
                f"{self.file}: {self.name(step)} must be a JSON object, not {_brief(value)}"
            )
        return Section(self.file, (*self.path, step), value or {})

    def children(self) -> Iterator["Section"]:
        return map(self.child, self.entries)

    def name(self, key: str) -> str:
        return ".".join((*self.path, key))

    def quote(self, key: str) -> str:
        return f"{self.file} has {self.name(key)} = {_brief(self.get(key))}"


def read_recipes(read_json: Callable[[str], Any]) -> list[Section]:
    """Return every recipe of a checkpoint, or raise ValueError at a key that may not be harmless.

    `read_json` gives the contents of one of the checkpoint's files, or None if there is none.
    """
    recipes = list(_find(_document(CONFIG, read_json(CONFIG))))
    for file in SIDE_FILES:
        recipes += _unwrap(_document(file, read_json(file)))
    for recipe in recipes:
        _check_keys(recipe, recipe_keys.RECIPE)
    return [recipe for recipe in recipes if recipe.entries]


def _brief(value: Any) -> str:
    text = repr(value)
    return text if len(text) <= _MAX_SHOWN else f"{text[:_MAX_SHOWN]}..."


def _document(file: str, content: Any) -> Section:
    if content is not None and not isinstance(content, Mapping):
        raise ValueError(f"{file} must hold a JSON object")
    return Section(file, (), content or {})


def _find(config: Section) -> Iterator[Section]:
    """Search at every depth, because each part of a multimodal model may have its own recipe."""
    for key, value in config.entries.items():
        if key in _RECIPE_KEYS:
            yield from _unwrap(config.child(key))
        elif key in recipe_keys.ROTATIONS:
            yield config._replace(entries={key: value})
        elif isinstance(value, Mapping):
            yield from _find(config.child(key))


def _unwrap(recipe: Section) -> list[Section]:
    """ModelOpt keeps most keys under "quantization", and some publishers copy that form."""
    outer = {key: value for key, value in recipe.entries.items() if key != "quantization"}
    return [recipe.child("quantization"), recipe._replace(entries=outer)]


def _check_keys(section: Section, known: Keys) -> None:
    for key, value in section.entries.items():
        # Even a null or a false can turn something off, so an unknown key is never let through.
        if key not in known.rules:
            raise ValueError(f"{section.quote(key)}, a key that fp4serve does not know. {_REMEDY}")
        if value is not None:
            _check_value(section, key, known.rules[key])


def _check_value(section: Section, key: str, rule: Rule) -> None:
    value = section.get(key)
    match rule:
        case Unset(feature) if value:
            raise ValueError(
                f"{section.quote(key)}, which asks for {feature}. fp4serve does not compute that: "
                f"{_EXPORT}"
            )
        case OneOf(words) if str(value).lower() not in words.split():
            raise ValueError(
                f"{section.quote(key)}, a value that fp4serve does not support. It takes "
                f"{', '.join(words.split())}: {_EXPORT}"
            )
        case Named(entry):
            for each in section.child(key).children():
                _check_keys(each, entry)
        case Keys(may_be_list=True) if isinstance(value, list):
            for position, each in enumerate(value):
                _check_keys(section.below(f"{key}[{position}]", each), rule)
        case Keys() if not (rule.may_be_name and isinstance(value, str)):
            _check_keys(section.child(key), rule)
