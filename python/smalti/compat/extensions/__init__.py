"""The machinery behind `smalti.pallas`, which adds rules to Pallas's lowering."""
