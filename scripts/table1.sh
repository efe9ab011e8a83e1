#!/usr/bin/env bash
# Table 1: seven baselines, with and without HC-SOINN. See --help.
exec "$(dirname "$0")/reproduce.sh" table1 "$@"
