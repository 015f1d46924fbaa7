import smalti.testing

smalti.testing.configure_lit(config)  # noqa: F821
