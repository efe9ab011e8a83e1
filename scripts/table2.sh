#!/usr/bin/env bash
# Table 2: every classifier on the two prompt methods. See --help.
exec "$(dirname "$0")/reproduce.sh" table2 "$@"
