"""The former name of the mover's client."""

from tierctl.engine.mover.client import MoverClient

Node = MoverClient
