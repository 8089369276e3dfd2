import sys

from buslake.cli import main

sys.exit(main())
