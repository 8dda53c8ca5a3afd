"""Two names of `config.keep_rules`, for the simulator and the tests."""

from tierctl.policies.config.keep_rules.best import BestOf as BestOf
from tierctl.policies.config.keep_rules.rule import KEEPS_EVERYTHING as KEEPS_EVERYTHING
