"""The command `tierctl schema`."""

from tierctl.policies.config.json_schema import json_schema
from tierctl.tiers.driver import Driver
from tierctl.tiers.drivers import driver_names, driver_type
from tierctl.tools import render


def command() -> None:
    """Print the JSON Schema of a policy, for editors.

    It includes the options of every installed driver.

    Examples:
      tierctl schema > policy.schema.json
    """
    drivers: dict[str, type[Driver]] = {}
    for name in driver_names():
        try:
            drivers[name] = driver_type(name)
        except ValueError as error:
            render.warning(error)
    render.as_json(json_schema(drivers))
