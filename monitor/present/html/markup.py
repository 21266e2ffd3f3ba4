"""HTML in which a plain string is always text and only `Html` is markup, and its icons."""

import re
from collections.abc import Iterable
from html import escape
from typing import TypeAlias

from monitor.model.text import printable
from monitor.present.words import UserText, shorten

_VOID = frozenset({"input", "link", "meta", "wbr"})
_UNBROKEN = 20
_IN_PROSE = re.compile("[\t\xa0\u2000-\u200d\u202f\u3000\U000e0020-\U000e007f]")

# Line drawings, so that no meaning rests on colour or on a font.
_CIRCLE = "M8 1.75a6.25 6.25 0 1 0 0 12.5a6.25 6.25 0 1 0 0-12.5"
_BACK = "M2.5 2.5v3.75h3.75M2.75 6.25A5.5 5.5 0 1 1 2.9 10"
_ICONS = {
    "fork": "M4.5 2v12M4.5 10.5c0-3.5 7-1.5 7-6.5M9.5 5.5l2-2.25 2 2.25",
    "read": "M1.25 8S4 3.25 8 3.25 14.75 8 14.75 8 12 12.75 8 12.75 1.25 8 1.25 8z"
    "M8 6.5a1.5 1.5 0 1 0 0 3a1.5 1.5 0 1 0 0-3",
    "write": "M2.5 13.5l.75-3.25L11 2.5 13.5 5l-7.75 7.75zM9.5 4L12 6.5",
    "advance": "M3 3.5L7.5 8 3 12.5M8.5 3.5L13 8l-4.5 4.5",
    "undo": "M5.5 2.5l-3 3 3 3M2.5 5.5h7a4 4 0 0 1 0 8H6",
    "restore": _BACK + "M8 5.25V8l2 1.25",
    "replay": "M4.5 2.75v10.5L13 8z",
    "commit": "M2.75 8.5l3.5 3.5 7-8",
    "abort": "M3.5 3.5l9 9M12.5 3.5l-9 9",
    "outsider": "M8 2a2.75 2.75 0 1 0 0 5.5A2.75 2.75 0 1 0 8 2M2.75 14a5.25 4.25 0 0 1 10.5 0",
    "unknown": _CIRCLE + "M6.25 6.4A1.75 1.75 0 1 1 8 8.2v.8M8 11.25v.1",
    "alarm": "M8 1.75l6.75 12H1.25zM8 6.25v3.25M8 11.6v.1",
    "info": _CIRCLE + "M8 7.25v4M8 4.9v.1",
    "stop": _CIRCLE + "M3.6 3.6l8.8 8.8",
    "wait": _CIRCLE + "M8 4.5V8l2.5 1.5",
    "download": "M8 2v8M4.5 7L8 10.25 11.5 7M2.5 13.5h11",
    "dot": "M8 5.5a2.5 2.5 0 1 0 0 5a2.5 2.5 0 1 0 0-5",
    "copy": "M5.5 5.5h8v8h-8zM2.5 10.5v-8h8",
    "logo": _BACK + "M8 7a1 1 0 1 0 0 2a1 1 0 1 0 0-2",
}


class Html(str):
    """Markup that is safe as it stands."""

    __slots__ = ()


Content: TypeAlias = "str | UserText | Iterable[Content] | None"


def join(*children: Content) -> Html:
    return Html("".join(_render(child) for child in children))


def tag(element: str, /, *children: Content, **attributes: str | bool | None) -> Html:
    """`element` is a name with any classes after it, as in `p.note.small`."""
    name, *classes = element.split(".")
    opening = name
    if any(classes):
        opening += f' class="{escape(" ".join(filter(None, classes)))}"'
    for attribute, value in attributes.items():
        if value is not None and value is not False:
            opening += " " + attribute.replace("_", "-")
            if value is not True:
                opening += f'="{value if isinstance(value, Html) else escape(printable(value))}"'
    if name in _VOID:
        return Html(f"<{opening}/>")
    return Html(f"<{opening}>{join(*children)}</{name}>")


def name(text: str, limit: int = 64) -> Html:
    """A user's name for something: cut to fit, whole on hover, and never reordering its line."""
    return join(UserText(text, shorten(text, limit)))


def as_typed(text: str) -> Html:
    """Escapes the text of a form's field, which is sent back and so must not be changed."""
    return Html(escape(text.encode(errors="replace").decode()))


def prose(text: str) -> Html:
    """What a person wrote. Tabs, wide spaces and the joiners of emoji and scripts belong in it."""
    return Html("".join(c if _IN_PROSE.match(c) else _render(c) for c in text))


def icon(name: str) -> Html:
    path = tag("path", d=_ICONS.get(name, _ICONS["info"]))
    return tag("svg.icon", path, viewBox="0 0 16 16", aria_hidden="true")


def _render(child: Content) -> str:
    if child is None:
        return ""
    if isinstance(child, Html):
        return child
    if isinstance(child, str):
        return escape(printable(child), quote=False)
    if isinstance(child, UserText):
        whole = None if child.short == child.whole else child.whole
        # Only a name that would not fit a phone may be broken where it has no hyphen.
        element = "bdi.name.breakable" if len(child.short) > _UNBROKEN else "bdi.name"
        return tag(element, child.short, title=whole)
    return join(*child)
