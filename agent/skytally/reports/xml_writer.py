"""Build well-formed XML from arbitrary user-supplied strings."""

import re
from pathlib import Path
from typing import IO
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

_INVALID_XML_CHARACTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ufffe\uffff]")


def add_element(parent: Element, tag: str, text: object = None, /, **attributes: object) -> Element:
    """Append a child to `parent` and return it. Characters that XML forbids become U+FFFD."""
    sanitized_attributes = {name: _sanitize_text(value) for name, value in attributes.items()}
    child = ElementTree.SubElement(parent, tag, sanitized_attributes)
    child.text = None if text is None else _sanitize_text(text)
    return child


def write_xml(root: Element, destination: Path | IO[bytes], xml_declaration: bool = True) -> None:
    """Write `root` to `destination` as indented UTF-8."""
    ElementTree.indent(root)
    ElementTree.ElementTree(root).write(destination, encoding="utf-8", xml_declaration=xml_declaration)


def _sanitize_text(value: object) -> str:
    return _INVALID_XML_CHARACTERS.sub("\ufffd", str(value))
