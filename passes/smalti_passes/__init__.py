"""The built-in passes. Each module or subpackage here is imported when one of its passes is first asked for."""

from smalti.framework import register_lazily

register_lazily(__name__)
