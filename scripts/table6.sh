#!/usr/bin/env bash
# Table 6: nodes a class. See --help.
exec "$(dirname "$0")/reproduce.sh" table6 "$@"
