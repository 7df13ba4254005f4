import sys

from parl_agents.cli import main

sys.exit(main())
