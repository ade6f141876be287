"""Runs as `python guest_agent MODE`, where MODE is `vsock`, `stdio`, `sudo ...` or `build`."""

import os
import sys

sys.path[0] = os.path.dirname(os.path.dirname(__file__))

if sys.argv[1] == "sudo":
    from guest_agent import sudo_command

    sys.exit(sudo_command.main(sys.argv[2:]))
elif sys.argv[1] == "build":
    from guest_agent import build_tools

    sys.exit(build_tools.main())
else:
    from guest_agent.main import main

    main(sys.argv[1], containers="containers" in sys.argv)
