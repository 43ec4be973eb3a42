#!/bin/sh
# Prints the interpreter to make .venv with: the distribution's build of python3's version where
# there is one that can make a venv, and otherwise python3. Distributions build with profile-guided
# optimisation, and pyenv by default does not, which makes each start of torch or Muster slower.
system=/usr/bin/python$(python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')
if "$system" -c 'import ensurepip' 2>/dev/null; then echo "$system"; else echo python3; fi
