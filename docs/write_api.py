"""Writes `api.md`, beside this file, from the docstrings of the public names."""

import inspect
import re
from pathlib import Path

import keras_iobox as iobox
from keras_iobox._training.stage import Stage

PAGE = Path(__file__).with_name("api.md")


def markdown(docstring):
    text, fenced = [], False
    for line in docstring.splitlines():
        if line.startswith("```"):
            fenced, line = not fenced, line.replace("python", "py")  # Fragments, which CI skips.
        elif not fenced:
            line = re.sub(r"^(Args|Attributes|Raises):$", r"\1:\n", line)
            line = re.sub(r"^    ([\w*]+): ", r"- `\1`: ", line)
            line = re.sub(r"^ {8}", "  ", line)
        text.append(line)
    return "\n".join(text)


def call(name, item):
    if isinstance(item, type) and issubclass(item, Exception):
        return name
    parameters = [
        parameter.replace(annotation=inspect.Parameter.empty)
        for parameter in inspect.signature(item).parameters.values()
        if parameter.name != "self"
    ]
    return f"{name}{inspect.Signature(parameters)}"


def sections(name, item, level="##"):
    yield f"{level} {name}\n\n`{call(name, item)}`\n\n{markdown(inspect.getdoc(item))}\n"
    for member, value in vars(item).items() if isinstance(item, type) else ():
        function = getattr(value, "__func__", value)
        is_internal = member.startswith("_") or (issubclass(item, Stage) and hasattr(Stage, member))
        if inspect.isfunction(function) and function.__doc__ and not is_internal:
            yield from sections(f"{name}.{member}", getattr(item, member), "###")


def page():
    items = {name: getattr(iobox, name) for name in iobox.__all__ if name != "plots"}
    for name, item in vars(iobox.plots).items():
        if getattr(item, "__module__", "") == iobox.plots.__name__ and not name.startswith("_"):
            items[f"plots.{name}"] = item
    parts = (part for name, item in items.items() for part in sections(name, item))
    return "\n".join(["# API\n\nWritten from the docstrings by `docs/write_api.py`.\n", *parts])


if __name__ == "__main__":
    PAGE.write_text(page())
