"""Render a report's Jinja template.

- Every value is HTML-escaped, so user-supplied names cannot inject markup.
- An undefined template variable raises an error instead of rendering as empty.
- Templates extend `base.html`, and may import the macros in `macros.html`.
"""

import base64
from functools import cache, partial

import jinja2

from skytally.common.clock import format_utc
from skytally.reports.formatting import (
    describe_basis,
    describe_origin,
    describe_reference_pass,
    format_duration,
    format_find_position,
    format_rate,
    format_verdict,
    get_advice,
)
from skytally.schema.summary import Estimate


def render_template(package: str, template_name: str, /, **context: object) -> str:
    """Render `template_name`, a file in the `templates` directory of `package`, with `context`."""
    return _get_environment(package).get_template(template_name).render(context)


def _format_number(value: float | None, decimals: int = 2) -> str:
    return "n/a" if value is None else f"{value:,.{decimals}f}"


def _format_interval(estimate: Estimate) -> str:
    """Format the confidence interval of `estimate`; return "" if it is undefined or has zero width."""
    if estimate.low is None or estimate.low == estimate.high:
        return ""
    return f"{_format_number(estimate.low)}–{_format_number(estimate.high)}"


def _encode_jpeg_uri(jpeg: bytes) -> str:
    return "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()


@cache
def _get_environment(package: str) -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader([jinja2.PackageLoader(package), jinja2.PackageLoader(__name__)]),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "describe_basis": describe_basis,
        "describe_origin": describe_origin,
        "describe_reference_pass": describe_reference_pass,
        "encode_jpeg_uri": _encode_jpeg_uri,
        "format_duration": format_duration,
        "format_find_position": format_find_position,
        "format_interval": _format_interval,
        "format_number": _format_number,
        "format_rate": format_rate,
        "format_utc": partial(format_utc, pattern="%Y-%m-%d %H:%M:%S UTC"),
        "format_verdict": format_verdict,
        "get_advice": get_advice,
    }
    return environment
