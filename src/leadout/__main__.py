import sys

from leadout.cli.main import main

sys.exit(main())
