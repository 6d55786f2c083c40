import sys

from mpsfix.cli import main

sys.exit(main())
