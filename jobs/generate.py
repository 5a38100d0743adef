#!/usr/bin/env python3
"""`fpfactory generate`, as a script for `ray job submit`."""

import sys

from factory.cli import main

main(["generate", *sys.argv[1:]])
