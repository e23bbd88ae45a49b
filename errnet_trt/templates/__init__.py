"""Jinja templates. In HTML, every value is escaped."""

from typing import Any

import jinja2

_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("errnet_trt"),
    autoescape=jinja2.select_autoescape(),
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
    keep_trailing_newline=True,
)


def render_template(template_name: str, **values: Any) -> str:
    return _ENVIRONMENT.get_template(template_name).render(values)
