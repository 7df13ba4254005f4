"""Runs the command line as `python -m parl_agents`."""

import sys

from parl_agents.cli import main

sys.exit(main())
