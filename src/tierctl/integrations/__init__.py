"""The public names of the adapters in `tierctl.engine.integrations`."""
