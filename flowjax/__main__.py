import sys

from flowjax.cli.main import main

sys.exit(main())
