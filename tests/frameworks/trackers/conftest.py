"""Keeps wandb offline, and inside the test's folder."""

import pytest


@pytest.fixture(autouse=True)
def _offline(site, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    monkeypatch.setenv("WANDB_X_DISABLE_STATS", "true")  # No test may ask this machine's hardware.
    monkeypatch.setenv("WANDB_X_DISABLE_META", "true")
    monkeypatch.setenv("WANDB_X_DISABLE_MACHINE_INFO", "true")
    monkeypatch.setenv("WANDB_CONSOLE", "off")
    monkeypatch.setenv("HOME", str(site.folder))
    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR", "ARTIFACT_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(site.folder))
    for name in ("WANDB_API_KEY", "WANDB_RUN_ID"):
        monkeypatch.delenv(name, raising=False)
