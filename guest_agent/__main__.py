"""Run as `python guest_agent vsock`, `python guest_agent stdio` or `python guest_agent sudo ...`."""

import os
import sys

sys.path[0] = os.path.dirname(os.path.dirname(__file__))

if sys.argv[1] == "sudo":
    from guest_agent import sudo_command

    sys.exit(sudo_command.main(sys.argv[2:]))
else:
    from guest_agent.main import main

    main(sys.argv[1], containers="containers" in sys.argv)
